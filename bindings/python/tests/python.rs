//! Runs the Python tests in this folder, and checks the stubs against the native module.

mod installed;

use installed::{Installed, run};

fn install() -> Installed {
    let prefix = std::env::var_os("SANDKIT_TEST_PYTHON").expect("SANDKIT_TEST_PYTHON, which scripts/test sets");
    Installed::new(prefix.into())
}

/// As root, the tests get a network of their own, so that a harness can download nothing.
fn pytest(backend: &str, files: &[&str]) {
    let installed = install();
    let mut command;
    if rustix::process::getuid().is_root() {
        command = installed.command("unshare");
        command.args(["--net", "sh", "-ec", r#"ip link set lo up; exec pytest "$@""#, "sh"]);
    } else {
        command = installed.command("pytest");
    }
    run(command
        .env("SANDKIT_BACKEND", backend)
        .args(["--quiet", "--basetemp"])
        .arg(installed.path().join("t"))
        .args(files.iter().map(|file| format!("tests/test_{file}.py"))));
}

#[test]
fn the_stubs_match_the_module() {
    let installed = install();
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/pyproject.toml");
    run(installed
        .command("stubtest")
        .args(["--mypy-config-file", config, "sandkit._native"])
        .current_dir(installed.path()));
}

#[test]
fn the_api_works() {
    pytest(
        "bubblewrap",
        &[
            "commands",
            "files",
            "network",
            "state",
            "interpreter",
            "builds",
            "package",
            "manual",
        ],
    );
}

#[test]
fn nothing_leaks_or_hangs() {
    pytest("bubblewrap", &["lifetime"]);
}

#[test]
fn inspects_self_check_passes_on_bubblewrap() {
    pytest("bubblewrap", &["inspect_self_check"]);
}

#[test]
fn inspects_self_check_passes_on_docker() {
    pytest("docker", &["inspect_self_check"]);
}

#[test]
fn inspects_self_check_passes_on_gvisor() {
    pytest("gvisor", &["inspect_self_check"]);
}

#[test]
fn inspect_runs_evals() {
    pytest("bubblewrap", &["inspect"]);
}

#[test]
fn harbor_runs_trials() {
    pytest("bubblewrap", &["harbor"]);
}
