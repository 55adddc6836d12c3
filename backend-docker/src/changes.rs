//! Reads a container's file changes, for snapshots and diffs.
//!
//! `docker commit` is not used, because it can lose writes and piles up layers. Instead this module lists the paths
//! that may have changed, and the agent packs them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::models::{ChangeType, ContainerCreateBody, FilesystemChange, HostConfig, Mount, MountType};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{LayerItem, async_trait};
use sandkit_core::{Error, ErrorKind, Result, SandboxId, Streamed};
use sandkit_host::{AgentDriver, FileChanges, SnapshotSource, SnapshotStore, gone_error, parse_layer_report};
use sandkit_protocol::Role;
use sandkit_protocol::layer::{Candidate, LayerFolders, LayerJob, RUNTIME_FOLDERS};
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::ByteString;
use tokio::io::AsyncWriteExt;

use crate::container::Container;
use crate::container_config::{common_labels, for_static_program, no_logging};
use crate::container_name::NameState;
use crate::engine::{Engine, OPERATION_TIMEOUT};
use crate::start::{NewContainer, StartedContainer, start};
use crate::state::BackendState;

/// Where a helper container sees the sandbox's upper folder.
const UPPER_MOUNT_POINT: &str = "/dev/.written";
/// After this time `gc` may remove a helper container that still runs.
const HELPER_LIFETIME: Duration = Duration::from_secs(3600);
/// The engine's code for a deleted path.
const DELETED: ChangeType = ChangeType::_2;

/// Where the engine keeps a container's files.
struct Storage {
    image_id: String,
    /// The overlay's upper folder on the engine's machine, if that folder lists every change.
    upper_folder: Option<String>,
}

impl Container {
    async fn storage(&self) -> Result<Storage> {
        let container = self.backend.engine.inspect_container(&self.container_id).await?;
        let container = container.ok_or_else(|| gone_error(None))?;
        let upper_folder = match container.graph_driver {
            Some(mut driver) if self.backend.has_plain_overlay => driver.data.remove("UpperDir"),
            _ => None,
        };
        Ok(Storage {
            image_id: container.image.unwrap_or_default(),
            upper_folder,
        })
    }

    /// Lists the paths that may have changed.
    ///
    /// Reading the upper folder is preferred: its cost grows only with the changes, while `docker diff` compares
    /// every file of the image.
    async fn changed_paths(&self) -> Result<Vec<Candidate>> {
        let storage = self.storage().await?;
        if storage.upper_folder.is_some() {
            return list_upper_folder(&self.backend, storage).await;
        }
        let engine = &self.backend.engine;
        let changes = engine
            .call(OPERATION_TIMEOUT, engine.api.container_changes(&self.container_id))
            .await?;
        changes.into_iter().flatten().map(to_candidate).collect()
    }
}

#[async_trait]
impl SnapshotSource for Container {
    fn snapshot_store(&self) -> &SnapshotStore {
        &self.backend.snapshots
    }

    async fn changes(&self, agent: &AgentDriver) -> Result<FileChanges> {
        let frozen = agent.freeze_for_packing().await?;
        Ok(frozen.pack(self.changed_paths().await?))
    }

    async fn image_files(&self, _: &AgentDriver, paths: Vec<ByteString>) -> Result<Streamed<LayerItem>> {
        let image_only = Storage {
            upper_folder: None,
            ..self.storage().await?
        };
        run_helper(
            &self.backend,
            image_only,
            LayerJob::Originals {
                layer_folders: helper_layer_folders(),
                paths,
            },
        )
        .await
    }
}

async fn list_upper_folder(backend: &Arc<BackendState>, storage: Storage) -> Result<Vec<Candidate>> {
    let mut output = run_helper(backend, storage, LayerJob::ListCandidates(helper_layer_folders())).await?;
    let mut json = Vec::new();
    while let Some(item) = output.try_next().await? {
        if let LayerItem::Data(data) = item {
            json.extend_from_slice(&data);
        }
    }
    serde_json::from_slice(&json).map_err(|cause| Error::io("cannot read the list of changes", cause.into()))
}

