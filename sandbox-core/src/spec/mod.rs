//! What a sandbox should be.

mod file;
mod inherit;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

pub(crate) use inherit::Source;
use serde::{Deserialize, Serialize};

use crate::command::validate_env;
use crate::driver::{Description, Origin};
use crate::{ByteSize, Capability, Error, ErrorKind, GuestPath, Isolation, Network, Result, Secret, Shell};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_LIFETIME: Duration = Duration::from_secs(366 * 24 * 3600);
const MIN_MEMORY: ByteSize = ByteSize::mib(16);
const MAX_ENV: ByteSize = ByteSize::kib(512);
const MAX_LABELS: ByteSize = ByteSize::kib(64);
const MIN_PIDS: u32 = 8;
/// The most that Linux can number.
const MAX_PIDS: u32 = 1 << 22;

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
/// It deserialises from keys named like its methods (`labels`, `mounts` and `secrets` in the plural), and
/// refuses any other key.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    image: Option<String>,
    #[serde(deserialize_with = "file::env")]
    env: BTreeMap<String, String>,
    #[serde(deserialize_with = "file::workdir")]
    workdir: Option<GuestPath>,
    #[serde(deserialize_with = "file::user")]
    user: Option<String>,
    shell: Option<Shell>,
    #[serde(deserialize_with = "file::memory")]
    memory: Option<ByteSize>,
    #[serde(deserialize_with = "file::cpus")]
    cpus: Option<f64>,
    #[serde(deserialize_with = "file::pids")]
    pids: Option<u32>,
    #[serde(deserialize_with = "file::disk")]
    disk: Option<ByteSize>,
    #[serde(deserialize_with = "file::lifetime")]
    lifetime: Option<Duration>,
    #[serde(deserialize_with = "file::labels")]
    labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "file::mounts")]
    mounts: Vec<Mount>,
    #[serde(deserialize_with = "file::network")]
    network: Option<Network>,
    #[serde(deserialize_with = "file::allow")]
    allow: Vec<String>,
    secrets: Vec<Secret>,
    min_isolation: Option<Isolation>,
    allow_privilege_escalation: bool,
    after_restore: Option<String>,
    flatten_owners: bool,
    files_only: bool,
    #[serde(skip)]
    detached: bool,
    #[serde(skip)]
    source: Option<Source>,
    /// What `source` turned out to be.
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

    /// Sets a variable for every command. It beats the image's, and a command's own beats it.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets the work folder, which is made if missing. It must be absolute.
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

    /// Ends the sandbox this long after its start, even with no client alive. At most 366 days.
    #[must_use]
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }

    /// Adds a label, by which [`Backend::list`](crate::Backend::list) can find the sandbox. The key `sandkit` is
    /// refused, and so are those that start with `sandkit/` or `sandkit_`.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Shows a host folder or file in the sandbox.
    #[must_use]
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// Replaces what the sandbox may contact, and any rules so far. The default is nothing.
    #[must_use]
    pub fn network(mut self, network: Network) -> Self {
        (self.network, self.allow) = (Some(network), Vec::new());
        self
    }

    /// Adds a rule to its allow-list: see [`Network::Allow`].
    #[must_use]
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allow.push(rule.into());
        self
    }

    /// Adds a secret, in place of one with the same name and host.
    #[must_use]
    pub fn secret(mut self, secret: Secret) -> Self {
        secret.join(&mut self.secrets);
        self
    }

    /// Refuses any backend that isolates less.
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

    /// Keeps the sandbox when its handles are dropped or its owner ends. Its lifetime still holds.
    #[must_use]
    pub fn detached(mut self) -> Self {
        self.detached = true;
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
        }
    }

    /// The lifetime, one hour unless set.
    pub fn get_lifetime(&self) -> Duration {
        self.lifetime.unwrap_or(DEFAULT_LIFETIME)
    }

    /// The labels.
    pub fn get_labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }

    /// The mounts.
    pub fn get_mounts(&self) -> &[Mount] {
        &self.mounts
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

    /// Whether setuid programs may gain privileges.
    pub fn allows_privilege_escalation(&self) -> bool {
        self.allow_privilege_escalation
    }

    /// Whether the sandbox outlives its owner.
    pub fn is_detached(&self) -> bool {
        self.detached
    }
}

