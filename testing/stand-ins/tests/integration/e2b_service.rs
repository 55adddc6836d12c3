//! The backend `e2b` against what E2B's own control plane does, and sandkit's gateway does not.

use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use sandkit::{ByteSize, Command, ErrorKind, Filter, Fork, Sandbox, SnapshotKind, Spec};
use sandkit_stand_ins::calls::{failure, quiet_sandbox, run};
use sandkit_stand_ins::{KEY, StandIn, cheap_backend, client};

/// Sends a request about `sandbox` as another program would, without sandkit.
async fn ask_directly(server: &StandIn, method: reqwest::Method, sandbox: &Sandbox, path: &str) -> serde_json::Value {
    let url = format!("{}/sandboxes/{}{path}", server.url, sandbox.id().local());
    let request = reqwest::Client::new().request(method, url).header("x-api-key", KEY);
    let reply = request.json(&serde_json::json!({})).send().await.unwrap();
    let reply = reply.error_for_status().unwrap();
    reply.json().await.unwrap_or_default()
}

#[tokio::test]
async fn a_sandbox_that_expires_after_a_snapshot_is_no_ghost() {
    let server = StandIn::on(cheap_backend()).await;
    let backend = client(&server.url, "").await;
    let spec = Spec::new().detached().lifetime(Duration::from_secs(15));
    let sandbox = backend.spawn(spec).await.unwrap();
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    while ask_directly(&server, reqwest::Method::GET, &sandbox, "").await["state"] == "running" {
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(backend.list(Filter::all()).await.unwrap().is_empty());
    assert_eq!(backend.gc().await.unwrap().removed, [sandbox.id().clone()]);
    assert_eq!(failure(sandbox.resume()).await.kind(), ErrorKind::Gone);
    backend.delete_snapshot(&snapshot.id).await.unwrap();
}

#[tokio::test]
async fn a_sandbox_that_another_program_pauses_is_kept() {
    let server = StandIn::on(cheap_backend()).await;
    let backend = client(&server.url, "").await;
    for spec in [Spec::new(), Spec::new().detached()] {
        let sandbox = backend.spawn(spec).await.unwrap();
        ask_directly(&server, reqwest::Method::POST, &sandbox, "/pause").await;
        assert!(backend.gc().await.unwrap().removed.is_empty());
        sandbox.resume().await.unwrap();
        assert_eq!(run(&sandbox, "echo kept").await, "kept\n");
        sandbox.teardown().await.unwrap();
    }
}

#[tokio::test]
async fn an_extended_sandbox_that_another_program_pauses_is_kept() {
    let server = StandIn::on(cheap_backend()).await;
    let backend = client(&server.url, "").await;
    let spec = Spec::new().detached().lifetime(Duration::from_secs(10));
    let sandbox = backend.spawn(spec).await.unwrap();
    sandbox.extend_lifetime(Duration::from_secs(600)).await.unwrap();
    tokio::time::sleep(Duration::from_secs(17)).await;
    ask_directly(&server, reqwest::Method::POST, &sandbox, "/pause").await;
    assert!(backend.gc().await.unwrap().removed.is_empty());
    sandbox.resume().await.unwrap();
    assert_eq!(server.empty().await, 1);
}

#[tokio::test]
async fn resuming_another_programs_sandbox_gives_it_no_retention() {
    let server = StandIn::on(cheap_backend()).await;
    let backend = client(&server.url, "").await;
    let create = reqwest::Client::new().post(format!("{}/v2/sandboxes", server.url));
    let body = serde_json::json!({"templateID": "base"});
    create.header("x-api-key", KEY).json(&body).send().await.unwrap();
    let id = backend.list(Filter::all()).await.unwrap().remove(0).id;
    let sandbox = backend.connect(&id).await.unwrap();
    ask_directly(&server, reqwest::Method::POST, &sandbox, "/pause").await;
    sandbox.resume().await.unwrap();
    let detail = ask_directly(&server, reqwest::Method::GET, &sandbox, "").await;
    assert!(detail["pausedRetentionSeconds"].is_null(), "{detail}");
    assert_eq!(server.empty().await, 1);
}

#[tokio::test]
async fn a_snapshot_of_files_keeps_tmp() {
    const LIST: &str =
        "cd /tmp; find . -printf '%p %y %m %U\\n' | sort; cat a/file; ls /var/lib/sandkit | grep -c tmp-";
    let server = StandIn::on(cheap_backend()).await;
    let source = quiet_sandbox(&client(&server.url, "").await).await;
    let fill = "cd /tmp; mkdir -m 700 a; echo kept >a/file; chown 1234 a/file; ln -s nowhere .link";
    run(&source, fill).await;
    let before = run(&source, LIST).await;
    assert!(before.ends_with("kept\n0\n"), "{before}");
    let forked = source
        .fork_with(1, Fork::new().kind(SnapshotKind::Files))
        .await
        .unwrap();
    assert!(forked.left_out.is_empty());
    assert_eq!(run(&forked.sandboxes[0], LIST).await, before);
    assert_eq!(run(&source, LIST).await, before);
    server.empty().await;
}

#[tokio::test]
async fn a_snapshot_that_outlasts_the_lease_leaves_its_source_running() {
    let server = StandIn::on(cheap_backend()).await;
    let backend = client(&server.url, "lease=9s").await;
    let source = backend.spawn(Spec::new()).await.unwrap();
    *server.behaviour.snapshot_delay.lock().unwrap() = Duration::from_secs(12);
    let snapshot = source.snapshot(SnapshotKind::Files).await.unwrap();
    assert_eq!(run(&source, "echo alive").await, "alive\n");

    let detail = ask_directly(&server, reqwest::Method::GET, &source, "").await;
    let deadline = humantime::parse_rfc3339_weak(detail["endAt"].as_str().unwrap()).unwrap();
    let is_within_a_lease = deadline < SystemTime::now() + Duration::from_secs(11);
    assert!(is_within_a_lease, "{detail}");
    backend.delete_snapshot(&snapshot.id).await.unwrap();
    server.empty().await;
}

#[tokio::test]
async fn a_snapshot_waits_for_one_that_is_under_way() {
    let server = StandIn::on(cheap_backend()).await;
    let backend = client(&server.url, "").await;
    let source = backend.spawn(Spec::new()).await.unwrap();
    *server.behaviour.snapshot_delay.lock().unwrap() = Duration::from_secs(3);
    let later = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        source.snapshot(SnapshotKind::Files).await
    };
    let (first, second) = tokio::try_join!(source.snapshot(SnapshotKind::Files), later).unwrap();
    assert_ne!(first.id, second.id);
    tokio::try_join!(backend.delete_snapshot(&first.id), backend.delete_snapshot(&second.id)).unwrap();
    server.empty().await;
}

