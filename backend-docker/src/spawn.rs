//! Turns a spec into a running sandbox: the image, then the container, then the agent.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use bollard::container::AttachContainerResults;
use sandkit_core::driver::{Opened, Reporter, Section, SpawnRequest};
use sandkit_core::internal::{blocking, hostname_taken};
use sandkit_core::{Capability, Caveat, CaveatScope, Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, Spec};
use sandkit_host::{
    AgentDriver, ContainerKeeper, HostMount, SandboxDescriptor, SandboxInstance, Stack, has_router_program,
    layer_error, resolve_mounts,
};
use sandkit_protocol::config::{AgentConfig, ContainerAgentConfig};
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::ByteString;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use crate::capabilities::NO_KEEPER_FIX;
use crate::channel_socket::{self, ChannelSocket};
use crate::container::{AttachedStdin, Container};
use crate::container_name::{NameState, truncate_to_millis};
use crate::engine::OPERATION_TIMEOUT;
use crate::images::EngineImage;
use crate::local_vm::LocalVm;
use crate::start::{NewContainer, StartedContainer, start};
use crate::state::BackendState;
use crate::{caveats, container_config, images, inventory, layers};

const LAYER_CHUNK_BYTES: u64 = 1 << 20;

pub(crate) async fn spawn(backend: &Arc<BackendState>, request: SpawnRequest) -> Result<Opened> {
    let spec = request.spec.clone();
    match try_spawn(backend, request).await {
        Err(error) => Err(backend.snapshots.explain_failed_restore(&spec, error).await),
        opened => opened,
    }
}

async fn try_spawn(backend: &Arc<BackendState>, request: SpawnRequest) -> Result<Opened> {
    let SpawnRequest { spec, progress, .. } = request;
    let mut info = SandboxInfo::new(SandboxId::random(crate::NAME)?, &spec);
    let home = backend.home.clone();
    let (mounts, mut info) = blocking(move || Ok((resolve_mounts(&mut info, &home)?, info))).await?;
    let mounts = Arc::new(mounts);
    let mut restore = backend.snapshots.restore_source(&spec).await?;

    let started = Instant::now();
    let base = restore.as_ref().map(|restore| &restore.image);
    let image = images::for_sandbox(backend, spec.get_image(), base, &progress).await?;
    let mut stacked_image = None;
    if let Some(mut source) = restore.take() {
        stacked_image = image_with_layers(backend, &spec, &image, &source.stack, &progress).await;
        let (store, is_mounted) = (backend.snapshots.clone(), stacked_image.is_some());
        restore = Some(blocking(move || source.pack_unmounted(is_mounted, &store.folder()?).map(|()| source)).await?);
    }
    tracing::debug!(sandbox = %info.id, image = ?image.info.name, elapsed = ?started.elapsed(), "the image is ready");

    // Time spent on a pull does not count towards the lifetime.
    info.created_at = SystemTime::now();
    info.expires_at = truncate_to_millis(info.created_at + spec.get_lifetime());
    info.image = image.info.name;
    info.image_id = image.identity;
    let env = image.config.apply(&spec, &mut info);
    let caveats = sandbox_caveats(backend, &info, Arc::clone(&mounts)).await?;
    info.caveats.extend(caveats);
    let mut descriptor = describe(backend, &info).await?;
    let stack = restore
        .as_ref()
        .map(|restore| restore.stack.clone())
        .unwrap_or_default();
    descriptor.layers = stack.layers().to_vec();
    descriptor.engine_image = stacked_image.is_some().then(|| image.engine_id.clone());
    let container_image = stacked_image.unwrap_or(image.engine_id);

    let new_container = NewContainer {
        sandbox_id: info.id.clone(),
        name_state: NameState::new(info.expires_at),
        create_body: container_config::for_sandbox(backend, &spec, &info, &container_image, &mounts, &descriptor)?,
    };
    let (started_container, socket) = match backend.local_vm {
        Some(vm) => (start_in_vm(backend, vm, new_container, &mounts).await?, None),
        None => start_with_channel_socket(backend, new_container).await?,
    };
    let StartedContainer {
        container_id,
        streams,
        remove_guard,
    } = started_container;

    let started = Instant::now();
    let mut agent_config = agent_config(&descriptor, &info, env, &image.volumes, socket.is_some());
    agent_config.lifetime = spec.get_lifetime();
    agent_config.restore = restore
        .as_ref()
        .and_then(|restore| restore.plan(&spec, &info.user, None));
    let mut container = Container::new(Arc::clone(backend), container_id, descriptor.clone());
    container.is_owner = !descriptor.is_detached();
    let connect_to_agent = async {
        if !stack.layers().is_empty() {
            container.release_layers_on_drop();
            layers::link_for_sandbox(backend, descriptor.id(), stack).await?;
        }
        let layer = restore.and_then(|restore| restore.tar);
        configure_agent(&mut container, streams, socket, agent_config, layer, &mut info).await?;
        let container = Arc::new(container);
        let sandbox = AgentDriver::for_owner(Arc::<Container>::clone(&container), &descriptor, spec.get_secrets())?;
        finish_start(&container, &sandbox).await?;
        Ok(sandbox)
    };
    match connect_to_agent.await {
        Ok(sandbox) => {
            remove_guard.disarm();
            tracing::debug!(sandbox = %info.id, elapsed = ?started.elapsed(), "the agent is ready");
            Ok(sandbox.into_opened(info))
        }
        Err(error) => {
            remove_guard.run().await;
            Err(error)
        }
    }
}

