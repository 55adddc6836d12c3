//! A detached sandbox or a snapshot from the first release keeps working with today's client.
//!
//! The bytes here were recorded from that release's scripts. They never change: a failure means that the scripts have
//! stopped understanding them.

use sandkit_core::driver::{AttachRequest, Control, SandboxDriver};
use sandkit_core::{Outcome, ProcessId, Signal, TerminalSize};
use sandkit_remote::supervised::PrepareOptions;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::sandbox::{TestSandbox, patiently, read_until};
use crate::transport::Service;

/// Each path under `/var/lib/sandkit`, with its content.
const STATE_FILES: [(&str, &[u8]); 5] = [
    ("note", br#"{"version":1}"#),
    ("origin", b""),
    (
        "commands/a1.started",
        b"i\0\0\0h\0\0\0\x017\0\0\0\x101798890148.22168\0\0\0.sh -c echo out; sleep .1; echo err >&2; exit 3\
          \0\0\0\x0fexited 3 104955\0\0\0\x018\0\0\0\x010o\0\0\0\x04out\ne\0\0\0\x04err\n",
    ),
    (
        "commands/a3.tied",
        b"i\0\0\0C\0\0\0\x0216\0\0\0\x101798890148.47775\0\0\0\techo tied\
          \0\0\0\x0eexited 0 11290\0\0\0\x015\0\0\0\x010o\0\0\0\x05tied\n",
    ),
    (
        "commands/a4.live",
        b"i\0\0\0G\0\0\0\x0219\0\0\0\x101798890148.50013\0\0\0\x1bsh -c echo ready; sleep 600\
          \0\0\0\0\0\0\0\x010\0\0\0\x010",
    ),
];

const DONE: &[u8] = b"r\0\0\0\0";
/// The requests that the supervisor of the command `a4` got, in order, each with its answer.
const CONVERSATION: [(&[u8], &[u8]); 5] = [
    (b"q\0\0\0\x0c\0\0\0\x08describe", DONE),
    (b"q\0\0\0\x17\0\0\0\x06resize\0\0\0\x03100\0\0\0\x0230", DONE),
    (b"q\0\0\0\x10\0\0\0\x06signal\0\0\0\x0218", DONE),
    (b"q\0\0\0\x08\0\0\0\x04kill", DONE),
    (
        b"q\0\0\0\x19\0\0\0\x06attach\0\0\0\x012\0\0\0\x010\0\0\0\x013",
        b"p\0\0\0\x0219o\0\0\0\x05ady\r\nw\0\0\0\0",
    ),
];

/// Plays that supervisor at its address. It prints each request, and gives the answers that are its arguments, in hex.
const REPLAYER: &str = r#"
    my $listener = IO::Socket::UNIX->new(Local => "\0sandkit-a4", Listen => 1) or die $!;
    syswrite STDOUT, "ready\n";
    for my $answer (@ARGV) {
        my $client = $listener->accept;
        sysread $client, my $request, 1000;
        syswrite STDOUT, unpack('H*', $request) . "\n";
        syswrite $client, pack 'H*', $answer;
    }
"#;

async fn sandbox_of_the_first_release(service: Service) -> TestSandbox {
    let sandbox = TestSandbox::unprepared(service).await;
    sandbox.sh("mkdir -p /var/lib/sandkit/commands").await;
    for (path, content) in STATE_FILES {
        sandbox
            .sh_with_stdin(&format!("cat >/var/lib/sandkit/{path}"), content)
            .await;
    }
    sandbox
}

#[tokio::test]
async fn its_state_files_are_read() {
    let sandbox = sandbox_of_the_first_release(Service::default()).await;
    assert_eq!(sandbox.driver.read_descriptor().await.unwrap(), r#"{"version":1}"#);

    let [listed] = sandbox.processes().await.try_into().unwrap();
    assert_eq!(listed.command, "sh -c echo out; sleep .1; echo err >&2; exit 3");
    assert_eq!(listed.pid, Some(7));
    assert_eq!(listed.exit.unwrap().duration.as_micros(), 104_955);
    let output = sandbox.attach(&listed.id, 1).await.unwrap();
    assert_eq!(output.stdout, b"ut\n");
    assert_eq!(output.stderr, b"err\n");
    assert_eq!(output.outcome, Some(Outcome::Exited(3)));

    assert_eq!(sandbox.attach(&ProcessId::new("a3"), 0).await.unwrap().text(), "tied\n");
    let without_supervisor = sandbox.wait(&ProcessId::new("a4")).await.unwrap();
    assert_eq!(without_supervisor, Outcome::Signalled(Signal::KILL));
}

#[tokio::test]
async fn its_origin_is_kept() {
    let sandbox = sandbox_of_the_first_release(Service::default()).await;
    sandbox.sh("touch -d @1000 /var/lib/sandkit/origin").await;
    sandbox.driver.prepare(PrepareOptions::default()).await.unwrap();
    let state = sandbox.sh("cd /var/lib/sandkit; ls; stat -c %Y origin").await;
    assert_eq!(state, "commands\nnote\norigin\n1000\n");
}

#[tokio::test]
async fn its_running_supervisor_gets_the_requests_that_it_knows() {
    let mut service = Service::default();
    service.limits.output_window = 3;
    let sandbox = sandbox_of_the_first_release(service).await;
    let answers = CONVERSATION.map(|(_, answer)| hex::encode(answer));
    let mut argv = vec!["perl", "-MIO::Socket::UNIX", "-e", REPLAYER];
    argv.extend(answers.iter().map(String::as_str));
    let replayer = sandbox.transport.spawn_directly(&argv).await;
    let mut printed = BufReader::new(replayer.stdout).lines();
    assert_eq!(printed.next_line().await.unwrap().unwrap(), "ready");

    let [_, running] = sandbox.processes().await.try_into().unwrap();
    assert_eq!((running.pid, running.exit), (Some(19), None));
    for action in [
        Control::Resize(TerminalSize::new(100, 30)),
        Control::Signal(Signal::CONT),
        Control::Kill,
    ] {
        sandbox.control(&running.id, action).await.unwrap();
    }
    let mut attached = sandbox.driver.attach(AttachRequest::new(running.id, 2)).await.unwrap();
    assert_eq!(read_until(&mut attached.events, "\n").await, "ady\r\n");

    for (request, _) in CONVERSATION {
        assert_eq!(
            patiently(printed.next_line()).await.unwrap(),
            Some(hex::encode(request))
        );
    }
}
