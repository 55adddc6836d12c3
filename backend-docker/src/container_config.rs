//! Builds the configuration, with its labels, from which the engine creates a container.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountBindOptions, MountType,
};
use sandkit_core::{Error, ErrorKind, GuestPath, Network, Result, SandboxId, SandboxInfo, Spec};
use sandkit_host::{HostMount, SandboxDescriptor, needs_link, root_linux_capabilities, tmpfs_options};
use sandkit_protocol::Role;
use sandkit_protocol::config::DEFAULT_HOSTNAME;

use crate::agent_volume::PROGRAM_PATH;
use crate::engine::DEFAULT_NETWORK;
use crate::owner;
use crate::state::BackendState;

/// Holds the sandbox's id. Every container that sandkit creates has this label.
pub(crate) const ID_LABEL: &str = "sandkit.id";
/// Identifies the process that created the container.
pub(crate) const OWNER_LABEL: &str = "sandkit.owner";
/// Holds the sandbox's descriptor, whose stored name is "record". A helper container has none.
pub(crate) const DESCRIPTOR_LABEL: &str = "sandkit.record";
/// Holds `HOSTNAME@GROUP`, by which a member that has no keeper finds another.
pub(crate) const MEMBER_LABEL: &str = "sandkit.member";

const CPU_PERIOD_MICROS: i64 = 100_000;

pub(crate) fn for_sandbox(
    backend: &BackendState,
    spec: &Spec,
    info: &SandboxInfo,
    image: &str,
    host_mounts: &[HostMount],
    descriptor: &SandboxDescriptor,
) -> Result<ContainerCreateBody> {
    let mut labels = common_labels(descriptor.id());
    labels.insert(DESCRIPTOR_LABEL.to_owned(), descriptor.encode()?);
    if let Some((group, hostname)) = descriptor.member_name() {
        labels.insert(MEMBER_LABEL.to_owned(), member_label_value(group, hostname));
    }

    let mut mounts = vec![backend.agent_volume.mount()];
    // A tmpfs is mounted `noexec` by default, as the engine's own /dev/shm is.
    let shm_options = format!("exec,mode=1777,size={}", sandkit_host::shared_memory_size(spec));
    let mut tmpfs = HashMap::from([("/dev/shm".into(), shm_options)]);
    for mount in host_mounts {
        if let Some(options) = &mount.tmpfs {
            let options = format!("exec,{}", tmpfs_options(options).join(","));
            tmpfs.insert(require_utf8(mount.guest.clone())?, options);
        } else {
            mounts.extend(engine_mounts(mount, backend.has_recursive_read_only)?);
        }
    }

    let allows_escalation = spec.allows_privilege_escalation();
    let has_direct_network = spec.get_network() == Network::Direct;
    let mut capabilities = root_linux_capabilities(allows_escalation, has_direct_network);
    if needs_link(info) {
        // This capability is for the link. The agent does not pass it on to commands.
        capabilities.push("NET_ADMIN");
    }

    let limits = spec.get_limits();
    let memory = limits.memory.map(|limit| limit.as_u64().try_into().unwrap_or(i64::MAX));
    #[allow(clippy::cast_possible_truncation, reason = "a spec allows at most 4096 cores")]
    let cpu_quota = limits
        .cpus
        .map(|cores| (cores * CPU_PERIOD_MICROS as f64).round() as i64);

    let host_config = HostConfig {
        auto_remove: Some(!info.persistent),
        init: Some(false),
        network_mode: Some(if has_direct_network { DEFAULT_NETWORK } else { "none" }.into()),
        ipc_mode: Some("private".into()),
        log_config: Some(no_logging()),
        cap_drop: Some(vec!["ALL".into()]),
        cap_add: Some(capabilities.into_iter().map(String::from).collect()),
        security_opt: Some(vec![format!("no-new-privileges={}", !allows_escalation)]),
        runtime: backend.runtime.clone(),
        tmpfs: Some(tmpfs),
        memory,
        // This limit counts memory and swap together, so the sandbox gets no swap.
        memory_swap: memory,
        cpu_period: cpu_quota.map(|_| CPU_PERIOD_MICROS),
        cpu_quota,
        pids_limit: limits.pids.map(i64::from),
        mounts: Some(mounts),
        ..Default::default()
    };
    Ok(ContainerCreateBody {
        host_config: Some(host_config),
        network_disabled: Some(!has_direct_network),
        hostname: Some(info.hostname.as_deref().unwrap_or(DEFAULT_HOSTNAME).into()),
        ..for_static_program(image, Role::ContainerAgent, labels)
    })
}

/// A container that runs the static program in `role`, and whose stdin closes when its one client disconnects.
pub(crate) fn for_static_program(image: &str, role: Role, labels: HashMap<String, String>) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(image.to_owned()),
        entrypoint: Some(vec![PROGRAM_PATH.into()]),
        cmd: Some(vec![role.argument().into()]),
        // The agent applies the image's user and working directory to each command itself.
        user: Some("0:0".into()),
        working_dir: Some("/".into()),
        hostname: Some(DEFAULT_HOSTNAME.into()),
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..Default::default()
        }),
        // Spares the engine a network set-up that takes longer than all the rest of the start.
        network_disabled: Some(true),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        open_stdin: Some(true),
        // The engine closes the agent's stdin when the owner's connection drops.
        stdin_once: Some(true),
        labels: Some(labels),
        ..Default::default()
    }
}

/// The labels by which `gc` finds a container, whether it is a sandbox or a helper.
pub(crate) fn common_labels(id: &SandboxId) -> HashMap<String, String> {
    HashMap::from([
        (ID_LABEL.to_owned(), id.to_string()),
        (OWNER_LABEL.to_owned(), owner::this_process()),
    ])
}

pub(crate) fn member_label_value(group: &str, hostname: &str) -> String {
    format!("{hostname}@{group}")
}

/// Keeps the engine from logging stdout, which carries the user's files and commands.
pub(crate) fn no_logging() -> HostConfigLogConfig {
    HostConfigLogConfig {
        typ: Some("none".into()),
        config: None,
    }
}

/// Returns the bind mount, followed by an empty tmpfs over each of its hidden folders.
fn engine_mounts(mount: &HostMount, has_recursive_read_only: bool) -> Result<Vec<Mount>> {
    let mut mounts = vec![Mount {
        typ: Some(MountType::BIND),
        source: Some(require_utf8(mount.host.as_os_str().as_encoded_bytes().into())?),
        target: Some(require_utf8(mount.guest.clone())?),
        read_only: Some(!mount.writable),
        bind_options: if mount.writable {
            None
        } else {
            Some(read_only_options(has_recursive_read_only))
        },
        ..Default::default()
    }];
    for hidden in &mount.hidden {
        mounts.push(Mount {
            typ: Some(MountType::TMPFS),
            target: Some(require_utf8(mount.guest.join(hidden.as_os_str().as_encoded_bytes()))?),
            read_only: Some(true),
            ..Default::default()
        });
    }
    Ok(mounts)
}

fn read_only_options(has_recursive_read_only: bool) -> MountBindOptions {
    let mut options = MountBindOptions::default();
    if has_recursive_read_only {
        options.read_only_force_recursive = Some(true);
    } else {
        // Submounts would stay writable, so they are left out.
        options.non_recursive = Some(true);
    }
    options
}

fn require_utf8(path: GuestPath) -> Result<String> {
    match path.to_str() {
        Some(text) => Ok(text.to_owned()),
        None => {
            Err(Error::new(ErrorKind::Unsupported, "Docker cannot mount a path that is not UTF-8").with_path(&path))
        }
    }
}
