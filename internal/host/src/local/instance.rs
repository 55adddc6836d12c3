//! Adapts a keeper's client to [`SandboxInstance`] and [`SnapshotSource`].

use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryFutureExt, stream};
use sandkit_core::driver::{LayerItem, Reporter, async_trait};
use sandkit_core::internal::blocking;
use sandkit_core::{CaveatScope, Error, ErrorKind, Result, SandboxInfo, Spec, Streamed};
use sandkit_image::{BaseImage, Config};
use sandkit_keeper::client::{GroupRegistry, KeeperError, KeeperFolder, KeeperHandle};
use sandkit_protocol::layer::{Candidate, Cursor, LayerFolders, LayerJob, RUNTIME_FOLDERS};
use sandkit_protocol::persistent::LAST_FORK_FOLDER;
use sandkit_protocol::plan::{KeeperRequest, Status};
use sandkit_protocol::wire::{ByteString, CaptureSource, Key, OverlayPart, Request};
use sandkit_support::CleanupGuard;

use super::BackendResources;
use super::stopped::{StoppedSandbox, stage_memory};
use super::unpacked::UnpackedStack;
use super::users::Users;
use crate::end_error::gone_error_with_log;
use crate::snapshots::MemoryFiles;
use crate::{
    AgentDriver, Channel, FileChanges, KeeperLocation, MemoryCheckpoint, SandboxDescriptor, SandboxInstance,
    SnapshotSource, SnapshotStore, Stack, caveats, gone_error, stopped_error,
};

/// One sandbox that runs under a keeper, or is stopped.
pub(super) struct LocalInstance {
    resources: Arc<BackendResources>,
    pub(super) keeper: KeeperHandle,
    descriptor: SandboxDescriptor,
    /// Whether dropping this instance ends the sandbox.
    is_owner: bool,
    /// Frees the sandbox's layers when its owner drops it. This field comes after `keeper`, whose drop it waits for.
    layer_collection: OnceLock<CleanupGuard>,
}

pub(crate) fn to_error(error: KeeperError) -> Error {
    match error {
        KeeperError::Ended { reason, log_tail } => gone_error_with_log(reason.as_ref(), &log_tail),
        KeeperError::Other(error) => error,
    }
}

/// Opens a channel to a member that has a keeper under the same home as `keeper`.
pub(crate) async fn find_member_beside(
    keeper: &KeeperFolder,
    group: &str,
    hostname: &str,
) -> Result<Option<(Channel, Key)>> {
    let member = GroupRegistry::beside(keeper).connect(group, hostname).await?;
    Ok(member.map(|(socket, key)| (Channel::from(socket), key)))
}

pub(super) fn info_from_status(descriptor: &SandboxDescriptor, status: &Status) -> SandboxInfo {
    let mut info = descriptor.info(status.expires_at, status.paused, status.network_policy.as_deref());
    // Release 0.1.0 stored no caveats, and gave every sandbox on bubblewrap a single user.
    let has_single_user = descriptor
        .layer_folders
        .as_ref()
        .is_some_and(|folders| folders.single_user.is_some());
    if has_single_user && info.caveats.is_empty() {
        info.caveats.push(caveats::single_user(
            CaveatScope::Always,
            "fork the sandbox, which an earlier sandkit started",
        ));
    }
    info
}

impl LocalInstance {
    pub(super) fn new(
        resources: Arc<BackendResources>,
        keeper: KeeperHandle,
        descriptor: SandboxDescriptor,
        has_spawned: bool,
    ) -> Arc<Self> {
        let instance = Self {
            resources,
            keeper,
            is_owner: has_spawned && !descriptor.is_detached(),
            descriptor,
            layer_collection: OnceLock::new(),
        };
        if !instance.descriptor.layers.is_empty() {
            instance.collect_layers_on_drop();
        }
        Arc::new(instance)
    }

