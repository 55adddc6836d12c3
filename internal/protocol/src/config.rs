//! The settings that the agent receives before it serves any client, and the files that it makes for itself.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::layer::RestoreOptions;
use crate::wire::{ByteString, Key};

/// The table of host names.
pub const HOSTS_FILE: &str = "/etc/hosts";
/// What the agent writes to an `/etc/hosts` that is missing or empty.
pub const DEFAULT_HOSTS: &str = "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// What an agent of release 0.1.0 wrote there.
pub const FIRST_DEFAULT_HOSTS: &str = "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n";
/// The file that holds the sandbox's name. The agent writes [`HOSTNAME_TEXT`] there, if the image has no such file.
pub const HOSTNAME_FILE: &str = "/etc/hostname";
/// The host name of a sandbox whose spec sets none.
pub const DEFAULT_HOSTNAME: &str = "sandbox";
/// [`DEFAULT_HOSTNAME`], as a line.
pub const HOSTNAME_TEXT: &str = "sandbox\n";
/// What the agent appends to an `/etc/hosts` that lacks the sandbox's names. A layer leaves this text out.
pub const ADDED_HOSTS: &str = "\n127.0.0.1\tlocalhost sandbox # added by sandkit\n";
/// The settings of the C library's resolver.
pub const RESOLVER_FILE: &str = "/etc/resolv.conf";
/// What the agent puts at the start of [`RESOLVER_FILE`] when it opens the link. A layer leaves this text out.
pub const ADDED_NAMESERVER: &str = "# added by sandkit\nnameserver 198.18.0.2\n";
/// A file of apt's settings, which the agent writes in a sandbox that has a single user.
pub const APT_SETTINGS_FILE: &str = "/etc/apt/apt.conf.d/00sandkit-single-user";
/// The text of [`APT_SETTINGS_FILE`]. apt would otherwise download as the user `_apt`, and fail to become that user.
pub const APT_SETTINGS: &str = "APT::Sandbox::User \"root\";\n";
/// Where bwrap mounts the host's `/sys` until the agent has mounted the sandbox's own.
pub const HOST_SYSFS: &str = "/dev/.host-sys";
/// The dynamic loader's list of libraries to preload. The agent writes it on old gVisor.
pub const PRELOAD_LIST: &str = "/etc/ld.so.preload";
/// The library that the agent preloads on old gVisor. This path is also the whole text of [`PRELOAD_LIST`]:
/// a final newline would make the loader write to its mapping of the list, which costs that gVisor a millisecond.
pub const PRELOAD_LIBRARY: &str = "/dev/.sandkit-stat.so";
/// Starts the temporary name of a path that a file call is creating.
pub const STAGED_CREATE_PREFIX: &str = ".sandkit-new-";
/// Starts the temporary name of a file that will replace an existing one.
pub const STAGED_REPLACE_PREFIX: &str = ".sandkit-put-";
/// Keeps `/tmp` from being empty, since gVisor mounts a tmpfs over an empty `/tmp`. The agent removes the file.
pub const TMP_PLACEHOLDER: &str = "/tmp/.sandkit-holder";

/// The exit code of an agent without a keeper when its owner has left.
pub const EXIT_OWNER_GONE: i32 = 0;
/// The exit code of an agent without a keeper when the sandbox's lifetime has run out.
pub const EXIT_EXPIRED: i32 = 124;
/// The exit code of an agent whose sandbox has been idle for its [`AgentConfig::idle_timeout`].
pub const EXIT_IDLE: i32 = 123;

/// The files that the agent may write for its own needs, each with the text that shows that the agent wrote it.
pub const AGENT_FILES: [(&str, &str); 6] = [
    (RESOLVER_FILE, ADDED_NAMESERVER),
    (HOSTS_FILE, FIRST_DEFAULT_HOSTS),
    (HOSTS_FILE, DEFAULT_HOSTS),
    (HOSTNAME_FILE, HOSTNAME_TEXT),
    (PRELOAD_LIST, PRELOAD_LIBRARY),
    (APT_SETTINGS_FILE, APT_SETTINGS),
];
/// A container engine mounts these in every container.
pub const ENGINE_FILES: [&str; 3] = [HOSTS_FILE, HOSTNAME_FILE, RESOLVER_FILE];

/// Whether `file_name` is the temporary name of something that a file call has not finished writing.
pub fn is_staged_name(file_name: &[u8]) -> bool {
    [STAGED_CREATE_PREFIX, STAGED_REPLACE_PREFIX]
        .iter()
        .any(|prefix| file_name.starts_with(prefix.as_bytes()))
}

