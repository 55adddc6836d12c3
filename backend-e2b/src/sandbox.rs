//! A sandbox's driver: what E2B does itself, over what the supervisor does.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sandkit_core::driver::{
    Done, ExecRequest, Execution, ExtendRequest, Extended, InfoRequest, Listing, NetworkRequest, Opened, PauseRequest,
    ReadRequest, ResumeRequest, SandboxDriver, SnapshotRequest, StatRequest, TeardownRequest, async_trait,
};
use sandkit_core::{ErrorKind, FileKind, Result, SandboxInfo, SnapshotInfo};
use sandkit_remote::{Catalog, Lease, Supervised};

use crate::envd::Envd;
use crate::remote::Remote;

/// After this long without an answer, a read may be waiting for a pipe.
const SUSPECT_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    remote: Arc<Remote>,
    pub(crate) supervised: Supervised,
    snapshots: Arc<Catalog>,
    /// Only the owner has one.
    pub(crate) lease: Option<Lease>,
}

impl Driver {
    pub(crate) fn new(remote: Arc<Remote>, snapshots: Arc<Catalog>) -> Self {
        let supervised = Supervised::new(
            Arc::new(Envd(Arc::clone(&remote))),
            remote.record.info(remote.id.clone()),
        );
        Self {
            remote,
            supervised,
            snapshots,
            lease: None,
        }
    }

    pub(crate) fn opened(self, info: SandboxInfo) -> Opened {
        Opened::new(Arc::new(self), info)
    }
}

#[async_trait]
impl SandboxDriver for Driver {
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

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.remote
            .extend(request.remaining, self.lease.is_some())
            .await
            .map(Extended::new)
    }

    async fn pause(&self, _: PauseRequest) -> Result<Done> {
        self.remote.pause().await.map(|()| Done::new())
    }

    async fn resume(&self, _: ResumeRequest) -> Result<Done> {
        self.remote.resume().await.map(|()| Done::new())
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.remote.set_network(&request.network).await.map(|()| Done::new())
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        crate::snapshots::take(&self.snapshots, &self.remote, request).await
    }

    /// envd's own download is the fastest. But it reads as root, and takes a pipe or a device for a file.
    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        let defaults = self.remote.record.info(self.remote.id.clone());
        let is_root = matches!(
            request.at.user.as_ref().unwrap_or(&defaults.user).as_str(),
            "root" | "0"
        );
        let is_plain = |path: &&str| {
            !["/dev/", "/proc/", "/sys/"].iter().any(|top| path.starts_with(top))
                && !path.contains("..")
                && !path.ends_with(['/', '.'])
        };
        if let Some(path) = request.at.path.to_str().filter(is_plain).filter(|_| is_root) {
            let is_special = async {
                tokio::time::sleep(SUSPECT_AFTER).await;
                let found = self.supervised.stat(StatRequest::new(request.at.clone())).await;
                found.is_ok_and(|found| found.kind != FileKind::File)
            };
            let envd = Envd(Arc::clone(&self.remote));
            tokio::select! {
                opened = envd.download(path) => match opened {
                    // envd words these vaguely, and the script does not.
                    Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound | ErrorKind::Other) => {}
                    Ok(None) => {}
                    Ok(Some(content)) => return Ok(Listing::new(content)),
                    Err(error) => return Err(error),
                },
                true = is_special => {}
            }
        }
        self.supervised.read(request).await
    }
}
