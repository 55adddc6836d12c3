use sandkit_core::{Backend, Command, Output, Registry, Sandbox, Spec};

pub(crate) async fn open() -> Backend {
    let mut registry = Registry::new();
    registry.register(sandkit_virtual::Virtual::new()).unwrap();
    registry.open("virtual").await.unwrap()
}

pub(crate) async fn spawn(spec: Spec) -> Sandbox {
    open().await.spawn(spec).await.unwrap()
}

pub(crate) async fn shell(sandbox: &Sandbox, line: &str) -> Output {
    sandbox.exec(Command::shell(line)).await.unwrap()
}

/// The stdout of a line that must succeed and say nothing on stderr.
pub(crate) async fn run(sandbox: &Sandbox, line: &str) -> String {
    let output = shell(sandbox, line).await;
    assert!(output.success() && output.stderr.is_empty(), "`{line}`: {output:?}");
    output.stdout_text().into_owned()
}
