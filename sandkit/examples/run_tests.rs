//! Runs a Python project's tests in a sandbox: `cargo run --example run_tests -- ./my-project`

use std::process::ExitCode;
use std::time::Duration;

use sandkit::{Command, Spec};

#[tokio::main]
async fn main() -> sandkit::Result<ExitCode> {
    let project = std::env::args().nth(1).unwrap_or_else(|| ".".into());
    let backend = sandkit::open("auto").await?;
    let sandbox = backend.spawn(Spec::image("host")).await?;
    sandbox.files().upload_dir(project, "project").await?;

    let command = Command::shell("python3 -m unittest")
        .cwd("project")
        .timeout(Duration::from_secs(300));
    let tests = sandbox.exec(command).await?;
    println!(
        "{}the tests {} after {:.1?}",
        tests.stderr_text(),
        tests.outcome,
        tests.duration
    );

    sandbox.teardown().await?;
    Ok(if tests.success() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
