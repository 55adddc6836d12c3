//! Shared by the tests.

use sandkit_core::{Backend, Registry, Result};

pub(crate) async fn open(settings: &str) -> Result<Backend> {
    let mut registry = Registry::new();
    registry.register(sandkit_docker::Docker::new())?;
    registry.open(&format!("docker?{settings}")).await
}

pub(crate) fn test_image() -> String {
    std::env::var("SANDKIT_TEST_IMAGE").expect("SANDKIT_TEST_IMAGE is not set: run scripts/test")
}

/// What the docker CLI prints. It sees the engine independently of the code under test.
pub(crate) fn docker(words: &str) -> String {
    let output = std::process::Command::new("docker")
        .args(words.split_whitespace())
        .output()
        .expect("the docker CLI");
    assert!(output.status.success(), "docker {words}: {output:?}");
    String::from_utf8_lossy(output.stdout.trim_ascii()).into_owned()
}
