//! A files snapshot on an image of ten times the bytes and files, beside the same on the image itself.
//!
//! `SANDKIT_TEST_IMAGE` names a tar of a root file system. This needs 50 times its size in free disk.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::path::Path;
use std::time::Duration;

use sandkit::{Backend, Command, Sandbox, SnapshotKind, Spec};
use sandkit_bench::{Comparisons, timed};
use tokio::runtime::Runtime;

/// 1,000 small files, 10 MB in one, an edit of the image's and a deletion.
const CHANGES: &str = "for n in $(seq 1000); do echo $n >$n; done; head -c 10000000 /dev/urandom >large
    echo >>/etc/passwd; rm /usr/bin/tac";
const MAKE_TENFOLD: &str = r#"mkdir root; tar xf "$1" -C root --exclude=./dev/*; tar cf tenfold.tar -C root .
    for n in $(seq 9); do tar rf tenfold.tar -C root --transform "s,^\.,./copy$n,S" .; done; rm -rf root"#;
const UNLOAD: &str = r#"docker rmi $(docker images -q --filter "label=sandkit.source=$1")"#;

fn shell(folder: &Path, line: &str, argument: &Path) {
    let status = std::process::Command::new("sh").args(["-ec", line, "sh"]).arg(argument).current_dir(folder).status();
    assert!(status.unwrap().success(), "{line}");
}

async fn changed(backend: &Backend, image: &Path) -> Sandbox {
    let sandbox = backend.spawn(Spec::image(image.to_str().unwrap())).await.unwrap();
    assert!(sandbox.exec(Command::shell(CHANGES)).await.unwrap().success());
    sandbox
}

fn time_snapshot(runtime: &Runtime, backend: &Backend, sandbox: &Sandbox) -> Duration {
    let mut snapshot = None;
    let taken = timed(|| snapshot = Some(runtime.block_on(sandbox.snapshot(SnapshotKind::Files)).unwrap()));
    runtime.block_on(backend.delete_snapshot(&snapshot.unwrap().id)).unwrap();
    taken
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let image = std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE to a tar of a root file system");
    let (image, folder) = (std::fs::canonicalize(image).unwrap(), tempfile::tempdir().unwrap());
    shell(folder.path(), MAKE_TENFOLD, &image);
    let tenfold = folder.path().join("tenfold.tar");

    let mut comparisons = Comparisons::from_args();
    for name in ["bubblewrap", "docker", "gvisor"] {
        let backend = runtime.block_on(sandkit::open(&format!("{name}?home={}", folder.path().display()))).unwrap();
        let [large, small] = [&tenfold, &image].map(|image| runtime.block_on(changed(&backend, image)));
        let time = |sandbox| time_snapshot(&runtime, &backend, sandbox);
        comparisons.compare(&format!("tenfold_{name}"), || time(&large), || time(&small));
        [large, small].iter().for_each(|sandbox| runtime.block_on(sandbox.teardown()).unwrap());
    }
    shell(folder.path(), UNLOAD, &tenfold);
    comparisons.finish();
}
