//! Single calls on bubblewrap, beside the same work on the host with no sandbox.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use sandkit::Spec;
use sandkit_bench::{Comparisons, TRUE, exec_true, time_to_first_result, timed};

/// The least that runs `true` in the same namespaces.
const BARE_BWRAP: &str = "--unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev /usr/bin/true";

fn on_host(program: &str, args: &str) {
    assert!(
        std::process::Command::new(program)
            .args(args.split_whitespace())
            .env_clear()
            .output()
            .unwrap()
            .status
            .success()
    );
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let backend = runtime.block_on(sandkit::open("bubblewrap")).unwrap();
    let sandbox = runtime.block_on(backend.spawn(Spec::new())).unwrap();
    let (files, content, folder) = (sandbox.files(), [7; 1024], tempfile::tempdir().unwrap());
    let (file, scratch) = (folder.path().join("file"), folder.path().join("scratch"));
    std::fs::write(&file, content).unwrap();
    runtime.block_on(files.write("file", content)).unwrap();

    let mut comparisons = Comparisons::from_args();
    comparisons.compare("exec", || timed(|| runtime.block_on(exec_true(&sandbox))), || timed(|| on_host(TRUE, "")));
    comparisons.compare(
        "write",
        || timed(|| runtime.block_on(files.write("file", content)).unwrap()),
        || timed(|| std::fs::write(&scratch, content).and_then(|()| std::fs::rename(&scratch, &file)).unwrap()),
    );
    comparisons.compare(
        "read",
        || timed(|| assert_eq!(runtime.block_on(files.read("file")).unwrap(), content)),
        || timed(|| assert_eq!(std::fs::read(&file).unwrap(), content)),
    );
    let images = [("start", Some("host".to_owned())), ("start_image", std::env::var("SANDKIT_TEST_IMAGE").ok())];
    for (name, image) in images {
        let Some(image) = image else {
            println!("{name} is not measured: set SANDKIT_TEST_IMAGE to an image");
            continue;
        };
        let start = || runtime.block_on(time_to_first_result(&backend, &Spec::image(&image)));
        comparisons.compare(name, start, || timed(|| on_host("/usr/bin/bwrap", BARE_BWRAP)));
    }
    runtime.block_on(sandbox.teardown()).unwrap();
    comparisons.finish();
}
