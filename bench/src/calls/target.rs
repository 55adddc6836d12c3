//! The operations that the suite `calls` times, and their implementation through sandkit.

use std::path::Path;
use std::time::Duration;

use sandkit_core::driver::async_trait;
use sandkit_core::{Backend, Command, Error, ErrorKind, Result, Sandbox, Spec};

use crate::workload::{SHELL, count_output, exec_successfully, time_to_first_result};

/// One running sandbox, driven by sandkit or by a baseline. File names are relative to its work folder.
#[async_trait]
pub(super) trait Target: Send + Sync {
    /// Runs a program that must succeed, and returns its stdout.
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>>;

    /// Runs a shell line that must succeed.
    async fn run_line(&self, line: &str) -> Result<()> {
        self.exec(&[SHELL, "-c", line]).await.map(drop)
    }

    /// Runs a shell line, and counts the bytes on its stdout.
    async fn count_output(&self, line: &str) -> Result<u64>;

    async fn write(&self, name: &str, content: &[u8]) -> Result<()>;

    async fn read(&self, name: &str) -> Result<Vec<u8>>;

    async fn list(&self) -> Result<Vec<String>> {
        let stdout = self.exec(&["/bin/ls"]).await?;
        Ok(String::from_utf8_lossy(&stdout).lines().map(String::from).collect())
    }

    /// Copies a host folder to the folder `tree` in the sandbox.
    async fn upload(&self, _: &Path) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this baseline has no upload"))
    }

    /// Times a start: from the request for another sandbox to the result of its first command.
    async fn time_start(&self) -> Result<Duration>;

    async fn close(&self) -> Result<()>;
}

pub(super) struct SandkitTarget {
    pub(super) backend: Backend,
    spec: Spec,
    pub(super) sandbox: Sandbox,
}

impl SandkitTarget {
    pub(super) async fn start(backend: &Backend, spec: &Spec) -> Result<Self> {
        Ok(Self {
            sandbox: backend.spawn(spec.clone()).await?,
            backend: backend.clone(),
            spec: spec.clone(),
        })
    }
}

#[async_trait]
impl Target for SandkitTarget {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        let command = Command::new(argv[0]).args(&argv[1..]);
        Ok(exec_successfully(&self.sandbox, command).await?.stdout)
    }

    /// Uses the spec's shell, as a session does.
    async fn run_line(&self, line: &str) -> Result<()> {
        exec_successfully(&self.sandbox, Command::shell(line)).await.map(drop)
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        count_output(&self.sandbox, line).await
    }

    async fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        self.sandbox.files().write(name, content).await
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.sandbox.files().read(name).await
    }

    async fn list(&self) -> Result<Vec<String>> {
        let entries = self.sandbox.files().list(".").await?;
        Ok(entries
            .iter()
            .filter_map(|entry| Some(entry.path.file_name()?.to_string()))
            .collect())
    }

    async fn upload(&self, tree: &Path) -> Result<()> {
        self.sandbox.files().upload_dir(tree, "tree").await.map(drop)
    }

    async fn time_start(&self) -> Result<Duration> {
        let (sandbox, elapsed) = time_to_first_result(self.backend.spawn(self.spec.clone())).await?;
        sandbox.teardown().await.map(|()| elapsed)
    }

    async fn close(&self) -> Result<()> {
        self.sandbox.teardown().await
    }
}