    fn collect_layers_on_drop(&self) {
        if !self.is_owner {
            return;
        }
        self.layer_collection.get_or_init(|| {
            let cache = self.resources.snapshots.layer_cache();
            let folder = self.keeper.folder().to_owned();
            CleanupGuard::blocking("remove unused layers", move || {
                // The keeper locks its folder until it has removed the sandbox's links to the layers.
                File::open(folder).and_then(|folder| folder.lock_shared()).ok();
                cache.collect()
            })
        });
    }

    async fn request(&self, request: KeeperRequest) -> Result<Status> {
        match self.keeper.request(request).await {
            Ok(status) => Ok(status),
            Err(error) => Err(self.explain(error).await),
        }
    }

    /// A persistent sandbox whose keeper has exited is stopped, unless its folder says that it has ended.
    async fn explain(&self, error: KeeperError) -> Error {
        let KeeperError::Ended { reason, .. } = &error else {
            return to_error(error);
        };
        if !self.descriptor.is_persistent() {
            return to_error(error);
        }
        match (self.read_stopped().await, reason) {
            (Err(ended), _) => ended,
            (Ok(_), None) => stopped_error(),
            (Ok(_), Some(_)) => match to_error(error) {
                cause if cause.kind() == ErrorKind::Stopped => cause,
                cause => Error::new(
                    ErrorKind::Stopped,
                    format!("the sandbox is stopped: {}", cause.message()),
                )
                .with_fix("start it"),
            },
        }
    }

    async fn read_stopped(&self) -> Result<StoppedSandbox> {
        StoppedSandbox::read(self.descriptor.id(), self.keeper.folder().to_owned()).await
    }

    async fn read_changes_on_host(
        &self,
        layer_folders: &LayerFolders,
        since: Option<Cursor>,
    ) -> Result<Streamed<LayerItem>> {
        let layer_folders = layer_folders.clone();
        self.read_changes(LayerJob::Changes { layer_folders, since }).await
    }

    /// Runs a job that reads the sandbox's file changes on the host. The mounts are listed as left out.
    async fn read_changes(&self, job: LayerJob) -> Result<Streamed<LayerItem>> {
        let mount_targets = self.descriptor.mount_targets().cloned();
        let mounts: Vec<_> = mount_targets.map(LayerItem::LeftOut).map(Ok).collect();
        let layer = self.resources.layer_jobs.read(&job).await?;
        // If the sandbox ends during the read, its keeper removes the files, and the layer is incomplete.
        let is_running = self.keeper.is_running();
        let final_check = async move {
            if is_running.await? {
                Ok(stream::empty())
            } else {
                Err(gone_error(None))
            }
        };
        Ok(stream::iter(mounts)
            .chain(layer)
            .chain(final_check.try_flatten_stream())
            .boxed())
    }

    /// Only a persistent sandbox can be started, and so needs the lock.
    async fn lock_against_start(&self) -> Result<Option<File>> {
        if !self.descriptor.is_persistent() {
            return Ok(None);
        }
        self.resources.lock_against_start(self.descriptor.id()).await.map(Some)
    }
}

#[async_trait]
impl SandboxInstance for LocalInstance {
    async fn channel(&self) -> Result<Channel> {
        match self.keeper.connect_to_agent().await {
            Ok(socket) => Ok(socket.into()),
            Err(error) => Err(self.explain(error).await),
        }
    }

    async fn end_error(&self) -> Option<Error> {
        Some(self.explain(self.keeper.wait_for_end().await?).await)
    }

    async fn info(&self) -> Result<SandboxInfo> {
        match self.request(KeeperRequest::Status).await {
            Err(error) if error.kind() == ErrorKind::Stopped => Ok(self.read_stopped().await?.info()),
            status => Ok(info_from_status(&self.descriptor, &status?)),
        }
    }

