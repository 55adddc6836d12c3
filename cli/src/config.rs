//! Builds a `Spec` from a `--config` file and flags.

use std::path::Path;

use sandkit::{ByteSize, Error, ErrorKind, Network, Result, Spec};

use crate::args::SpecArgs;
use crate::features;
use crate::values::SnapshotOrArchive;

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(1);

/// The spec in the `--config` file, if there is one, with the flags applied over it.
pub(crate) fn spec(args: SpecArgs) -> Result<Spec> {
    // The pattern has no `..`, so a new flag does not compile until it is applied here.
    let SpecArgs {
        image,
        env,
        workdir,
        user,
        memory,
        cpus,
        pids,
        disk,
        lifetime,
        persistent,
        stop_when_idle,
        label,
        mount,
        volume,
        tmpfs,
        run_entrypoint,
        wait_healthy,
        network,
        allow,
        secret,
        group,
        hostname,
        min_isolation,
        allow_privilege_escalation,
        after_restore,
        flatten_owners,
        files_only,
        config,
    } = args;
    let mut spec = match config {
        Some(path) => read_spec_file(&path)?,
        None => Spec::default(),
    };
    spec = set_if_some(spec, image, Spec::with_image);
    spec = set_if_some(spec, workdir, Spec::workdir);
    spec = set_if_some(spec, user, Spec::user);
    spec = set_if_some(spec, memory, Spec::memory);
    spec = set_if_some(spec, cpus, Spec::cpus);
    spec = set_if_some(spec, pids, Spec::pids);
    spec = set_if_some(spec, disk, Spec::disk);
    spec = set_if_some(spec, lifetime, Spec::lifetime);
    spec = set_if_some(spec, min_isolation, Spec::min_isolation);
    spec = set_if_some(spec, network, Spec::network);
    spec = set_if_some(spec, group, Spec::group);
    spec = set_if_some(spec, hostname, Spec::hostname);
    spec = set_if_some(spec, after_restore, Spec::after_restore);
    if !allow.is_empty() {
        spec = spec.network(Network::Allow(allow));
    }
    for mount in [mount, volume, tmpfs].concat() {
        spec = spec.mount(mount);
    }
    // Clap does not parse `--secret`, because clap's error would quote a secret's value typed there by mistake.
    for name_and_host in secret {
        spec = spec.secret(name_and_host.parse()?);
    }
    for (name, value) in env {
        spec = spec.env(name, value);
    }
    for (key, value) in label {
        spec = spec.label(key, value);
    }
    spec = set_if_some(spec, stop_when_idle, Spec::stop_when_idle);
    if run_entrypoint {
        spec = spec.run_entrypoint();
    }
    if wait_healthy {
        spec = spec.wait_healthy();
    }
    if persistent {
        spec = spec.persistent();
    }
    if allow_privilege_escalation {
        spec = spec.allow_privilege_escalation();
    }
    if flatten_owners {
        spec = spec.flatten_owners();
    }
    if files_only {
        spec = spec.files_only();
    }
    read_secret_values(spec)
}

/// Refuses what makes no sense for a sandbox that the command tears down at its end.
pub(crate) fn for_one_command(spec: Spec) -> Result<Spec> {
    if spec.is_persistent() {
        let error = Error::new(
            ErrorKind::InvalidInput,
            "this command tears its sandbox down, so that cannot be `persistent`",
        );
        return Err(error.with_fix("use `sandkit create --persistent`"));
    }
    Ok(spec)
}

/// Builds a [`spec`] that starts from the snapshot or archive in `--from`, if there is one.
pub(crate) fn spec_from(source: Option<SnapshotOrArchive>, args: SpecArgs) -> Result<Spec> {
    let spec = spec(args)?;
    Ok(match source {
        Some(SnapshotOrArchive::Snapshot(id)) => spec.with_snapshot(id),
        Some(SnapshotOrArchive::Archive(file)) => {
            features::fall_back_before_reading(&file)?;
            spec.with_archive(file)
        }
        None => spec,
    })
}

/// Calls a builder's `setter` with the value of an optional flag, if the flag was given.
pub(crate) fn set_if_some<B, V>(builder: B, value: Option<V>, setter: impl FnOnce(B, V) -> B) -> B {
    match value {
        Some(value) => setter(builder, value),
        None => builder,
    }
}

/// Gives each secret its value, from this process's environment.
fn read_secret_values(mut spec: Spec) -> Result<Spec> {
    let secrets = spec.get_secrets().to_vec();
    for secret in secrets {
        spec = spec.secret(secret.read_from_env()?);
    }
    Ok(spec)
}

/// Leaves the secrets without their values.
pub(crate) fn read_spec_file(path: &Path) -> Result<Spec> {
    features::fall_back_before_reading(path)?;
    let text = sandkit::internal::read_text(path, MAX_FILE_SIZE)?;
    parse_spec(&text).map_err(|reason| {
        let message = format!("{}: {}", path.display(), reason.trim_end());
        Error::new(ErrorKind::InvalidInput, message)
    })
}

/// Parses JSON or TOML.
fn parse_spec(text: &str) -> Result<Spec, String> {
    // Whatever wrote an empty file has probably failed, and running without its limits is worse than stopping.
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    // A TOML document cannot start with a brace.
    if text.trim_start().starts_with('{') {
        // serde_json appends the line and column, which would read as part of a fix that had a line of its own.
        serde_json::from_str(text).map_err(|cause| cause.to_string().replace("\n  fix: ", "; "))
    } else {
        toml::from_str(text).map_err(|cause| cause.to_string())
    }
}
