//! A backend with only spawn, exec and teardown, so that every other call takes the core's default.

use std::sync::Arc;

use sandkit::driver::*;
use sandkit::{Backend, Capability, Isolation, Result, SandboxInfo};

/// Hides all else that bubblewrap can do.
struct Minimal<T>(T);

#[async_trait]
impl BackendDriver for Minimal<Arc<dyn BackendDriver>> {
    fn describe(&self) -> Description {
        let capabilities = [
            Capability::NativePrograms,
            Capability::Stdin,
            Capability::User,
            Capability::Mounts,
        ];
        Description::new("minimal", Isolation::SharedKernel, capabilities.into_iter().collect())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let opened = self.0.spawn(request).await?;
        Ok(Opened::new(Arc::new(Minimal(opened.driver)), opened.info))
    }
}

#[async_trait]
impl SandboxDriver for Minimal<Arc<dyn SandboxDriver>> {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.0.exec(request).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        self.0.teardown(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.0.info(request).await
    }
}

pub(crate) async fn open() -> Result<Backend> {
    let bubblewrap = sandkit::open("bubblewrap").await?;
    Ok(Backend::new(Arc::new(Minimal(bubblewrap.driver()))))
}
