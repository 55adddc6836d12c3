//! Adapts a keeper's client to [`SandboxInstance`] and [`SnapshotSource`].

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryFutureExt, stream};
use sandkit_core::driver::{LayerItem, async_trait};
use sandkit_core::{CaveatScope, Error, ErrorKind, Result, SandboxInfo, Streamed};
use sandkit_keeper::client::{GroupRegistry, KeeperError, KeeperFolder, KeeperHandle};
use sandkit_protocol::layer::LayerJob;
use sandkit_protocol::plan::{KeeperRequest, Status};
use sandkit_protocol::wire::{ByteString, Key, OverlayPart, Request};

use super::BackendResources;
use super::layer_process::read_layer;
use crate::end_error::gone_error_with_log;
use crate::snapshots::MemoryFiles;
use crate::{
    AgentDriver, Channel, FileChanges, KeeperLocation, MemoryCheckpoint, SandboxDescriptor, SandboxInstance,
    SnapshotSource, SnapshotStore, caveats, gone_error,
};

/// One sandbox that runs under a keeper.
pub(super) struct LocalInstance {
    resources: Arc<BackendResources>,
    pub(super) keeper: KeeperHandle,
    descriptor: SandboxDescriptor,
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
    ) -> Arc<Self> {
        Arc::new(Self {
            resources,
            keeper,
            descriptor,
        })
    }

    async fn request(&self, request: KeeperRequest) -> Result<Status> {
        self.keeper.request(request).await.map_err(to_error)
    }

    /// Runs a job that reads the sandbox's file changes on the host. The mounts are listed as left out.
    async fn read_changes(&self, job: LayerJob) -> Result<Streamed<LayerItem>> {
        let mount_targets = self.descriptor.mount_targets().cloned();
        let mounts: Vec<_> = mount_targets.map(LayerItem::LeftOut).map(Ok).collect();
        let layer = read_layer(&self.resources, &job).await?;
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
}

#[async_trait]
impl SandboxInstance for LocalInstance {
    async fn channel(&self) -> Result<Channel> {
        Ok(self.keeper.connect_to_agent().await.map_err(to_error)?.into())
    }

    async fn end_error(&self) -> Option<Error> {
        self.keeper.wait_for_end().await.map(to_error)
    }

    async fn info(&self) -> Result<SandboxInfo> {
        Ok(info_from_status(
            &self.descriptor,
            &self.request(KeeperRequest::Status).await?,
        ))
    }

    async fn extend(&self, _: &AgentDriver, remaining: Duration) -> Result<SystemTime> {
        Ok(self.request(KeeperRequest::Extend(remaining)).await?.expires_at)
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
        self.keeper.teardown().await
    }
}

/// The host reads the files of a sandbox whose descriptor has `layer_folders`. A VM's descriptor has none, so its agent
/// reads the files.
#[async_trait]
impl SnapshotSource for LocalInstance {
    fn snapshot_store(&self) -> &SnapshotStore {
        &self.resources.snapshots
    }

    async fn changes(&self, agent: &AgentDriver) -> Result<FileChanges> {
        let Some(layer_folders) = self.descriptor.layer_folders.clone() else {
            return agent.pack_from_guest_disk(OverlayPart::Changes, Vec::new()).await;
        };
        let frozen = agent.freeze(&Request::Freeze { checkpoint: None }).await?;
        let mut provided_folders = layer_folders.mount_points.clone();
        provided_folders.push(frozen.home.clone());
        let items = self
            .read_changes(LayerJob::Changes {
                layer_folders,
                keep_agent_files: false,
            })
            .await?;
        // The closure owns `frozen`, so the workload stays frozen until the stream is dropped.
        let items = items.inspect(move |_| {
            let _frozen = &frozen;
        });
        Ok(FileChanges {
            items: items.boxed(),
            provided_folders,
        })
    }

    async fn image_files(&self, agent: &AgentDriver, paths: Vec<ByteString>) -> Result<Streamed<LayerItem>> {
        match self.descriptor.layer_folders.clone() {
            Some(layer_folders) => read_layer(&self.resources, &LayerJob::Originals { layer_folders, paths }).await,
            None => Ok(agent.pack_from_guest_disk(OverlayPart::Image, paths).await?.items),
        }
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
        let files = match self.descriptor.layer_folders.clone() {
            Some(layer_folders) => {
                self.read_changes(LayerJob::Changes {
                    layer_folders,
                    keep_agent_files: true,
                })
                .await?
            }
            None => {
                agent
                    .pack_from_guest_disk(OverlayPart::Changes, Vec::new())
                    .await?
                    .items
            }
        };
        Ok(MemoryCheckpoint {
            files,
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
