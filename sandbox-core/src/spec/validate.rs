//! Checks a spec: first against the rules that hold everywhere, and then against one backend's capabilities.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{MAX_LIFETIME, Spec};
use crate::command::{VARIABLE_OVERHEAD_BYTES, validate_env};
use crate::driver::{Description, Origin};
use crate::files::PERMISSION_BITS;
use crate::group::{validate_group_name, validate_hostname, validate_peer};
use crate::volumes::validate_volume_name;
use crate::{ByteSize, Capability, Error, ErrorKind, GuestPath, Mount, Network, Result};

const MAX_ENV_SIZE: ByteSize = ByteSize::kib(512);
const MAX_LABELS_SIZE: ByteSize = ByteSize::kib(64);
const MIN_MEMORY: ByteSize = ByteSize::mib(16);
const MIN_DISK: ByteSize = ByteSize::mib(1);
/// One page. To Linux, a size of zero means no limit.
const MIN_TMPFS: ByteSize = ByteSize::kib(4);
const CPUS_RANGE: RangeInclusive<f64> = 0.01..=4096.0;
/// The upper bound is Linux's `PID_MAX_LIMIT`.
const PIDS_RANGE: RangeInclusive<u32> = 8..=1 << 22;

impl Spec {
    /// Refuses a spec that no backend could accept.
    pub(crate) fn validate(&self) -> Result<()> {
        validate_env(&self.env)?;
        validate_total_size("variables", &self.env, MAX_ENV_SIZE)?;
        validate_labels(&self.labels)?;
        self.get_shell().validate()?;
        if let Some(lifetime) = self.lifetime {
            validate_lifetime(lifetime)?;
        }
        self.validate_single_source()?;
        self.validate_idle_timeout()?;
        self.validate_network_and_secrets()?;
        self.validate_membership()?;
        self.validate_names()?;
        self.validate_limits()?;
        if let Some(workdir) = &self.workdir {
            require_absolute("the work folder", workdir)?;
        }
        self.validate_mounts()
    }

    fn validate_idle_timeout(&self) -> Result<()> {
        match self.stop_when_idle {
            Some(timeout) if !(Duration::from_secs(1)..=MAX_LIFETIME).contains(&timeout) => {
                Err(Error::invalid("`stop_when_idle` must be from a second to 366 days"))
            }
            Some(_) if !self.persistent => {
                Err(Error::invalid("`stop_when_idle` is for a persistent sandbox").with_fix("set `persistent` too"))
            }
            _ => Ok(()),
        }
    }

    fn validate_network_and_secrets(&self) -> Result<()> {
        self.get_network().destinations()?;
        for secret in &self.secrets {
            secret.validate()?;
            if self.env.contains_key(secret.name()) {
                return Err(Error::invalid(format!(
                    "`{}` is both a variable and a secret",
                    secret.name()
                )));
            }
        }
        if !self.secrets.is_empty() && self.network == Some(Network::Direct) {
            return Err(Error::invalid(
                "a secret needs the proxy, which the network `direct` goes around",
            ));
        }
        if !self.allow.is_empty() && !matches!(self.network, None | Some(Network::Allow(_))) {
            return Err(Error::invalid(
                "`allow` makes an allow-list, so `network` must be left out",
            ));
        }
        Ok(())
    }

    fn validate_membership(&self) -> Result<()> {
        self.hostname.as_deref().map_or(Ok(()), validate_hostname)?;
        for (name, hostname) in self.peers.iter().flatten() {
            validate_peer(name, hostname)?;
        }
        match &self.group {
            Some(_) if self.network == Some(Network::Direct) => Err(Error::invalid(
                "a group needs the proxy, which the network `direct` goes around",
            )
            .with_fix("use an allow-list or the network `public`")),
            Some(name) => validate_group_name(name),
            None if self.hostname.is_some() => Err(Error::invalid(
                "`hostname` needs a group, in which it is a member's name",
            )
            .with_fix("set `group` too")),
            None if self.peers.is_some() => Err(Error::invalid("`peers` needs a group").with_fix("set `group` too")),
            None => Ok(()),
        }
    }

