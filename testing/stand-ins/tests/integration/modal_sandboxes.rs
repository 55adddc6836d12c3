//! What is peculiar to the backend `modal`: the watchdog, the stored policy, snapshots as images, and its refusals.

use std::time::Duration;

use sandkit::{ByteSize, Command, ErrorKind, Filter, Network, Sandbox, SnapshotKind, Spec};
use sandkit_modal_protocol::network::{AnyRoute, Block, IpRoute, Redirect, Route, TlsRoute};
use sandkit_modal_protocol::sandboxes::Resources;
use sandkit_stand_ins::calls::{failure, quiet_sandbox, run};
use sandkit_stand_ins::hosted::{GrpcCode, ModalFault, ModalMock};

const HOUR: Duration = Duration::from_secs(3600);

/// Polls until the shell line `condition` succeeds in the sandbox.
async fn wait_for(sandbox: &Sandbox, condition: &str) {
    let line = format!("for _ in $(seq 300); do {condition} && echo yes && break; sleep 0.1; done");
    assert_eq!(run(sandbox, &line).await, "yes\n", "{condition}");
}

#[tokio::test]
async fn a_sandbox_outlives_its_lease_only_while_that_is_renewed() {
    let mock = ModalMock::start().await;
    let backend = mock.client("lease=6s").await;
    let sandbox = backend.spawn(Spec::new()).await.unwrap();
    assert_eq!(run(&sandbox, "sleep 8; echo alive").await, "alive\n");

    // Nothing can reach the watchdog now, as when the owner has died.
    let refusal = ModalFault::Refuse(GrpcCode::InvalidArgument, "no".into());
    mock.inject("TaskExecStart", 999, refusal);
    let ended = async {
        while sandbox.info().await.is_ok() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(20), ended).await.unwrap();
    assert_eq!(failure(sandbox.info()).await.kind(), ErrorKind::Gone);
    assert!(!mock.take_calls().iter().any(|call| call.method == "SandboxTerminateV2"));
    mock.fleet.empty().await;
}

#[tokio::test]
async fn only_root_can_move_the_deadline_or_end_the_watchdog() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let sandbox = quiet_sandbox(&backend).await;
    let ask = r#"perl -e '$SIG{PIPE} = "IGNORE"; socket S, 1, 1, 0; connect S, pack "S a*", 1, "\0sandkit-lease" or die;
        syswrite S, "1 900\n"; print <S>'"#;
    assert_eq!(run(&sandbox, ask).await, "ok\n");
    let as_user = sandbox.exec(Command::shell(ask).user("1234")).await.unwrap();
    assert_eq!((as_user.outcome.success(), &*as_user.stdout_text()), (true, ""));

    let line = "trap '' TERM; kill -TERM -1; pkill -9 -x perl; sleep 0.2; echo survived";
    assert_eq!(run(&sandbox, line).await, "survived\n");
    let error = failure(sandbox.exec(Command::shell("pkill -9 -x sandkit-lease; sleep 600"))).await;
    assert_eq!(error.kind(), ErrorKind::Gone);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_lifetime_is_never_extended_past_modals_own_timeout() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("max_lifetime=1h").await).await;
    assert_eq!(mock.definition(sandbox.id().local()).timeout_secs, 3600);
    let other_client = mock.client("").await.connect(sandbox.id()).await.unwrap();
    other_client.extend_lifetime(HOUR / 2).await.unwrap();
    let error = failure(other_client.extend_lifetime(HOUR * 2)).await;
    assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_reader_that_leaves_has_its_script_killed() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("").await).await;
    let process = sandbox.start(Command::shell("sleep 600")).await.unwrap();
    // Supervisors and the watchdog rename themselves, so only a reader's script has this name.
    let reader_runs = "pgrep -x perl >/dev/null";
    tokio::select! {
        exit = process.wait() => panic!("{exit:?}"),
        () = wait_for(&sandbox, reader_runs) => {}
    }
    wait_for(&sandbox, &format!("! {reader_runs}")).await;
    assert_eq!(run(&sandbox, "pgrep -cfx 'sleep 600'").await, "1\n");
    mock.fleet.empty().await;
}

