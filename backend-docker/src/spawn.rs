//! Makes and starts containers.

use std::sync::Arc;

use bollard::container::AttachContainerResults;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{AttachContainerOptions, CreateContainerOptions};
use sandkit_core::driver::{Opened, Section, SpawnRequest};
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result, SandboxId, SandboxInfo};
use sandkit_host::{AgentSandbox, Record, host_mounts};
use sandkit_protocol::boot::Resident;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::Raw;
use tokio::io::AsyncWriteExt;

use crate::container::{self, Container, Input, whole_millis};
use crate::engine::{Engine, SLOW};
use crate::shortcut::{self, Shortcut};
use crate::{Host, agent_volume, images, inventory, settings};

pub(crate) async fn spawn(host: &Arc<Host>, SpawnRequest { spec, progress, .. }: SpawnRequest) -> Result<Opened> {
    let (mut info, home) = (
        SandboxInfo::new(SandboxId::random(crate::NAME)?, &spec),
        host.home.clone(),
    );
    let (mounts, mut info) = blocking(move || Ok((host_mounts(&mut info, &home)?, info))).await?;
    let restoring = host.snapshots.restoring(&spec).await?;
    let image = images::base(
        host,
        spec.get_image(),
        restoring.as_ref().map(|restoring| &restoring.layer),
        &progress,
    )
    .await?;

    // The lifetime starts once the image is there.
    info.created_at = std::time::SystemTime::now();
    info.expires_at = whole_millis(info.created_at + spec.get_lifetime());
    (info.image, info.image_id) = (image.info.name, image.identity);
    let env = image.config.apply(&spec, &mut info);
    let record = Record::new(info.clone())?;
    let body = settings::container(
        host,
        &spec,
        &image.id,
        &mounts,
        inventory::labels(&info.id, Some(record.encode()?)),
    )?;
    let is_mounted = |volume: &String| {
        mounts
            .iter()
            .any(|mount| sandkit_core::GuestPath::from(volume).starts_with(&mount.guest))
    };
    let (mut attached, unclaimed, shortcut) =
        start_with_shortcut(host, inventory::name(&info.id, info.expires_at), body).await?;
    let resident = Resident {
        boot: record.boot(env),
        lifetime: spec.get_lifetime(),
        memory_is_limited: info.limits.memory.is_some(),
        restore: restoring
            .as_ref()
            .map(|restoring| restoring.plan(&spec, &info.user, None)),
        volumes: image
            .volumes
            .iter()
            .filter(|volume| !is_mounted(volume))
            .map(Raw::os)
            .collect(),
        shortcut: shortcut.as_ref().map(|_| Raw::os(shortcut::INSIDE)),
    };
    let mut container = Container::new(Arc::clone(host), unclaimed.id().to_owned(), record.clone());
    let ready = async {
        greet(
            &mut attached.input,
            &resident,
            restoring.map(|restoring| restoring.layer.tar),
        )
        .await?;
        container.own(attached.output, attached.input, shortcut).await?;
        let sandbox = AgentSandbox::launched(Arc::new(container), &record, spec.get_secrets())?;
        sandbox.check(0).await?;
        if record.is_detached() {
            sandbox.detach().await?;
        }
        Ok(sandbox)
    };
    let (sandbox, unclaimed) = unclaimed.unless_failed(ready.await).await?;
    unclaimed.claim();
    Ok(Opened::new(Arc::new(sandbox), info))
}

/// Sends the agent its settings and its layer. If it stops reading it has ended, and a call will say why.
async fn greet(input: &mut Input, resident: &Resident, mut layer: Option<Section>) -> Result<()> {
    let mut chunk = to_line(resident).map_err(|cause| Error::io("cannot encode the agent's settings", cause))?;
    loop {
        let sent = tokio::time::timeout(SLOW, async { input.write_all(&chunk).await.and(input.flush().await) }).await;
        let Some(mut rest) = layer.filter(|rest| rest.length > 0 && matches!(sent, Ok(Ok(())))) else {
            return Ok(());
        };
        (chunk, layer) = blocking(move || {
            chunk.clear();
            std::io::copy(&mut std::io::Read::take(&mut rest, 1 << 20), &mut chunk)
                .map_err(|cause| Error::io("cannot read the layer", cause))?;
            Ok((chunk, Some(rest)))
        })
        .await?;
    }
}

