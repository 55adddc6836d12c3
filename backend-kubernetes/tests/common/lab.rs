//! Puts a test in `scripts/kube-lab`, so that it never reaches another cluster.

use std::process::{Command, ExitCode};

/// Outside the lab, runs this program again inside it, and gives its exit code.
pub(crate) fn enter_lab(threads: usize) -> Option<ExitCode> {
    if std::env::var_os("SANDKIT_LAB_ADMIN").is_some() || std::env::args().any(|word| word == "--list") {
        return None;
    }
    if let Ok(why) = std::env::var("SANDKIT_TEST_NO_KUBERNETES") {
        eprintln!("Kubernetes was NOT tested: {why}");
        return Some(ExitCode::SUCCESS);
    }
    let mut lab = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/kube-lab"));
    lab.arg(std::env::current_exe().unwrap())
        .args(std::env::args_os().skip(1));
    // The checks mostly wait for the kubelet.
    if !std::env::args().any(|word| word.starts_with("--test-threads")) {
        lab.arg(format!("--test-threads={threads}"));
    }
    Some(if lab.status().unwrap().success() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
