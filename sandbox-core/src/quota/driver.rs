//! The wrappers around a backend's and a sandbox's drivers that enforce a quota.

use std::sync::{Arc, Mutex};

use sandkit_support::lock;

use super::Quota;
use super::ledger::{Ledger, Reservation};
use crate::candidates::SharedDriver;
use crate::driver::scan::{FindRequest, ScanItem, ScanRequest};
use crate::driver::{
    BackendDriver, ConnectRequest, Description, Done, ExecRequest, Execution, InfoRequest, Listing, Opened,
    SandboxDriver, SpawnRequest, StartRequest, TeardownRequest, async_trait,
};
use crate::{Backend, Bytes, Capability, Result, SandboxInfo};

impl Backend {
    /// Returns this backend with every spawn, restore and fork counted against `quota`.
    #[must_use]
    pub fn with_quota(&self, quota: &Quota) -> Self {
        let quota = quota.clone();
        self.wrapped(move |inner| {
            if inner.describe().capabilities.supports(Capability::Labels) {
                quota.ledger.add_backend(&inner);
            }
            Arc::new(QuotaBackend {
                inner,
                quota: quota.clone(),
            })
        })
    }
}

/// Makes each spawn wait until the quota has room.
struct QuotaBackend {
    inner: SharedDriver,
    quota: Quota,
}

impl QuotaBackend {
    fn wrap_sandbox(&self, opened: Opened, reservation: Option<Reservation>) -> Opened {
        let driver = QuotaSandbox {
            inner: opened.driver,
            ledger: Arc::clone(&self.quota.ledger),
            reservation: Mutex::new(reservation),
        };
        Opened::new(Arc::new(driver), opened.info)
    }
}
#[async_trait]
impl BackendDriver for QuotaBackend {
    fn describe(&self) -> Description {
        self.inner.describe()
    }

    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.inner)
    }

    async fn spawn(&self, mut request: SpawnRequest) -> Result<Opened> {
        let capabilities = self.describe().capabilities;
        let has_labels = capabilities.supports(Capability::Labels);
        if request.spec.is_detached() {
            capabilities.require(Capability::Labels, "a quota on a detached sandbox")?;
        }
        let reservation = self.quota.admit(request.spec.get_limits()).await?;
        if has_labels {
            request.spec = request.spec.label(self.quota.label_key(), &reservation.id);
        }
        let opened = self.inner.spawn(request).await?;
        // Without labels the backend cannot list the sandbox, so the reservation must last as long as the sandbox.
        let reservation = if has_labels { None } else { Some(reservation) };
        Ok(self.wrap_sandbox(opened, reservation))
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        Ok(self.wrap_sandbox(self.inner.connect(request).await?, None))
    }

    /// A stopped sandbox is still listed, and so has kept its room.
    async fn start(&self, request: StartRequest) -> Result<Opened> {
        Ok(self.wrap_sandbox(self.inner.start(request).await?, None))
    }
}

/// Frees the sandbox's room in the quota at the teardown.
struct QuotaSandbox {
    inner: Arc<dyn SandboxDriver>,
    ledger: Arc<Ledger>,
    reservation: Mutex<Option<Reservation>>,
}

#[async_trait]
impl SandboxDriver for QuotaSandbox {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.inner)
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.inner.exec(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.inner.info(request).await
    }

    async fn scan(&self, request: ScanRequest) -> Result<Listing<ScanItem>> {
        self.inner.scan(request).await
    }

    async fn find(&self, request: FindRequest) -> Result<Listing<Bytes>> {
        self.inner.find(request).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        let done = self.inner.teardown(request).await?;
        lock(&self.reservation).take();
        self.ledger.changed.notify_waiters();
        Ok(done)
    }
}
