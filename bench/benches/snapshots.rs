//! A files snapshot on an image of ten times the bytes and files, beside the same on the image itself.
//! Also a start from a memory snapshot, beside a fresh one.
//!
//! `SANDKIT_TEST_IMAGE` names a tar of a root file system. This needs 50 times its size in free disk.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

mod common;

use std::path::Path;
use std::time::{Duration, Instant};

use common::Comparisons;
use sandkit::{Backend, Capability, Command, Sandbox, SnapshotKind, Spec};
use tokio::runtime::Runtime;

/// Adds 1,000 small files and one of 10 MB, edits one of the image's files and deletes another.
const CHANGES: &str = "for n in $(seq 1000); do echo $n >$n; done; head -c 10000000 /dev/urandom >large
    echo >>/etc/passwd; rm /usr/bin/tac";
const MAKE_TENFOLD_IMAGE: &str = r#"mkdir root; tar xf "$1" -C root --exclude=./dev/*; tar cf tenfold.tar -C root .
    for n in $(seq 9); do tar rf tenfold.tar -C root --transform "s,^\.,./copy$n,S" .; done; rm -rf root"#;
const REMOVE_DOCKER_IMAGE: &str = r#"docker rmi $(docker images -q --filter "label=sandkit.source=$1")"#;

fn shell(folder: &Path, line: &str, argument: &Path) {
    let status = std::process::Command::new("sh")
        .args(["-ec", line, "sh"])
        .arg(argument)
        .current_dir(folder)
        .status();
    assert!(status.unwrap().success(), "{line}");
}

async fn spawn_with_changes(backend: &Backend, image: &Path) -> Sandbox {
    let sandbox = backend.spawn(Spec::image(image.to_str().unwrap())).await.unwrap();
    assert!(sandbox.exec(Command::shell(CHANGES)).await.unwrap().success());
    sandbox
}

fn time_snapshot(runtime: &Runtime, backend: &Backend, sandbox: &Sandbox) -> Duration {
    let started = Instant::now();
    let snapshot = runtime.block_on(sandbox.snapshot(SnapshotKind::Files)).unwrap();
    let elapsed = started.elapsed();
    runtime.block_on(backend.delete_snapshot(&snapshot.id)).unwrap();
    elapsed
}

/// From asking for a sandbox to the result of its first command.
async fn time_start(backend: &Backend, spec: Spec) -> Duration {
    let started = Instant::now();
    let sandbox = backend.spawn(spec).await.unwrap();
    assert!(sandbox.exec(Command::new("/bin/true")).await.unwrap().success());
    let elapsed = started.elapsed();
    sandbox.teardown().await.unwrap();
    elapsed
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let image = std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE to a tar of a root file system");
    let image = std::fs::canonicalize(image).unwrap();
    let folder = tempfile::tempdir().unwrap();
    shell(folder.path(), MAKE_TENFOLD_IMAGE, &image);
    let tenfold = folder.path().join("tenfold.tar");

    let mut comparisons = Comparisons::from_args();
    for name in ["bubblewrap", "docker", "gvisor"] {
        let backend = runtime
            .block_on(sandkit::open(&format!("{name}?home={}", folder.path().display())))
            .unwrap();
        let [large, small] = [&tenfold, &image].map(|image| runtime.block_on(spawn_with_changes(&backend, image)));
        let time = |sandbox| time_snapshot(&runtime, &backend, sandbox);
        comparisons.compare(&format!("tenfold_{name}"), || time(&large), || time(&small));
        if backend.capabilities().supports(Capability::MemorySnapshot) {
            let snapshot = runtime.block_on(small.snapshot(SnapshotKind::Memory)).unwrap().id;
            let start = |spec| runtime.block_on(time_start(&backend, spec));
            let restore = Spec::snapshot(snapshot);
            let fresh = Spec::image(image.to_str().unwrap());
            comparisons.compare(
                &format!("restore_{name}"),
                || start(restore.clone()),
                || start(fresh.clone()),
            );
        }
        for sandbox in [large, small] {
            runtime.block_on(sandbox.teardown()).unwrap();
        }
    }
    shell(folder.path(), REMOVE_DOCKER_IMAGE, &tenfold);
    comparisons.finish();
}
