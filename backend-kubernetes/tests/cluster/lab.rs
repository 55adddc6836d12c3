//! Runs the tests in `scripts/kube-lab`, so that they never reach another cluster.

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};

/// Outside the lab, offers one test that runs this program again inside the lab, so that one cluster serves every
/// test. Inside the lab, returns `None`.
pub(crate) fn run_outside_lab() -> Option<ExitCode> {
    if std::env::var_os("SANDKIT_LAB_ADMIN").is_some() {
        return None;
    }
    let all_tests = Trial::test("kubernetes_cluster", || {
        let status = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/kube-lab"))
            .arg(std::env::current_exe()?)
            // The tests mostly wait for the kubelet.
            .arg("--test-threads=6")
            .args(std::env::var_os("SANDKIT_TEST_CHECKS"))
            .status()?;
        if status.success() {
            Ok(())
        } else {
            Err(format!("the lab ended with {status}").into())
        }
    });
    Some(libtest_mimic::run(&Arguments::from_args(), vec![all_tests]).exit_code())
}
