//! Finds a container's changes without committing it, which would lose writes and pile up layers.

use std::sync::Arc;

use bollard::container::LogOutput;
use bollard::models::{ChangeType, ContainerCreateBody, HostConfig, HostConfigLogConfig, Mount, MountType};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{LayerItem, async_trait};
use sandkit_core::{Error, ErrorKind, Result, SandboxId, Streamed};
use sandkit_host::{AgentSandbox, Changes, Saver, Snapshots, gone, layer_job_outcome};
use sandkit_protocol::layer::{Candidate, Disk, Job, RUNTIME_FOLDERS};
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::Raw;
use tokio::io::AsyncWriteExt;

use crate::container::Container;
use crate::engine::{QUICK, SLOW, with_any_state};
use crate::{Host, inventory};

/// Where a helper sees the sandbox's upper folder.
const WRITTEN: &str = "/dev/.written";

struct Storage {
    image: String,
    /// On the engine's machine, where the driver is a plain overlay.
    upper: Option<String>,
}

impl Container {
    async fn storage(&self) -> Result<Storage> {
        let engine = &self.host.engine;
        let found = engine
            .find(QUICK, with_any_state(engine.api.inspect_container(&self.id, None)))
            .await?
            .ok_or_else(|| gone(None))?;
        let upper = found
            .graph_driver
            .and_then(|mut driver| driver.data.remove("UpperDir"))
            .filter(|_| self.host.has_plain_overlay);
        Ok(Storage {
            image: found.image.unwrap_or_default(),
            upper,
        })
    }

    /// The upper folder takes as long as the changes. The engine compares every file of the image.
    async fn candidates(&self) -> Result<Vec<Candidate>> {
        let (Storage { image, upper }, engine) = (self.storage().await?, &self.host.engine);
        if upper.is_some() {
            let printed = run_job(&self.host, image, upper, Job::Survey(disk())).await?;
            let json = printed.try_fold(Vec::new(), async |mut json, item| {
                json.extend_from_slice(if let LayerItem::Data(data) = &item { data } else { &[] });
                Ok(json)
            });
            return serde_json::from_slice(&json.await?)
                .map_err(|cause| Error::io("cannot read the list of changes", cause.into()));
        }
        let changes = engine
            .call(SLOW, engine.api.container_changes(&self.id))
            .await?
            .into_iter()
            .flatten();
        let candidates = changes.map(|change| match change.kind {
            // The engine's answer is JSON, in which such a name has lost its bytes.
            _ if change.path.contains(char::REPLACEMENT_CHARACTER) => Err(Error::new(
                ErrorKind::Unsupported,
                "this engine's storage driver cannot report a name that is not UTF-8",
            )
            .with_path(change.path)),
            ChangeType::_2 => Ok(Candidate::Inherited(Raw::os(change.path))),
            _ => Ok(Candidate::Written(Raw::os(change.path))),
        });
        candidates.collect()
    }
}

#[async_trait]
impl Saver for Container {
    fn snapshots(&self) -> &Snapshots {
        &self.host.snapshots
    }

    async fn changes(&self, agent: &AgentSandbox) -> Result<Changes> {
        let held = agent.hold_to_pack().await?;
        held.pack(self.candidates().await?).await
    }

    async fn originals(&self, _: &AgentSandbox, paths: Vec<Raw>) -> Result<Streamed<LayerItem>> {
        run_job(
            &self.host,
            self.storage().await?.image,
            None,
            Job::Originals { disk: disk(), paths },
        )
        .await
    }
}

/// As a helper sees it, whose own root is the untouched image.
fn disk() -> Disk {
    Disk {
        written: Raw::os(WRITTEN),
        image: Raw::os("/"),
        skeleton: None,
        mounted: RUNTIME_FOLDERS.map(Raw::os).into(),
        sole_owner: None,
    }
}

/// Runs `job` in a container of `image` that can only read, and runs nothing of the image's.
async fn run_job(host: &Arc<Host>, image: String, upper: Option<String>, job: Job) -> Result<Streamed<LayerItem>> {
    let id = SandboxId::random(crate::NAME)?;
    let upper = upper.map(|source| Mount {
        typ: Some(MountType::BIND),
        source: Some(source),
        target: Some(WRITTEN.into()),
        read_only: Some(true),
        ..Default::default()
    });
    let body = ContainerCreateBody {
        host_config: Some(HostConfig {
            auto_remove: Some(true),
            network_mode: Some("none".into()),
            log_config: Some(HostConfigLogConfig {
                typ: Some("none".into()),
                config: None,
            }),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(vec!["DAC_OVERRIDE".into()]),
            // SELinux would keep one container out of another's files.
            security_opt: Some(vec!["no-new-privileges=true".into(), "label=disable".into()]),
            mounts: Some([host.agent.mount()].into_iter().chain(upper).collect()),
            ..Default::default()
        }),
        ..crate::settings::attached(&image, "layer", inventory::labels(&id, None))
    };
    let name = inventory::name(&id, std::time::SystemTime::now() + 12 * SLOW);
    let (mut attached, unclaimed) = crate::spawn::start(host, name, body).await?;
    let line = to_line(&job).map_err(|cause| Error::io("cannot encode the job", cause))?;
    // If this fails the job has ended, and its report says why.
    attached
        .input
        .write_all(&line)
        .await
        .and(attached.input.flush().await)
        .ok();
    // From here on it ends by itself, at the latest when its streams close.
    unclaimed.claim();
    let engine = host.engine.clone();
    let items = stream::try_unfold(Some((attached, Vec::new())), move |state| {
        let engine = engine.clone();
        async move {
            let Some((mut attached, mut stderr)) = state else {
                return Ok(None);
            };
            let items = match engine.call(SLOW, attached.output.try_next()).await? {
                Some(LogOutput::StdOut { message }) => vec![LayerItem::Data(message)],
                Some(other) => {
                    stderr.extend_from_slice(other.as_ref());
                    Vec::new()
                }
                None => return Ok::<_, Error>(Some((layer_job_outcome(&stderr)?, None))),
            };
            Ok(Some((items, Some((attached, stderr)))))
        }
    });
    Ok(items.map_ok(|items| stream::iter(items).map(Ok)).try_flatten().boxed())
}
