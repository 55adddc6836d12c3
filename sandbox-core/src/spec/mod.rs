//! [`Spec`], the description from which a sandbox is spawned.

mod deserialize;
mod inherit;
mod mount;
pub(crate) mod resolved_mounts;
#[cfg(test)]
mod round_trip_tests;
mod serialize;
mod service;
mod validate;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use inherit::{ExecDefaults, SnapshotOrArchive};
pub use mount::{Mount, Tmpfs};
use serde::{Deserialize, Serialize};
pub(crate) use validate::{validate_labels, validate_lifetime};

use crate::driver::Origin;
use crate::redact::{Redacted, VariableNames};
use crate::{ByteSize, GuestPath, Isolation, Network, Result, Secret, Shell, SnapshotId};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
pub(crate) const MAX_LIFETIME: Duration = Duration::from_secs(366 * 24 * 3600);
/// The label that holds the name which the command line gave a sandbox. A name is unique, so no copy inherits it.
pub const NAME_LABEL: &str = "sandkit.name";

/// Describes a sandbox. Every option that is set is enforced, or `spawn` refuses it by name.
///
/// By default there is no network, no host folder and no host variable; commands run in an empty
/// `/workspace`; and the sandbox ends after an hour, or with the process that spawned it.
///
/// ```
/// # use sandkit_core::{ByteSize, Mount, Spec};
/// let spec = Spec::image("host")
///     .memory(ByteSize::gib(1))
///     .env("CI", "1")
///     .mount(Mount::read_only("./data", "/data"));
/// ```
///
/// With serde, a spec has keys named like its methods (`labels`, `mounts` and `secrets` in the plural), and refuses any
/// other key. It loads back as it was written, except that a secret's value is never written: see
/// [`read_secrets_from_env`](Self::read_secrets_from_env). `Debug` hides the variables' values too.
///
/// ```
/// # use sandkit_core::{ByteSize, Spec};
/// let json = serde_json::to_string(&Spec::image("python:3.12").memory(ByteSize::gib(1)))?;
/// assert_eq!(json, r#"{"image":"python:3.12","memory":"1GiB"}"#);
/// let spec: Spec = serde_json::from_str(&json)?;
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    image: Option<String>,
    #[serde(deserialize_with = "deserialize::env")]
    env: BTreeMap<String, String>,
    #[serde(deserialize_with = "deserialize::workdir")]
    workdir: Option<GuestPath>,
    #[serde(deserialize_with = "deserialize::user")]
    user: Option<String>,
    shell: Option<Shell>,
    #[serde(deserialize_with = "deserialize::memory")]
    memory: Option<ByteSize>,
    #[serde(deserialize_with = "deserialize::cpus")]
    cpus: Option<f64>,
    #[serde(deserialize_with = "deserialize::pids")]
    pids: Option<u32>,
    #[serde(deserialize_with = "deserialize::disk")]
    disk: Option<ByteSize>,
    shared_memory: Option<ByteSize>,
    #[serde(deserialize_with = "deserialize::lifetime")]
    lifetime: Option<Duration>,
    #[serde(deserialize_with = "deserialize::labels")]
    labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "deserialize::mounts")]
    mounts: Vec<Mount>,
    #[serde(deserialize_with = "deserialize::network")]
    network: Option<Network>,
    #[serde(deserialize_with = "deserialize::allow")]
    allow: Vec<String>,
    secrets: Vec<Secret>,
    #[serde(deserialize_with = "deserialize::group")]
    group: Option<String>,
    #[serde(deserialize_with = "deserialize::hostname")]
    hostname: Option<String>,
    peers: Option<BTreeMap<String, String>>,
    run_entrypoint: bool,
    wait_healthy: bool,
    image_as_is: bool,
    min_isolation: Option<Isolation>,
    allow_privilege_escalation: bool,
    after_restore: Option<String>,
    flatten_owners: bool,
    files_only: bool,
    persistent: bool,
    #[serde(deserialize_with = "deserialize::stop_when_idle")]
    stop_when_idle: Option<Duration>,
    detached: bool,
    snapshot: Option<SnapshotId>,
    archive: Option<PathBuf>,
    /// The state that the driver must restore, once `snapshot` or `archive` has been resolved.
    #[serde(skip)]
    origin: Option<Origin>,
}