async fn sandbox_caveats(
    backend: &BackendState,
    info: &SandboxInfo,
    mounts: Arc<Vec<HostMount>>,
) -> Result<Vec<Caveat>> {
    let system = &backend.facts.system;
    let mut found = Vec::from_iter(caveats::for_storage(system, backend.runtime.as_deref()));
    if info.network == Network::Direct {
        found.push(sandkit_host::caveats::no_raw_sockets());
    }
    if let Some(selinux) = caveats::for_selinux(system)
        && backend.is_on_this_machine
        && blocking(move || Ok(caveats::has_unlabelled_source(&mounts))).await?
    {
        found.push(selinux);
    }
    Ok(found)
}

/// The engine's id for an image that has the layers of `stack`. `None` if those layers must be copied into the container.
async fn image_with_layers(
    backend: &Arc<BackendState>,
    spec: &Spec,
    image: &EngineImage,
    stack: &Stack,
    progress: &Reporter,
) -> Option<String> {
    // A client on another machine would lack the layers, and so could not save or compare the sandbox's files.
    let may_have_other_clients = spec.is_detached() && !backend.is_on_this_machine;
    if stack.layers().is_empty() || spec.flattens_owners() || may_have_other_clients {
        return None;
    }
    if !spec.get_mounts().is_empty() {
        let (stack, mounts) = (stack.clone(), spec.get_mounts().to_vec());
        let obstructs = move || stack.obstructs(&Vec::from_iter(mounts.iter().map(|mount| mount.guest().as_bytes())));
        if blocking(move || obstructs().map_err(layer_error)).await.ok()? {
            return None;
        }
    }
    // The copy meets any real fault again, and reports it.
    let loaded = layers::ensure_image(backend, image, stack, progress).await;
    loaded
        .inspect_err(|error| tracing::debug!(cause = ?error.message(), "cannot mount the layers"))
        .ok()
}

/// The agent's settings for the rest of the sandbox's lifetime, with nothing to restore.
pub(crate) fn agent_config(
    descriptor: &SandboxDescriptor,
    info: &SandboxInfo,
    env: BTreeMap<String, String>,
    volumes: &[String],
    has_socket: bool,
) -> ContainerAgentConfig {
    let mounts = info.mounts.iter().filter(|_| !volumes.is_empty());
    ContainerAgentConfig {
        agent: descriptor.agent_config(env),
        lifetime: info.expires_at.duration_since(SystemTime::now()).unwrap_or_default(),
        memory_is_limited: info.limits.memory.is_some(),
        restore: None,
        volumes: volumes.iter().map(ByteString::from_os_str).collect(),
        user_mounts: mounts
            .map(|mount| ByteString(mount.guest().as_bytes().to_vec()))
            .collect(),
        is_persistent: info.persistent,
        channel_socket: has_socket.then(|| ByteString::from_os_str(channel_socket::GUEST_PATH)),
    }
}

/// Gives the agent of a container that has just started its settings and any `layer`, and opens the channel to it.
pub(crate) async fn configure_agent(
    container: &mut Container,
    mut streams: AttachContainerResults,
    socket: Option<ChannelSocket>,
    config: ContainerAgentConfig,
    layer: Option<Section>,
    info: &mut SandboxInfo,
) -> Result<()> {
    send_config_and_layer(&mut streams.input, &config, layer).await?;
    let agent_socket = container.await_agent(streams, socket).await?;
    hand_over_socket(container, info, config.agent, agent_socket).await
}

/// Waits for the agent, and lets a detached sandbox outlive this client.
pub(crate) async fn finish_start(container: &Container, sandbox: &AgentDriver) -> Result<()> {
    // No bytes are left to restore, because any layer has already been written to stdin.
    sandbox.wait_until_ready(0).await?;
    if container.descriptor.is_detached() {
        sandbox.detach().await?;
    }
    match &container.keeper {
        Some(keeper) => keeper.publish(&container.descriptor).await,
        None => Ok(()),
    }
}

/// Makes the sandbox's descriptor, which says whether the sandbox is to have a keeper.
async fn describe(backend: &Arc<BackendState>, info: &SandboxInfo) -> Result<SandboxDescriptor> {
    let mut descriptor = SandboxDescriptor::new(info.clone())?;
    if let Some(group) = &info.group {
        inventory::require_same_kind_of_members(backend, group).await?;
    }
    if backend.has_keepers() && (info.detached || info.group.is_some()) {
        let folder = backend.home.state_path(crate::NAME).join(info.id.as_str());
        descriptor.keeper_folder = Some(ByteString::from_os_str(folder));
        descriptor.has_router = info.detached && has_router_program() && info.network != Network::Direct;
    } else if let Some((group, hostname)) = descriptor.member_name()
        && inventory::find_member(backend, group, hostname).await?.is_some()
    {
        return Err(hostname_taken(group, hostname));
    }
    Ok(descriptor)
}

