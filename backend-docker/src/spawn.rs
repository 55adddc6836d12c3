//! Makes and starts a sandbox's container.

use std::sync::Arc;

use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{AttachContainerOptions, CreateContainerOptions};
use sandkit_core::driver::{Opened, SpawnRequest, blocking};
use sandkit_core::{Error, ErrorKind, Result, SandboxId, SandboxInfo};
use sandkit_guest::boot::Resident;
use sandkit_guest::plan::to_line;
use sandkit_host::{AgentSandbox, Record, host_mounts};
use sandkit_image::Freshness;
use tokio::io::AsyncWriteExt;

use crate::container::{self, Container, whole_millis};
use crate::engine::{Engine, SLOW};
use crate::{Host, agent_volume, images, inventory, settings};

/// What it takes to start the container, more than once if need be.
struct Launch {
    host: Arc<Host>,
    record: Record,
    name: String,
    body: ContainerCreateBody,
    resident: Resident,
}

pub(crate) async fn spawn(host: &Arc<Host>, SpawnRequest { spec, progress, .. }: SpawnRequest) -> Result<Opened> {
    let (mounted, home) = (spec.clone(), host.home.clone());
    let mounts = blocking(move || host_mounts(&mounted, &home)).await?;
    let image = images::ready(host, spec.get_image(), Freshness::Cached, &progress).await?;

    let mut info = SandboxInfo::new(SandboxId::random(crate::NAME)?, &spec);
    info.expires_at = whole_millis(info.expires_at);
    let env = image.config.apply(&spec, &mut info);
    let record = Record::new(info.clone())?;
    let launch = Launch {
        host: Arc::clone(host),
        name: inventory::name(&info.id, info.expires_at),
        body: settings::container(
            host,
            &spec,
            &image.id,
            &mounts,
            inventory::labels(&info.id, Some(record.encode()?)),
        )?,
        resident: Resident {
            boot: record.boot(env),
            lifetime: spec.get_lifetime(),
            memory_is_limited: info.limits.memory.is_some(),
        },
        record,
    };
    // The engine finishes a call whose caller has left, so this runs to its end in a task of its
    // own. If nobody takes the result, dropping it removes the container.
    let started = tokio::spawn(async move {
        match launch.attempt().await {
            Err(error) if error.message().contains(agent_volume::PROGRAM) => {
                agent_volume::fill(&launch.host, &image.id).await?;
                launch.attempt().await
            }
            settled => settled,
        }
    });
    let (sandbox, unclaimed) =
        started.await.map_err(|cause| Error::io("the start was interrupted", cause.into()))??;
    unclaimed.claim();
    Ok(Opened::new(Arc::new(sandbox), info))
}

impl Launch {
    async fn attempt(&self) -> Result<(AgentSandbox, Unclaimed)> {
        let engine = &self.host.engine;
        let options = CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() };
        let created = engine.call(SLOW, engine.api.create_container(Some(options), self.body.clone())).await?;
        let started = match created
            .warnings
            .iter()
            .find(|warning| warning.contains("discarded") || warning.contains("not support"))
        {
            Some(warning) => {
                Err(Error::new(ErrorKind::Unsupported, format!("the engine would ignore an option: {warning}")))
            }
            None => self.start(&created.id).await,
        };
        match started {
            Ok(sandbox) => Ok((sandbox, Unclaimed(Some((engine.clone(), created.id))))),
            Err(error) => {
                container::remove(engine, &created.id).await.ok();
                Err(error)
            }
        }
    }

    async fn start(&self, id: &str) -> Result<AgentSandbox> {
        let engine = &self.host.engine;
        let streams =
            AttachContainerOptions { stream: true, stdin: true, stdout: true, stderr: true, ..Default::default() };
        let mut attached = engine.call(SLOW, engine.api.attach_container(id, Some(streams))).await?;
        engine.call(SLOW, engine.api.start_container(id, None)).await?;
        let line = to_line(&self.resident).map_err(|cause| Error::io("cannot encode the agent's settings", cause))?;
        // If this fails the agent has ended, and the check says why.
        tokio::time::timeout(SLOW, async { attached.input.write_all(&line).await.and(attached.input.flush().await) })
            .await
            .ok();

        let container = Container::new(engine.clone(), id.to_owned(), self.record.clone());
        container.own(attached.output, attached.input);
        let sandbox = AgentSandbox::new(Arc::new(container), self.record.key());
        sandbox.check().await?;
        if self.record.is_detached() {
            sandbox.detach().await?;
        }
        Ok(sandbox)
    }
}

/// Removes a container, even a detached one, whose spawn was cancelled.
struct Unclaimed(Option<(Engine, String)>);

impl Unclaimed {
    fn claim(mut self) {
        self.0 = None;
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(((engine, id), runtime)) = self.0.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(async move { container::remove(&engine, &id).await });
        }
    }
}
