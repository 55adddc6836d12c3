//! A backend whose runtime runs on this host, under a keeper, on images from the cache.

mod cgroups;
mod host_image;
mod layout;
mod seccomp;
mod start;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use cgroups::Cgroups;
pub use layout::{AGENT, Bind, Layout};
use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ImagesRequest, ListRequest, Listing, Opened, ProbeRequest, PruneRequest, PullRequest, Reporter, SnapshotsRequest,
    SpawnRequest, TeardownRequest, async_trait,
};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{
    ByteSize, Error, ErrorKind, GcReport, ImageInfo, PruneReport, Result, SandboxInfo, SnapshotInfo, Spec,
};
use sandkit_image::{Form, Freshness, Store, require_base};
use sandkit_protocol::wire::Raw;
pub use start::Start;

use crate::keeper::{Keepers, Launch};

/// What differs between such backends.
pub trait LocalRuntime: Send + Sync + 'static {
    /// The backend's name.
    const NAME: &'static str;

    /// What it can do here.
    fn describe(&self, cgroups: &Cgroups) -> Description;

    /// How it takes an image. Only a folder can stand beside the image `host`.
    fn image_form(&self) -> Form;

    /// The start of a command line that runs the rest as root of a user namespace, on a host that
    /// may allow those to this runtime alone.
    fn namespace_lender(&self) -> Vec<Raw> {
        Vec::new()
    }

    /// Fails if it can reach running sandboxes, and lacks something to start one. Blocks.
    fn can_start(&self) -> Result<()> {
        Ok(())
    }

    /// Plans a sandbox. Blocks.
    fn plan(&self, start: Start) -> Result<Launch>;

    /// Removes what it has cached besides images. Blocks.
    fn prune(&self) -> Result<()> {
        Ok(())
    }

    /// Turns a sandbox that ended while starting into the cause and the fix. One that is
    /// unavailable and safe to retry is started again, a few times.
    fn diagnose(&self, error: Error) -> Error;
}

/// A runtime that has no room just ends, often in words that point elsewhere. By now the failed
/// start has given a little back.
fn is_nearly_full(folder: &Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|disk| {
        // A total of zero means that it is not counted.
        (disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < 1 << 20)
            || (disk.f_files > 0 && disk.f_favail < 64)
    })
}

/// The driver of such a backend.
#[derive(Debug)]
pub struct LocalBackend<R>(Arc<R>, Arc<Site>);

#[derive(Debug)]
struct Site {
    home: Home,
    keepers: Keepers,
    cgroups: Cgroups,
    store: Store,
}

impl<R: LocalRuntime> LocalBackend<R> {
    /// Prepares its folders in `home`. Blocks.
    pub fn new(runtime: R, home: Home) -> Result<Self> {
        let store = Store::new(home.clone(), R::NAME).in_form(runtime.image_form());
        let keepers = Keepers::new(&home, R::NAME, runtime.namespace_lender())?;
        Ok(Self(
            runtime.into(),
            Site {
                keepers,
                cgroups: Cgroups::probe(),
                store,
                home,
            }
            .into(),
        ))
    }

    async fn launch(&self, spec: Spec, progress: &Reporter) -> Result<Opened> {
        let (runtime, site) = (Arc::clone(&self.0), Arc::clone(&self.1));
        let restoring = site.keepers.snapshots.restoring(&spec).await?;
        let layer = restoring.as_ref().map(|restoring| &restoring.layer);
        let root = match spec.get_image().filter(|name| *name != host_image::NAME) {
            Some(name) => Some(site.store.base(name, layer, progress).await?),
            None => require_base(layer, host_image::NAME, host_image::NAME).map(|()| None)?,
        };
        let secrets = spec.get_secrets().to_vec();
        // The image stays locked against pruning until the keeper holds it too.
        let (launch, _root) = blocking(move || {
            Ok((
                runtime.plan(Start::new(R::NAME, &site, spec, root.as_ref(), restoring)?)?,
                root,
            ))
        })
        .await?;
        self.1
            .keepers
            .launch(launch, &secrets)
            .await
            .map_err(|error| self.diagnose(error))
    }

    fn diagnose(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Gone && is_nearly_full(&self.1.home.state_path(R::NAME)) {
            return Error::new(
                ErrorKind::StorageFull,
                format!("SANDKIT_HOME has no space left: {}", error.message()),
            )
            .with_fix("free some room, or move it");
        }
        self.0.diagnose(error)
    }

    async fn can_start(&self) -> Result<()> {
        let runtime = Arc::clone(&self.0);
        blocking(move || runtime.can_start()).await
    }
}

/// The program that was chosen, or else the one of this name on `PATH`.
pub fn find_program(chosen: Option<&str>, name: &str) -> Option<PathBuf> {
    let on_path = || {
        let folders = std::env::var_os("PATH").unwrap_or_default();
        // A relative folder could hold a program that a sandbox wrote.
        let folders = std::env::split_paths(&folders).filter(|folder| folder.is_absolute());
        folders.map(|folder| folder.join(name)).find(|path| Path::is_file(path))
    };
    chosen.and_then(|path| std::path::absolute(path).ok()).or_else(on_path)
}

#[async_trait]
impl<R: LocalRuntime> BackendDriver for LocalBackend<R> {
    fn describe(&self) -> Description {
        self.0.describe(&self.1.cgroups)
    }

    async fn spawn(&self, SpawnRequest { spec, progress, .. }: SpawnRequest) -> Result<Opened> {
        self.can_start().await?;
        let mut retries = 0..4;
        loop {
            match self.launch(spec.clone(), &progress).await {
                Err(error)
                    if error.kind() == ErrorKind::Unavailable && error.is_retry_safe() && retries.next().is_some() => {}
                settled => return settled,
            }
        }
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        // There is no image to try it with.
        if matches!(self.0.image_form(), Form::Disk(_)) {
            return self.can_start().await.map(|()| Done::new());
        }
        self.spawn(SpawnRequest::new(Spec::new()))
            .await?
            .driver
            .teardown(TeardownRequest::new())
            .await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        self.1.keepers.connect(&request.id).await
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        self.1.keepers.list().await
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        self.1.keepers.snapshots.gc().await?;
        self.1.keepers.gc().await
    }

    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        if request.image == host_image::NAME {
            return Ok(ImageInfo::new(R::NAME, request.image, ByteSize::bytes(0)));
        }
        Ok(self
            .1
            .store
            .root(&request.image, Freshness::Latest, &request.progress)
            .await?
            .info)
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        self.1.store.list().await.map(Listing::of)
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        let runtime = Arc::clone(&self.0);
        blocking(move || runtime.prune()).await?;
        self.1
            .store
            .prune(self.1.keepers.snapshots.images().await?)
            .await
            .map(PruneReport::new)
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.1.keepers.snapshots.list(R::NAME).await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.1.keepers.snapshots.find(request.id).await
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.1.keepers.snapshots.delete(request.id).await.map(|()| Done::new())
    }
}
