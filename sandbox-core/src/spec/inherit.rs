//! The options for starting from a snapshot or an archive, and the settings that a spec inherits from its source.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{DEFAULT_LIFETIME, MAX_LIFETIME, NAME_LABEL, Spec};
use crate::driver::Origin;
use crate::{Capabilities, Capability, Error, GuestPath, Result, SandboxInfo, Secret, Shell, SnapshotId, SnapshotKind};

/// The settings that decide how commands run. They grant no access, so even an untrusted archive may supply them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ExecDefaults {
    pub(crate) image: String,
    env: BTreeMap<String, String>,
    user: String,
    workdir: GuestPath,
    shell: Shell,
    after_restore: Option<String>,
}

impl ExecDefaults {
    pub(crate) fn of(info: &SandboxInfo) -> Self {
        Self {
            image: info.image.clone(),
            env: info.env.clone(),
            user: info.user.clone(),
            workdir: info.workdir.clone(),
            shell: info.shell.clone(),
            after_restore: info.after_restore.clone(),
        }
    }
}

/// The snapshot or the archive that the caller named. A restore resolves it to an [`Origin`] for the driver.
#[derive(Debug, Clone)]
pub(crate) enum SnapshotOrArchive {
    Snapshot(SnapshotId),
    Archive(PathBuf),
}

/// Starting from a saved state.
impl Spec {
    /// A sandbox that starts in the state that the snapshot `id` saved.
    ///
    /// Unless this spec sets its own, the sandbox inherits the source's image, variables, user, work folder, shell,
    /// `after_restore` hook, limits, network and right to gain privileges. It inherits the secrets without their
    /// values. It does not inherit the labels, lifetime, mounts or group.
    pub fn snapshot(id: SnapshotId) -> Self {
        Self::new().with_snapshot(id)
    }

    /// A sandbox with the files of an archive from [`Sandbox::export`](crate::Sandbox::export).
    ///
    /// The sandbox inherits the same settings as from a snapshot, except for limits, network and privileges, because an
    /// archive may come from anyone.
    pub fn archive(file: impl Into<PathBuf>) -> Self {
        Self::new().with_archive(file)
    }

    /// Starts from this snapshot, in place of any other or of an archive.
    #[must_use]
    pub fn with_snapshot(mut self, id: SnapshotId) -> Self {
        self.snapshot = Some(id);
        self.archive = None;
        self
    }

    /// Starts from this archive, in place of any other or of a snapshot.
    #[must_use]
    pub fn with_archive(mut self, file: impl Into<PathBuf>) -> Self {
        self.archive = Some(file.into());
        self.snapshot = None;
        self
    }

    /// Runs a shell line in each restored sandbox before the sandbox is returned, for example to reseed a cloned
    /// process's random generator. `SANDKIT_SANDBOX_ID` holds the new id. If the line fails, so does the restore.
    ///
    /// A sandbox that starts from an image does not run the line, and keeps it for its clones.
    #[must_use]
    pub fn after_restore(mut self, line: impl Into<String>) -> Self {
        self.after_restore = Some(line.into());
        self
    }

    /// Gives every restored file to the sandbox's user. Without this, a backend with one user refuses
    /// files that belong to another.
    #[must_use]
    pub fn flatten_owners(mut self) -> Self {
        self.flatten_owners = true;
        self
    }

    /// Restores the files of a memory snapshot, and not its processes.
    #[must_use]
    pub fn files_only(mut self) -> Self {
        self.files_only = true;
        self
    }

    /// The snapshot to start from. A driver reads [`get_origin`](Self::get_origin) instead.
    pub fn get_snapshot(&self) -> Option<&SnapshotId> {
        self.snapshot.as_ref()
    }

    /// The archive to start from. A driver reads [`get_origin`](Self::get_origin) instead.
    pub fn get_archive(&self) -> Option<&Path> {
        self.archive.as_deref()
    }

    /// Whether only the files of a memory snapshot are restored.
    pub fn restores_files_only(&self) -> bool {
        self.files_only
    }

    /// The state to restore. A driver gets one only if it has declared the capability for that kind of state.
    pub fn get_origin(&self) -> Option<&Origin> {
        self.origin.as_ref()
    }

    /// The `after_restore` hook. sandkit runs the hook, so a driver only has to store it.
    pub fn get_after_restore(&self) -> Option<&str> {
        self.after_restore.as_deref()
    }

    /// Whether every restored file goes to the sandbox's user.
    pub fn flattens_owners(&self) -> bool {
        self.flatten_owners
    }

    /// How much of a snapshot of this `kind` the spec restores.
    pub(crate) fn kind_to_restore(&self, kind: SnapshotKind) -> SnapshotKind {
        if self.files_only { SnapshotKind::Files } else { kind }
    }

