//! Shared by the tests.

use sandkit_core::{Backend, Command, Registry, Result, Sandbox};

/// `SANDKIT_TEST_RUNSC` names another `runsc` than the installed one.
pub(crate) async fn open(settings: &str) -> Result<Backend> {
    let chosen = std::env::var("SANDKIT_TEST_RUNSC")
        .ok()
        .filter(|_| !settings.contains("program="));
    let mut registry = Registry::new();
    registry.register(sandkit_gvisor::Gvisor::new())?;
    registry
        .open(&format!(
            "gvisor?{settings}{}",
            chosen.map(|path| format!("&program={path}")).unwrap_or_default()
        ))
        .await
}

pub(crate) fn test_image() -> String {
    std::env::var("SANDKIT_TEST_IMAGE").expect("SANDKIT_TEST_IMAGE is not set: run scripts/test")
}

pub(crate) async fn stdout(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.exec(Command::shell(line)).await.expect("the call to work");
    assert!(output.success(), "{line}: {output:?}");
    output.stdout_text().into_owned()
}
