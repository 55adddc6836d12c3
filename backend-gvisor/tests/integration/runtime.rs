//! What is particular to `runsc`.

use crate::common::{open, stdout, test_image};
use sandkit_core::{ByteSize, Capability, Command, ErrorKind, Outcome, Spec, TerminalSize};

#[tokio::test]
async fn a_workload_cannot_end_the_agent_with_a_signal() {
    let sandbox = open("").await.unwrap().spawn(Spec::image(test_image())).await.unwrap();
    for signal in ["KILL", "STOP", "TERM"] {
        sandbox
            .exec(Command::shell(format!("kill -{signal} 1; kill -{signal} -1")))
            .await
            .unwrap();
    }
    assert_eq!(stdout(&sandbox, "echo ok").await, "ok\n");
}

#[tokio::test]
async fn a_basic_terminal_takes_input_and_has_its_size() {
    let sandbox = open("terminal=basic")
        .await
        .unwrap()
        .spawn(Spec::image(test_image()))
        .await
        .unwrap();
    let command = Command::shell("read name; [ -t 0 ] && echo $name $(stty size)").terminal(TerminalSize::new(100, 30));
    let output = sandbox.exec(command.stdin("ann\n")).await.unwrap();
    assert_eq!(
        (output.outcome, &*output.stdout_text()),
        (Outcome::Exited(0), "ann\r\nann 30 100\r\n")
    );
}

#[tokio::test]
async fn bad_settings_are_named() {
    for (settings, kind, named) in [
        ("platform=nope", ErrorKind::InvalidInput, "nope"),
        ("terminal=nope", ErrorKind::InvalidInput, "nope"),
        ("program=/no/runsc", ErrorKind::Unavailable, "/no/runsc"),
        ("program=/bin/true", ErrorKind::Unavailable, "version of runsc"),
    ] {
        let error = open(settings).await.unwrap_err();
        assert!(
            error.kind() == kind && error.message().contains(named) && error.fix().is_some(),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_pause_holds_every_thread_of_any_user_and_leaves_no_tracer() {
    const TICKERS: &str = "
import os, threading, time
def tick(name):
    last, gap = time.time(), 0
    open(name, 'w')
    while not os.path.exists('enough'):
        os.system('true')
        last, gap = time.time(), max(gap, time.time() - last)
    os.write(1, b'%d' % (gap >= 2))
for name in 'abc':
    threading.Thread(target=tick, args=name).start()
";
    let sandbox = open("").await.unwrap().spawn(Spec::image(test_image())).await.unwrap();
    let user = if sandbox.capabilities().supports(Capability::SeveralUsers) {
        "nobody"
    } else {
        "root"
    };
    let tickers = sandbox
        .start(Command::new("python3").args(["-c", TICKERS]).cwd("/tmp").user(user))
        .await
        .unwrap();
    stdout(&sandbox, "cd /tmp; until [ -e a -a -e b -a -e c ]; do sleep 0.05; done").await;
    sandbox.pause().await.unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    sandbox.resume().await.unwrap();
    stdout(
        &sandbox,
        "sleep 1; ! grep -s 'TracerPid:.[1-9]' /proc/*/task/*/status | grep . && touch /tmp/enough",
    )
    .await;
    assert_eq!(
        tickers
            .output()
            .into_output(ByteSize::kib(1))
            .await
            .unwrap()
            .stdout_text(),
        "111"
    );
    sandbox.teardown().await.unwrap();
}

#[tokio::test]
async fn memory_is_saved_only_as_root() {
    let saves_memory = open("")
        .await
        .unwrap()
        .capabilities()
        .supports(Capability::MemorySnapshot);
    assert_eq!(saves_memory, rustix::process::getuid().is_root());
}
