//! Named sessions, and their streams. The conformance suite has what holds on every backend.

use sandkit::{ByteSize, Command, ErrorKind, Event, Sandbox, Session, Shell, Spec};
use tokio::task::JoinSet;

async fn spawn(backend: &str) -> Sandbox {
    let backend = sandkit::open(backend).await.unwrap();
    backend.spawn(Spec::new()).await.unwrap()
}

async fn stdout(session: &Session, line: &str) -> String {
    let output = session.run(line).await.unwrap();
    assert!(output.success() && output.stderr.is_empty(), "{line}: {output:?}");
    output.stdout_text().into_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_open_and_call_at_once_lose_no_state() {
    let sandbox = spawn("bubblewrap").await;
    for (name, shell) in [("posix", Shell::default()), ("bash", Shell::bash())] {
        let mut opening = JoinSet::new();
        for _ in 0..4 {
            let client = sandkit::connect(sandbox.id()).await.unwrap();
            let shell = shell.clone();
            opening.spawn(async move { client.named_session_with(name, shell).await.unwrap() });
        }
        let sessions = opening.join_all().await;
        // A large state takes several writes, between which another call could read.
        stdout(&sessions[0], "cd /tmp; large=$(seq 3000); PATH=/nowhere").await;
        let mut calling = JoinSet::new();
        for (client, session) in sessions.into_iter().enumerate() {
            calling.spawn(async move {
                for round in 0..8 {
                    let line = format!("last={client}{round}; echo $PWD ${{#large}}");
                    assert_eq!(stdout(&session, &line).await, "/tmp 13892\n");
                }
            });
        }
        calling.join_all().await;
    }
    assert_eq!(sandbox.sessions().await.unwrap(), ["bash", "posix"]);
    let left_in_tmp = sandbox.files().list("/tmp").await.unwrap();
    let left_in_tmp: Vec<_> = left_in_tmp.iter().map(|entry| entry.path.to_string()).collect();
    assert_eq!(left_in_tmp, [".sandkit-sessions"]);
}

#[tokio::test]
async fn a_stream_that_changes_nothing_neither_blocks_nor_undoes_later_calls() {
    let sandbox = spawn("bubblewrap").await;
    for shell in [Shell::default(), Shell::bash()] {
        for options in [":", "set -aeu"] {
            let session = sandbox.session_with(shell.clone()).await.unwrap();
            stdout(&session, options).await;
            let server = Command::shell("echo ready; cat").open_stdin();
            let (process, mut events) = session.stream(server).await.unwrap();
            assert_eq!(events.next().await.unwrap().unwrap(), Event::Stdout("ready\n".into()));
            stdout(&session, "cd /tmp").await;
            process.close_stdin().await.unwrap();
            assert!(events.into_output(ByteSize::kib(1)).await.unwrap().success());
            assert_eq!(stdout(&session, "pwd; env | grep __sandkit || :").await, "/tmp\n");
        }
    }
}

#[tokio::test]
async fn a_named_session_keeps_options_and_hides_its_state() {
    for (backend, shell) in [
        ("bubblewrap", Shell::default()),
        ("bubblewrap", Shell::bash()),
        ("virtual", Shell::bash()),
    ] {
        let sandbox = spawn(backend).await;
        let session = sandbox.named_session_with("strict", shell).await.unwrap();
        stdout(&session, "set -euC; umask 002").await;
        assert_eq!(session.run("false; echo unreached").await.unwrap().stdout, b"");
        assert_eq!(stdout(&session, "kept=1; umask").await, "0002\n");
        assert_eq!(stdout(&session, "echo $kept; umask").await, "1\n0002\n");
        let state = sandbox.files().stat("/tmp/.sandkit-sessions/strict/state").await;
        assert_eq!(state.unwrap().mode, 0o600, "{backend}");
    }
}

#[tokio::test]
async fn a_named_session_survives_a_stop() {
    let backend = sandkit::open("bubblewrap").await.unwrap();
    let sandbox = backend.spawn(Spec::new().persistent()).await.unwrap();
    stdout(&sandbox.named_session("build").await.unwrap(), "kept=1").await;
    sandbox.stop().await.unwrap();
    let started = backend.start(sandbox.id()).await.unwrap();
    let kept = stdout(&started.named_session("build").await.unwrap(), "echo $kept").await;
    started.teardown().await.unwrap();
    assert_eq!(kept, "1\n");
}

#[tokio::test]
async fn bad_names_are_refused() {
    let sandbox = spawn("virtual").await;
    for name in ["", ".", "..", "a/b", "a b", "$(id)", "-a", "é", "a\n", &"a".repeat(64)] {
        let error = sandbox.named_session(name).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{name:?}");
    }
    assert_eq!(sandbox.sessions().await.unwrap(), [""; 0]);
}

#[tokio::test]
async fn a_stored_session_of_version_1_opens_and_a_newer_or_damaged_one_says_so() {
    let sandbox = spawn("bubblewrap").await;
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/session-v1");
    let folder = "/tmp/.sandkit-sessions/old";
    sandbox.files().upload_dir(fixture, folder).await.unwrap();
    let session = sandbox.named_session("old").await.unwrap();
    assert_eq!(stdout(&session, "echo $kept $PWD; kept=2").await, "1 /tmp\n");
    assert_eq!(stdout(&session, "echo $kept").await, "2\n");

    for (manifest, cause) in [(r#"{"version":2,"shell":{}}"#, "newer"), ("{", "damaged")] {
        let path = format!("{folder}/session.json");
        sandbox.files().write(path, manifest).await.unwrap();
        let error = sandbox.named_session("old").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(error.message().contains(cause), "{error}");
    }
}