/// Gives the socket to the agent to a new keeper, if the sandbox is to have one, and otherwise to the owner.
async fn hand_over_socket(
    container: &mut Container,
    info: &mut SandboxInfo,
    config: AgentConfig,
    agent_socket: Option<UnixStream>,
) -> Result<()> {
    let no_socket = "the engine could not mount a socket for the sandbox's keeper";
    let descriptor = &container.descriptor.clone();
    match (agent_socket, &descriptor.keeper_folder) {
        (Some(socket), Some(_)) => {
            let backend = &container.backend;
            let facts = serde_json::to_string(&backend.facts)
                .map_err(|cause| Error::io("cannot encode the engine's facts", cause.into()))?;
            container.keeper =
                Some(ContainerKeeper::start(&backend.home, descriptor, config, info.expires_at, socket, facts).await?);
        }
        (Some(socket), None) => container.set_owner_channel(socket.into()),
        (None, Some(_)) if info.group.is_some() => {
            // If the agent has ended, that is the better error.
            container.info().await?;
            let error = Error::new(
                ErrorKind::Unsupported,
                format!("`group` cannot be honoured: {no_socket}"),
            );
            return Err(error.with_fix("set `channel=engine` for every member"));
        }
        (None, Some(_)) => {
            let message = format!("the sandbox has its network only while a client is connected, since {no_socket}");
            let caveat = Caveat::new("no_keeper", CaveatScope::Rare, message, NO_KEEPER_FIX);
            info.caveats.push(caveat.withdrawing(Capability::DetachedEgress));
        }
        (None, None) => {}
    }
    Ok(())
}

/// Starts the container, and removes it again if one of its `mounts` is not this computer's folder.
async fn start_in_vm(
    backend: &Arc<BackendState>,
    vm: LocalVm,
    new_container: NewContainer,
    mounts: &[HostMount],
) -> Result<StartedContainer> {
    let started = start(backend, new_container).await;
    let container = started.map_err(|error| vm.explain_failed_start(error, mounts))?;
    if let Err(error) = vm
        .require_shared(&backend.engine, &container.container_id, mounts)
        .await
    {
        container.remove_guard.run().await;
        return Err(error);
    }
    Ok(container)
}

/// Starts the container with a channel socket mounted, or without one if that fails.
///
/// An engine may not see the socket's file, as when the engine is confined or this process is in a container.
async fn start_with_channel_socket(
    backend: &Arc<BackendState>,
    new_container: NewContainer,
) -> Result<(StartedContainer, Option<ChannelSocket>)> {
    let home = backend.home.clone();
    if backend.tries_channel_socket
        && let Some(socket) = blocking(move || Ok(ChannelSocket::open(&home))).await?
    {
        let mut with_socket = new_container.clone();
        socket.add_mount(&mut with_socket.create_body);
        match start(backend, with_socket).await {
            Ok(container) => return Ok((container, Some(socket))),
            Err(error) if error.kind() == ErrorKind::Unreachable => return Err(error),
            // Engines word a refused mount in many ways, and any other cause will fail the retry too.
            Err(error) => tracing::debug!(
                sandbox = %new_container.sandbox_id, cause = ?error.message(),
                "the start failed, so retrying without the channel socket"
            ),
        }
    }
    Ok((start(backend, new_container).await?, None))
}

/// Writes the agent's configuration to its stdin, followed by the snapshot layer to restore, if any.
///
/// A failed write is not an error here. It means that the agent has ended, and the first call will report why.
async fn send_config_and_layer(
    stdin: &mut AttachedStdin,
    config: &ContainerAgentConfig,
    layer: Option<Section>,
) -> Result<()> {
    let mut chunk = to_line(config).map_err(|cause| Error::io("cannot encode the agent's settings", cause))?;
    let mut is_agent_reading = try_write(stdin, &chunk).await;
    let Some(mut layer) = layer else {
        return Ok(());
    };
    while is_agent_reading && layer.length > 0 {
        (chunk, layer) = blocking(move || {
            chunk.clear();
            io::copy(&mut layer.by_ref().take(LAYER_CHUNK_BYTES), &mut chunk)
                .map_err(|cause| Error::io("cannot read the layer", cause))?;
            Ok((chunk, layer))
        })
        .await?;
        is_agent_reading = try_write(stdin, &chunk).await;
    }
    Ok(())
}

/// Returns whether all of `data` was written in time.
async fn try_write(stdin: &mut AttachedStdin, data: &[u8]) -> bool {
    let write = async {
        stdin.write_all(data).await?;
        stdin.flush().await
    };
    matches!(tokio::time::timeout(OPERATION_TIMEOUT, write).await, Ok(Ok(())))
}
