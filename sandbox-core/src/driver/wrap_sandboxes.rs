//! Puts a wrapper around the driver of each sandbox that a backend opens.

use std::sync::Arc;

use super::{
    BackendDriver, ConnectRequest, Description, Opened, SandboxDriver, SpawnRequest, StartRequest, async_trait,
};
use crate::candidates::SharedDriver;
use crate::{Backend, Result, SandboxInfo};

impl Backend {
    /// Returns this backend with `wrapper` around the driver of every sandbox that comes from it: by a spawn, a fork, a
    /// restore, a connect or a start. For rules on commands and files, [`with_middleware`](Self::with_middleware) is
    /// shorter.
    ///
    /// ```
    /// # use sandkit_core::{Backend, driver::SandboxDriver};
    /// # use std::sync::Arc;
    /// # fn metered(inner: Arc<dyn SandboxDriver>, name: &str) -> Arc<dyn SandboxDriver> { inner }
    /// # fn example(backend: Backend) {
    /// let backend = backend.wrap_sandboxes(|driver, info| metered(driver, info.id.as_str()));
    /// # }
    /// ```
    #[must_use]
    pub fn wrap_sandboxes(
        &self,
        wrapper: impl Fn(Arc<dyn SandboxDriver>, &SandboxInfo) -> Arc<dyn SandboxDriver> + Send + Sync + 'static,
    ) -> Self {
        self.wrap_opened(move |_, opened| wrapper(opened.driver, &opened.info))
    }

    /// Like [`wrap_sandboxes`](Self::wrap_sandboxes), and also gives `wrapper` the driver of the sandbox's backend.
    pub(crate) fn wrap_opened(
        &self,
        wrapper: impl Fn(&SharedDriver, Opened) -> Arc<dyn SandboxDriver> + Send + Sync + 'static,
    ) -> Self {
        let wrapper = Arc::new(wrapper);
        self.wrapped(move |inner| {
            let wrapper = Arc::clone(&wrapper);
            Arc::new(WrappingBackend { inner, wrapper })
        })
    }
}

struct WrappingBackend<F> {
    inner: SharedDriver,
    wrapper: Arc<F>,
}

impl<F: Fn(&SharedDriver, Opened) -> Arc<dyn SandboxDriver>> WrappingBackend<F> {
    fn wrap(&self, opened: Opened) -> Opened {
        let info = opened.info.clone();
        Opened::new((self.wrapper)(&self.inner, opened), info)
    }
}

#[async_trait]
impl<F> BackendDriver for WrappingBackend<F>
where
    F: Fn(&SharedDriver, Opened) -> Arc<dyn SandboxDriver> + Send + Sync + 'static,
{
    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.inner)
    }

    fn describe(&self) -> Description {
        self.inner.describe()
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        Ok(self.wrap(self.inner.spawn(request).await?))
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        Ok(self.wrap(self.inner.connect(request).await?))
    }

    async fn start(&self, request: StartRequest) -> Result<Opened> {
        Ok(self.wrap(self.inner.start(request).await?))
    }
}
