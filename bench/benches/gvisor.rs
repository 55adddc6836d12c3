//! Single calls on gVisor, beside `runsc`'s own commands on the same platform.
//!
//! `SANDKIT_TEST_IMAGE` names a tar of a root file system, and `SANDKIT_TEST_RUNSC` another `runsc`.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::process::{Command, Stdio};

use sandkit::{SnapshotKind, Spec};
use sandkit_bench::{Comparisons, TRUE, exec_true, time_to_first_result, timed};

struct Baseline {
    program: String,
    platform: String,
    bundle: tempfile::TempDir,
}

impl Baseline {
    fn runsc(&self, args: &[&str]) {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.bundle).arg("--root").arg(self.bundle.path().join("state"));
        command.args(["--platform", &self.platform, "--network=none", "--ignore-cgroups", "--overlay2=none"]);
        assert!(
            command
                .args(args)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status()
                .unwrap()
                .success()
        );
    }

    fn configure(&self, argv: &[&str]) {
        let config = format!(
            r#"{{"ociVersion": "1.0.2", "root": {{"path": "root"}}, "process": {{"cwd": "/", "args": {argv:?}}}}}"#
        );
        std::fs::write(self.bundle.path().join("config.json"), config).unwrap();
    }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let image = std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE to a tar of a root file system");
    let chosen = std::env::var("SANDKIT_TEST_RUNSC").ok();
    let name = chosen.as_ref().map_or("gvisor".into(), |program| format!("gvisor?program={program}"));
    let (backend, spec) = (runtime.block_on(sandkit::open(&name)).unwrap(), Spec::image(&image));
    let sandbox = runtime.block_on(backend.spawn(spec.clone())).unwrap();
    let (program, platform) = (chosen.unwrap_or("runsc".into()), backend.details()["platform"].clone());
    let baseline = Baseline { program, platform, bundle: tempfile::tempdir().unwrap() };
    tar::Archive::new(std::fs::File::open(&image).unwrap()).unpack(baseline.bundle.path().join("root")).unwrap();

    let mut comparisons = Comparisons::from_args();
    baseline.configure(&["/usr/bin/sleep", "600"]);
    baseline.runsc(&["run", "--detach", "resident"]);
    comparisons.compare(
        "exec",
        || timed(|| runtime.block_on(exec_true(&sandbox))),
        || timed(|| baseline.runsc(&["exec", "resident", TRUE])),
    );
    baseline.runsc(&["delete", "--force", "resident"]);

    baseline.configure(&[TRUE]);
    let run = || timed(|| baseline.runsc(&["run", "once"]));
    comparisons.compare("start", || runtime.block_on(time_to_first_result(&backend, &spec)), run);

    let snapshot = runtime.block_on(sandbox.snapshot(SnapshotKind::Memory)).expect("to run as root").id;
    let restore = || runtime.block_on(time_to_first_result(&backend, &Spec::snapshot(snapshot.clone())));
    comparisons.compare("restore_memory", restore, run);
    runtime.block_on(backend.delete_snapshot(&snapshot)).unwrap();
    runtime.block_on(sandbox.teardown()).unwrap();
    comparisons.finish();
}