impl Spec {
    /// Refuses what no backend could accept.
    pub(crate) fn validate(&self) -> Result<()> {
        validate_env(&self.env)?;
        for (what, pairs, most) in [("variables", &self.env, MAX_ENV), ("labels", &self.labels, MAX_LABELS)] {
            if pairs
                .iter()
                .map(|(key, value)| (key.len() + value.len() + 10) as u64)
                .sum::<u64>()
                > most.as_u64()
            {
                return Err(Error::new(
                    ErrorKind::LimitExceeded,
                    format!("the {what} are over the limit of {most}"),
                ));
            }
        }
        if let Some(key) = self
            .labels
            .keys()
            .find(|key| key.split(['/', '_']).next() == Some("sandkit"))
        {
            return Err(Error::invalid(format!("the label `{key}` is sandkit's own")));
        }
        self.get_shell().validate()?;
        self.lifetime.map_or(Ok(()), validate_lifetime)?;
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
        let rules = [
            (
                !self.secrets.is_empty() && self.network == Some(Network::Direct),
                "a secret needs the proxy, which the network `direct` goes around",
            ),
            (
                !self.allow.is_empty() && !matches!(self.network, None | Some(Network::Allow(_))),
                "`allow` makes an allow-list, so `network` must be left out",
            ),
            (self.image.as_deref() == Some(""), "the image's name is empty"),
            (self.user.as_deref() == Some(""), "the user's name is empty"),
            (self.labels.contains_key(""), "a label's key is empty"),
            (
                self.memory.is_some_and(|limit| limit < MIN_MEMORY),
                "`memory` must be at least 16MiB",
            ),
            (
                self.cpus.is_some_and(|cores| !(0.01..=4096.0).contains(&cores)),
                "`cpus` must be from 0.01 to 4096",
            ),
            (
                self.pids.is_some_and(|limit| !(MIN_PIDS..=MAX_PIDS).contains(&limit)),
                "`pids` must be from 8 to 4194304",
            ),
            (
                self.disk.is_some_and(|limit| limit < ByteSize::mib(1)),
                "`disk` must be at least 1MiB",
            ),
        ];
        if let Some((_, rule)) = rules.into_iter().find(|(broken, _)| *broken) {
            return Err(Error::invalid(rule));
        }
        self.workdir
            .iter()
            .try_for_each(|path| require_absolute("the work folder", path))?;
        for (index, mount) in self.mounts.iter().enumerate() {
            require_absolute("a mount's target", &mount.guest)?;
            let refuse = |rule| Err(Error::invalid(rule).with_path(&mount.guest));
            if mount.guest.file_name().is_none() || mount.guest.components().any(|name| name == b"..") {
                return refuse("a mount's target cannot be the root or hold `..`");
            }
            let names: Vec<_> = mount.guest.components().collect();
            if matches!(names[..], [b"proc" | b"sys", ..] | [b"dev"] | [b"dev", b"shm"]) {
                return refuse("a mount cannot replace /dev or /dev/shm, or go in /proc or /sys");
            }
            if self.mounts[..index]
                .iter()
                .any(|other| other.guest.components().eq(mount.guest.components()))
            {
                return refuse("two mounts have this target");
            }
        }
        Ok(())
    }

    /// Refuses the first option that `backend` would not enforce.
    pub(crate) fn check_against(&self, backend: &Description) -> Result<()> {
        // No `..`: a new option does not compile until it is tied to a capability here.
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
            lifetime,
            labels,
            mounts,
            network: _,
            allow: _,
            secrets,
            min_isolation,
            allow_privilege_escalation,
            detached,
            after_restore: _,
            flatten_owners: _,
            files_only: _,
            source: _,
            origin,
        } = self;
        if let Some(wanted) = min_isolation.filter(|wanted| *wanted > backend.isolation) {
            let message = format!(
                "`min_isolation` is {wanted}, and this backend gives {}",
                backend.isolation
            );
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_fix("pick a backend that `sandkit doctor` lists with that isolation"));
        }
        self.get_network().check_against(&backend.capabilities)?;
        match origin {
            Some(Origin::Snapshot { kind, .. }) => backend
                .capabilities
                .require(kind.capability(), &format!("a `{kind}` snapshot"))?,
            Some(Origin::Layer(_)) => backend
                .capabilities
                .require(Capability::LayerArchives, "an archive of every change")?,
            None => {}
        }
        [
            (user.is_some(), Capability::User, "`user`"),
            (memory.is_some(), Capability::MemoryLimit, "`memory`"),
            (cpus.is_some(), Capability::CpuLimit, "`cpus`"),
            (pids.is_some(), Capability::ProcessLimit, "`pids`"),
            (disk.is_some(), Capability::DiskLimit, "`disk`"),
            (lifetime.is_some(), Capability::Lifetime, "`lifetime`"),
            (!secrets.is_empty(), Capability::Secrets, "`secret`"),
            (!labels.is_empty(), Capability::Labels, "`label`"),
            (!mounts.is_empty(), Capability::Mounts, "`mount`"),
            (
                *allow_privilege_escalation,
                Capability::PrivilegeEscalation,
                "`allow_privilege_escalation`",
            ),
            (*detached, Capability::Detach, "`detached`"),
        ]
        .into_iter()
        .filter(|(set, ..)| *set)
        .try_for_each(|(_, capability, option)| backend.capabilities.require(capability, option))
    }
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

/// Caps on a whole sandbox. `None` means that sandkit sets none.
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
}

/// A host folder or file shown in a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    host: PathBuf,
    guest: GuestPath,
    #[serde(default)]
    writable: bool,
}

impl Mount {
    /// The sandbox can read `host` at `guest`.
    pub fn read_only(host: impl Into<PathBuf>, guest: impl Into<GuestPath>) -> Self {
        Self {
            host: host.into(),
            guest: guest.into(),
            writable: false,
        }
    }

    /// The sandbox can read, change and delete what is in `host`.
    pub fn writable(host: impl Into<PathBuf>, guest: impl Into<GuestPath>) -> Self {
        Self {
            writable: true,
            ..Self::read_only(host, guest)
        }
    }

    /// The path on the host.
    pub fn host(&self) -> &Path {
        &self.host
    }

    /// The path in the sandbox.
    pub fn guest(&self) -> &GuestPath {
        &self.guest
    }

    /// Whether the sandbox can change it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }
}