    async fn image_config(&self) -> Result<Option<Config>> {
        let info = self.info().await?;
        let images = &self.resources.images;
        // Two builds that differ only in their CMD have one identity, so the name tells more.
        let named = images.inspect_committed(&info.image).await?;
        if let Some(named) = named.filter(|named| named.id == info.image_id) {
            return Ok(Some(named.config.into()));
        }
        let mut users = match &self.descriptor.layer_folders {
            Some(layer_folders) => Users::owning(layer_folders),
            None => Users::Unmapped,
        };
        let (spec, base) = (Spec::image(&info.image), BaseImage::of(&info));
        match users
            .prepare_image(&self.resources, &spec, Some(&base), &Reporter::default())
            .await?
        {
            Some(image) => images.whole_config(&image).await.map(Some),
            None => Ok(None),
        }
    }

    async fn extend(&self, _: &AgentDriver, remaining: Duration) -> Result<SystemTime> {
        let _turn = self.lock_against_start().await?;
        match self.request(KeeperRequest::Extend(remaining)).await {
            Err(error) if error.kind() == ErrorKind::Stopped => self.read_stopped().await?.extend(remaining).await,
            status => Ok(status?.expires_at),
        }
    }

    async fn stop(&self, agent: &AgentDriver, keep_memory: bool) -> Result<()> {
        // This also fails for a sandbox that has ended.
        if self.info().await?.stopped || !keep_memory {
            return self.keeper.stop().await;
        }
        let MemoryCheckpoint { memory, resume, .. } = self.checkpoint(agent).await?;
        let folder = self.keeper.folder().to_owned();
        let staged =
            blocking(move || stage_memory(memory, &folder).map_err(|cause| Error::io("cannot keep the memory", cause)));
        match staged.await {
            // `resume` is dropped only afterwards, since the keeper would then restore the runtime.
            Ok(()) => self.keeper.stop().await,
            Err(error) => resume.await.and(Err(error)),
        }
    }

    async fn mark_paused(&self, paused: bool) -> Result<()> {
        self.request(KeeperRequest::MarkPaused(paused)).await.map(drop)
    }

    async fn store_network_policy(&self, policy: String) -> Result<()> {
        self.request(KeeperRequest::SetNetwork(policy)).await.map(drop)
    }

    fn keeper(&self) -> Option<KeeperLocation> {
        Some(KeeperLocation {
            home: self.resources.home.clone(),
            folder: self.keeper.folder().to_owned(),
        })
    }

    async fn find_member(&self, group: &str, hostname: &str) -> Result<Option<(Channel, Key)>> {
        find_member_beside(&KeeperFolder::new(self.keeper.folder()), group, hostname).await
    }

    async fn is_silence_expected(&self) -> bool {
        matches!(self.keeper.status_if_running().await, Ok(Some(status)) if status.is_silence_expected)
    }

    fn snapshot_source(&self) -> Option<&dyn SnapshotSource> {
        Some(self)
    }

    async fn teardown(&self, _: &AgentDriver) -> Result<()> {
        let _turn = self.lock_against_start().await?;
        let has_forked = tokio::fs::try_exists(self.keeper.folder().join(LAST_FORK_FOLDER)).await;
        self.keeper.teardown().await?;
        if !self.descriptor.layers.is_empty() || has_forked.unwrap_or(true) {
            self.resources.snapshots.collect_layers().await;
        }
        Ok(())
    }
}

/// The host reads the files of a sandbox whose descriptor has `layer_folders`. A VM's descriptor has none, so its agent
/// reads the files.
#[async_trait]
impl SnapshotSource for LocalInstance {
    fn snapshot_store(&self) -> &SnapshotStore {
        &self.resources.snapshots
    }

    fn base_layers(&self) -> Stack {
        Stack::new(self.keeper.folder().to_owned(), self.descriptor.layers.clone())
    }

    fn single_user(&self) -> Option<(u32, u32)> {
        self.descriptor.layer_folders.as_ref()?.single_user
    }

