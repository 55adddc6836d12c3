//! A short-lived container that reads a sandbox's files or its image's, where this client cannot read them itself.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::LayerItem;
use sandkit_core::{Error, Result, SandboxId, Streamed};
use sandkit_host::parse_layer_report;
use sandkit_protocol::Role;
use sandkit_protocol::layer::{LayerFolders, LayerJob, RUNTIME_FOLDERS};
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::ByteString;
use tokio::io::AsyncWriteExt;

use crate::container_config::{common_labels, for_static_program, no_logging};
use crate::container_name::NameState;
use crate::engine::{Engine, OPERATION_TIMEOUT};
use crate::start::{NewContainer, StartedContainer, start};
use crate::state::BackendState;

/// Where a helper container sees the path that it is given.
const MOUNT_POINT: &str = "/dev/.written";
/// After this time `gc` may remove a helper container that still runs.
const HELPER_LIFETIME: Duration = Duration::from_secs(3600);

/// Where a helper container finds the sandbox's layers. The helper's own root is the untouched image.
pub(crate) fn layer_folders() -> LayerFolders {
    LayerFolders {
        written: ByteString::from_os_str(MOUNT_POINT),
        image: ByteString::from_os_str("/"),
        mount_points: RUNTIME_FOLDERS.map(ByteString::from_os_str).into(),
        ..LayerFolders::default()
    }
}

/// Runs `job` in a helper container that only reads the sandbox's files, and runs none of the image's programs.
///
/// `mounted` is a path on the engine's machine, which the job finds as [`LayerFolders::written`].
pub(crate) async fn run(
    backend: &Arc<BackendState>,
    image_id: &str,
    mounted: Option<&str>,
    job: LayerJob,
) -> Result<Streamed<LayerItem>> {
    let id = SandboxId::random(crate::NAME)?;
    tracing::debug!(sandbox = %id, "starting a helper container, to read a sandbox's changes or its image's files");
    let helper = NewContainer {
        create_body: helper_config(backend, &id, image_id, mounted),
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

fn helper_config(backend: &BackendState, id: &SandboxId, image_id: &str, mounted: Option<&str>) -> ContainerCreateBody {
    let mut mounts = vec![backend.agent_volume.mount()];
    if let Some(source) = mounted {
        mounts.push(Mount {
            typ: Some(MountType::BIND),
            source: Some(source.to_owned()),
            target: Some(MOUNT_POINT.into()),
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
        ..for_static_program(image_id, Role::ReadLayer, common_labels(id))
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

/// All that a job prints.
pub(crate) async fn collect_output(mut output: Streamed<LayerItem>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(item) = output.try_next().await? {
        if let LayerItem::Data(data) = item {
            bytes.extend_from_slice(&data);
        }
    }
    Ok(bytes)
}
