//! Starting commands, their stdin and terminals, and how they end.

use std::time::Duration;

use sandkit_core::driver::{Control, SandboxDriver, Stdin, WatchRequest};
use sandkit_core::{ErrorKind, NotStarted, Outcome, ProcessId, Signal, TerminalSize};

use crate::bubblewrap::has_other_users;
use crate::sandbox::{TestSandbox, at, binary_data, collect, command, read_until, shell};

const KILLED: Outcome = Outcome::Signalled(Signal::KILL);
/// Leaves a child, and an orphan in a session of its own that holds no output open.
const FORKS_SLEEPERS: &str = "sleep 600 & (setsid sleep 600 >/dev/null 2>&1 &); echo forked; sleep 600";

#[tokio::test]
async fn an_exit_code_and_a_signal_are_told_apart() {
    let sandbox = TestSandbox::new().await;
    let output = sandbox.exec(shell("echo out; echo err >&2; exit 143")).await;
    assert_eq!(output.stdout, b"out\n");
    assert_eq!(output.stderr, b"err\n");
    assert_eq!(output.outcome, Some(Outcome::Exited(143)));
    // The supervisor ignores SIGTERM, and the command must not inherit that.
    let output = sandbox.exec(shell("kill -TERM $$")).await;
    assert_eq!(output.outcome, Some(Outcome::Signalled(Signal::TERM)));
}

#[tokio::test]
async fn a_command_that_cannot_start_says_why() {
    let sandbox = TestSandbox::new().await;
    sandbox.sh("echo true >/plain; echo true >/text; chmod +x /text").await;
    let mut in_missing_folder = command(&["true"]);
    in_missing_folder.cwd = "/missing".into();
    let mut as_missing_user = command(&["true"]);
    as_missing_user.user = Some("missing".into());
    for (request, reason) in [
        (command(&["missing"]), NotStarted::NoSuchProgram),
        (command(&[""]), NotStarted::NoSuchProgram),
        (command(&["/plain"]), NotStarted::NotExecutable),
        (command(&["/text"]), NotStarted::NotExecutable),
        (in_missing_folder, NotStarted::NoSuchCwd),
        (as_missing_user, NotStarted::NoSuchUser),
    ] {
        assert_eq!(sandbox.exec(request).await.outcome, Some(Outcome::NotStarted(reason)));
    }
}

#[tokio::test]
async fn a_command_gets_its_variables_and_none_of_the_supervisors() {
    let sandbox = TestSandbox::new().await;
    let mut request = command(&["env"]);
    request.env.insert("USER".into(), "a b=c".into());
    assert_eq!(
        sandbox.exec(request).await.text(),
        "HOME=/root\nPATH=/usr/bin\nUSER=a b=c\n"
    );
}

#[tokio::test]
async fn a_user_is_resolved_from_the_sandboxs_tables() {
    let sandbox = TestSandbox::new().await;
    // Without other ids, the user is a second name for root, and its groups cannot be set.
    let (id, groups) = if has_other_users() { (7, "7 8") } else { (0, "0") };
    let tables = format!("echo ann:x:{id}:{id}::/home/ann:/bin/sh >/etc/passwd; echo staff:x:8:bob,ann >/etc/group");
    sandbox.sh(&tables).await;
    let mut request = shell("echo $(id -u) $HOME $(id -G) >/dev/stdout");
    request.user = Some("ann".into());
    let output = sandbox.exec(request).await;
    let expected = format!("{id} /home/ann {groups}");
    assert!(output.text().starts_with(&expected), "{}", output.text());
}

#[tokio::test]
async fn a_timeout_kills_the_whole_tree() {
    let sandbox = TestSandbox::new().await;
    let mut request = shell(FORKS_SLEEPERS);
    request.timeout = Some(Duration::from_secs(2));
    let output = sandbox.exec(request).await;
    assert_eq!(output.text(), "forked\n");
    assert_eq!(output.outcome, Some(Outcome::TimedOut));
    assert_eq!(sandbox.sleeper_count().await, 0);
}

#[tokio::test]
async fn a_kill_is_answered_once_the_whole_tree_has_gone() {
    let sandbox = TestSandbox::new().await;
    let mut started = sandbox.start(shell(FORKS_SLEEPERS)).await;
    read_until(&mut started.events, "forked\n").await;
    while sandbox.sleeper_count().await < 3 {}
    sandbox.control(&started.id, Control::Kill).await.unwrap();
    assert_eq!(sandbox.sleeper_count().await, 0);
    assert_eq!(collect(started.events).await.outcome, Some(KILLED));
}

#[tokio::test]
async fn dropping_the_output_kills_the_command() {
    let sandbox = TestSandbox::new().await;
    let execution = sandbox.driver.exec(command(&["sleep", "600"])).await.unwrap();
    drop(execution.events);
    assert_eq!(sandbox.wait(&execution.id).await.unwrap(), KILLED);
}

#[tokio::test]
async fn a_background_child_outlives_the_command_without_delaying_its_exit() {
    let sandbox = TestSandbox::new().await;
    let output = sandbox
        .exec(shell("(until [ -e /go ]; do sleep 0.01; done; echo; touch /done) &"))
        .await;
    assert_eq!(output.outcome, Some(Outcome::Exited(0)));
    sandbox.sh("touch /go").await;
    sandbox.until("[ -e /done ]").await;
}