/// Building a spec.
impl Spec {
    /// The backend's default image, with every default.
    pub fn new() -> Self {
        Self::default()
    }

    /// A sandbox of `image`, with every default.
    pub fn image(image: impl Into<String>) -> Self {
        Self::new().with_image(image)
    }

    /// Replaces the image.
    #[must_use]
    pub fn with_image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets an environment variable for every command. It overrides the image's, and a command's own overrides it.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets the work folder, which is created if missing. The path must be absolute.
    #[must_use]
    pub fn workdir(mut self, path: impl Into<GuestPath>) -> Self {
        self.workdir = Some(path.into());
        self
    }

    /// Sets who runs commands and file calls: a name or a uid, with an optional `:GROUP`.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Sets the shell for command lines and sessions.
    #[must_use]
    pub fn shell(mut self, shell: Shell) -> Self {
        self.shell = Some(shell);
        self
    }

    /// Limits memory, with no swap. At least 16 MiB.
    #[must_use]
    pub fn memory(mut self, limit: ByteSize) -> Self {
        self.memory = Some(limit);
        self
    }

    /// Limits CPU time to that of `cores` cores, from 0.01 to 4096.
    #[must_use]
    pub fn cpus(mut self, cores: f64) -> Self {
        self.cpus = Some(cores);
        self
    }

    /// Limits processes and threads, sandkit's own few included. At least 8.
    #[must_use]
    pub fn pids(mut self, limit: u32) -> Self {
        self.pids = Some(limit);
        self
    }

    /// Limits the bytes that the sandbox can write.
    #[must_use]
    pub fn disk(mut self, limit: ByteSize) -> Self {
        self.disk = Some(limit);
        self
    }

    /// Sets the size of `/dev/shm`. The default is half of the memory limit, or else 1 GiB.
    #[must_use]
    pub fn shared_memory(mut self, size: ByteSize) -> Self {
        self.shared_memory = Some(size);
        self
    }