/// An engine may not see the socket, as when it is confined or this process is in a container.
async fn start_with_shortcut(
    host: &Arc<Host>,
    name: String,
    body: ContainerCreateBody,
) -> Result<(AttachContainerResults, Unclaimed, Option<Shortcut>)> {
    let home = host.home.clone();
    let shortcut = if host.tries_shortcut {
        blocking(move || Ok(Shortcut::open(&home))).await?
    } else {
        None
    };
    if let Some(shortcut) = shortcut {
        match start(host, name.clone(), shortcut.mounted_in(body.clone())).await {
            Ok((attached, unclaimed)) => return Ok((attached, unclaimed, Some(shortcut))),
            // Engines word a refused mount in many ways, and any other cause will come up again.
            Err(error) if error.kind() != ErrorKind::Unreachable => {}
            Err(error) => return Err(error),
        }
    }
    start(host, name, body)
        .await
        .map(|(attached, unclaimed)| (attached, unclaimed, None))
}

/// Starts a container that runs the guest program, with its streams attached.
pub(crate) async fn start(
    host: &Arc<Host>,
    name: String,
    body: ContainerCreateBody,
) -> Result<(AttachContainerResults, Unclaimed)> {
    let host = Arc::clone(host);
    // The engine finishes a call whose caller has left, so this runs to its end in a task of its
    // own. If nobody takes the result, dropping it removes the container.
    let started = tokio::spawn(async move {
        match attempt(&host.engine, &name, body.clone()).await {
            Err(error) if error.message().contains(agent_volume::PROGRAM) => {
                agent_volume::fill(&host, body.image.as_deref().unwrap_or_default()).await?;
                attempt(&host.engine, &name, body).await
            }
            settled => settled,
        }
    });
    started
        .await
        .map_err(|cause| Error::io("the start was interrupted", cause.into()))?
}

async fn attempt(
    engine: &Engine,
    name: &str,
    body: ContainerCreateBody,
) -> Result<(AttachContainerResults, Unclaimed)> {
    let options = CreateContainerOptions {
        name: Some(name.to_owned()),
        ..Default::default()
    };
    let created = engine
        .call(SLOW, engine.api.create_container(Some(options), body))
        .await?;
    let unclaimed = Unclaimed(Some((engine.clone(), created.id.clone())));
    let started = async {
        if let Some(warning) = created
            .warnings
            .iter()
            .find(|warning| warning.contains("discarded") || warning.contains("not support"))
        {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("the engine would ignore an option: {warning}"),
            ));
        }
        let streams = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = engine
            .call(SLOW, engine.api.attach_container(&created.id, Some(streams)))
            .await?;
        engine
            .call(SLOW, engine.api.start_container(&created.id, None))
            .await
            .map(|()| attached)
    };
    unclaimed.unless_failed(started.await).await
}

/// Removes a container, even a detached one, whose start failed or was cancelled.
pub(crate) struct Unclaimed(Option<(Engine, String)>);

impl Unclaimed {
    fn id(&self) -> &str {
        self.0.as_ref().map_or("", |(_, id)| id)
    }

    pub(crate) fn claim(mut self) {
        self.0 = None;
    }

    /// After a failure, returns once the container is gone.
    async fn unless_failed<T>(self, outcome: Result<T>) -> Result<(T, Self)> {
        match (outcome, &self.0) {
            (Err(error), Some((engine, id))) => {
                container::remove(engine, id).await.ok();
                self.claim();
                Err(error)
            }
            (outcome, _) => outcome.map(|value| (value, self)),
        }
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some(((engine, id), runtime)) = self.0.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(async move { container::remove(&engine, &id).await });
        }
    }
}
