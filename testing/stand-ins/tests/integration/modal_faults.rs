//! The backend `modal` under faults of the connection and of the server.

use std::time::Duration;

use prost::Message;
use sandkit::{Command, EndCause, ErrorKind, Filter, Network, Outcome, Signal, SnapshotKind, Spec};
use sandkit_modal_protocol::sandboxes::{SandboxGetStatusResponse, SandboxStatus, State};
use sandkit_stand_ins::KEY;
use sandkit_stand_ins::calls::{failure, quiet_sandbox, run};
use sandkit_stand_ins::hosted::{GrpcCode, ModalFault as Fault, ModalMock};

const CREATE: &str = "SandboxCreateV2";
const LIST: &str = "SandboxListPage";
const START: &str = "TaskExecStart";
const READ: &str = "TaskExecStdioRead";
const WRITE: &str = "TaskExecStdinWrite";
const ALWAYS: usize = 999;

fn unavailable() -> Fault {
    Fault::Refuse(GrpcCode::Unavailable, "try again".into())
}

fn times_of(mock: &ModalMock, method: &str) -> Vec<std::time::Instant> {
    let calls = mock.take_calls().into_iter();
    calls.filter(|call| call.method == method).map(|call| call.at).collect()
}

#[tokio::test]
async fn throttling_is_waited_out_or_named() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    mock.inject(CREATE, 1, Fault::Throttle(1.5));
    // More often than any other failure is retried.
    mock.inject(CREATE, 6, Fault::Throttle(0.0));
    quiet_sandbox(&backend).await;
    let attempts = times_of(&mock, CREATE);
    assert_eq!(attempts.len(), 8);
    assert!(attempts[1] - attempts[0] >= Duration::from_millis(1500));

    let impatient = mock.client_with("", &[("MODAL_MAX_THROTTLE_WAIT", "0")]).await.unwrap();
    for (backend, fault) in [
        (&backend, Fault::Throttle(9999.0)),
        (&backend, Fault::Throttle(f32::INFINITY)),
        (&backend, Fault::Refuse(GrpcCode::ResourceExhausted, "slow down".into())),
        (&impatient, Fault::Throttle(0.1)),
    ] {
        mock.inject(LIST, ALWAYS, fault);
        let error = failure(backend.list(Filter::all())).await;
        assert_eq!((error.kind(), error.is_retry_safe()), (ErrorKind::RateLimited, true));
        assert!(error.message().ends_with("slow down"), "{error}");
        assert_eq!(times_of(&mock, LIST).len(), 1);
    }
    mock.inject(CREATE, ALWAYS, Fault::Throttle(9999.0));
    assert_eq!(failure(backend.spawn(Spec::new())).await.kind(), ErrorKind::RateLimited);
    assert_eq!(times_of(&mock, CREATE).len(), 1);
    mock.inject(CREATE, ALWAYS, Fault::Throttle(0.5));
    assert_eq!(
        failure(impatient.spawn(Spec::new())).await.kind(),
        ErrorKind::RateLimited
    );
    assert_eq!(times_of(&mock, CREATE).len(), 1);
    assert_eq!(mock.fleet.empty().await, (1, 0));
}

#[tokio::test]
async fn eight_clones_start_at_one_creation_a_second() {
    let mock = ModalMock::start().await;
    *mock.creation_interval.lock().unwrap() = Duration::from_secs(1);
    let backend = mock.client("").await;
    let source = quiet_sandbox(&backend).await;
    run(&source, "echo shared >file").await;
    let clones = source.fork(8).await.unwrap();
    assert!(times_of(&mock, CREATE).len() > 9, "nothing was throttled");
    assert_eq!(clones.len(), 8);
    for clone in &clones {
        assert_eq!(run(clone, "cat file; echo own >file").await, "shared\n");
    }
    assert_eq!(mock.fleet.empty().await.0, 9);
}

#[tokio::test]
async fn nothing_is_created_twice() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    for fault in [unavailable(), Fault::LoseReply, Fault::CutAfter(0), Fault::CutAfter(1)] {
        mock.inject(CREATE, 1, fault);
        let sandbox = quiet_sandbox(&backend).await;
        assert_eq!(run(&sandbox, "echo ok").await, "ok\n");
        mock.inject("TaskSnapshotFilesystem", 1, Fault::LoseReply);
        sandbox.snapshot(SnapshotKind::Files).await.unwrap();
        assert_eq!(mock.fleet.empty().await, (1, 1));
    }
    mock.take_calls();
    mock.inject(CREATE, ALWAYS, unavailable());
    assert_eq!(failure(backend.spawn(Spec::new())).await.kind(), ErrorKind::Unreachable);
    assert_eq!(times_of(&mock, CREATE).len(), 4);
}

