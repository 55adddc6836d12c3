//! Builds a `Spec` from a `--config` file and flags.

use sandkit::{Error, ErrorKind, Network, Result, Spec};

use crate::args::{EnvArgs, NameArgs, SpecArgs, StartArgs};
use crate::backends::BackendChoice;
use crate::values::SnapshotOrArchive;
use crate::{features, names, progress, spec_file, variables};

/// The spec in the `--config` file, if there is one, with the flags applied over it.
pub(crate) fn spec(args: SpecArgs) -> Result<Spec> {
    // The pattern has no `..`, so a new flag does not compile until it is applied here.
    let SpecArgs {
        image,
        env,
        env_file,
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
        Some(path) => spec_file::read(&path)?,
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
    for (name, value) in variables::collect(&EnvArgs { env, env_file })? {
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
    spec.read_secrets_from_env()
}

/// Refuses what makes no sense for a sandbox that the command tears down at its end.
pub(crate) fn for_one_command(spec: Spec) -> Result<Spec> {
    let lasting_options = [
        (spec.is_persistent(), "persistent", "use `sandkit create --persistent`"),
        (spec.is_detached(), "detached", "use `sandkit create`"),
    ];
    for (is_set, option, fix) in lasting_options {
        if is_set {
            let message = format!("this command tears its sandbox down, so that cannot be `{option}`");
            return Err(Error::new(ErrorKind::InvalidInput, message).with_fix(fix));
        }
    }
    Ok(spec)
}

/// Builds a [`spec`] that has the name in `--name`, if there is one.
pub(crate) fn named_spec(name: &NameArgs, args: SpecArgs) -> Result<Spec> {
    let with_name = |spec: Spec, name| spec.label(names::LABEL, name);
    Ok(set_if_some(spec(args)?, name.name.as_ref(), with_name))
}

/// Builds a [`named_spec`] that starts from the snapshot or archive in `--from`, if there is one. Also applies `--quiet`.
pub(crate) async fn spec_from(choice: &BackendChoice, start: &StartArgs, args: SpecArgs) -> Result<Spec> {
    if start.quiet {
        progress::silence();
    }
    let spec = named_spec(&start.name, args)?;
    Ok(match &start.from {
        Some(SnapshotOrArchive::Snapshot(text)) => match choice.find_snapshot(text).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let message = format!("there is no file or snapshot `{}`", text.escape_debug());
                return Err(
                    Error::new(ErrorKind::NotFound, message).with_fix("`sandkit snapshots` lists the snapshots")
                );
            }
            found => spec.with_snapshot(found?),
        },
        Some(SnapshotOrArchive::Archive(file)) => {
            features::fall_back_before_reading(file)?;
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
