//! What sandkit and each baseline must do.

use std::path::Path;
use std::time::Duration;

use sandkit_core::driver::async_trait;
use sandkit_core::{Backend, Command, Error, ErrorKind, Result, Sandbox, Spec};

use crate::workload::{count_output, first_result, succeed};

/// One live sandbox, whose names are relative to a work folder.
#[async_trait]
pub(super) trait Side: Send + Sync {
    /// The stdout of a program that must succeed.
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>>;

    async fn count_output(&self, line: &str) -> Result<u64>;

    async fn write(&self, name: &str, content: &[u8]) -> Result<()>;

    async fn read(&self, name: &str) -> Result<Vec<u8>>;

    async fn list(&self) -> Result<Vec<String>> {
        Ok(String::from_utf8_lossy(&self.exec(&["/bin/ls"]).await?)
            .lines()
            .map(String::from)
            .collect())
    }

    /// Copies a host's folder to `tree`.
    async fn upload(&self, _: &Path) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this baseline has no upload"))
    }

    /// From asking for another sandbox to the result of its first command.
    async fn time_start(&self) -> Result<Duration>;

    async fn close(&self) -> Result<()>;
}

pub(super) struct Ours {
    pub(super) backend: Backend,
    spec: Spec,
    pub(super) sandbox: Sandbox,
}

impl Ours {
    pub(super) async fn start(backend: &Backend, spec: &Spec) -> Result<Self> {
        Ok(Self {
            sandbox: backend.spawn(spec.clone()).await?,
            backend: backend.clone(),
            spec: spec.clone(),
        })
    }
}

#[async_trait]
impl Side for Ours {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        Ok(succeed(&self.sandbox, Command::new(argv[0]).args(&argv[1..]))
            .await?
            .stdout)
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
        let (sandbox, taken) = first_result(self.backend.spawn(self.spec.clone())).await?;
        sandbox.teardown().await.map(|()| taken)
    }

    async fn close(&self) -> Result<()> {
        self.sandbox.teardown().await
    }
}