    /// Ends the sandbox this long after its start, even with no client alive. At most 366 days.
    #[must_use]
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }

    /// Adds a label, by which [`Backend::list`](crate::Backend::list) can find the sandbox. The key `sandkit` is
    /// refused, and so are keys that start with `sandkit/` or `sandkit_`.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Mounts a host folder or file, a named volume or a tmpfs in the sandbox.
    #[must_use]
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// Sets what the sandbox may contact, and discards any rules from [`allow`](Self::allow). The default is nothing.
    #[must_use]
    pub fn network(mut self, network: Network) -> Self {
        self.network = Some(network);
        self.allow.clear();
        self
    }

    /// Adds a rule to the sandbox's allow-list: see [`Network::Allow`].
    #[must_use]
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allow.push(rule.into());
        self
    }

    /// Adds a secret, in place of one with the same name and host.
    #[must_use]
    pub fn secret(mut self, secret: Secret) -> Self {
        secret.replace_or_add_to(&mut self.secrets);
        self
    }

    /// Gives each secret that has no value, as in a spec that was loaded, the value of this process's environment
    /// variable of the same name.
    ///
    /// The spec chooses the variables and the hosts that receive them, so call this only on a spec that you trust.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if such a variable is not set, or is not Unicode.
    pub fn read_secrets_from_env(mut self) -> Result<Self> {
        for secret in &mut self.secrets {
            if secret.reveal().is_none() {
                *secret = secret.clone().read_from_env()?;
            }
        }
        Ok(self)
    }

    /// Makes the sandbox a member of a [`Group`](crate::Group). A member reaches every TCP port of the members that
    /// have a [`hostname`](Self::hostname), whatever its network allows.
    ///
    /// A fork, a restore or a migration joins no group, unless its own spec names one.
    #[must_use]
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = Some(name.into());
        self
    }

    /// Sets the name by which the other members of the [`group`](Self::group) reach the sandbox.
    #[must_use]
    pub fn hostname(mut self, name: impl Into<String>) -> Self {
        self.hostname = Some(name.into());
        self
    }

    /// Limits which members of the [`group`](Self::group) the sandbox reaches, and names them. Each pair is a name that
    /// the sandbox may look up, and the host name of the member to which that name leads.
    ///
    /// In place of a member, `host.sandkit.internal` leads to the host, if the sandbox's network allows that.
    #[must_use]
    pub fn peers(mut self, names: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let pairs = names.into_iter().map(|(name, hostname)| (name.into(), hostname.into()));
        self.peers.get_or_insert_default().extend(pairs);
        self
    }

    /// Refuses any backend whose isolation is weaker than `level`.
    #[must_use]
    pub fn min_isolation(mut self, level: Isolation) -> Self {
        self.min_isolation = Some(level);
        self
    }

    /// Lets setuid programs such as `sudo` gain privileges inside the sandbox.
    #[must_use]
    pub fn allow_privilege_escalation(mut self) -> Self {
        self.allow_privilege_escalation = true;
        self
    }

    /// Keeps the sandbox running when its handles are dropped or its owner exits. The lifetime still applies.
    #[must_use]
    pub fn detached(mut self) -> Self {
        self.detached = true;
        self
    }

    /// Keeps the sandbox's files until its teardown or the end of its lifetime. [`stop`](crate::Sandbox::stop), a
    /// crash and a reboot end only its processes, and [`Backend::start`](crate::Backend::start) brings it back.
    ///
    /// A persistent sandbox is detached. Its lifetime runs on while it is stopped, and is 366 days unless set.
    #[must_use]
    pub fn persistent(mut self) -> Self {
        self.persistent = true;
        self
    }

    /// Stops a [`persistent`](Self::persistent) sandbox that has served no call and run no command for `timeout`, which
    /// is at least a second. A process that a finished command left behind does not count.
    #[must_use]
    pub fn stop_when_idle(mut self, timeout: Duration) -> Self {
        self.stop_when_idle = Some(timeout);
        self
    }
}

/// Reading a spec, as a backend does.
impl Spec {
    /// The image, unless it is left to the backend.
    pub fn get_image(&self) -> Option<&str> {
        self.image.as_deref()
    }

    /// The variables for every command.
    pub fn get_env(&self) -> &BTreeMap<String, String> {
        &self.env
    }

    /// The work folder, unless it is left to the image.
    pub fn get_workdir(&self) -> Option<&GuestPath> {
        self.workdir.as_ref()
    }

    /// The user, unless it is left to the image.
    pub fn get_user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The shell.
    pub fn get_shell(&self) -> &Shell {
        static DEFAULT: LazyLock<Shell> = LazyLock::new(Shell::default);
        self.shell.as_ref().unwrap_or(&DEFAULT)
    }

    /// The limits.
    pub fn get_limits(&self) -> Limits {
        Limits {
            memory: self.memory,
            cpus: self.cpus,
            pids: self.pids,
            disk: self.disk,
            shared_memory: self.shared_memory,
        }
    }

    /// The lifetime. Unless set, it is one hour, or 366 days for a persistent sandbox.
    pub fn get_lifetime(&self) -> Duration {
        self.lifetime.unwrap_or(if self.persistent {
            MAX_LIFETIME
        } else {
            DEFAULT_LIFETIME
        })
    }

