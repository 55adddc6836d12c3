//! A sandbox's driver. It handles what E2B does natively, and leaves all else to the supervised driver.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sandkit_core::driver::{
    Done, ExecRequest, Execution, ExtendRequest, Extended, InfoRequest, Listing, Location, NetworkRequest,
    PauseRequest, ReadRequest, ResumeRequest, SandboxDriver, SnapshotRequest, StatRequest, TeardownRequest,
    async_trait,
};
use sandkit_core::internal::{ScanItem, ScanRequest};
use sandkit_core::{ErrorKind, FileKind, Result, SandboxInfo, SnapshotInfo, Streamed};
use sandkit_remote::lease::Lease;
use sandkit_remote::snapshots::SnapshotCatalog;
use sandkit_remote::supervised::SupervisedDriver;

use crate::envd::Envd;
use crate::handle::SandboxHandle;
use crate::snapshots::take_snapshot;

/// A download that has had no response for this long may be blocked on a pipe or a device.
const SLOW_DOWNLOAD: Duration = Duration::from_secs(1);

pub(crate) struct E2bSandbox {
    handle: Arc<SandboxHandle>,
    envd: Arc<Envd>,
    pub(crate) supervised: SupervisedDriver,
    catalog: Arc<SnapshotCatalog>,
    /// Only the owner has a lease. Dropping the lease deletes the sandbox.
    pub(crate) lease: Option<Lease>,
}

impl E2bSandbox {
    pub(crate) fn new(handle: Arc<SandboxHandle>, catalog: Arc<SnapshotCatalog>) -> Self {
        let envd = Envd::new(Arc::clone(&handle));
        Self {
            handle,
            supervised: envd.supervised(),
            envd,
            catalog,
            lease: None,
        }
    }

    /// Reads a file with envd's download, which is the fastest way. `None` if the download could behave differently
    /// from sandkit's `read`.
    ///
    /// envd always reads as root, and treats a pipe or a device as a regular file.
    async fn try_download(&self, file: &Location) -> Result<Option<Streamed<Bytes>>> {
        let default_user = self.handle.initial_info().user;
        let user = file.user.as_ref().unwrap_or(&default_user);
        let path = match file.path.to_str() {
            Some(path) if matches!(user.as_str(), "root" | "0") && looks_like_regular_file(path) => path,
            _ => return Ok(None),
        };
        let is_special_file = async {
            tokio::time::sleep(SLOW_DOWNLOAD).await;
            let metadata = self.supervised.stat(StatRequest::new(file.clone())).await;
            metadata.is_ok_and(|metadata| metadata.kind != FileKind::File)
        };
        let download = tokio::select! {
            download = self.envd.download(path) => download,
            true = is_special_file => return Ok(None),
        };
        match download {
            // envd's errors about a path are vague. The supervised driver's `read` gives the exact error.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::NotFound | ErrorKind::Other
                ) =>
            {
                Ok(None)
            }
            download => download,
        }
    }
}

fn looks_like_regular_file(path: &str) -> bool {
    let is_virtual = ["/dev/", "/proc/", "/sys/"]
        .iter()
        .any(|prefix| path.starts_with(prefix));
    !is_virtual && !path.contains("..") && !path.ends_with(['/', '.'])
}

#[async_trait]
impl SandboxDriver for E2bSandbox {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&self.supervised)
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.supervised.exec(request).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        self.supervised.teardown(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.supervised.info(request).await
    }

    async fn scan(&self, request: ScanRequest) -> Result<Listing<ScanItem>> {
        self.supervised.scan(request).await
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        let is_owner = self.lease.is_some();
        let owner_lease = if is_owner { self.handle.descriptor.lease } else { None };
        self.handle
            .extend(request.remaining, owner_lease)
            .await
            .map(Extended::new)
    }

    async fn pause(&self, _: PauseRequest) -> Result<Done> {
        self.handle.pause().await?;
        Ok(Done::new())
    }

    async fn resume(&self, _: ResumeRequest) -> Result<Done> {
        self.handle.resume().await?;
        Ok(Done::new())
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.handle.set_network(&request.network).await?;
        Ok(Done::new())
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        take_snapshot(&self.catalog, &self.handle, request).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        match self.try_download(&request.at).await? {
            Some(content) => Ok(Listing::new(content)),
            None => self.supervised.read(request).await,
        }
    }
}
