//! Turns a spec into a container's settings.

use std::collections::HashMap;

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountBindOptions, MountType,
};
use sandkit_core::{Error, ErrorKind, GuestPath, Result, Spec};
use sandkit_host::{HostMount, ROOT_CAPABILITIES};

use crate::{Host, agent_volume};

/// The engine's default network.
pub(crate) const BRIDGE: &str = "bridge";
const CPU_PERIOD_MICROS: i64 = 100_000;
/// From this version a read-only mount covers the mounts below it too.
const RECURSIVE_READ_ONLY: (usize, usize) = (1, 44);

pub(crate) fn container(
    host: &Host,
    spec: &Spec,
    image: &str,
    mounts: &[HostMount],
    labels: HashMap<String, String>,
) -> Result<ContainerCreateBody> {
    let limits = spec.get_limits();
    let memory = limits.memory.map(|limit| limit.as_u64().try_into().unwrap_or(i64::MAX));
    #[allow(clippy::cast_possible_truncation, reason = "a spec allows at most 4096 cores")]
    let cpu_quota = limits
        .cpus
        .map(|cores| (cores * CPU_PERIOD_MICROS as f64).round() as i64);
    let escalation = spec.allows_privilege_escalation();
    let is_direct = spec.get_network() == sandkit_core::Network::Direct;
    let mut all_mounts = vec![host.agent.mount()];
    for mount in mounts {
        all_mounts.extend(bind(mount, host.engine.api_version)?);
    }
    let host_config = HostConfig {
        auto_remove: Some(true),
        init: Some(false),
        network_mode: Some(if is_direct { BRIDGE } else { "none" }.into()),
        ipc_mode: Some("private".into()),
        // The agent's stdout is the channel, which carries every file and command.
        log_config: Some(HostConfigLogConfig {
            typ: Some("none".into()),
            config: None,
        }),
        cap_drop: Some(vec!["ALL".into()]),
        // Without AUDIT_WRITE, sudo complains on every run.
        cap_add: Some(
            ROOT_CAPABILITIES
                .into_iter()
                .chain(escalation.then_some("AUDIT_WRITE"))
                .map(String::from)
                .collect(),
        ),
        security_opt: Some(vec![format!("no-new-privileges={}", !escalation)]),
        runtime: host.runtime.clone(),
        // The engine's own forbids running programs from it.
        tmpfs: Some(HashMap::from([(
            "/dev/shm".into(),
            format!("exec,mode=1777,size={}", sandkit_host::shared_memory(spec)),
        )])),
        memory,
        memory_swap: memory,
        cpu_period: cpu_quota.map(|_| CPU_PERIOD_MICROS),
        cpu_quota,
        pids_limit: limits.pids.map(i64::from),
        mounts: Some(all_mounts),
        ..Default::default()
    };
    Ok(ContainerCreateBody {
        host_config: Some(host_config),
        network_disabled: Some(!is_direct),
        ..attached(image, "resident", labels)
    })
}

/// A container that runs the guest program in `role`, for as long as one client is attached.
pub(crate) fn attached(image: &str, role: &str, labels: HashMap<String, String>) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(image.to_owned()),
        entrypoint: Some(vec![agent_volume::PROGRAM.into()]),
        cmd: Some(vec![role.into()]),
        // The agent applies the image's user and work folder to each command itself.
        user: Some("0:0".into()),
        working_dir: Some("/".into()),
        hostname: Some("sandbox".into()),
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".into()]),
            ..Default::default()
        }),
        // Spares the engine a network set-up that takes longer than all the rest.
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

fn bind(mount: &HostMount, api_version: (usize, usize)) -> Result<Vec<Mount>> {
    let text = |path: GuestPath| {
        path.to_str().map(str::to_owned).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "Docker cannot mount a path that is not UTF-8").with_path(&path)
        })
    };
    // Leaving the mounts below it out is the only way to keep an older engine from showing them writable.
    let options = match (mount.writable, api_version >= RECURSIVE_READ_ONLY) {
        (true, _) => None,
        (false, true) => Some(MountBindOptions {
            read_only_force_recursive: Some(true),
            ..Default::default()
        }),
        (false, false) => Some(MountBindOptions {
            non_recursive: Some(true),
            ..Default::default()
        }),
    };
    let shown = Mount {
        typ: Some(MountType::BIND),
        source: Some(text(mount.host.as_os_str().as_encoded_bytes().into())?),
        target: Some(text(mount.guest.clone())?),
        read_only: Some(!mount.writable),
        bind_options: options,
        ..Default::default()
    };
    let covers = mount.hidden.iter().map(|inside| {
        let target = text(mount.guest.join(inside.as_os_str().as_encoded_bytes()))?;
        Ok(Mount {
            typ: Some(MountType::TMPFS),
            target: Some(target),
            read_only: Some(true),
            ..Default::default()
        })
    });
    [Ok(shown)].into_iter().chain(covers).collect()
}