#[tokio::test]
async fn a_command_that_kills_or_stops_its_parent_is_still_reported() {
    let sandbox = TestSandbox::new().await;
    let output = sandbox.exec(shell("kill -STOP $PPID; exit 4")).await;
    assert_eq!(output.outcome, Some(Outcome::Exited(4)));
    let output = sandbox.exec(shell("kill -KILL $PPID; sleep 600")).await;
    assert_eq!(output.outcome, Some(KILLED));
    assert_eq!(sandbox.sleeper_count().await, 0);
}

#[tokio::test]
async fn a_signal_reaches_the_process_group() {
    let sandbox = TestSandbox::new().await;
    let line = "trap 'echo caught' USR1; sh -c 'echo ready; exec sleep 600'; echo $?";
    let mut started = sandbox.start(shell(line)).await;
    read_until(&mut started.events, "ready\n").await;
    sandbox
        .control(&started.id, Control::Signal(Signal::USR1))
        .await
        .unwrap();
    assert_eq!(collect(started.events).await.text(), "caught\n138\n");
}

#[tokio::test]
async fn stdin_is_empty_or_data_or_open() {
    let sandbox = TestSandbox::new().await;
    assert_eq!(sandbox.exec(command(&["wc", "-c"])).await.text(), "0\n");

    let mut request = command(&["cat"]);
    request.stdin = Stdin::Data(binary_data(2000).into());
    assert_eq!(sandbox.exec(request).await.stdout, binary_data(2000));

    let mut request = command(&["cat"]);
    request.stdin = Stdin::Open;
    let mut started = sandbox.start(request).await;
    sandbox
        .control(&started.id, Control::Write("one".into()))
        .await
        .unwrap();
    read_until(&mut started.events, "one").await;
    sandbox.control(&started.id, Control::CloseStdin).await.unwrap();
    assert_eq!(collect(started.events).await.outcome, Some(Outcome::Exited(0)));
    let late = sandbox.control(&started.id, Control::Write("two".into())).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::StdinClosed);
}

#[tokio::test]
async fn a_command_may_leave_its_stdin_unread() {
    let sandbox = TestSandbox::new().await;
    let mut request = shell("exec <&-; sleep 0.05; echo done");
    request.stdin = Stdin::Data(binary_data(300_000).into());
    assert_eq!(sandbox.exec(request).await.text(), "done\n");
}

#[tokio::test]
async fn a_terminal_has_a_size_and_takes_keys() {
    let sandbox = TestSandbox::new().await;
    let mut request = shell("echo $TERM; stty size; read line; stty size >&2; exec cat");
    request.terminal = Some(TerminalSize::new(100, 30));
    request.stdin = Stdin::Open;
    let mut started = sandbox.start(request).await;
    read_until(&mut started.events, "xterm-256color\r\n30 100\r\n").await;
    let resize = Control::Resize(TerminalSize::new(50, 20));
    sandbox.control(&started.id, resize).await.unwrap();
    sandbox.control(&started.id, Control::Write("\n".into())).await.unwrap();
    read_until(&mut started.events, "20 50\r\n").await;
    let ctrl_c = Control::Write("\x03".into());
    sandbox.control(&started.id, ctrl_c).await.unwrap();
    assert_eq!(
        collect(started.events).await.outcome,
        Some(Outcome::Signalled(Signal::INT))
    );
}

#[tokio::test]
async fn a_terminal_with_no_stdin_gives_every_reader_an_end_of_file() {
    let sandbox = TestSandbox::new().await;
    let mut request = shell("cat; cat; echo done");
    request.terminal = Some(TerminalSize::default());
    assert_eq!(sandbox.exec(request).await.text(), "done\r\n");
}

#[tokio::test]
async fn a_request_that_does_not_fit_its_command_is_refused() {
    let sandbox = TestSandbox::new().await;
    let started = sandbox.start(command(&["sleep", "600"])).await;
    let resized = sandbox
        .control(&started.id, Control::Resize(TerminalSize::default()))
        .await;
    assert_eq!(resized.unwrap_err().kind(), ErrorKind::InvalidInput);
    let waited = sandbox.wait(&ProcessId::new("abc")).await;
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn the_list_has_background_commands_and_no_hidden_or_finished_exec() {
    let sandbox = TestSandbox::new().await;
    let ended = sandbox.start(shell("exit 2")).await;
    collect(ended.events).await;
    sandbox.exec(command(&["true"])).await;
    let running = sandbox.start(command(&["sleep", "600", &"0".repeat(2000)])).await;
    let request = WatchRequest::new(at("/tmp"));
    let _hidden = sandbox.driver.watch(request).await.unwrap();

    let [first, second] = sandbox.processes().await.try_into().unwrap();
    assert_eq!((first.id, first.command.as_str()), (ended.id, "sh -c exit 2"));
    assert_eq!(first.exit.unwrap().outcome, Outcome::Exited(2));
    assert_eq!((second.id, second.pid, second.exit), (running.id, running.pid, None));
    assert_eq!(second.command.len(), 1024);
}

#[tokio::test]
async fn the_oldest_state_files_are_forgotten() {
    let sandbox = TestSandbox::new().await;
    sandbox
        .sh("cd /var/lib/sandkit/commands; for n in $(seq 10 79); do : >$n.tied; done; touch -d @1 *; : >1.started")
        .await;
    let execution = sandbox.driver.exec(command(&["true"])).await.unwrap();
    collect(execution.events).await;
    sandbox.until("[ $(ls /var/lib/sandkit/commands | wc -l) = 33 ]").await;
    sandbox
        .sh("cd /var/lib/sandkit/commands; ls 1.started 49.tied 79.tied")
        .await;
    assert_eq!(sandbox.wait(&execution.id).await.unwrap(), Outcome::Exited(0));
}
