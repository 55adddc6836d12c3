//! Starts the container of a stopped sandbox again.

use std::sync::Arc;

use sandkit_core::driver::Opened;
use sandkit_core::internal::{blocking, run_to_completion};
use sandkit_core::{ErrorKind, Result, SandboxId, Spec};
use sandkit_host::{AgentDriver, ContainerKeeper, resolve_mounts};
use sandkit_support::LogFailure;

use crate::channel_socket::{self, ChannelSocket};
use crate::container::Container;
use crate::inventory;
use crate::spawn::{agent_config, configure_agent, finish_start};
use crate::start::attach_and_start;
use crate::state::BackendState;

pub(crate) async fn restart(backend: &Arc<BackendState>, id: &SandboxId) -> Result<Opened> {
    let (backend, id) = (Arc::clone(backend), id.clone());
    // The engine finishes a start even if the caller is cancelled, and the agent would then wait for its settings.
    run_to_completion(async move {
        let _turn = backend.lock_against_start(&id).await?;
        let (listed, descriptor, mut info) = inventory::find(&backend, &id).await?;
        if !info.stopped {
            return inventory::connect(&backend, &id).await;
        }
        let container = || Container::new(Arc::clone(&backend), listed.container_id.clone(), descriptor.clone());
        let home = backend.home.clone();
        blocking(move || resolve_mounts(&mut info, &home)).await?;
        let opened = match start_container(container()).await {
            // After a start that the engine refused, the engine closes the next start's stdin, which ends the agent.
            Err(error) if error.kind() == ErrorKind::Stopped => start_container(container()).await,
            opened => opened,
        };
        if opened.is_err() {
            container()
                .kill()
                .await
                .log_failure("stop a sandbox that did not start");
        }
        opened
    })
    .await
}

async fn start_container(mut container: Container) -> Result<Opened> {
    let backend = Arc::clone(&container.backend);
    let descriptor = container.descriptor.clone();
    let name_state = container.update_name_state(|state| state.is_paused = false).await?;
    let mut info = name_state.sandbox_info(&descriptor, false);
    let image = container.base_image().await?;
    // A container that does not run may not show its overlay.
    container.storage.take();
    let spec = info
        .env
        .iter()
        .fold(Spec::new(), |spec, (name, value)| spec.env(name, value));
    // Only the variables come from the image again. The user and the work folder were settled at the spawn.
    let env = image.config.apply(&spec, &mut info.clone());
    // After a crash, the last keeper's folder is still there.
    ContainerKeeper::remove(&backend.home, descriptor.id()).await?;

    let socket = reopen_socket(&container).await?;
    let config = agent_config(&descriptor, &info, env, &image.volumes, socket.is_some());
    let streams = attach_and_start(&backend.engine, descriptor.id(), &container.container_id).await?;
    configure_agent(&mut container, streams, socket, config, None, &mut info).await?;
    if let Some(policy) = name_state.network_json {
        ContainerKeeper::store_network_policy(&descriptor, policy).await?;
    }
    let container = Arc::new(container);
    let sandbox = AgentDriver::for_restart(Arc::<Container>::clone(&container), &descriptor, &info)?;
    finish_start(&container, &sandbox).await?;
    Ok(sandbox.into_opened(info))
}

/// Listens at the path that the container has mounted, if it has one and this client can.
async fn reopen_socket(container: &Container) -> Result<Option<ChannelSocket>> {
    let inspected = container
        .backend
        .engine
        .inspect_container(&container.container_id)
        .await?;
    let mut mounts = inspected.and_then(|container| container.mounts).into_iter().flatten();
    let mount = mounts.find(|mount| mount.destination.as_deref() == Some(channel_socket::GUEST_PATH));
    let path = mount
        .and_then(|mount| mount.source)
        .filter(|_| container.backend.is_on_this_machine);
    blocking(move || Ok(path.and_then(|path| ChannelSocket::reopen(path.as_ref())))).await
}