    async fn changes(&self, agent: &AgentDriver, since: Option<Cursor>) -> Result<FileChanges> {
        let Some(layer_folders) = &self.descriptor.layer_folders else {
            // The host never parses a disk that a guest wrote.
            let frozen = agent
                .freeze_for_capture(CaptureSource::Disk(OverlayPart::Changes), since)
                .await?;
            return Ok(frozen.pack(Vec::new()));
        };
        let frozen = agent.freeze_for_capture(CaptureSource::Host, None).await?;
        let items = self.read_changes_on_host(layer_folders, since).await?;
        Ok(frozen.hold_during(items, layer_folders.mount_points.clone()))
    }

    async fn changes_at_checkpoint(&self, agent: &AgentDriver, since: Option<Cursor>) -> Result<FileChanges> {
        let Some(layer_folders) = &self.descriptor.layer_folders else {
            return self.changes(agent, since).await;
        };
        Ok(FileChanges {
            items: self.read_changes_on_host(layer_folders, since).await?,
            provided_folders: Vec::new(),
            // The runtime has exited, and its mappings with it.
            mapped_files: Some(Vec::new()),
        })
    }

    async fn image_files(&self, agent: &AgentDriver, candidates: Vec<Candidate>) -> Result<Streamed<LayerItem>> {
        match self.descriptor.layer_folders.clone() {
            Some(mut layer_folders) => {
                if candidates == [Candidate::whole_image()] {
                    // An image keeps the files that this sandbox's mounts cover.
                    layer_folders.mount_points = RUNTIME_FOLDERS.map(ByteString::from_os_str).into();
                }
                self.resources
                    .layer_jobs
                    .read(&LayerJob::Originals {
                        layer_folders,
                        candidates,
                    })
                    .await
            }
            None => agent
                .freeze_for_capture(CaptureSource::Disk(OverlayPart::Image), None)
                .await?
                .pack_image(candidates),
        }
    }

    async fn prepare(&self, stack: Stack, is_for_fork: bool) -> Result<()> {
        if is_for_fork {
            // The first clone unpacks the layers, which this sandbox then keeps.
            self.collect_layers_on_drop();
        } else if let Some(layer_folders) = self.descriptor.layer_folders.clone() {
            let resources = Arc::clone(&self.resources);
            blocking(move || UnpackedStack::prepare(&resources, stack, &layer_folders)).await?;
        }
        Ok(())
    }

    async fn checkpoint(&self, agent: &AgentDriver) -> Result<MemoryCheckpoint> {
        let Some(config) = self.descriptor.memory_snapshot_config() else {
            let message = "this sandbox was started where memory cannot be saved";
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        let freeze = Request::Freeze {
            checkpoint: config.support,
        };
        let frozen = agent.freeze(&freeze).await.map_err(|error| match error.kind() {
            // A process holds something that this runtime cannot save, such as a deleted file.
            ErrorKind::Unsupported => {
                error.with_fix("wait until it lets go, choose the kind `files`, or upgrade the runtime")
            }
            _ => error,
        })?;
        let checkpoint = self.keeper.checkpoint().await.map_err(to_error)?;
        let agent_files = match self.descriptor.layer_folders.clone() {
            // The job starts only when the stream is read.
            Some(layer_folders) => {
                let resources = Arc::clone(&self.resources);
                let start = async move { resources.layer_jobs.read(&LayerJob::AgentFiles(layer_folders)).await };
                start.try_flatten_stream().boxed()
            }
            // A VM's saved memory comes with its whole disk.
            None => stream::empty().boxed(),
        };
        Ok(MemoryCheckpoint {
            agent_files,
            memory: MemoryFiles {
                folder: checkpoint.folder.clone(),
                agent_program: config.agent_file.as_ref().map(|name| self.keeper.folder().join(name)),
                transport: checkpoint.transport,
                config,
            },
            resume: Box::pin(async move {
                let _frozen = frozen;
                checkpoint.release().await.map_err(to_error)
            }),
        })
    }
}