/// As the mock server received it. The mock has no network to filter.
#[tokio::test]
async fn the_network_is_in_force_when_a_call_returns_and_every_client_sees_it() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("").await).await;
    let other_client = mock.client("").await.connect(sandbox.id()).await.unwrap();
    let routes_of = |sandbox: &Sandbox| mock.definition(sandbox.id().local()).outbound_policy.unwrap().routes;
    let any = |redirect| Route {
        any: Some(AnyRoute { redirect }),
        ..Route::default()
    };
    let block = any(Some(Redirect { block: Some(Block {}) }));
    let mut by_name = Route::default();
    by_name.tls.replace(TlsRoute {
        domains: vec!["*.a.invalid".into()],
    });
    let mut by_address = Route::default();
    by_address.ip.replace(IpRoute {
        cidrs: vec!["192.0.2.0/24".into()],
    });
    assert_eq!(routes_of(&sandbox), std::slice::from_ref(&block));
    for (network, routes) in [
        (Network::Direct, vec![any(None)]),
        (Network::Public, vec![any(None)]),
        (Network::None, vec![block.clone()]),
        (
            Network::allow(["*.a.invalid", "192.0.2.0/24"]),
            vec![by_name, by_address, block],
        ),
    ] {
        sandbox.set_network(network.clone()).await.unwrap();
        assert_eq!(routes_of(&sandbox), routes);
        assert_eq!(other_client.info().await.unwrap().network, network);
    }
    let clones = other_client.fork(1).await.unwrap();
    assert_eq!(routes_of(&clones[0]), routes_of(&sandbox));
    mock.fleet.empty().await;
}

#[tokio::test]
async fn memory_and_cpus_are_reserved_and_capped() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let sandbox = backend
        .spawn(Spec::new().memory(ByteSize::mib(512)).cpus(1.5))
        .await
        .unwrap();
    let expected = Resources {
        memory_mb: 512,
        memory_mb_max: 512,
        milli_cpu: 1500,
        milli_cpu_max: 1500,
    };
    let other_client = backend.connect(sandbox.id()).await.unwrap();
    let limits = other_client.info().await.unwrap().limits;
    assert_eq!((limits.memory, limits.cpus), (Some(ByteSize::mib(512)), Some(1.5)));
    for sandbox in [&sandbox, &other_client.fork(1).await.unwrap()[0]] {
        assert_eq!(mock.definition(sandbox.id().local()).resources.unwrap(), expected);
    }
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_deleted_snapshots_image_stays_until_no_sandbox_runs_from_it() {
    let mock = ModalMock::start().await;
    let open = async || mock.client_with("", &[("MODAL_ENVIRONMENT", "dev")]).await.unwrap();
    let source = open()
        .await
        .spawn(Spec::image("python:3.12").env("A", "1"))
        .await
        .unwrap();
    run(&source, "echo kept >file").await;
    let snapshot = source.snapshot(SnapshotKind::Files).await.unwrap();
    assert!(mock.client("").await.snapshots().await.unwrap().is_empty());

    let backend = open().await;
    let copy = backend.spawn(Spec::snapshot(snapshot.id.clone())).await.unwrap();
    backend.delete_snapshot(&snapshot.id).await.unwrap();
    assert!(backend.snapshots().await.unwrap().is_empty());
    backend.gc().await.unwrap();
    assert_eq!(run(&copy, "echo $A; cat file").await, "1\nkept\n");
    tokio::try_join!(source.teardown(), copy.teardown()).unwrap();
    backend.gc().await.unwrap();
    assert_eq!(mock.fleet.empty().await, (0, 0));
}

