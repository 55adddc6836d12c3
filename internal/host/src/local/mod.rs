//! The backend for a runtime that runs on this host, under a keeper, on images from the cache.
//!
//! `spawn` prepares a `context`, from which the `runtime` plans the launch, and then starts a keeper.
//! `users` chooses the ids that the sandbox's users have on the host, and the form of the image that suits those ids.
//! `instance` adapts that keeper to the traits that the agent's client needs.

mod cgroups;
mod context;
mod etc_files;
mod host_image;
mod id_map;
mod instance;
mod layer_process;
mod layout;
mod runtime;
mod seccomp;
mod spawn;
mod users;

use std::sync::Arc;
use std::time::Instant;

use futures_util::TryStreamExt;
use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ImagesRequest, ListRequest, Listing, Opened, ProbeRequest, PruneRequest, PullRequest, SnapshotsRequest,
    SpawnRequest, TeardownRequest, async_trait,
};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{ByteSize, Capability, GcReport, ImageInfo, PruneReport, Result, SandboxInfo, SnapshotInfo, Spec};
use sandkit_image::{Freshness, ImageFormat, Store};
use sandkit_keeper::client::Keepers;
use sandkit_protocol::wire::ByteString;

pub use self::cgroups::{CgroupPlan, Cgroups};
pub use self::context::{CpuLimitOnRestore, SpawnContext};
pub use self::id_map::{NoIdMap, find_id_map};
use self::instance::{LocalInstance, info_from_status};
pub(crate) use self::instance::{find_member_beside, to_error};
pub use self::layout::{AGENT_PATH, Bind, Layout};
pub use self::runtime::{LocalRuntime, RuntimePlan, find_program, is_vanished_mount};
pub use self::seccomp::GuestKernel;
use crate::{
    AgentDriver, NO_ROUTER_FIX, SandboxDescriptor, SnapshotStore, StaticProgram, has_router_program, no_such_sandbox,
};

/// The driver of a backend whose runtime is `R`.
#[derive(Debug)]
pub struct LocalBackend<R> {
    runtime: Arc<R>,
    resources: Arc<BackendResources>,
}

/// What one backend's sandboxes share on this host.
#[derive(Debug)]
struct BackendResources {
    home: Home,
    keepers: Keepers,
    cgroups: Cgroups,
    images: Store,
    snapshots: SnapshotStore,
    /// See [`LocalRuntime::layer_reader_prefix`].
    layer_reader_prefix: Vec<ByteString>,
}

impl<R: LocalRuntime> LocalBackend<R> {
    /// Installs the static program in `home`, creates the backend's state folder, and probes the cgroups. Blocks.
    pub fn new(runtime: R, home: Home) -> Result<Self> {
        let started = Instant::now();
        let resources = BackendResources {
            images: Store::new(home.clone(), R::NAME).with_format(runtime.image_format()),
            keepers: Keepers::new(StaticProgram::GUEST.install(&home)?, home.state_folder(R::NAME)?),
            cgroups: Cgroups::probe(),
            snapshots: SnapshotStore::new(home.clone()),
            layer_reader_prefix: runtime.layer_reader_prefix(),
            home,
        };
        tracing::debug!(backend = R::NAME, elapsed = ?started.elapsed(), "prepared the host");
        tracing::trace!(cgroups = ?resources.cgroups, "found the cgroups");
        Ok(Self {
            runtime: Arc::new(runtime),
            resources: Arc::new(resources),
        })
    }

    async fn check_can_spawn(&self) -> Result<()> {
        let runtime = Arc::clone(&self.runtime);
        blocking(move || runtime.check_can_spawn()).await
    }
}

#[async_trait]
impl<R: LocalRuntime> BackendDriver for LocalBackend<R> {
    fn describe(&self) -> Description {
        let mut description = self.runtime.describe(&self.resources.cgroups);
        if !has_router_program() {
            description.capabilities = description
                .capabilities
                .without(Capability::DetachedEgress, NO_ROUTER_FIX);
        }
        description
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        self.check_can_spawn().await?;
        spawn::spawn(&self.runtime, &self.resources, &request.spec, &request.progress).await
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        // A runtime whose images are ext4 disks cannot run the image `host`, so there is no image for a trial spawn.
        if matches!(self.runtime.image_format(), ImageFormat::Disk(_)) {
            self.check_can_spawn().await?;
            return Ok(Done::new());
        }
        let trial = self.spawn(SpawnRequest::new(Spec::new())).await?;
        trial.driver.teardown(TeardownRequest::new()).await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        let missing = || no_such_sandbox(&request.id);
        let (keeper, status) = self.resources.keepers.connect(&request.id).await?.ok_or_else(missing)?;
        // A sandbox that is still starting has no descriptor yet.
        let descriptor = SandboxDescriptor::decode(status.descriptor.as_ref().ok_or_else(missing)?)?;
        let info = info_from_status(&descriptor, &status);
        let instance = LocalInstance::new(Arc::clone(&self.resources), keeper, descriptor.clone());
        AgentDriver::open_existing(instance, &descriptor, info)
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        let statuses = self.resources.keepers.list().await?;
        Ok(Listing::new(statuses.try_filter_map(|status| async move {
            // A sandbox that is still starting has no descriptor yet.
            let Some(json) = &status.descriptor else {
                return Ok(None);
            };
            Ok(Some(info_from_status(&SandboxDescriptor::decode(json)?, &status)))
        })))
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        self.resources.snapshots.gc().await?;
        self.resources.keepers.sweep().await.map(GcReport::new)
    }

    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        if request.image == host_image::NAME {
            return Ok(ImageInfo::new(R::NAME, request.image, ByteSize::bytes(0)));
        }
        let images = &self.resources.images;
        let image = images
            .ensure(&request.image, Freshness::Latest, &request.progress)
            .await?;
        Ok(image.info)
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        self.resources.images.list().await.map(Listing::of)
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        let runtime = Arc::clone(&self.runtime);
        blocking(move || runtime.prune()).await?;
        let needed_by_snapshots = self.resources.snapshots.images().await?;
        self.resources
            .images
            .prune(needed_by_snapshots)
            .await
            .map(PruneReport::new)
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.resources.snapshots.list(R::NAME).await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.resources.snapshots.find(request.id).await
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.resources.snapshots.delete(request.id).await?;
        Ok(Done::new())
    }
}
