//! What is particular to `runsc`. Scripts around the real one inject its faults.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod common;

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use common::{open, stdout, test_image};
use sandkit_core::{
    Backend, ByteSize, Capability, Command, ErrorKind, Mount, Outcome, Sandbox, SnapshotKind, Spec, TerminalSize,
};

/// A backend whose `runsc` first runs `line`.
async fn wrapped(folder: &Path, line: &str) -> Backend {
    let (script, real) = (
        folder.join("runsc"),
        std::env::var("SANDKIT_TEST_RUNSC").unwrap_or("runsc".into()),
    );
    let path = std::env::var("PATH").unwrap();
    // By another process, or a thread that forks meanwhile would leave the file busy.
    let text = format!("#!/bin/sh\nPATH='{path}'\n{line}\nexec {real} \"$@\"");
    assert!(
        std::process::Command::new("sh")
            .args(["-c", r#"echo "$1" >"$0""#])
            .arg(&script)
            .arg(text)
            .status()
            .unwrap()
            .success()
    );
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).unwrap();
    open(&format!("program={}", script.display())).await.unwrap()
}

/// Memory is saved only as root. For anyone else, it must be refused.
fn saves_memory(sandbox: &Sandbox) -> bool {
    let can = sandbox.capabilities().supports(Capability::MemorySnapshot);
    assert_eq!(can, rustix::process::getuid().is_root());
    can
}

#[tokio::test]
async fn a_failed_save_or_restore_keeps_the_files_and_says_what_is_lost() {
    for (failing, named, keeps_processes) in [
        ("checkpoint", "goes on", true),
        ("restore", "lost its processes", false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let backend = wrapped(
            folder.path(),
            &format!("case \"$*\" in *' {failing} '*) echo injected >&2; exit 1; esac"),
        )
        .await;
        let sandbox = backend.spawn(Spec::image(test_image())).await.unwrap();
        if saves_memory(&sandbox) {
            stdout(&sandbox, "echo kept >file; sleep 600 &").await;
            let error = sandbox.snapshot(SnapshotKind::Memory).await.unwrap_err();
            assert!(
                error.message().contains("injected") && error.message().contains(named),
                "{error}"
            );
            let seen = stdout(&sandbox, "cat file; pgrep -c sleep; true").await;
            assert_eq!(seen, format!("kept\n{}\n", u8::from(keeps_processes)));
            assert!(
                backend
                    .snapshots()
                    .await
                    .unwrap()
                    .iter()
                    .all(|snapshot| snapshot.source.id != *sandbox.id())
            );
        }
        sandbox.teardown().await.unwrap();
    }
}

#[tokio::test]
async fn what_saved_processes_cannot_take_is_refused() {
    let (backend, folder) = (open("").await.unwrap(), tempfile::tempdir().unwrap());
    let source = backend.spawn(Spec::image(test_image())).await.unwrap();
    if !saves_memory(&source) {
        return;
    }
    let id = source.snapshot(SnapshotKind::Memory).await.unwrap().id;
    let other = wrapped(
        folder.path(),
        r#"[ "$1" != --version ] || exec echo runsc version 20230101"#,
    )
    .await;
    let saved = || Spec::snapshot(id.clone());
    for (backend, spec, named) in [
        (&backend, saved().memory(ByteSize::gib(1)), "`memory`"),
        (
            &backend,
            saved().mount(Mount::read_only(folder.path(), "/data")),
            "mounts",
        ),
        (&other, saved(), "20230101"),
    ] {
        let error = backend.spawn(spec.clone()).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains(named),
            "{error}"
        );
        backend
            .spawn(spec.files_only())
            .await
            .unwrap()
            .teardown()
            .await
            .unwrap();
    }
    backend.delete_snapshot(&id).await.unwrap();
}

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
