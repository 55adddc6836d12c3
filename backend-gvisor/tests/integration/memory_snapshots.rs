//! Saving memory, which needs root. Scripts around the real `runsc` inject faults.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use sandkit_core::{Backend, ByteSize, ErrorKind, Mount, SnapshotKind, Spec};

use crate::common::{open, stdout, test_image};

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
        sandbox.teardown().await.unwrap();
    }
}

#[tokio::test]
async fn what_saved_processes_cannot_take_is_refused() {
    let (backend, folder) = (open("").await.unwrap(), tempfile::tempdir().unwrap());
    let source = backend.spawn(Spec::image(test_image())).await.unwrap();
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
