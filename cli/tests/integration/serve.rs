//! `sandkit serve`, driven by E2B's official Python SDK. The tests are in `e2b_sdk`.

use crate::common::Machine;

fn check(version: &str, backend: &str) {
    let (machine, sdks) = (
        Machine::new(),
        std::env::var("SANDKIT_TEST_E2B_SDKS").expect("run scripts/test"),
    );
    let mut pytest = std::process::Command::new(format!("{sdks}/{version}/bin/python"));
    pytest.args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/e2b_sdk"]);
    pytest
        .env("SANDKIT", &machine.program)
        .env("SANDKIT_HOME", &machine.home)
        .env("SANDKIT_BACKEND", backend);
    let output = pytest.output().expect("the SDK's Python");
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn the_older_sdk_works_on_docker() {
    check("2.45.1", "docker");
}

#[test]
fn the_current_sdk_works_on_docker() {
    check("2.68.0", "docker");
}

#[test]
fn the_older_sdk_works_on_gvisor() {
    check("2.45.1", "gvisor?terminal=basic");
}

#[test]
fn the_current_sdk_works_on_gvisor() {
    check("2.68.0", "gvisor?terminal=basic");
}