#[tokio::test]
async fn an_older_server_works_and_refuses_only_a_pause() {
    let server = StandIn::on(cheap_backend()).await;
    server.behaviour.is_older_server.store(true, Ordering::Relaxed);
    let backend = client(&server.url, "templates=missing=none&image_env=off").await;
    let sandbox = quiet_sandbox(&backend).await;
    assert_eq!(run(&sandbox, "echo ok").await, "ok\n");
    let error = failure(sandbox.pause()).await;
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.fix().unwrap().contains("upgrade"));

    ask_directly(&server, reqwest::Method::POST, &sandbox, "/pause").await;
    sandbox.resume().await.unwrap();
    assert_eq!(run(&sandbox, "echo resumed").await, "resumed\n");
    let error = failure(backend.spawn(Spec::image("missing"))).await;
    assert_eq!(error.kind(), ErrorKind::ImageNotFound);
    assert_eq!(server.empty().await, 1);
}

#[tokio::test]
async fn a_paused_sandbox_resumes_after_an_extension_past_the_plans_longest_timeout() {
    let server = StandIn::on(cheap_backend()).await;
    server.behaviour.has_short_timeouts.store(true, Ordering::Relaxed);
    let sandbox = quiet_sandbox(&client(&server.url, "").await).await;
    sandbox.pause().await.unwrap();
    sandbox.extend_lifetime(Duration::from_hours(48)).await.unwrap();
    sandbox.resume().await.unwrap();
    assert!(sandbox.exec(Command::shell("true")).await.unwrap().success());
    let remaining = sandbox
        .info()
        .await
        .unwrap()
        .expires_at
        .duration_since(SystemTime::now());
    assert!((3000..=3601).contains(&remaining.unwrap().as_secs()));
    server.empty().await;
}

#[tokio::test]
async fn a_size_is_fitted_to_its_template() {
    let server = StandIn::on("docker").await;
    let backend = client(&server.url, "templates=small=fixed&image_env=off").await;
    for (image, asked_mib, given_mib, given_cpus) in [
        ("base", 100, 512, 1.0),
        ("base", 513, 640, 1.0),
        ("small", 512, 1000, 2.0),
    ] {
        let spec = Spec::image(image).memory(ByteSize::mib(asked_mib)).cpus(0.5);
        let sandbox = backend.spawn(spec).await.unwrap();
        let given = sandbox.info().await.unwrap().default_limits;
        assert_eq!(
            (given.memory, given.cpus),
            (Some(ByteSize::mib(given_mib)), Some(given_cpus))
        );
        sandbox.teardown().await.unwrap();
    }
    for (spec, words) in [
        (Spec::image("small").memory(ByteSize::gib(1)), "1000MiB for `memory`"),
        (Spec::new().cpus(2.5), "2 for `cpus`"),
    ] {
        let error = failure(backend.spawn(spec)).await;
        assert!(
            error.kind() == ErrorKind::LimitExceeded && error.message().contains(words),
            "{error}"
        );
    }
    assert_eq!(server.empty().await, 0);
}

#[tokio::test]
async fn another_client_extends_a_sandbox_that_has_an_owner() {
    let server = StandIn::on(cheap_backend()).await;
    let owned = client(&server.url, "lease=30s").await.spawn(Spec::new()).await.unwrap();
    let other_client = client(&server.url, "").await;
    let other = other_client.connect(owned.id()).await.unwrap();
    other.extend_lifetime(Duration::from_hours(5)).await.unwrap();
    // A snapshot moves the deadline too, and must not undo the extension.
    let snapshot = other.snapshot(SnapshotKind::Files).await.unwrap();
    other_client.delete_snapshot(&snapshot.id).await.unwrap();
    // The owner's next renewal learns of the extension, and brings the deadline back within one lease.
    let is_renewed = async || {
        let detail = ask_directly(&server, reqwest::Method::GET, &owned, "").await;
        let deadline = humantime::parse_rfc3339_weak(detail["endAt"].as_str().unwrap()).unwrap();
        deadline < SystemTime::now() + Duration::from_secs(32)
    };
    let renewal = async {
        while !is_renewed().await {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), renewal).await.unwrap();
    assert!(owned.info().await.unwrap().expires_at > SystemTime::now() + Duration::from_hours(4));
    server.empty().await;
}
