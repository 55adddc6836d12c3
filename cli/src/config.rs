//! Builds a spec from a file and flags.

use std::path::Path;

use sandkit::{ByteSize, Error, ErrorKind, Network, Result, Spec};

use crate::args::SpecArgs;
use crate::values::Saved;

const MAX_SIZE: ByteSize = ByteSize::mib(1);

pub(crate) fn spec(args: SpecArgs) -> Result<Spec> {
    // No `..`: a new flag does not compile until it is applied here.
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
        label,
        mount,
        network,
        allow,
        secret,
        min_isolation,
        allow_privilege_escalation,
        after_restore,
        flatten_owners,
        files_only,
        config,
    } = args;
    let mut spec = config.as_deref().map(read).transpose()?.unwrap_or_default();
    spec = image.into_iter().fold(spec, Spec::with_image);
    spec = workdir.into_iter().fold(spec, Spec::workdir);
    spec = user.into_iter().fold(spec, Spec::user);
    spec = memory.into_iter().fold(spec, Spec::memory);
    spec = cpus.into_iter().fold(spec, Spec::cpus);
    spec = pids.into_iter().fold(spec, Spec::pids);
    spec = disk.into_iter().fold(spec, Spec::disk);
    spec = lifetime.into_iter().fold(spec, Spec::lifetime);
    spec = min_isolation.into_iter().fold(spec, Spec::min_isolation);
    spec = mount.into_iter().fold(spec, Spec::mount);
    spec = network.into_iter().fold(spec, Spec::network);
    if !allow.is_empty() {
        spec = spec.network(Network::Allow(allow));
    }
    // Not by clap, whose complaint would quote a value that was typed there by mistake.
    spec = secret
        .iter()
        .try_fold(spec, |spec, text| text.parse().map(|secret| spec.secret(secret)))?;
    spec = env.into_iter().fold(spec, |spec, (name, value)| spec.env(name, value));
    spec = label
        .into_iter()
        .fold(spec, |spec, (key, value)| spec.label(key, value));
    spec = after_restore.into_iter().fold(spec, Spec::after_restore);
    let switches = [
        (
            allow_privilege_escalation,
            Spec::allow_privilege_escalation as fn(Spec) -> Spec,
        ),
        (flatten_owners, Spec::flatten_owners),
        (files_only, Spec::files_only),
    ];
    with_values(
        switches
            .into_iter()
            .filter(|(is_on, _)| *is_on)
            .fold(spec, |spec, (_, set)| set(spec)),
    )
}

/// Gives each secret its value, from this process's variables.
fn with_values(spec: Spec) -> Result<Spec> {
    let secrets = spec.get_secrets().to_vec();
    secrets
        .into_iter()
        .try_fold(spec, |spec, secret| Ok(spec.secret(secret.read_from_env()?)))
}

pub(crate) fn spec_from(saved: Option<Saved>, args: SpecArgs) -> Result<Spec> {
    spec(args).map(|spec| match saved {
        Some(Saved::Snapshot(id)) => spec.with_snapshot(id),
        Some(Saved::Archive(file)) => spec.with_archive(file),
        None => spec,
    })
}

fn read(path: &Path) -> Result<Spec> {
    parse(&sandkit::internal::read_text(path, MAX_SIZE)?).map_err(|reason| {
        Error::new(
            ErrorKind::InvalidInput,
            format!("{}: {}", path.display(), reason.trim_end()),
        )
    })
}

fn parse(text: &str) -> Result<Spec, String> {
    // Probably a failed export, and running without its limits would be worse than stopping.
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    // A TOML document cannot start with a brace.
    if text.trim_start().starts_with('{') {
        // The position comes last, and must not trail a line of advice.
        serde_json::from_str(text).map_err(|cause| cause.to_string().replace("\n  fix: ", "; "))
    } else {
        toml::from_str(text).map_err(|cause| cause.to_string())
    }
}