/// The agent's settings.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentConfig {
    /// The secret that every frame must carry.
    pub key: Key,
    /// The image's environment variables, overridden by the sandbox's.
    pub env: BTreeMap<String, String>,
    /// The working directory, which the agent creates if it is missing.
    pub workdir: ByteString,
    /// The user that runs commands unless they name another.
    pub user: String,
    /// The restrictions that the agent applies itself, where the runtime does not apply them.
    pub confinement: Option<Confinement>,
    /// The sandbox's name in its group. An agent of release 0.1.0 rejects this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// The agent exits after this long with no call and no running command.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Duration>,
    /// Whether the agent makes no `/tmp` and no home.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub image_as_is: bool,
}

impl AgentConfig {
    /// See [`Confinement::system_setup`].
    pub fn system_setup(&self) -> Option<&SystemSetup> {
        self.confinement.as_ref()?.system_setup.as_ref()
    }

    /// See [`SystemSetup::has_single_user`].
    pub fn has_single_user(&self) -> bool {
        self.system_setup().is_some_and(|setup| setup.has_single_user)
    }
}

/// Hides the key and the variables' values.
impl fmt::Debug for AgentConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentConfig")
            .field("env", &self.env.keys())
            .field("workdir", &self.workdir)
            .field("user", &self.user)
            .field("confinement", &self.confinement)
            .finish_non_exhaustive()
    }
}

/// Restrictions that the agent puts on itself, and so on every command.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Confinement {
    /// Whether to make `/proc` and the device nodes read-only, because the sandbox's user is the host's root and so
    /// owns them. This needs `CAP_SYS_ADMIN` and `CAP_SETPCAP` in the sandbox's user namespace.
    #[serde(rename = "shield_host_root")]
    pub protect_proc_and_devices: bool,
    /// The capabilities to keep, as a bit mask.
    pub capabilities: u64,
    /// Whether setuid programs may gain privileges. Loading the seccomp filter then needs `CAP_SYS_ADMIN`.
    pub allow_escalation: bool,
    /// A limit on processes and threads, for a runtime whose own kernel hides them from the host's cgroups.
    pub process_limit: Option<u32>,
    /// Whether the agent keeps `CAP_SYS_PTRACE` and freezes the workload with ptrace. On gVisor, a SIGSTOP can
    /// get the process's whole group a SIGHUP.
    #[serde(rename = "stops_by_tracing")]
    pub freezes_with_ptrace: bool,
    /// A seccomp filter, as BPF `(code, jt, jf, k)` instructions.
    pub seccomp: Vec<(u16, u8, u8, u32)>,
    /// Mounts and sysctls to set up first. Must be `None` when a memory snapshot restores an agent of release 0.1.0,
    /// which rejects this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub system_setup: Option<SystemSetup>,
}

/// What programs expect of a system, where the runtime does not provide it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SystemSetup {
    /// Whether the agent sets up `/dev`, `/sys` and the network's sysctls. True only on bubblewrap with several users.
    pub sets_up_dev_and_sys: bool,
    /// The cgroup hierarchies to mount, from which programs read the sandbox's limits.
    pub cgroups: Vec<CgroupMount>,
    /// Whether the sandbox has only one user, so that apt must not try to become another.
    pub has_single_user: bool,
}

/// One cgroup hierarchy under `/sys/fs/cgroup`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CgroupMount {
    /// The controllers of a v1 hierarchy, with commas between them. Empty for cgroup v2.
    pub controllers: String,
    /// What the workload finds in the hierarchy.
    pub content: CgroupContent,
}

/// What a mounted cgroup hierarchy shows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum CgroupContent {
    /// The sandbox's own cgroup on the host, read-only.
    SandboxCgroup,
    /// Nothing, since the sandbox shares this cgroup with other processes. A JVM ignores every limit unless each
    /// hierarchy that it knows is mounted.
    Hidden,
    /// These files and values, in gVisor's hierarchy, which stores limits and does not enforce them.
    Values(Vec<(String, String)>),
}

/// The first line of stdin for the agent in a Docker container, where there is no keeper.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContainerAgentConfig {
    /// The agent's settings.
    #[serde(rename = "boot")]
    pub agent: AgentConfig,
    /// How long the sandbox may live.
    pub lifetime: Duration,
    /// Whether the cgroup that the agent sees counts this sandbox's out-of-memory kills.
    pub memory_is_limited: bool,
    /// How to apply the layer that follows this line.
    pub restore: Option<RestoreOptions>,
    /// The image's `VOLUME` folders. They belong to the sandbox alone, so layers hold their files.
    pub volumes: Vec<ByteString>,
    /// The targets of the spec's mounts, if the image has volumes. Such a mount may take a volume's place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub user_mounts: Vec<ByteString>,
    /// Whether the container may be started again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_persistent: bool,
    /// A Unix socket on which the owner listens. The agent connects and sends the key. An agent that
    /// cannot connect prints one byte, and serves the owner on stdin and stdout.
    #[serde(rename = "shortcut")]
    pub channel_socket: Option<ByteString>,
}