    fn validate_names(&self) -> Result<()> {
        if self.image.as_deref() == Some("") {
            return Err(Error::invalid("the image's name is empty"));
        }
        if let Some(image) = &self.image {
            crate::images::refuse_id_as_image(image)?;
        }
        if self.user.as_deref() == Some("") {
            return Err(Error::invalid("the user's name is empty"));
        }
        if self.labels.contains_key("") {
            return Err(Error::invalid("a label's key is empty"));
        }
        Ok(())
    }

    fn validate_limits(&self) -> Result<()> {
        if self.memory.is_some_and(|limit| limit < MIN_MEMORY) {
            return Err(Error::invalid("`memory` must be at least 16MiB"));
        }
        if self.cpus.is_some_and(|cores| !CPUS_RANGE.contains(&cores)) {
            return Err(Error::invalid("`cpus` must be from 0.01 to 4096"));
        }
        if self.pids.is_some_and(|limit| !PIDS_RANGE.contains(&limit)) {
            return Err(Error::invalid("`pids` must be from 8 to 4194304"));
        }
        if self.disk.is_some_and(|limit| limit < MIN_DISK) {
            return Err(Error::invalid("`disk` must be at least 1MiB"));
        }
        if self.shared_memory.is_some_and(|size| size < MIN_TMPFS) {
            return Err(Error::invalid("`shared_memory` must be at least 4KiB"));
        }
        Ok(())
    }

    fn validate_mounts(&self) -> Result<()> {
        for (index, mount) in self.mounts.iter().enumerate() {
            let target = mount.guest();
            require_absolute("a mount's target", target)?;
            let refuse = |rule| Err(Error::invalid(rule).with_path(target));
            if target.file_name().is_none() || target.components().any(|name| name == b"..") {
                return refuse("a mount's target cannot be the root or hold `..`");
            }
            mount.get_volume().map_or(Ok(()), validate_volume_name)?;
            if let Some(tmpfs) = mount.get_tmpfs() {
                if !mount.is_writable() {
                    return refuse("a tmpfs cannot be read-only");
                }
                if tmpfs.get_size().is_some_and(|size| size < MIN_TMPFS) || tmpfs.get_mode() > PERMISSION_BITS {
                    return refuse("a tmpfs has at least 4KiB, and a mode of at most 7777");
                }
            }
            let names: Vec<_> = target.components().collect();
            if matches!(names[..], [b"proc" | b"sys", ..] | [b"dev"] | [b"dev", b"shm"]) {
                return refuse("a mount cannot replace /dev or /dev/shm, or go in /proc or /sys");
            }
            if self.mounts[..index]
                .iter()
                .any(|earlier| earlier.has_same_target(mount))
            {
                return refuse("two mounts have this target");
            }
        }
        Ok(())
    }

    /// Refuses the first option that `backend` would not enforce.
    pub(crate) fn check_against(&self, backend: &Description) -> Result<()> {
        self.refusals(backend).into_iter().next().map_or(Ok(()), Err)
    }

