//! A busy command holds up nobody, and really stops. The runtime here has one thread.

use std::time::Duration;

use crate::common::{run, spawn};
use sandkit_core::{Command, EndCause, Event, Outcome, Spec};

/// Some yield to the interpreter's other work, and some never do.
const BUSY: [&str; 9] = [
    "while :; do :; done",
    "while ((1)); do x=1; done",
    "for ((;;)); do [[ a ]]; done",
    "awk 'BEGIN { while (1) n++ }'",
    "yes >/dev/null",
    "while :; do :; done & wait",
    "sleep 600",
    "echo | sed ':a; ba'",
    "echo | xargs sh -c 'while ((1)); do x=1; done'",
];

/// Where the system can tell, waits until no interpreter's thread is left.
async fn expect_no_threads() {
    let running = || {
        let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        threads
            .filter_map(|thread| std::fs::read(thread.path().join("comm")).ok())
            .any(|name| name == b"sandkit-shell\n")
    };
    let gone = async {
        while running() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), gone)
        .await
        .expect("a command still runs");
}

/// One test, since it counts the process's threads.
#[tokio::test]
async fn a_timeout_a_dropped_call_and_a_teardown_each_stop_it() {
    for busy in BUSY {
        let sandbox = spawn(Spec::new()).await;
        let command = || Command::shell(format!("echo one; echo two >&2; touch started; {busy}"));
        let started = async || {
            while !sandbox.files().exists("started").await.unwrap() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            assert_eq!(run(&sandbox, "rm started; echo served").await, "served\n");
        };

        let timed = Command::shell(format!("echo one; echo two >&2; {busy}")).timeout(Duration::from_secs(1));
        let output = sandbox.exec(timed).await.unwrap();
        let seen = (output.outcome, &*output.stdout_text(), &*output.stderr_text());
        assert_eq!(seen, (Outcome::TimedOut, "one\n", "two\n"), "{busy}");
        expect_no_threads().await;

        tokio::select! {
            ended = sandbox.exec(command()) => panic!("`{busy}` ended by itself: {ended:?}"),
            () = started() => {}
        }
        expect_no_threads().await;

        let teardown = async {
            started().await;
            sandbox.teardown().await.unwrap();
        };
        let (cut, ()) = tokio::join!(sandbox.exec(command()), teardown);
        assert_eq!(cut.unwrap_err().end_cause(), Some(EndCause::TornDown));
        expect_no_threads().await;
    }

    // Each `:` shifts the order in which the interpreter and its two pipes take their turns.
    let sandbox = spawn(Spec::new()).await;
    for shift in 0..3 {
        let line = format!("{}echo one; echo two >&2; {}", ":; ".repeat(shift), BUSY[3]);
        let output = sandbox
            .exec(Command::shell(line).timeout(Duration::from_secs(1)))
            .await
            .unwrap();
        assert_eq!((&*output.stdout_text(), &*output.stderr_text()), ("one\n", "two\n"));
    }

    let (_, mut unread) = sandbox
        .stream(Command::new("yes").timeout(Duration::from_millis(500)))
        .await
        .unwrap();
    tokio::time::sleep(Duration::from_millis(100)).await;
    expect_no_threads().await;
    while let Event::Stdout(_) = unread.next().await.unwrap().unwrap() {}
    assert!(
        unread.offset() < 2 << 20,
        "{} bytes were kept for a reader that took none",
        unread.offset()
    );

    // A job outlives its command's timeout, and not its sandbox.
    let job = Command::shell("(sleep 1.5; touch late; sleep 600) &").timeout(Duration::from_secs(1));
    assert!(sandbox.exec(job).await.unwrap().success());
    run(&sandbox, "until [ -e late ]; do sleep 0.05; done").await;
    drop((sandbox, unread));
    expect_no_threads().await;
}
