//! Shared by the tests.

use sandkit_bubblewrap::Bubblewrap;
use sandkit_core::{Backend, Command, Registry, Result, Sandbox};

pub(crate) async fn open(settings: &str) -> Result<Backend> {
    let mut registry = Registry::new();
    registry.register(Bubblewrap::new())?;
    registry.open(&format!("bubblewrap?{settings}")).await
}

pub(crate) fn provided(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run scripts/test"))
}

pub(crate) async fn stdout(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.exec(Command::shell(line)).await.expect("the call to work");
    assert!(output.success(), "{line}: {output:?}");
    output.stdout_text().into_owned()
}