    /// The labels.
    pub fn get_labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }

    /// The mounts.
    pub fn get_mounts(&self) -> &[Mount] {
        &self.mounts
    }

    /// Puts `mount` in place of the mount that has the same target.
    pub(crate) fn replace_mount(&mut self, mount: Mount) {
        if let Some(old) = self.mounts.iter_mut().find(|old| old.has_same_target(&mount)) {
            *old = mount;
        }
    }

    /// What the sandbox may contact.
    pub fn get_network(&self) -> Network {
        match &self.network {
            Some(Network::Allow(rules)) => Network::allow(rules.iter().chain(&self.allow)),
            _ if !self.allow.is_empty() => Network::allow(&self.allow),
            network => network.clone().unwrap_or_default(),
        }
    }

    /// Whether the lifetime was chosen, and is not just the default.
    pub fn sets_lifetime(&self) -> bool {
        self.lifetime.is_some()
    }

    /// Whether the network was chosen, and is not just the default.
    pub fn sets_network(&self) -> bool {
        self.network.is_some() || !self.allow.is_empty()
    }

    /// The secrets.
    pub fn get_secrets(&self) -> &[Secret] {
        &self.secrets
    }

    /// The group to join.
    pub fn get_group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    /// The sandbox's name in its group.
    pub fn get_hostname(&self) -> Option<&str> {
        self.hostname.as_deref()
    }

    /// The names by which the sandbox reaches members, unless it reaches every member by its host name.
    pub fn get_peers(&self) -> Option<&BTreeMap<String, String>> {
        self.peers.as_ref()
    }

    /// The weakest isolation that the spec accepts, if it names one.
    pub fn get_min_isolation(&self) -> Option<Isolation> {
        self.min_isolation
    }

    /// Whether setuid programs may gain privileges.
    pub fn allows_privilege_escalation(&self) -> bool {
        self.allow_privilege_escalation
    }

    /// Whether the sandbox outlives its owner.
    pub fn is_detached(&self) -> bool {
        self.detached || self.persistent
    }

    /// Whether the sandbox's files outlive its processes.
    pub fn is_persistent(&self) -> bool {
        self.persistent
    }

    /// How long the sandbox may be idle before it stops.
    pub fn get_stop_when_idle(&self) -> Option<Duration> {
        self.stop_when_idle
    }
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spec")
            .field("image", &self.image)
            .field("env", &VariableNames(&self.env))
            .field("workdir", &self.workdir)
            .field("user", &self.user)
            .field("shell", &self.shell)
            .field("limits", &self.get_limits())
            .field("lifetime", &self.lifetime)
            .field("labels", &self.labels)
            .field("mounts", &self.mounts)
            .field("network", &self.network)
            .field("allow", &self.allow)
            .field("secrets", &self.secrets)
            .field("group", &self.group)
            .field("hostname", &self.hostname)
            .field("peers", &self.peers)
            .field("run_entrypoint", &self.run_entrypoint)
            .field("wait_healthy", &self.wait_healthy)
            .field("image_as_is", &self.image_as_is)
            .field("min_isolation", &self.min_isolation)
            .field("allow_privilege_escalation", &self.allow_privilege_escalation)
            .field("after_restore", &self.after_restore.as_ref().map(Redacted::new))
            .field("flatten_owners", &self.flatten_owners)
            .field("files_only", &self.files_only)
            .field("persistent", &self.persistent)
            .field("stop_when_idle", &self.stop_when_idle)
            .field("detached", &self.detached)
            .field("snapshot", &self.snapshot)
            .field("archive", &self.archive)
            .field("origin", &self.origin)
            .finish()
    }
}

/// Resource limits on a whole sandbox. `None` means that sandkit sets no limit.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// Memory, with no swap.
    pub memory: Option<ByteSize>,
    /// CPU time, in cores.
    pub cpus: Option<f64>,
    /// Processes and threads.
    pub pids: Option<u32>,
    /// Bytes written.
    pub disk: Option<ByteSize>,
    /// The size of `/dev/shm`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared_memory: Option<ByteSize>,
}