#[tokio::test]
async fn no_other_client_or_app_deletes_the_image_of_a_forks_clones() {
    let mock = ModalMock::start().await;
    let backend = mock.client("app=evals").await;
    let source = backend.spawn(Spec::new()).await.unwrap();
    let clone = source.fork(1).await.unwrap().remove(0);
    let other_app = mock.client("app=other").await;
    other_app.spawn(Spec::new()).await.unwrap().teardown().await.unwrap();
    other_app.gc().await.unwrap();
    mock.client("app=evals").await.gc().await.unwrap();
    assert_eq!(run(&clone, "echo alive").await, "alive\n");

    tokio::try_join!(source.teardown(), clone.teardown()).unwrap();
    backend.gc().await.unwrap();
    assert_eq!(mock.fleet.empty().await, (0, 0));
}

#[tokio::test]
async fn a_max_lifetime_that_modal_would_refuse_is_refused_at_once() {
    let error = failure(ModalMock::start().await.client_with("max_lifetime=48h", &[])).await;
    assert_eq!(
        (error.kind(), error.fix()),
        (ErrorKind::InvalidInput, Some("use at most 24h"))
    );
}

#[tokio::test]
async fn what_modal_cannot_do_is_refused_by_name() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    for (spec, kind, words) in [
        (Spec::image("absent"), ErrorKind::ImageNotFound, "manifest unknown"),
        (Spec::image("/tmp/image.tar"), ErrorKind::ImageNotFound, "registry"),
        (Spec::image("debian AS base"), ErrorKind::ImageNotFound, "registry"),
        (Spec::new().allow("a.invalid:22"), ErrorKind::Unsupported, "port 22"),
        (Spec::new().disk(ByteSize::mib(64)), ErrorKind::Unsupported, "disk"),
        (
            Spec::new().lifetime(HOUR * 25),
            ErrorKind::LimitExceeded,
            "max_lifetime",
        ),
        (
            Spec::new().label("sandkit.modal", ""),
            ErrorKind::InvalidInput,
            "`sandkit.modal`",
        ),
    ] {
        let error = failure(backend.spawn(spec)).await;
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    let error = failure(mock.client_with("app=a/b", &[])).await;
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(mock.fleet.empty().await, (0, 0));
}

#[tokio::test]
async fn an_app_lists_only_its_own_sandboxes() {
    let mock = ModalMock::start().await;
    let backend = mock.client("app=one").await;
    quiet_sandbox(&backend).await;
    assert_eq!(backend.list(Filter::all()).await.unwrap().len(), 1);
    assert_eq!(mock.client("app=two").await.list(Filter::all()).await.unwrap().len(), 0);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn gc_ends_a_sandbox_that_has_outlived_its_lifetime() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let overdue = quiet_sandbox(&backend).await;
    quiet_sandbox(&backend).await;
    // The label says that the sandbox expired in 1970, and its watchdog has not acted.
    mock.set_tag(overdue.id().local(), "sandkit", "v1d-1000-61000");
    assert_eq!(backend.gc().await.unwrap().removed, [overdue.id().clone()]);
    assert_eq!(mock.fleet.empty().await, (1, 0));
}

#[tokio::test]
async fn a_spec_is_checked_without_a_login() {
    let mut registry = sandkit::Registry::new();
    let no_variables: [(&str, &str); 0] = [];
    registry
        .register(sandkit::backends::Modal::with_variables(no_variables))
        .unwrap();
    let spec = Spec::image("./image.tar").allow("a.invalid").memory(ByteSize::mib(64));
    let report = registry.check("modal", &spec).await.unwrap();
    let refusals: Vec<_> = report.refusals.iter().map(|error| error.kind()).collect();
    assert_eq!(refusals, [ErrorKind::ImageNotFound]);
    let likely = report.caveats.iter().filter(|caveat| caveat.is_likely_to_affect(&spec));
    let names: Vec<_> = likely.map(|caveat| caveat.name()).collect();
    assert_eq!(names, ["rounded_size", "names_need_tls", "memory_ends_sandbox"]);
    let mapped = registry.check("modal?images=./image.tar=debian", &spec).await.unwrap();
    assert!(mapped.refusals.is_empty());
}