    /// An error for each option that `backend` would not enforce.
    pub(crate) fn refusals(&self, backend: &Description) -> Vec<Error> {
        // This pattern has no `..`, so a new option does not compile until it is tied to a capability here.
        let Self {
            image: _,
            env: _,
            workdir: _,
            shell: _,
            user,
            memory,
            cpus,
            pids,
            disk,
            shared_memory,
            lifetime,
            labels,
            mounts,
            network: _,
            allow: _,
            secrets,
            group,
            hostname: _,
            peers: _,
            run_entrypoint,
            wait_healthy,
            image_as_is,
            min_isolation,
            allow_privilege_escalation,
            detached,
            persistent,
            stop_when_idle: _,
            after_restore: _,
            flatten_owners: _,
            files_only: _,
            snapshot: _,
            archive: _,
            origin,
        } = self;
        let capabilities = &backend.capabilities;
        let mut refusals = Vec::new();
        if let Some(wanted) = min_isolation.filter(|wanted| *wanted > backend.isolation) {
            let message = format!(
                "`min_isolation` is {wanted}, and this backend gives {}",
                backend.isolation
            );
            let fix = "pick a backend that `sandkit doctor` lists with that isolation";
            refusals.push(Error::new(ErrorKind::Unsupported, message).with_fix(fix));
        }
        refusals.extend(self.get_network().check_against(capabilities).err());
        let origin_support = match origin {
            Some(Origin::Snapshot { kind, .. }) => {
                capabilities.require(kind.capability(), &format!("a `{kind}` snapshot"))
            }
            Some(Origin::Layer(_)) => capabilities.require(Capability::LayerArchives, "an archive of every change"),
            None => Ok(()),
        };
        refusals.extend(origin_support.err());
        let needs_limits = !capabilities.supports(Capability::Sizing);
        let options = [
            (user.is_some(), Capability::User, "`user`"),
            (memory.is_some() && needs_limits, Capability::MemoryLimit, "`memory`"),
            (cpus.is_some() && needs_limits, Capability::CpuLimit, "`cpus`"),
            (pids.is_some(), Capability::ProcessLimit, "`pids`"),
            (disk.is_some(), Capability::DiskLimit, "`disk`"),
            (lifetime.is_some(), Capability::Lifetime, "`lifetime`"),
            (!secrets.is_empty(), Capability::Secrets, "`secret`"),
            (group.is_some(), Capability::Groups, "`group`"),
            (!labels.is_empty(), Capability::Labels, "`label`"),
            (mounts.iter().any(Mount::is_host_path), Capability::Mounts, "`mount`"),
            (
                mounts.iter().any(|mount| mount.get_volume().is_some()),
                Capability::Mounts,
                "`volume`",
            ),
            (
                mounts.iter().any(|mount| mount.get_tmpfs().is_some()),
                Capability::Tmpfs,
                "`tmpfs`",
            ),
            (shared_memory.is_some(), Capability::Tmpfs, "`shared_memory`"),
            (*run_entrypoint, Capability::Entrypoint, "`run_entrypoint`"),
            (*wait_healthy, Capability::Entrypoint, "`wait_healthy`"),
            (*image_as_is, Capability::Entrypoint, "`image_as_is`"),
            (
                *allow_privilege_escalation,
                Capability::PrivilegeEscalation,
                "`allow_privilege_escalation`",
            ),
            (*persistent, Capability::Persistence, "`persistent`"),
            (*detached, Capability::Detach, "`detached`"),
        ];
        for (is_set, capability, option) in options {
            if is_set {
                refusals.extend(capabilities.require(capability, option).err());
            }
        }
        refusals
    }
}

pub(crate) fn validate_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    validate_total_size("labels", labels, MAX_LABELS_SIZE)?;
    match labels.keys().find(|key| is_reserved_label(key)) {
        Some(key) => Err(Error::invalid(format!("the label `{key}` is sandkit's own"))),
        None => Ok(()),
    }
}

fn is_reserved_label(key: &str) -> bool {
    key.split(['/', '_']).next() == Some("sandkit")
}

fn validate_total_size(what: &str, pairs: &BTreeMap<String, String>, max_size: ByteSize) -> Result<()> {
    let size: usize = pairs
        .iter()
        .map(|(key, value)| key.len() + value.len() + VARIABLE_OVERHEAD_BYTES)
        .sum();
    if size as u64 > max_size.as_u64() {
        return Err(Error::new(
            ErrorKind::LimitExceeded,
            format!("the {what} are over the limit of {max_size}"),
        ));
    }
    Ok(())
}

pub(crate) fn validate_lifetime(lifetime: Duration) -> Result<()> {
    if lifetime.is_zero() || lifetime > MAX_LIFETIME {
        return Err(Error::invalid("a lifetime must be more than zero and at most 366 days"));
    }
    Ok(())
}

fn require_absolute(what: &str, path: &GuestPath) -> Result<()> {
    path.validate()?;
    if !path.is_absolute() {
        return Err(Error::invalid(format!("{what} must be absolute"))
            .with_path(path)
            .with_fix("start it with `/`"));
    }
    Ok(())
}