#[tokio::test]
async fn no_command_runs_twice() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("").await).await;
    for (index, fault) in [unavailable(), Fault::LoseReply, Fault::CutAfter(0)]
        .into_iter()
        .enumerate()
    {
        mock.inject(START, 1, fault);
        assert_eq!(
            run(&sandbox, "echo >>log; wc -l <log").await,
            format!("{}\n", index + 1)
        );
    }
    // Only the router's own word shows that a command did not start.
    for (fault, kind) in [
        (Fault::NotStarted, ErrorKind::Unreachable),
        (unavailable(), ErrorKind::OutcomeUnknown),
    ] {
        mock.inject(START, ALWAYS, fault);
        assert_eq!(failure(sandbox.exec(Command::shell("echo >>log"))).await.kind(), kind);
        mock.take_calls();
    }
    assert_eq!(run(&sandbox, "wc -l <log").await, "3\n");
    mock.fleet.empty().await;
}

#[tokio::test]
async fn input_is_never_sent_twice_or_lost() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let sandbox = quiet_sandbox(&backend).await;
    let process = sandbox.start(Command::shell("cat").open_stdin()).await.unwrap();
    let other_client = backend.connect(sandbox.id()).await.unwrap();
    mock.inject(WRITE, 2, Fault::LoseReply);
    process.write("a").await.unwrap();
    other_client.process(process.id().clone()).write("b").await.unwrap();
    tokio::try_join!(process.write("c"), process.write("c")).unwrap();
    mock.inject(WRITE, ALWAYS, Fault::LoseReply);
    assert_eq!(failure(process.write("d")).await.kind(), ErrorKind::OutcomeUnknown);
    mock.take_calls();
    process.close_stdin().await.unwrap();
    let output = process.output().into_output(sandkit::ByteSize::kib(1)).await.unwrap();
    assert_eq!(output.stdout_text(), "abccd");
    assert_eq!(failure(process.write("e")).await.kind(), ErrorKind::StdinClosed);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_cut_stream_loses_nothing() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("").await).await;
    mock.inject(READ, 3, Fault::CutAfter(4));
    mock.inject(READ, 1, Fault::Throttle(1.0));
    let line = r"seq 1000000; printf '\377\0' >&2; kill -USR1 $$";
    let output = sandbox.exec(Command::shell(line)).await.unwrap();
    let whole: String = (1..=1_000_000).map(|number| format!("{number}\n")).collect();
    assert!(output.stdout_text() == whole);
    assert_eq!(output.stderr[..], *b"\xff\0");
    assert_eq!(output.outcome, Outcome::Signalled(Signal::USR1));

    mock.inject(READ, ALWAYS, Fault::CutAfter(0));
    let error = failure(sandbox.exec(Command::shell("sleep 600"))).await;
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_stalled_reply_ends_at_its_deadline() {
    let mock = ModalMock::start().await;
    let id = quiet_sandbox(&mock.client("").await).await.id().clone();
    let backend = mock.client("request_timeout=2s").await;
    let sandbox = backend.connect(&id).await.unwrap();
    for fault in [Fault::Stall, Fault::StallAfter(1)] {
        mock.inject(LIST, 1, fault);
        assert_eq!(
            failure(backend.list(Filter::all())).await.kind(),
            ErrorKind::Unreachable
        );
    }
    mock.inject(READ, 1, Fault::StallAfter(1));
    assert_eq!(run(&sandbox, "sleep 0.2; echo late").await, "late\n");
    mock.inject(START, ALWAYS, Fault::Stall);
    let error = failure(sandbox.exec(Command::shell("sleep 600"))).await;
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn an_empty_page_is_not_the_end_and_endless_pages_are() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    quiet_sandbox(&backend).await;
    // Field 2, `next_page_token`, is "0".
    let empty_page = Fault::Message(b"\x12\x010"[..].into());
    mock.inject(LIST, 1, empty_page.clone());
    assert_eq!(backend.list(Filter::all()).await.unwrap().len(), 1);
    mock.inject(LIST, ALWAYS, empty_page);
    assert_eq!(failure(backend.list(Filter::all())).await.kind(), ErrorKind::Protocol);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_malformed_reply_is_named() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let sandbox = quiet_sandbox(&backend).await;
    let garbage = Fault::Message(b"\xff\xff\xff"[..].into());
    for fault in [garbage.clone(), Fault::Body("<html>hello</html>")] {
        mock.inject(LIST, 1, fault);
        let error = failure(backend.list(Filter::all())).await;
        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
    }
    mock.inject(LIST, 1, Fault::GarbledDetails);
    assert_eq!(backend.list(Filter::all()).await.unwrap().len(), 1);
    mock.inject(CREATE, 1, Fault::Message([].as_slice().into()));
    assert_eq!(failure(backend.spawn(Spec::new())).await.kind(), ErrorKind::Protocol);
    mock.inject(LIST, 1, Fault::Refuse(GrpcCode::Unimplemented, "removed".into()));
    assert_eq!(
        failure(backend.list(Filter::all())).await.kind(),
        ErrorKind::Unsupported
    );
    mock.inject(READ, ALWAYS, garbage);
    let error = failure(sandbox.exec(Command::shell("true"))).await;
    assert_eq!(error.kind(), ErrorKind::Protocol);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn expired_tokens_are_renewed_and_no_error_shows_one() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let sandbox = quiet_sandbox(&backend).await;
    mock.expire_tokens();
    assert_eq!(run(&sandbox, "echo ok").await, "ok\n");

    let quoting_tokens = format!("{KEY} e30.e30.control-1 is unknown");
    mock.inject(LIST, ALWAYS, Fault::Refuse(GrpcCode::Unauthenticated, quoting_tokens));
    let quoting_token = "e30.e30.router-1 is unknown".into();
    mock.inject(START, ALWAYS, Fault::Refuse(GrpcCode::Unauthenticated, quoting_token));
    let stranger = mock
        .client_with("", &[("MODAL_TOKEN_SECRET", "as-wrong")])
        .await
        .unwrap();
    for error in [
        failure(backend.list(Filter::all())).await,
        failure(sandbox.exec(Command::shell("true"))).await,
        failure(stranger.list(Filter::all())).await,
    ] {
        assert_eq!(error.kind(), ErrorKind::Unauthorized, "{error}");
        let shown = format!("{error:?} {backend:?} {:?} {sandbox:?}", backend.details());
        assert!(shown.contains("[a token]"), "{shown}");
        for token in [KEY, "e30.", "as-wrong"] {
            assert!(!shown.contains(token), "{shown}");
        }
    }
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_sandbox_that_ends_during_a_command_is_gone() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let spec = Spec::new().detached().lifetime(Duration::from_secs(8));
    let expiring = backend.spawn(spec).await.unwrap();
    let error = failure(expiring.exec(Command::shell("sleep 600"))).await;
    assert_eq!(
        (error.kind(), error.end_cause()),
        (ErrorKind::Gone, Some(EndCause::Expired))
    );

    let preempted = quiet_sandbox(&backend).await;
    let process = preempted.start(Command::shell("sleep 600")).await.unwrap();
    let (error, ()) = tokio::join!(
        failure(process.wait()),
        mock.end_sandbox(preempted.id().local(), "preempted")
    );
    assert_eq!((error.kind(), error.end_cause()), (ErrorKind::Gone, None), "{error}");
    assert!(error.message().contains("preempted"), "{error}");
    assert_eq!(mock.fleet.empty().await, (0, 0));
}

