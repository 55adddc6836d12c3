//! `sandkit serve`, driven by E2B's official Python SDK. The tests are in `e2b_sdk`.

use crate::common::{Machine, provided};

/// What both versions of the SDK can do.
const BASICS: &[&str] = &["tests/e2b_sdk", "--ignore=tests/e2b_sdk/applications"];
const INTERPRETER: &str = "tests/e2b_sdk/applications/test_interpreter.py";
const TEMPLATES: &str = "tests/e2b_sdk/applications/test_templates.py";
const OPERATOR: &str = "tests/e2b_sdk/applications/test_operator.py";

fn check(version: &str, backend: &str, tests: &[&str]) {
    let machine = Machine::new();
    let sdks = provided("SANDKIT_TEST_E2B_SDKS");
    let mut pytest = std::process::Command::new(format!("{sdks}/{version}/bin/python"));
    pytest
        .args(["-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"])
        .args(tests);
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
    check("2.45.1", "docker", BASICS);
}

#[test]
fn the_current_sdk_works_on_docker() {
    check("2.68.0", "docker", BASICS);
}

#[test]
fn the_older_sdk_works_on_gvisor() {
    check("2.45.1", "gvisor?terminal=basic", BASICS);
}

#[test]
fn the_current_sdk_works_on_gvisor() {
    check("2.68.0", "gvisor?terminal=basic", BASICS);
}

#[test]
fn the_code_interpreters_sdk_works_on_bubblewrap() {
    check("2.68.0", "bubblewrap", &[INTERPRETER]);
}

#[test]
fn the_code_interpreters_sdk_works_on_docker() {
    check(
        "2.68.0",
        "docker",
        &[INTERPRETER, "-k", "analysis or hang_up or killed"],
    );
}

#[test]
fn the_code_interpreters_sdk_works_on_gvisor() {
    check(
        "2.68.0",
        "gvisor",
        &[INTERPRETER, "-k", "analysis or hang_up or killed"],
    );
}

#[test]
fn the_sdk_builds_templates() {
    check("2.68.0", "bubblewrap", &[TEMPLATES]);
}

#[test]
fn both_sdks_build_a_dockerfile_on_docker() {
    for version in ["2.45.1", "2.68.0"] {
        check(version, "docker", &[TEMPLATES, "-k", "dockerfile"]);
    }
}

#[test]
fn the_operators_options_work() {
    check("2.68.0", "bubblewrap", &[OPERATOR]);
}