    /// Removes and returns the snapshot or the archive. Without one, refuses the options that only a restore uses.
    pub(crate) fn take_snapshot_or_archive(&mut self) -> Result<Option<SnapshotOrArchive>> {
        self.validate_single_source()?;
        let snapshot = self.snapshot.take().map(SnapshotOrArchive::Snapshot);
        let source = snapshot.or(self.archive.take().map(SnapshotOrArchive::Archive));
        if source.is_none() && self.origin.is_none() {
            for (option, is_set) in [("flatten_owners", self.flatten_owners), ("files_only", self.files_only)] {
                if is_set {
                    return Err(Error::invalid(format!(
                        "`{option}` needs a snapshot or an archive to start from"
                    )));
                }
            }
        }
        Ok(source)
    }

    /// Only a spec that was loaded can have both.
    pub(super) fn validate_single_source(&self) -> Result<()> {
        if self.snapshot.is_some() && self.archive.is_some() {
            return Err(Error::invalid(
                "a spec starts from `snapshot` or from `archive`, not both",
            ));
        }
        Ok(())
    }

    /// Validates a spec that only overrides what a fork or a migration inherits.
    pub(crate) fn validate_as_overrides(&self) -> Result<()> {
        if self.snapshot.is_some() || self.archive.is_some() {
            return Err(Error::invalid(
                "the new sandbox starts from this one, so its spec cannot name a snapshot or an archive",
            ));
        }
        self.validate()
    }

    pub(crate) fn with_origin(mut self, origin: Origin) -> Self {
        self.origin = Some(origin);
        self
    }

    /// Takes from `defaults` each setting that this spec leaves unset.
    pub(crate) fn inherit_exec_defaults(mut self, defaults: ExecDefaults, capabilities: &Capabilities) -> Self {
        let ExecDefaults {
            image,
            env,
            user,
            workdir,
            shell,
            after_restore,
        } = defaults;
        if !image.is_empty() {
            self.image.get_or_insert(image);
        }
        // Root is the default, and naming any user would be refused by a backend that cannot choose one.
        if user != "root" || capabilities.supports(Capability::User) {
            self.user.get_or_insert(user);
        }
        self.env = env.into_iter().chain(self.env).collect();
        self.workdir.get_or_insert(workdir);
        self.shell.get_or_insert(shell);
        self.after_restore = self.after_restore.or(after_restore);
        self
    }

    /// Adds each of `secrets` for whose name and host this spec has no secret of its own.
    pub(crate) fn inherit_secrets(mut self, secrets: &[Secret]) -> Self {
        let mut inherited = secrets.to_vec();
        inherited.retain(|secret| !self.secrets.iter().any(|own| own.is_same_as(secret)));
        self.secrets.extend(inherited);
        self
    }

    /// Inherits the limits, the network, the secrets' names and the right to gain privileges.
    pub(crate) fn inherit_limits_and_access(mut self, source: &SandboxInfo) -> Self {
        self.memory = self.memory.or(source.limits.memory);
        self.cpus = self.cpus.or(source.limits.cpus);
        self.pids = self.pids.or(source.limits.pids);
        self.disk = self.disk.or(source.limits.disk);
        self.shared_memory = self.shared_memory.or(source.limits.shared_memory);
        if !self.sets_network() {
            self.network = Some(source.network.clone());
        }
        self.allow_privilege_escalation |= source.privilege_escalation;
        self.inherit_secrets(&source.secrets)
    }

    /// Inherits the labels, and the source's whole lifetime, rounded to seconds.
    pub(crate) fn inherit_labels_and_lifetime(mut self, source: &SandboxInfo) -> Self {
        let exact = source.expires_at.duration_since(source.created_at).unwrap_or_default();
        let seconds = (exact + Duration::from_millis(500)).as_secs();
        let lifetime = Duration::from_secs(seconds.max(1)).min(MAX_LIFETIME);
        // The default stays unset, because setting a lifetime needs a capability. A persistent source's lifetime would
        // keep a forgotten clone running for a year.
        if lifetime != DEFAULT_LIFETIME && !source.persistent {
            self.lifetime.get_or_insert(lifetime);
        }
        let mut labels = source.labels.clone();
        labels.remove(NAME_LABEL);
        self.labels = labels.into_iter().chain(self.labels).collect();
        self
    }

    /// Inherits each mount at whose target this spec mounts nothing.
    pub(crate) fn inherit_mounts(mut self, source: &SandboxInfo) -> Self {
        let mut inherited = source.mounts.clone();
        inherited.retain(|mount| !self.mounts.iter().any(|own| own.has_same_target(mount)));
        self.mounts.extend(inherited);
        self
    }
}
