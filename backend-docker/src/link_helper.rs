//! Creates the link in a container that started with no network, and whose agent therefore lacks `NET_ADMIN`.
//!
//! A helper container shares the sandbox's network namespace and nothing else, and runs only the static program.

use std::sync::Arc;
use std::time::SystemTime;

use bollard::models::{ContainerCreateBody, HostConfig};
use futures_util::StreamExt;
use sandkit_core::{Result, SandboxId};
use sandkit_protocol::Role;

use crate::container_config::{common_labels, for_static_program, no_logging};
use crate::container_name::NameState;
use crate::engine::OPERATION_TIMEOUT;
use crate::start::{NewContainer, start};
use crate::state::BackendState;

/// Returns once the helper has ended. The agent's next attempt to open the link shows whether the helper succeeded.
pub(crate) async fn create_link(backend: &Arc<BackendState>, container_id: &str) -> Result<()> {
    let Some(sandbox) = backend.engine.inspect_container(container_id).await? else {
        return Ok(());
    };
    let helper_id = SandboxId::random(crate::NAME)?;
    let host_config = HostConfig {
        auto_remove: Some(true),
        network_mode: Some(format!("container:{container_id}")),
        log_config: Some(no_logging()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(vec!["NET_ADMIN".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        readonly_rootfs: Some(true),
        runtime: sandbox.host_config.and_then(|config| config.runtime),
        mounts: Some(vec![backend.agent_volume.mount()]),
        ..Default::default()
    };
    let image = sandbox.image.unwrap_or_default();
    let helper = NewContainer {
        name_state: NameState::new(SystemTime::now() + OPERATION_TIMEOUT),
        create_body: ContainerCreateBody {
            host_config: Some(host_config),
            // Neither can be set for a container that shares another's network.
            hostname: None,
            network_disabled: None,
            ..for_static_program(&image, Role::CreateLink, common_labels(&helper_id))
        },
        sandbox_id: helper_id,
    };
    let mut started = start(backend, helper).await?;
    let log_output = async {
        while let Some(Ok(output)) = started.streams.output.next().await {
            tracing::debug!(%output, "the helper that creates the link has printed");
        }
    };
    tokio::time::timeout(OPERATION_TIMEOUT, log_output).await.ok();
    started.remove_guard.run().await;
    Ok(())
}
