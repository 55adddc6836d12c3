//! What a backend can do, and how strongly it isolates.

use std::collections::BTreeMap;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, ErrorKind, Result};

macro_rules! capabilities {
    ($($(#[$doc:meta])+ $variant:ident = $name:literal,)+) => {
        /// A feature that not every backend has. Using an absent one fails as [`Unsupported`](ErrorKind::Unsupported).
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Capability {
            $($(#[$doc])+ #[serde(rename = $name)] $variant,)+
        }

        impl Capability {
            /// Every capability that this release knows.
            pub fn all() -> impl Iterator<Item = Self> {
                [$(Self::$variant),+].into_iter()
            }

            /// The name used in messages and reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

// Add a new capability at the end: a variant's position is its discriminant, which users can see.
capabilities! {
    /// Runs the image's own Linux programs.
    NativePrograms = "native_programs",
    /// Feeds a command's standard input.
    Stdin = "stdin",
    /// Starts a process and gives a handle to signal it, kill its tree and wait for it.
    Processes = "processes",
    /// Lists processes, and reads their output again from an offset.
    Attach = "attach",
    /// Runs a command on a terminal.
    Terminal = "terminal",
    /// Reports file changes as they happen.
    Watch = "watch",
    /// Reads and sets files' extended attributes.
    Attributes = "attributes",
    /// Connects to servers inside the sandbox.
    Ports = "ports",
    /// Lets the sandbox contact chosen hosts.
    AllowList = "allow_list",
    /// Lets the sandbox contact the public internet.
    PublicNetwork = "public_network",
    /// Gives the sandbox the runtime's or the service's own network.
    DirectNetwork = "direct_network",
    /// Carries the sandbox's connections through sandkit's egress proxy, which also forwards ports, reaches the host
    /// and reports to the record.
    ProxiedEgress = "proxied_egress",
    /// Adds credentials to the sandbox's requests, without showing them to the sandbox.
    Secrets = "secrets",
    /// Lists the sandbox's live processes, and the CPU time and memory used.
    Usage = "usage",
    /// Labels, lists and garbage-collects sandboxes.
    Labels = "labels",
    /// Sets and extends a sandbox's lifetime.
    Lifetime = "lifetime",
    /// Keeps a sandbox after its owner ends, and connects to one by id.
    Detach = "detach",
    /// Runs the whole sandbox as a chosen user.
    User = "user",
    /// Runs single commands and file calls as other users.
    SeveralUsers = "several_users",
    /// Lets setuid programs such as `sudo` gain privileges, when the spec asks.
    PrivilegeEscalation = "privilege_escalation",
    /// Mounts host folders, host files and named volumes in the sandbox.
    Mounts = "mounts",
    /// Pulls, lists and prunes images.
    Images = "images",
    /// Saves a sandbox's file changes, starts sandboxes from them, and forks.
    FilesSnapshot = "files_snapshot",
    /// Saves running processes too.
    MemorySnapshot = "memory_snapshot",
    /// Writes and restores archives of every change. Archives of chosen folders need no capability.
    LayerArchives = "layer_archives",
    /// Lists the files that differ from the image or from a snapshot.
    Diff = "diff",
    /// Pauses and resumes a sandbox.
    Pause = "pause",
    /// Limits memory.
    MemoryLimit = "memory_limit",
    /// Limits CPU time.
    CpuLimit = "cpu_limit",
    /// Limits the number of processes and threads.
    ProcessLimit = "process_limit",
    /// Limits the bytes written to disk.
    DiskLimit = "disk_limit",
    /// Resolves allowed names, and carries the TCP connections of programs that know no proxy.
    TransparentEgress = "transparent_egress",
    /// Carries and records a detached sandbox's connections while no client is connected.
    DetachedEgress = "detached_egress",
    /// Lets the members of a group reach each other by host name.
    Groups = "groups",
    /// Gives a snapshot labels and a lifetime.
    SnapshotLabels = "snapshot_labels",
    /// Rolls a running sandbox's files back to a snapshot.
    RestoreInPlace = "restore_in_place",
    /// Makes a named image of a sandbox, and names and saves other images.
    Commit = "commit",
    /// Keeps a sandbox's files while it is stopped, and through a crash or a reboot.
    Persistence = "persistence",
    /// Reads an image's configuration, and runs its entry point.
    Entrypoint = "entrypoint",
    /// Mounts a tmpfs, and sets the size of `/dev/shm`.
    Tmpfs = "tmpfs",
    /// Takes `memory` and `cpus`, and gives the sandbox at least that much. A service rounds up to a size that it
    /// offers. A backend that has both `MemoryLimit` and `CpuLimit` has this too.
    Sizing = "sizing",
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads a capability's [name](Capability::name), in any case, and with `-` or `_` between its words.
impl FromStr for Capability {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wanted = text.trim().to_lowercase().replace('-', "_");
        Self::all()
            .find(|capability| capability.name() == wanted)
            .ok_or_else(|| {
                let names = Vec::from_iter(Self::all().map(Self::name));
                Error::invalid(format!("`{text}` is not a capability"))
                    .with_fix(format!("use one of {}", names.join(", ")))
            })
    }
}

/// The capabilities that a backend has on this host. serde writes the names of those that are present.
#[derive(Debug, Clone, Default)]
pub struct Capabilities(BTreeMap<Capability, Support>);

#[derive(Debug, Clone)]
enum Support {
    Present,
    Absent { fix: String },
}

impl Capabilities {
    /// Adds `capability`.
    #[must_use]
    pub fn with(mut self, capability: Capability) -> Self {
        self.0.insert(capability, Support::Present);
        self
    }

    /// Removes `capability`. The error for using it will suggest `fix`.
    #[must_use]
    pub fn without(mut self, capability: Capability, fix: impl Into<String>) -> Self {
        self.0.insert(capability, Support::Absent { fix: fix.into() });
        self
    }

    /// Whether `capability` is present.
    pub fn supports(&self, capability: Capability) -> bool {
        match self.0.get(&capability) {
            Some(support) => matches!(support, Support::Present),
            None if capability == Capability::Sizing => {
                self.supports(Capability::MemoryLimit) && self.supports(Capability::CpuLimit)
            }
            None => false,
        }
    }

    /// The capabilities that are present.
    pub fn iter(&self) -> impl Iterator<Item = Capability> + '_ {
        Capability::all().filter(|capability| self.supports(*capability))
    }

    /// How to get an absent capability, where the backend knows a way.
    pub fn fix_for(&self, capability: Capability) -> Option<&str> {
        match self.0.get(&capability)? {
            Support::Absent { fix } => Some(fix),
            Support::Present => None,
        }
    }

    /// Fails as `Unsupported`, naming `option`, unless `capability` is present.
    pub fn require(&self, capability: Capability, option: &str) -> Result<()> {
        if self.supports(capability) {
            return Ok(());
        }
        let fix = self.fix_for(capability);
        let message = format!("{option} needs the capability `{capability}`, which is absent here");
        Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix(fix.unwrap_or("leave it out, or pick a backend that `sandkit doctor` lists with it")))
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Capability>>(capabilities: I) -> Self {
        capabilities.into_iter().fold(Self::default(), Self::with)
    }
}

impl Serialize for Capabilities {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Capabilities {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<Capability>::deserialize(deserializer).map(Self::from_iter)
    }
}

/// How strongly a workload is isolated from the host, weakest first. The numbers leave room for new levels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Isolation {
    /// An interpreter inside the calling process.
    InProcess = 10,
    /// Namespaces on the host's kernel.
    SharedKernel = 20,
    /// A kernel that runs as a host process.
    UserSpaceKernel = 30,
    /// A virtual machine.
    VirtualMachine = 40,
}

impl Isolation {
    fn name(self) -> &'static str {
        match self {
            Self::InProcess => "in-process",
            Self::SharedKernel => "shared-kernel",
            Self::UserSpaceKernel => "user-space-kernel",
            Self::VirtualMachine => "virtual-machine",
        }
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isolation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let levels = [
            Self::InProcess,
            Self::SharedKernel,
            Self::UserSpaceKernel,
            Self::VirtualMachine,
        ];
        let wanted = text.trim().to_lowercase().replace(['_', ' '], "-");
        levels.into_iter().find(|level| level.name() == wanted).ok_or_else(|| {
            Error::invalid(format!("`{text}` is not an isolation level"))
                .with_fix(format!("use one of {}", levels.map(Self::name).join(", ")))
        })
    }
}

impl TryFrom<String> for Isolation {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Isolation> for String {
    fn from(level: Isolation) -> Self {
        level.name().to_owned()
    }
}
