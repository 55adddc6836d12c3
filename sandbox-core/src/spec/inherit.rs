//! A spec that starts from a saved state, and what it takes from there.

use std::path::PathBuf;

use super::Spec;
use crate::driver::Origin;
use crate::restore::Habits;
use crate::{Backend, Capability, Error, Result, SandboxInfo, Secret, SnapshotId};

/// The saved state that the caller named.
#[derive(Debug, Clone)]
pub(crate) enum Source {
    Snapshot(SnapshotId),
    Archive(PathBuf),
}

/// Starting from a saved state.
impl Spec {
    /// A sandbox that starts as the snapshot `id` was taken.
    ///
    /// Unless this spec sets its own, it has the source's image, variables, user, work folder,
    /// shell, hook, limits, network and right to gain privileges. It does not have its labels, lifetime or mounts,
    /// and has its secrets without their values.
    pub fn snapshot(id: SnapshotId) -> Self {
        Self::new().with_snapshot(id)
    }

    /// A sandbox with the files of an archive from [`Sandbox::export`](crate::Sandbox::export).
    ///
    /// It inherits as from a snapshot, except limits, network and privileges: a file may come from anyone.
    pub fn archive(file: impl Into<PathBuf>) -> Self {
        Self::new().with_archive(file)
    }

    /// Starts from this snapshot, in place of any other or of an archive.
    #[must_use]
    pub fn with_snapshot(mut self, id: SnapshotId) -> Self {
        self.source = Some(Source::Snapshot(id));
        self
    }

    /// Starts from this archive, in place of any other or of a snapshot.
    #[must_use]
    pub fn with_archive(mut self, file: impl Into<PathBuf>) -> Self {
        self.source = Some(Source::Archive(file.into()));
        self
    }

    /// Runs a shell line in each restored sandbox before it is handed over, as to reseed a process
    /// that was cloned. `SANDKIT_SANDBOX_ID` holds the new id. If the line fails, so does the restore.
    ///
    /// On a fresh sandbox, it is kept for that sandbox's clones.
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

    /// What to restore. A driver sees one only if it has declared the capability for it.
    pub fn get_origin(&self) -> Option<&Origin> {
        self.origin.as_ref()
    }

    /// The hook, which the handles run.
    pub fn get_after_restore(&self) -> Option<&str> {
        self.after_restore.as_deref()
    }

    /// Whether every restored file goes to the sandbox's user.
    pub fn flattens_owners(&self) -> bool {
        self.flatten_owners
    }

    pub(crate) fn is_files_only(&self) -> bool {
        self.files_only
    }

    /// Takes the saved state out, and refuses the options that would mean nothing without one.
    pub(crate) fn take_source(&mut self) -> Result<Option<Source>> {
        let source = self.source.take();
        let idle = [(self.flatten_owners, "flatten_owners"), (self.files_only, "files_only")]
            .into_iter()
            .find(|(set, _)| *set);
        match idle.filter(|_| source.is_none() && self.origin.is_none()) {
            Some((_, option)) => Err(Error::invalid(format!(
                "`{option}` needs a snapshot or an archive to start from"
            ))),
            None => Ok(source),
        }
    }

    /// For a spec that only changes what a fork or a migration inherits.
    pub(crate) fn validate_as_changes(&self) -> Result<()> {
        match self.source {
            Some(_) => Err(Error::invalid(
                "the new sandbox starts from this one, so its spec cannot name a snapshot or an archive",
            )),
            None => self.validate(),
        }
    }

    pub(crate) fn with_origin(mut self, origin: Origin) -> Self {
        self.origin = Some(origin);
        self
    }

    pub(crate) fn with_habits(
        mut self,
        Habits {
            image,
            mut env,
            user,
            workdir,
            shell,
            after_restore,
        }: Habits,
        backend: &Backend,
    ) -> Self {
        env.append(&mut self.env);
        Self {
            image: self.image.or(Some(image).filter(|image| !image.is_empty())),
            env,
            user: self
                .user
                .or(Some(user).filter(|user| user != "root" || backend.capabilities().supports(Capability::User))),
            workdir: self.workdir.or(Some(workdir)),
            shell: self.shell.or(Some(shell)),
            after_restore: self.after_restore.or(after_restore),
            ..self
        }
    }

    /// Those of `secrets` that this spec does not give anew.
    pub(crate) fn with_secrets(mut self, secrets: &[Secret]) -> Self {
        let is_new = |secret: &&Secret| !self.secrets.iter().any(|own| own.is_same_as(secret));
        let inherited: Vec<_> = secrets.iter().filter(is_new).cloned().collect();
        self.secrets.extend(inherited);
        self
    }

    /// Its limits, its network, the names of its secrets, and its right to gain privileges.
    pub(crate) fn with_powers_of(self, source: &SandboxInfo) -> Self {
        Self {
            memory: self.memory.or(source.limits.memory),
            cpus: self.cpus.or(source.limits.cpus),
            pids: self.pids.or(source.limits.pids),
            disk: self.disk.or(source.limits.disk),
            network: self
                .network
                .or_else(|| self.allow.is_empty().then(|| source.network.clone())),
            allow_privilege_escalation: self.allow_privilege_escalation || source.privilege_escalation,
            ..self
        }
        .with_secrets(&source.secrets)
    }

    /// Its labels, and as long a life as it was given.
    pub(crate) fn with_role_of(mut self, source: &SandboxInfo) -> Self {
        let given = source.expires_at.duration_since(source.created_at).unwrap_or_default();
        let given = std::time::Duration::from_secs((given + std::time::Duration::from_millis(500)).as_secs().max(1));
        self.lifetime = self
            .lifetime
            .or(Some(given.min(super::MAX_LIFETIME)).filter(|given| *given != super::DEFAULT_LIFETIME));
        self.labels = source.labels.clone().into_iter().chain(self.labels).collect();
        self
    }

    /// Its mounts, but for those whose place this spec takes.
    pub(crate) fn with_mounts_of(mut self, source: &SandboxInfo) -> Self {
        let is_free = |mount: &&super::Mount| {
            !self
                .mounts
                .iter()
                .any(|own| own.guest.components().eq(mount.guest.components()))
        };
        let inherited: Vec<_> = source.mounts.iter().filter(is_free).cloned().collect();
        self.mounts.extend(inherited);
        self
    }
}
