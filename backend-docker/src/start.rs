//! Creates, attaches to and starts a container that runs the static program.

use std::sync::Arc;
use std::time::Instant;

use bollard::container::AttachContainerResults;
use bollard::models::ContainerCreateBody;
use bollard::query_parameters::{AttachContainerOptions, CreateContainerOptions};
use sandkit_core::{Error, ErrorKind, Result, SandboxId};
use sandkit_support::CleanupGuard;

use crate::agent_volume::PROGRAM_PATH;
use crate::container_name::NameState;
use crate::engine::{Engine, OPERATION_TIMEOUT};
use crate::phrases;
use crate::state::BackendState;

/// A container to create.
#[derive(Clone)]
pub(crate) struct NewContainer {
    /// The sandbox's id. A helper container has a random one.
    pub(crate) sandbox_id: SandboxId,
    pub(crate) name_state: NameState,
    pub(crate) create_body: ContainerCreateBody,
}

/// A running container, with its stdin, stdout and stderr attached.
pub(crate) struct StartedContainer {
    pub(crate) container_id: String,
    pub(crate) streams: AttachContainerResults,
    /// Removes the container, even a detached one, if the caller fails or is cancelled before it disarms the guard.
    pub(crate) remove_guard: CleanupGuard,
}

/// Starts the container. If the agent's volume turns out to be empty, fills the volume and tries again.
pub(crate) async fn start(backend: &Arc<BackendState>, new_container: NewContainer) -> Result<StartedContainer> {
    let backend = Arc::clone(backend);
    // The engine finishes a call even if the caller is cancelled, so the start runs to its end in its own task.
    // If nobody takes the result, its guard removes the container.
    let task = tokio::spawn(async move {
        let engine = &backend.engine;
        match create_and_start(engine, new_container.clone()).await {
            Err(error) if phrases::reports_missing_program(error.message(), PROGRAM_PATH) => {
                tracing::debug!(sandbox = %new_container.sandbox_id, "the agent volume is empty, so filling it and retrying");
                let image = new_container.create_body.image.as_deref().unwrap_or_default();
                backend.agent_volume.fill(engine, &backend.image_store, image).await?;
                create_and_start(engine, new_container).await
            }
            result => result,
        }
    });
    task.await
        .map_err(|cause| Error::io("the start was interrupted", cause.into()))?
}

/// On failure, returns only once the container is gone, so that a retry can use the same name.
async fn create_and_start(engine: &Engine, new_container: NewContainer) -> Result<StartedContainer> {
    let NewContainer {
        sandbox_id,
        name_state,
        create_body,
    } = new_container;
    let started = Instant::now();
    let command: Vec<_> = create_body
        .entrypoint
        .iter()
        .chain(&create_body.cmd)
        .flatten()
        .cloned()
        .collect();
    let options = CreateContainerOptions {
        name: Some(name_state.encode(&sandbox_id)),
        ..Default::default()
    };
    let created = engine
        .call(
            OPERATION_TIMEOUT,
            engine.api.create_container(Some(options), create_body),
        )
        .await?;
    let container_id = created.id;
    let remove_guard = remove_guard(engine.clone(), container_id.clone());
    tracing::debug!(
        sandbox = %sandbox_id, container = %container_id, ?command, elapsed = ?started.elapsed(),
        "created the container"
    );

    let result = async {
        refuse_ignored_options(&created.warnings)?;
        attach_and_start(engine, &sandbox_id, &container_id).await
    };
    match result.await {
        Ok(streams) => Ok(StartedContainer {
            container_id,
            streams,
            remove_guard,
        }),
        Err(error) => {
            remove_guard.run().await;
            Err(error)
        }
    }
}

fn remove_guard(engine: Engine, container_id: String) -> CleanupGuard {
    CleanupGuard::new("remove the container", async move {
        engine.remove_container(&container_id).await.map(drop)
    })
}

fn refuse_ignored_options(warnings: &[String]) -> Result<()> {
    match warnings.iter().find(|warning| phrases::reports_ignored_option(warning)) {
        Some(warning) => Err(Error::new(
            ErrorKind::Unsupported,
            format!("the engine would ignore an option: {warning}"),
        )),
        None => Ok(()),
    }
}

/// Attaches before the start, so that none of the container's output is lost.
pub(crate) async fn attach_and_start(
    engine: &Engine,
    sandbox_id: &SandboxId,
    container_id: &str,
) -> Result<AttachContainerResults> {
    let started = Instant::now();
    let options = AttachContainerOptions {
        stream: true,
        stdin: true,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let streams = engine
        .call(
            OPERATION_TIMEOUT,
            engine.api.attach_container(container_id, Some(options)),
        )
        .await?;
    tracing::debug!(sandbox = %sandbox_id, elapsed = ?started.elapsed(), "attached to the container");

    let started = Instant::now();
    engine
        .call(OPERATION_TIMEOUT, engine.api.start_container(container_id, None))
        .await?;
    tracing::debug!(sandbox = %sandbox_id, elapsed = ?started.elapsed(), "started the container");
    Ok(streams)
}