fn to_candidate(change: FilesystemChange) -> Result<Candidate> {
    // The engine answers in JSON, where a name that is not UTF-8 has lost its bytes.
    if change.path.contains(char::REPLACEMENT_CHARACTER) {
        let message = "this engine's storage driver cannot report a name that is not UTF-8";
        return Err(Error::new(ErrorKind::Unsupported, message).with_path(change.path));
    }
    Ok(match change.kind {
        DELETED => Candidate::Inherited(ByteString::from_os_str(change.path)),
        _ => Candidate::Written(ByteString::from_os_str(change.path)),
    })
}

/// Where a helper container finds the sandbox's layers. The helper's own root is the untouched image.
fn helper_layer_folders() -> LayerFolders {
    LayerFolders {
        written: ByteString::from_os_str(UPPER_MOUNT_POINT),
        image: ByteString::from_os_str("/"),
        skeleton: None,
        mount_points: RUNTIME_FOLDERS.map(ByteString::from_os_str).into(),
        single_user: None,
        id_map: None,
    }
}

/// Runs `job` in a helper container that only reads the sandbox's files, and runs none of the image's programs.
async fn run_helper(backend: &Arc<BackendState>, storage: Storage, job: LayerJob) -> Result<Streamed<LayerItem>> {
    let id = SandboxId::random(crate::NAME)?;
    tracing::debug!(sandbox = %id, "starting a helper container, to read a sandbox's changes or its image's files");
    let helper = NewContainer {
        create_body: helper_config(backend, &id, storage),
        name_state: NameState::new(SystemTime::now() + HELPER_LIFETIME),
        sandbox_id: id,
    };
    let StartedContainer {
        mut streams,
        remove_guard,
        ..
    } = start(backend, helper).await?;
    let line = to_line(&job).map_err(|cause| Error::io("cannot encode the job", cause))?;
    // A failed write means that the helper has ended, and its stderr will say why.
    streams.input.write_all(&line).await.ok();
    streams.input.flush().await.ok();
    // From here on the helper ends by itself, at the latest when its streams close.
    remove_guard.disarm();
    let output = HelperOutput {
        engine: backend.engine.clone(),
        streams,
        stderr: Vec::new(),
    };
    Ok(output.into_stream())
}

fn helper_config(backend: &BackendState, id: &SandboxId, storage: Storage) -> ContainerCreateBody {
    let mut mounts = vec![backend.agent_volume.mount()];
    if let Some(upper_folder) = storage.upper_folder {
        mounts.push(Mount {
            typ: Some(MountType::BIND),
            source: Some(upper_folder),
            target: Some(UPPER_MOUNT_POINT.into()),
            read_only: Some(true),
            ..Default::default()
        });
    }
    ContainerCreateBody {
        host_config: Some(HostConfig {
            auto_remove: Some(true),
            network_mode: Some("none".into()),
            log_config: Some(no_logging()),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(vec!["DAC_OVERRIDE".into()]),
            // SELinux labels would keep one container out of another's files.
            security_opt: Some(vec!["no-new-privileges=true".into(), "label=disable".into()]),
            mounts: Some(mounts),
            ..Default::default()
        }),
        ..for_static_program(&storage.image_id, Role::ReadLayer, common_labels(id))
    }
}

/// A helper container's output: data on stdout, and a final report on stderr.
struct HelperOutput {
    engine: Engine,
    streams: AttachContainerResults,
    stderr: Vec<u8>,
}

impl HelperOutput {
    fn into_stream(self) -> Streamed<LayerItem> {
        let batches = stream::try_unfold(Some(self), |output| async move {
            let Some(mut output) = output else {
                return Ok::<_, Error>(None);
            };
            Ok(Some(match output.next_stdout_chunk().await? {
                Some(item) => (vec![item], Some(output)),
                None => (parse_layer_report(&output.stderr)?, None),
            }))
        });
        batches
            .map_ok(|items| stream::iter(items).map(Ok))
            .try_flatten()
            .boxed()
    }

    /// Collects stderr on the way. Returns `None` once the helper has ended.
    async fn next_stdout_chunk(&mut self) -> Result<Option<LayerItem>> {
        loop {
            match self
                .engine
                .call(OPERATION_TIMEOUT, self.streams.output.try_next())
                .await?
            {
                Some(LogOutput::StdOut { message }) => return Ok(Some(LayerItem::Data(message))),
                Some(other) => self.stderr.extend_from_slice(other.as_ref()),
                None => return Ok(None),
            }
        }
    }
}
