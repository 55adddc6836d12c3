//! The backend for a runtime that runs on this host, under a keeper, on images from the cache.
//!
//! `spawn` prepares a `context`, from which the `runtime` plans the launch, and then starts a keeper.
//! `users` chooses the ids that the sandbox's users have on the host, and the form of the image that suits those ids.
//! `instance` adapts that keeper to the traits that the agent's client needs.
//! `unpacked` has the snapshots' layers that sandboxes mount, and `stopped` a persistent sandbox that has no keeper.

mod bwrap_overlay;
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
mod stopped;
mod unpacked;
mod users;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ImagesRequest, InspectImageRequest, ListRequest, Listing, Opened, ProbeRequest, PruneRequest, PullRequest,
    RemoveImageRequest, SaveImageRequest, SnapshotsRequest, SpawnRequest, StartRequest, TagImageRequest,
    TeardownRequest, async_trait,
};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{
    ByteSize, Capability, ErrorKind, GcReport, ImageConfig, ImageDetails, ImageInfo, PruneReport, Result, SandboxId,
    SandboxInfo, SnapshotInfo, Spec,
};
use sandkit_image::{CommittedImages, Freshness, ImageFormat, Source, Store};
use sandkit_keeper::client::Keepers;

pub use self::cgroups::{CgroupPlan, Cgroups};
pub use self::context::{CpuLimitOnRestore, SpawnContext};
pub use self::id_map::{NoIdMap, find_id_map};
use self::instance::{LocalInstance, info_from_status};
pub(crate) use self::instance::{find_member_beside, to_error};
pub(crate) use self::layer_process::LayerJobRunner;
pub use self::layout::{AGENT_PATH, Bind, Layout};
pub use self::runtime::{LocalRuntime, RuntimePlan, find_program, is_vanished_mount};
pub use self::seccomp::GuestKernel;
use self::spawn::Restart;
use self::stopped::{StoppedSandbox, is_in_transition};
use crate::{AgentDriver, NO_ROUTER_FIX, SandboxDescriptor, SnapshotStore, StaticProgram, has_router_program};

/// How long a client waits for a keeper that is starting or stopping, and how often it looks meanwhile.
const TRANSITION_TIMEOUT: Duration = Duration::from_secs(30);
const TRANSITION_POLL_INTERVAL: Duration = Duration::from_millis(5);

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
    layer_jobs: LayerJobRunner,
}

impl BackendResources {
    /// Waits until no other client is starting the sandbox `id`. Dropping the result lets the next one do so.
    async fn lock_against_start(&self, id: &SandboxId) -> Result<File> {
        self.images.lock_task(&format!("start {id}")).await
    }
}

impl<R: LocalRuntime> LocalBackend<R> {
    /// Installs the static program in `home`, creates the backend's state folder, and probes the cgroups. Blocks.
    pub fn new(runtime: R, home: Home) -> Result<Self> {
        let started = Instant::now();
        let program = StaticProgram::GUEST.install(&home)?;
        let resources = BackendResources {
            images: Store::new(home.clone(), R::NAME).with_format(runtime.image_format()),
            keepers: Keepers::new(program.clone(), home.state_folder(R::NAME)?),
            cgroups: Cgroups::probe(),
            snapshots: SnapshotStore::new(home.clone()),
            layer_jobs: LayerJobRunner::new(program, runtime.layer_reader_prefix())
                .with_overlay_mounter(runtime.overlay_mounter()),
            home,
        };
        tracing::debug!(backend = R::NAME, elapsed = ?started.elapsed(), "prepared the host");
        tracing::trace!(cgroups = ?resources.cgroups, "found the cgroups");
        Ok(Self {
            runtime: Arc::new(runtime),
            resources: Arc::new(resources),
        })
    }

    /// Opens the sandbox `id` if it runs.
    async fn open_running(&self, id: &SandboxId) -> Result<Option<Opened>> {
        let started = Instant::now();
        let (keeper, status) = loop {
            if let Some(connected) = self.resources.keepers.connect(id).await? {
                break connected;
            }
            let folder = self.resources.keepers.folder_of(id);
            if started.elapsed() > TRANSITION_TIMEOUT || !blocking(move || Ok(is_in_transition(&folder))).await? {
                return Ok(None);
            }
            tokio::time::sleep(TRANSITION_POLL_INTERVAL).await;
        };
        // A sandbox that is still starting has no descriptor yet.
        let Some(json) = &status.descriptor else {
            return Ok(None);
        };
        let descriptor = SandboxDescriptor::decode(json)?;
        let info = info_from_status(&descriptor, &status);
        let instance = LocalInstance::new(Arc::clone(&self.resources), keeper, descriptor.clone(), false);
        AgentDriver::open_existing(instance, &descriptor, info).map(Some)
    }