#[tokio::test]
async fn a_network_change_that_cannot_be_recorded_is_undone() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("").await).await;
    let closed = mock.definition(sandbox.id().local()).outbound_policy;
    mock.inject("SandboxTagsSetV2", ALWAYS, unavailable());
    assert_eq!(
        failure(sandbox.set_network(Network::Public)).await.kind(),
        ErrorKind::Unreachable
    );
    assert_eq!(sandbox.info().await.unwrap().network, Network::None);
    assert_eq!(mock.definition(sandbox.id().local()).outbound_policy, closed);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_network_change_with_no_answer_is_undone_or_its_outcome_is_unknown() {
    let mock = ModalMock::start().await;
    let id = quiet_sandbox(&mock.client("").await).await.id().clone();
    let sandbox = mock.client("request_timeout=2s").await.connect(&id).await.unwrap();
    let closed = mock.definition(id.local()).outbound_policy;
    mock.inject("SandboxSetOutboundPolicyV2", ALWAYS, Fault::LoseReply);
    let error = failure(sandbox.set_network(Network::Public)).await;
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    assert_eq!(mock.definition(id.local()).outbound_policy, closed);
    mock.fleet.empty().await;
}

#[tokio::test]
async fn a_snapshot_whose_replies_are_lost_is_asked_for_again() {
    let mock = ModalMock::start().await;
    let backend = mock.client("").await;
    let sandbox = quiet_sandbox(&backend).await;
    // One call makes four attempts.
    mock.inject("TaskSnapshotFilesystem", 4, Fault::LoseReply);
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    backend.delete_snapshot(&snapshot.id).await.unwrap();
    assert_eq!(mock.fleet.empty().await, (1, 0));
}

#[tokio::test]
async fn a_snapshot_that_cannot_be_named_is_deleted() {
    let mock = ModalMock::start().await;
    let sandbox = quiet_sandbox(&mock.client("").await).await;
    mock.inject("ImagePublish", ALWAYS, unavailable());
    assert_eq!(
        failure(sandbox.snapshot(SnapshotKind::Files)).await.kind(),
        ErrorKind::Unreachable
    );
    assert_eq!(mock.fleet.empty().await, (1, 0));
}

#[tokio::test]
async fn a_sandbox_that_does_not_start_is_explained_and_ended() {
    let mock = ModalMock::start().await;
    // A state that is newer than sandkit, with one that sandkit knows as its fallback.
    let status = Some(SandboxStatus {
        state: 99,
        state_fallbacks: vec![State::Terminated.into()],
        termination_reason_str: "start_failed".into(),
        exit_code: Some(127),
        message: None,
    });
    let reply = SandboxGetStatusResponse { status }.encode_to_vec();
    mock.inject("SandboxGetStatus", 1, Fault::Message(reply.into()));
    let error = failure(mock.client("").await.spawn(Spec::new())).await;
    assert!(
        error.message().contains("`start_failed`, with exit code 127"),
        "{error}"
    );
    assert_eq!(mock.fleet.empty().await, (0, 0));
}
