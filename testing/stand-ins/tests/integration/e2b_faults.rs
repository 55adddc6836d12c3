//! The backend `e2b` under faults, which a proxy injects. Every wait has a bound far above its need.

use std::collections::HashSet;
use std::time::Duration;

use sandkit::{Backend, Command, ErrorKind, Filter, Outcome, Spec};
use sandkit_stand_ins::calls::{answer, failure, quiet_sandbox, run};
use sandkit_stand_ins::proxy::{Fault, Proxy, Seen};
use sandkit_stand_ins::{KEY, StandIn, client};

const START: &str = "POST /process.Process/Start";
const CREATE: &str = "POST /v2/sandboxes";
const LIST: &str = "GET /v2/sandboxes";

async fn set_up(settings: &str) -> (StandIn, Proxy, Backend) {
    let gateway = StandIn::on(sandkit_stand_ins::cheap_backend()).await;
    let proxy = Proxy::before(&gateway.url).await;
    let backend = client(&proxy.url, settings).await;
    (gateway, proxy, backend)
}

fn only(route: &str, seen: Vec<Seen>) -> Vec<Seen> {
    seen.into_iter().filter(|request| request.route == route).collect()
}

#[tokio::test]
async fn a_rate_limit_is_waited_out_or_named() {
    let (gateway, proxy, backend) = set_up("create_wait=5s").await;
    proxy.inject(CREATE, 1, Fault::Answer(429, &[("retry-after", "2")], "{}".into()));
    let _sandbox = backend.spawn(Spec::new()).await.unwrap();
    let tries = only(CREATE, proxy.take());
    assert!(tries[1].at - tries[0].at >= Duration::from_secs(2));

    for (headers, is_retried) in [
        (&[][..], true),
        (&[("retry-after", "9999")], false),
        (&[("should-retry", "false")], false),
    ] {
        proxy.inject(
            CREATE,
            99,
            Fault::Answer(429, headers, r#"{"message":"slow down"}"#.into()),
        );
        let error = failure(backend.spawn(Spec::new())).await;
        assert_eq!(
            (error.kind(), error.is_retry_safe()),
            (ErrorKind::RateLimited, true),
            "{error}"
        );
        assert_eq!(
            (
                error.message().contains("slow down"),
                only(CREATE, proxy.take()).len() > 1
            ),
            (true, is_retried)
        );
    }
    assert_eq!(gateway.empty().await, 1);
}

#[tokio::test]
async fn nothing_is_created_twice() {
    let (gateway, proxy, backend) = set_up("create_wait=5s").await;
    for fault in [
        answer(503, ""),
        Fault::PassAndAnswer(503),
        Fault::PassAndAnswer(504),
        Fault::PassAndAnswer(201),
    ] {
        let tries = if let Fault::Answer(..) = fault { 2 } else { 1 };
        proxy.inject(CREATE, 1, fault);
        assert_eq!(run(&quiet_sandbox(&backend).await, "echo ok").await, "ok\n");
        assert_eq!((only(CREATE, proxy.take()).len(), gateway.empty().await), (tries, 1));
    }
    for (status, kind, is_retried) in [
        (503, ErrorKind::Unreachable, true),
        (504, ErrorKind::OutcomeUnknown, false),
    ] {
        proxy.inject(CREATE, 99, answer(status, ""));
        assert_eq!(
            (
                failure(backend.spawn(Spec::new())).await.kind(),
                only(CREATE, proxy.take()).len() > 1
            ),
            (kind, is_retried)
        );
    }
}

#[tokio::test]
async fn no_command_runs_twice() {
    let (gateway, proxy, backend) = set_up("").await;
    let sandbox = quiet_sandbox(&backend).await;
    let faults = [
        answer(503, ""),
        Fault::PassAndAnswer(503),
        Fault::PassAndAnswer(504),
        Fault::CutAfter(1),
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        proxy.inject(START, 1, fault);
        assert_eq!(
            run(&sandbox, "echo >>log; sleep 0.3; wc -l <log").await,
            format!("{}\n", index + 1)
        );
    }
    for (status, kind) in [(503, ErrorKind::Unreachable), (504, ErrorKind::OutcomeUnknown)] {
        proxy.inject(START, 99, answer(status, ""));
        assert_eq!(failure(sandbox.exec(Command::shell("echo >>log"))).await.kind(), kind);
        proxy.take();
    }
    assert_eq!(
        (run(&sandbox, "wc -l <log").await, gateway.empty().await),
        ("4\n".into(), 1)
    );
}

#[tokio::test]
async fn a_cut_stream_goes_on_or_reports_its_loss() {
    let (gateway, proxy, backend) = set_up("").await;
    let sandbox = quiet_sandbox(&backend).await;
    proxy.inject(START, 2, Fault::CutAfter(100_000));
    let output = sandbox
        .exec(Command::shell("seq 100000; echo err >&2; kill -USR1 $$"))
        .await
        .unwrap();
    assert_eq!(
        output.stdout_text(),
        (1..=100_000).map(|number| format!("{number}\n")).collect::<String>()
    );
    assert_eq!(
        (&*output.stderr_text(), output.outcome),
        ("err\n", Outcome::Signalled(sandkit::Signal::USR1))
    );

    // The second try is held back until the command has run far ahead.
    proxy.inject(START, 1, Fault::CutAfter(100_000));
    proxy.inject(START, 1, Fault::Answer(429, &[("retry-after", "5")], String::new()));
    let error = failure(sandbox.exec(Command::shell("head -c 20000000 /dev/zero"))).await;
    assert_eq!(error.kind(), ErrorKind::OutputLost, "{error}");

    proxy.inject(START, 99, Fault::CutAfter(0));
    assert_eq!(
        failure(sandbox.exec(Command::shell("sleep 600"))).await.kind(),
        ErrorKind::OutcomeUnknown
    );
    proxy.take();
    run(&sandbox, "head -c 5000000 /dev/zero >large").await;
    proxy.inject("GET /files", 1, Fault::CutAfter(100_000));
    assert_eq!(
        failure(sandbox.files().read("large")).await.kind(),
        ErrorKind::Unreachable
    );
    gateway.empty().await;
}

#[tokio::test]
async fn a_stalled_reply_ends_at_its_deadline() {
    let (gateway, proxy, patient) = set_up("").await;
    let id = quiet_sandbox(&patient).await.id().clone();
    let backend = client(&proxy.url, "request_timeout=2s").await;
    let sandbox = backend.connect(&id).await.unwrap();
    for fault in [Fault::Stall, Fault::StallAfter(0)] {
        proxy.inject(LIST, 1, fault.clone());
        assert_eq!(
            failure(backend.list(Filter::all())).await.kind(),
            ErrorKind::Unreachable
        );
        proxy.inject(START, 4, fault);
        assert_eq!(
            failure(sandbox.exec(Command::shell("sleep 600"))).await.kind(),
            ErrorKind::OutcomeUnknown
        );
        proxy.take();
    }
    gateway.empty().await;
}

#[tokio::test]
async fn an_empty_page_is_not_the_end_and_endless_pages_are() {
    let (gateway, proxy, backend) = set_up("").await;
    let _sandbox = quiet_sandbox(&backend).await;
    let empty = Fault::Answer(200, &[("x-next-token", "09999999999999999999.z")], "[]".into());
    proxy.inject(LIST, 1, empty.clone());
    assert_eq!(backend.list(Filter::all()).await.unwrap().len(), 1);
    proxy.inject(LIST, 99, empty);
    assert_eq!(failure(backend.list(Filter::all())).await.kind(), ErrorKind::Protocol);
    gateway.empty().await;
}

#[tokio::test]
async fn a_malformed_body_is_named_and_no_error_shows_the_key() {
    let (gateway, proxy, backend) = set_up("").await;
    let sandbox = quiet_sandbox(&backend).await;
    for body in ["<html>", "", &format!("\"{KEY}\"")] {
        proxy.inject(LIST, 1, answer(200, body));
        let error = failure(backend.list(Filter::all())).await;
        assert_eq!(
            (error.kind(), format!("{error:?}").contains(KEY)),
            (ErrorKind::Protocol, false),
            "{error}"
        );
    }
    for body in ["<html>", "\0\0\0\0\x02{]"] {
        // More than once, since the kill of the last command may still be on its way.
        proxy.inject(START, 99, answer(200, body));
        assert_eq!(
            failure(sandbox.exec(Command::shell("true"))).await.kind(),
            ErrorKind::Protocol
        );
        proxy.take();
    }
    proxy.inject(LIST, 1, answer(401, &format!(r#"{{"message":"{KEY} is unknown"}}"#)));
    let error = failure(backend.list(Filter::all())).await;
    let shown = format!(
        "{error:?} {backend:?} {:?} {sandbox:?} {:?}",
        backend.details(),
        sandbox.info().await
    );
    assert_eq!(
        (error.kind(), shown.contains(KEY), shown.contains("is unknown")),
        (ErrorKind::Unauthorized, false, true)
    );
    gateway.empty().await;
}

#[tokio::test]
async fn a_sandbox_that_expires_during_a_command_is_gone() {
    let (_gateway, _proxy, backend) = set_up("").await;
    let sandbox = backend
        .spawn(Spec::new().detached().lifetime(Duration::from_secs(8)))
        .await
        .unwrap();
    let error = failure(sandbox.exec(Command::shell("sleep 600"))).await;
    assert_eq!(
        (error.kind(), error.message().contains("lifetime")),
        (ErrorKind::Gone, true),
        "{error}"
    );
}

#[tokio::test]
async fn plain_calls_take_one_request_each_and_share_connections() {
    let (gateway, proxy, backend) = set_up("").await;
    let sandbox = quiet_sandbox(&backend).await;
    proxy.take();
    for _ in 0..20 {
        sandbox.files().write("file", "content").await.unwrap();
        assert_eq!(
            run(&sandbox, "cat file").await,
            sandbox.files().read_text("file").await.unwrap()
        );
    }
    let seen = proxy.take();
    let routes: Vec<_> = seen.iter().map(|request| request.route.as_str()).collect();
    assert_eq!(routes, [START, START, "GET /files"].repeat(20));
    let connections: HashSet<_> = seen.iter().map(|request| request.from).collect();
    assert!(connections.len() <= 10, "{connections:?}");
    gateway.empty().await;
}

/// E2B's own refusals, which the gateway never gives.
#[tokio::test]
async fn a_snapshot_in_use_fails_no_fork_and_input_is_never_sent_twice() {
    let (gateway, proxy, backend) = set_up("").await;
    let sandbox = quiet_sandbox(&backend).await;
    let snapshot = sandbox.snapshot(sandkit::SnapshotKind::Files).await.unwrap();
    proxy.inject(
        "DELETE /templates",
        2,
        answer(400, "cannot delete template: there are running sandboxes using it"),
    );
    assert_eq!(run(&sandbox.fork(1).await.unwrap()[0], "echo ok").await, "ok\n");
    assert_eq!(
        failure(backend.delete_snapshot(&snapshot.id)).await.kind(),
        ErrorKind::Unsupported
    );
    for refused in proxy
        .take()
        .iter()
        .filter(|request| request.route.starts_with("DELETE /templates"))
    {
        let again = reqwest::Client::new()
            .delete(format!("{}{}", gateway.url, refused.uri))
            .header("x-api-key", KEY);
        assert_eq!(again.send().await.unwrap().status(), 204);
    }

    let process = sandbox.start(Command::shell("cat").open_stdin()).await.unwrap();
    proxy.inject(
        "SendInput",
        1,
        answer(502, "The sandbox is running but port is not open"),
    );
    assert_eq!(failure(process.write("once")).await.kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(only("POST /process.Process/SendInput", proxy.take()).len(), 1);
    gateway.empty().await;
}

#[tokio::test]
async fn a_command_whose_supervisor_is_killed_is_as_dead_as_reported() {
    let (gateway, _proxy, backend) = set_up("").await;
    let sandbox = quiet_sandbox(&backend).await;
    let line = "echo $$ >pid; sleep 1; kill -9 $(ps -o ppid= $PPID); exec sleep 600";
    assert_eq!(
        sandbox.exec(Command::shell(line)).await.unwrap().outcome,
        Outcome::Signalled(sandkit::Signal::KILL)
    );
    let gone = Command::shell("while kill -0 $(cat pid); do sleep 0.05; done").timeout(Duration::from_secs(60));
    assert!(sandbox.exec(gone).await.unwrap().success());
    gateway.empty().await;
}