    async fn resolve_for_copy(&self, image: &str) -> Result<Source> {
        if image == host_image::NAME {
            return Err(crate::client::host_is_no_image());
        }
        self.resources.images.resolve(image).await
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
        description.home = Some(self.resources.home.clone());
        if !has_router_program() {
            description.capabilities = description
                .capabilities
                .without(Capability::DetachedEgress, NO_ROUTER_FIX);
        }
        description
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        self.check_can_spawn().await?;
        spawn::spawn(&self.runtime, &self.resources, &request.spec, None, &request.progress).await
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
        if let Some(opened) = self.open_running(&request.id).await? {
            return Ok(opened);
        }
        let keepers = &self.resources.keepers;
        let stopped = StoppedSandbox::read(&request.id, keepers.folder_of(&request.id)).await?;
        let keeper = keepers.handle_while_stopped(&request.id)?;
        let instance = LocalInstance::new(Arc::clone(&self.resources), keeper, stopped.descriptor.clone(), false);
        AgentDriver::open_existing(instance, &stopped.descriptor, stopped.info())
    }

    async fn start(&self, request: StartRequest) -> Result<Opened> {
        let _turn = self.resources.lock_against_start(&request.id).await?;
        if let Some(opened) = self.open_running(&request.id).await? {
            return Ok(opened);
        }
        let sandbox = StoppedSandbox::read(&request.id, self.resources.keepers.folder_of(&request.id)).await?;
        self.check_can_spawn().await?;
        let spec = sandbox.spec();
        let restart = Arc::new(Restart {
            sandbox,
            is_files_only: request.files_only,
        });
        spawn::spawn(&self.runtime, &self.resources, &spec, Some(&restart), &request.progress).await
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        let statuses = self.resources.keepers.list().await?;
        Ok(Listing::new(statuses.try_filter_map(|(folder, status)| async move {
            // A sandbox that is still starting has no descriptor yet.
            if let Some(status) = &status
                && let Some(json) = &status.descriptor
            {
                return Ok(Some(info_from_status(&SandboxDescriptor::decode(json)?, status)));
            }
            let id = folder.file_name().unwrap_or_default().to_string_lossy().parse()?;
            match StoppedSandbox::read(&id, folder).await {
                Ok(stopped) => return Ok(Some(stopped.info())),
                Err(error) if error.kind() == ErrorKind::Gone => {}
                // A damaged sandbox must not hide the others.
                Err(error) => tracing::warn!(sandbox = %id, "{error}"),
            }
            Ok(None)
        })))
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        // The sandboxes go first, since their folders hold layers.
        let removed = self.resources.keepers.sweep().await;
        self.resources.snapshots.gc().await?;
        removed.map(GcReport::new)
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

    async fn inspect_image(&self, request: InspectImageRequest) -> Result<ImageDetails> {
        if request.image == host_image::NAME {
            return Ok(ImageDetails::new(host_image::NAME, ImageConfig::default()));
        }
        let images = &self.resources.images;
        if let Some(details) = images.inspect_by_local_name(&request).await? {
            return Ok(details);
        }
        let image = images
            .ensure(&request.image, Freshness::Cached, &request.progress)
            .await?;
        Ok(ImageDetails::new(&image.id, images.whole_config(&image).await?.into()))
    }

    async fn tag_image(&self, request: TagImageRequest) -> Result<ImageInfo> {
        let source = self.resolve_for_copy(&request.image).await?;
        self.resources.images.tag(source, request.name, &request.progress).await
    }

    async fn save_image(&self, request: SaveImageRequest) -> Result<Done> {
        let source = self.resolve_for_copy(&request.image).await?;
        let images = &self.resources.images;
        images
            .save(source, &request.image, request.file, &request.progress)
            .await?;
        Ok(Done::new())
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        self.resources.images.list().await.map(Listing::of)
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        let runtime = Arc::clone(&self.runtime);
        blocking(move || runtime.prune()).await?;
        let needed = needed_images(&self.resources).await?;
        self.resources.images.prune(needed).await.map(PruneReport::new)
    }

    async fn remove_image(&self, request: RemoveImageRequest) -> Result<Done> {
        let images = CommittedImages::new(self.resources.home.clone());
        let name = request.name.clone();
        blocking(move || images.remove(&name)).await?;
        if request.removes_copies {
            let needed = needed_images(&self.resources).await?;
            self.resources.images.remove_copies(request.name, needed).await?;
        }
        Ok(Done::new())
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

/// The identities of the images that snapshots and stopped sandboxes need.
async fn needed_images(resources: &BackendResources) -> Result<Vec<String>> {
    let mut needed = resources.snapshots.images().await?;
    // The backends share the cache, and a stopped sandbox holds no lock on its image.
    let home = resources.home.clone();
    needed.extend(blocking(move || Ok(stopped::images_of_persistent(&home))).await?);
    Ok(needed)
}
