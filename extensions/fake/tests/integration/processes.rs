//! Commands that run in the background or stream their output.

use sandkit_core::{ByteSize, Command, ErrorKind, Event, Outcome, Ready, Signal, SnapshotKind};
use sandkit_fake::Reply;
use tokio::time::{Instant, sleep};

use crate::{kind, seconds, spawn};

#[tokio::test(start_paused = true)]
async fn output_streams_when_it_is_due_and_can_be_read_again() {
    let (fake, sandbox) = spawn().await;
    fake.on("x", Reply::success().stdout("one").delay(seconds(5)).stderr("two"));
    let started = Instant::now();
    let (process, mut events) = sandbox.stream(Command::new("x")).await.unwrap();
    for (expected, time) in [(Event::Stdout("one".into()), 0), (Event::Stderr("two".into()), 5)] {
        assert_eq!(events.next().await.unwrap().unwrap(), expected);
        assert_eq!(started.elapsed(), seconds(time));
    }
    let again = process.output_from(4).into_output(ByteSize::kib(1)).await.unwrap();
    assert_eq!((&*again.stdout_text(), &*again.stderr_text()), ("", "wo"));
}

#[tokio::test(start_paused = true)]
async fn a_server_becomes_ready_and_ends_at_a_signal() {
    let (fake, sandbox) = spawn().await;
    let reply = Reply::hang()
        .delay(seconds(3))
        .listen(80, "HTTP/1.1 204 No Content\r\n\r\n");
    fake.on("serve", reply);
    let server = sandbox.start(Command::new("serve")).await.unwrap();
    assert_eq!(kind(sandbox.dial(80).await), Some(ErrorKind::PortClosed));
    server.wait_ready(Ready::http(80, "/", 204)).await.unwrap();
    assert_eq!(sandbox.processes().await.unwrap()[0].exit, None);

    let (exit, signalled) = tokio::join!(server.wait(), server.signal(Signal::TERM));
    signalled.unwrap();
    assert_eq!(exit.unwrap().outcome, Outcome::Signalled(Signal::TERM));
    assert_eq!(kind(sandbox.dial(80).await), Some(ErrorKind::PortClosed));
    server.kill().await.unwrap();
    let listed = sandbox.processes().await.unwrap().remove(0);
    assert_eq!(listed.exit.unwrap().outcome, Outcome::Signalled(Signal::TERM));
}

#[tokio::test]
async fn written_input_is_seen() {
    let (fake, sandbox) = spawn().await;
    fake.on("wc", Reply::success().read_stdin().stdout("2"));
    let process = sandbox.start(Command::new("wc").open_stdin()).await.unwrap();
    process.write("a").await.unwrap();
    process.write("b").await.unwrap();
    process.close_stdin().await.unwrap();
    assert!(process.wait().await.unwrap().outcome.success());
    assert_eq!(kind(process.write("c").await), Some(ErrorKind::StdinClosed));
    assert_eq!(fake.commands()[0].stdin, b"ab");
}

#[tokio::test(start_paused = true)]
async fn a_pause_or_a_stop_signal_freezes_a_command() {
    let (fake, sandbox) = spawn().await;
    fake.on("job", Reply::success().delay(seconds(10)));
    let job = sandbox.start(Command::new("job")).await.unwrap();
    sandbox.pause().await.unwrap();
    assert_eq!(kind(sandbox.files().list(".").await), Some(ErrorKind::Paused));
    assert_eq!(kind(sandbox.exec(Command::new("job")).await), Some(ErrorKind::Paused));
    sleep(seconds(100)).await;
    sandbox.resume().await.unwrap();
    job.signal(Signal::STOP).await.unwrap();
    sleep(seconds(50)).await;
    job.signal(Signal::CONT).await.unwrap();
    assert_eq!(job.wait().await.unwrap().duration, seconds(160));
}

#[tokio::test(start_paused = true)]
async fn only_a_memory_snapshot_continues_a_command() {
    let (fake, sandbox) = spawn().await;
    fake.on("job", Reply::success().delay(seconds(10)).write_file("done", ""));
    sandbox.start(Command::new("job")).await.unwrap();
    let mut clones = Vec::new();
    for kind in [SnapshotKind::Memory, SnapshotKind::Files] {
        let options = sandkit_core::Fork::new().kind(kind);
        clones.extend(sandbox.fork_with(1, options).await.unwrap().sandboxes);
    }
    sleep(seconds(10)).await;
    assert!(clones[0].files().exists("done").await.unwrap());
    assert!(!clones[1].files().exists("done").await.unwrap());
}
