//! Works out what an engine can enforce, from the answer to `docker info`.

use bollard::models::SystemInfo;
use sandkit_core::driver::Description;
use sandkit_core::{Capability, Error, ErrorKind, Isolation, Result};
use sandkit_host::{LAYER_STORE_CAPABILITIES, NO_ROUTER_FIX, has_router_program};

use crate::caveats;
use crate::engine::{ApiVersion, Engine};
use crate::engine_facts::EngineFacts;
use crate::local_vm::LocalVm;

/// Without a socket to the agent there is no keeper.
pub(crate) const NO_KEEPER_FIX: &str = "use an engine on this machine that can mount a socket from SANDKIT_HOME";

/// Docker 23.
const SHIM_NAMES_SINCE: ApiVersion = ApiVersion::new(1, 42);
const RECURSIVE_READ_ONLY_SINCE: ApiVersion = ApiVersion::new(1, 44);
const RECURSIVE_READ_ONLY_KERNEL: [u32; 2] = [5, 12];
/// Under this key, an engine reports what an OCI runtime can do.
const RUNTIME_FEATURES_KEY: &str = "org.opencontainers.runtime-spec.features";

/// Describes the backend on an engine that lacks nothing.
pub(crate) fn best_case() -> Description {
    let capabilities = sandkit_host::capabilities_with_agent(
        [
            Capability::SeveralUsers,
            Capability::PrivilegeEscalation,
            Capability::Mounts,
            Capability::DirectNetwork,
            Capability::DetachedEgress,
            Capability::MemoryLimit,
            Capability::CpuLimit,
            Capability::ProcessLimit,
            Capability::Persistence,
            Capability::Tmpfs,
        ]
        .into_iter()
        .chain(LAYER_STORE_CAPABILITIES),
    );
    // Another OCI runtime may isolate more, but a runtime's name is no proof of that.
    Description::new(crate::NAME, Isolation::SharedKernel, capabilities)
}

/// Describes the backend on this engine.
///
/// An engine only warns about a limit that it cannot enforce, so such limits are left out of the capabilities.
pub(crate) fn describe(
    engine: &Engine,
    facts: &EngineFacts,
    runtime: Option<&str>,
    has_channel_socket: bool,
) -> Result<Description> {
    let system = &facts.system;
    let has_default_network = facts.has_default_network;
    let takes_shim_names = engine.api_version >= SHIM_NAMES_SINCE && !facts.is_podman();
    if let Some(runtime) = runtime
        && !(takes_shim_names && is_shim_name(runtime))
    {
        require_runtime(system, runtime)?;
    }
    let no_cgroup = "the engine has no cgroup controller for it: see the warnings of `docker info`";
    let limits_memory = system.memory_limit == Some(true) && system.swap_limit == Some(true);
    let probes = [
        (
            Capability::Mounts,
            can_bind_mount(engine, facts),
            "the engine is on another machine: copy the files in instead",
        ),
        (
            Capability::DirectNetwork,
            has_default_network,
            "the engine has no network named bridge: use `public`",
        ),
        (Capability::DetachedEgress, has_router_program(), NO_ROUTER_FIX),
        (Capability::DetachedEgress, has_channel_socket, NO_KEEPER_FIX),
        (Capability::MemoryLimit, limits_memory, no_cgroup),
        (Capability::CpuLimit, system.cpu_cfs_quota == Some(true), no_cgroup),
        (Capability::ProcessLimit, system.pids_limit == Some(true), no_cgroup),
    ];
    let mut description = best_case();
    for (capability, is_present, fix) in probes {
        if !is_present {
            description.capabilities = description.capabilities.without(capability, fix);
        }
    }

    description.caveats.extend(caveats::for_storage(system, runtime));
    if is_on_this_machine(engine, system) {
        description.caveats.extend(caveats::for_selinux(system));
    }

    let engine_summary = format!("{} at {}, API {}", engine.version, engine.address, engine.api_version);
    let runtime = runtime.map(str::to_owned).or(system.default_runtime.clone());
    if has_default_network {
        description.caveats.push(sandkit_host::caveats::no_raw_sockets());
    }
    description.details.insert("engine".into(), engine_summary);
    description
        .details
        .insert("runtime".into(), runtime.unwrap_or_default());
    Ok(description)
}

/// The engine lists no such runtime. For `io.containerd.kata.v2`, it looks for `containerd-shim-kata-v2` at each start.
fn is_shim_name(runtime: &str) -> bool {
    runtime.contains('.') && !runtime.starts_with('.') && !runtime.contains('/')
}

fn require_runtime(system: &SystemInfo, wanted: &str) -> Result<()> {
    let mut runtimes: Vec<_> = system
        .runtimes
        .iter()
        .flatten()
        .map(|(name, _)| name.as_str())
        .collect();
    if runtimes.contains(&wanted) {
        return Ok(());
    }
    runtimes.sort_unstable();
    let message = format!("the engine has no runtime named `{wanted}`");
    let fix = format!(
        "use one of {}, or add it to the engine's daemon.json",
        runtimes.join(", ")
    );
    Err(Error::new(ErrorKind::Unavailable, message).with_fix(fix))
}

/// Compares host names, because a Unix socket may be forwarded from another machine.
pub(crate) fn is_on_this_machine(engine: &Engine, system: &SystemInfo) -> bool {
    let uname = rustix::system::uname();
    let has_our_host_name = system.name.as_deref().map(str::as_bytes) == Some(uname.nodename().to_bytes());
    engine.uses_unix_socket() && has_our_host_name
}

/// Whether bind mounts can work. Docker Desktop is a [`LocalVm`] too, but itself refuses a path that it does not share.
fn can_bind_mount(engine: &Engine, facts: &EngineFacts) -> bool {
    let system = &facts.system;
    let is_docker_desktop = engine.uses_unix_socket() && system.operating_system.as_deref() == Some("Docker Desktop");
    is_on_this_machine(engine, system) || is_docker_desktop || LocalVm::recognise(engine, facts).is_some()
}

/// Whether a container's upper folder lists everything that the container wrote.
///
/// That may not hold where overlayfs has `redirect_dir` on. The engine then reports no native diff.
pub(crate) fn has_plain_overlay(system: &SystemInfo) -> bool {
    let mut status_rows = system.driver_status.iter().flatten();
    let has_native_diff = status_rows.any(|row| row[..] == ["Native Overlay Diff", "true"]);
    has_native_diff || system.driver.as_deref() == Some("fuse-overlayfs")
}

/// Whether a read-only mount can cover the mounts below it. The engine, its kernel and the runtime must all know how.
pub(crate) fn has_recursive_read_only(engine: &Engine, system: &SystemInfo, runtime: Option<&str>) -> bool {
    let kernel = system.kernel_version.as_deref().unwrap_or_default();
    let kernel: Vec<u32> = kernel
        .split(['.', '-'])
        .map_while(|number| number.parse().ok())
        .collect();
    let runtime = runtime.or(system.default_runtime.as_deref()).unwrap_or_default();
    let features = system
        .runtimes
        .as_ref()
        .and_then(|all| all.get(runtime)?.status.as_ref()?.get(RUNTIME_FEATURES_KEY));
    let features: serde_json::Value = features
        .and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default();
    engine.api_version >= RECURSIVE_READ_ONLY_SINCE
        && kernel[..] >= RECURSIVE_READ_ONLY_KERNEL[..]
        && features["mountOptions"]
            .as_array()
            .is_some_and(|options| options.contains(&"rro".into()))
}
