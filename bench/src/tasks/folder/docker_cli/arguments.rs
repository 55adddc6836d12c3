//! Translates a service into the arguments of `docker build` and `docker run`.

use sandkit_compose::harness::{BuildSettings, ExtraHost, ServiceDescription};
use sandkit_core::internal::HOST_ALIAS;
use sandkit_core::{Mount, Network, Restart};

/// The client would otherwise fill these in from the user's own settings, passwords included.
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY"];

/// `flag` sets a variable or a build's argument.
fn without_proxies(flag: &str) -> impl Iterator<Item = String> {
    let names = PROXY_VARIABLES
        .into_iter()
        .flat_map(|name| [name.to_owned(), name.to_lowercase()]);
    names.map(move |name| format!("{flag}={name}="))
}

pub(super) fn build_options(build: &BuildSettings, network: &Network, is_cold: bool) -> Vec<String> {
    let mut options = Vec::from_iter(
        build
            .args
            .iter()
            .map(|(name, value)| format!("--build-arg={name}={value}")),
    );
    options.extend(build.target.iter().map(|target| format!("--target={target}")));
    if is_cold || build.skips_cache {
        options.push("--no-cache".into());
    }
    if *network == Network::None || build.has_no_network {
        options.push("--network=none".into());
        options.splice(..0, without_proxies("--build-arg"));
    } else {
        options.extend(host_alias(network));
    }
    options
}

/// With an allow-list, a sandbox knows the host by this name.
fn host_alias(network: &Network) -> Option<String> {
    matches!(network, Network::Allow(_)).then(|| format!("--add-host={HOST_ALIAS}:host-gateway"))
}

/// Every option but the container's name and networks. `volume_name` gives a volume's name in the engine.
pub(super) fn run_options(service: &ServiceDescription, volume_name: impl Fn(&str) -> String) -> Vec<String> {
    let spec = &service.spec;
    let limits = spec.get_limits();
    let mut options = Vec::from_iter(
        spec.get_env()
            .iter()
            .map(|(name, value)| format!("--env={name}={value}")),
    );
    if spec.get_network() == Network::None {
        options.splice(..0, without_proxies("--env"));
    }
    let valued_options = [
        ("user", spec.get_user().map(String::from)),
        ("workdir", spec.get_workdir().map(ToString::to_string)),
        ("hostname", service.hostname().map(String::from)),
        ("memory", limits.memory.map(|size| size.as_u64().to_string())),
        // sandkit's limit on memory allows no swap.
        ("memory-swap", limits.memory.map(|size| size.as_u64().to_string())),
        ("cpus", limits.cpus.map(|cores| cores.to_string())),
        ("pids-limit", limits.pids.map(|count| count.to_string())),
        ("shm-size", limits.shared_memory.map(|size| size.as_u64().to_string())),
        ("restart", restart_policy(service.restart())),
        (
            "security-opt",
            service.forbids_escalation().then(|| "no-new-privileges".into()),
        ),
    ];
    options.extend(
        valued_options
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value?))),
    );
    options.extend(service.has_terminal().then(|| "--tty".into()));
    options.extend(service.has_open_stdin().then(|| "--interactive".into()));
    options.extend(spec.get_mounts().iter().map(|mount| mount_option(mount, &volume_name)));
    options.extend(host_alias(&spec.get_network()));
    options.extend(service.extra_hosts().iter().map(|(name, host)| match host {
        ExtraHost::Address(address) => format!("--add-host={name}:{address}"),
        ExtraHost::Gateway => format!("--add-host={name}:host-gateway"),
    }));
    options
}

fn restart_policy(restart: Restart) -> Option<String> {
    match restart {
        Restart::OnFailure(Some(times)) => Some(format!("on-failure:{times}")),
        Restart::OnFailure(None) => Some("on-failure".into()),
        Restart::Always => Some("always".into()),
        _ => None,
    }
}

fn mount_option(mount: &Mount, volume_name: impl Fn(&str) -> String) -> String {
    let mut fields = vec![format!("target={}", mount.guest())];
    if let Some(tmpfs) = mount.get_tmpfs() {
        fields.extend(["type=tmpfs".into(), format!("tmpfs-mode={:o}", tmpfs.get_mode())]);
        fields.extend(tmpfs.get_size().map(|size| format!("tmpfs-size={}", size.as_u64())));
    } else if let Some(volume) = mount.get_volume() {
        fields.extend(["type=volume".into(), format!("source={}", volume_name(volume))]);
        fields.extend((!mount.copies_image()).then(|| "volume-nocopy".into()));
    } else {
        let source = std::path::absolute(mount.host()).unwrap_or_else(|_| mount.host().to_owned());
        fields.extend(["type=bind".into(), format!("source={}", source.display())]);
    }
    fields.extend((!mount.is_writable()).then(|| "readonly".into()));
    // The value is a CSV record. Quotes keep a comma in a task's path from starting a field of its own.
    let quoted = Vec::from_iter(fields.iter().map(|field| format!("\"{}\"", field.replace('"', "\"\""))));
    format!("--mount={}", quoted.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_cannot_add_a_field_to_a_mount() {
        let mount = Mount::read_only("/task/a,source=/", "/b\",readonly=false");
        assert_eq!(
            mount_option(&mount, str::to_owned),
            r#"--mount="target=/b"",readonly=false","type=bind","source=/task/a,source=/","readonly""#
        );
    }
}
