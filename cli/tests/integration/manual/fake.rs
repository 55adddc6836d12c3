//! The example of docs/guide/testing-your-code.md.

#![allow(unreachable_pub, reason = "the example is a whole library")]

use sandkit::{Backend, Command, Result, Spec};

/// Runs `code` under pytest, and tries a failed installation once more.
pub async fn passes(backend: &Backend, code: &str) -> Result<bool> {
    let sandbox = backend.spawn(Spec::image("python:3.13").allow("pypi.org")).await?;
    sandbox.files().write("test_it.py", code).await?;
    let install = Command::shell("pip install pytest");
    if !sandbox.exec(install.clone()).await?.success() {
        sandbox.exec(install).await?.check()?;
    }
    let output = sandbox.exec(Command::new("pytest").arg("-q")).await?;
    sandbox.teardown().await?;
    Ok(output.success())
}

#[cfg(test)]
mod tests {
    use sandkit::ErrorKind;
    use sandkit::fake::{Fake, Fault, Operation, Reply};

    use super::*;

    #[tokio::test]
    async fn a_failed_installation_is_tried_again() -> Result<()> {
        let fake = Fake::new();
        fake.on_sequence("pip install *", [Reply::exit(1).stderr("timed out"), Reply::success()]);
        fake.on("pytest*", Reply::success().stdout("1 passed"));

        assert!(passes(&fake.backend(), "def test_it(): pass").await?);
        assert_eq!(fake.lines(), ["pip install pytest", "pip install pytest", "pytest -q"]);
        assert_eq!(fake.specs()[0].get_image(), Some("python:3.13"));
        Ok(())
    }

    // With paused time, the default timeout of 10 minutes passes at once.
    #[tokio::test(start_paused = true)]
    async fn a_test_that_hangs_does_not_pass() -> Result<()> {
        let fake = Fake::new();
        fake.on("pytest*", Reply::hang()).on("pip *", Reply::success());

        assert!(!passes(&fake.backend(), "while True: pass").await?);
        Ok(())
    }

    #[tokio::test]
    async fn an_error_leaves_no_sandbox() {
        let fake = Fake::new();
        fake.inject(Fault::once(Operation::Write, ErrorKind::StorageFull));

        let error = passes(&fake.backend(), "").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        assert!(fake.alive().is_empty());
    }
}
