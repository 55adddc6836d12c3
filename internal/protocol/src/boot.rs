//! What the agent is told before it serves anyone.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::layer::Restore;
use crate::wire::{Key, Raw};

/// What the agent puts in an `/etc/hosts` that is missing or empty.
pub const HOSTS: &str = "127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n";
/// The file that the agent writes where the kernel needs a library preloaded, and its text.
/// With a final newline the loader would write to its copy, which costs that kernel a millisecond.
pub const PRELOAD: (&str, &str) = ("/etc/ld.so.preload", "/dev/.sandkit-stat.so");
/// Start the names of what a file call is still making: as a new path, and in place of an old one.
pub const SCRATCH_PREFIXES: [&str; 2] = [".sandkit-new-", ".sandkit-put-"];
/// Keeps gVisor from putting memory in place of an empty `/tmp`. The agent removes it.
pub const TMP_HOLDER: &str = "/tmp/.sandkit-holder";

/// The agent's settings.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Boot {
    /// What every frame must carry.
    pub key: Key,
    /// The image's variables, with the sandbox's over them.
    pub env: BTreeMap<String, String>,
    /// The work folder, which is made if missing.
    pub workdir: Raw,
    /// Who runs commands unless they name another user.
    pub user: String,
    /// What the agent gives up, where the runtime does not take it away.
    pub confinement: Option<Confinement>,
}

/// Restrictions that the agent puts on itself, and so on every command.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Confinement {
    /// The sandbox's user is the host's root, who owns `/proc` and the device nodes. Make them
    /// read-only, which needs `CAP_SYS_ADMIN` and `CAP_SETPCAP` in the sandbox's user namespace.
    pub shield_host_root: bool,
    /// The capabilities to keep, as a bit mask.
    pub capabilities: u64,
    /// Whether setuid programs may gain privileges. That needs `CAP_SYS_ADMIN` to set up.
    pub allow_escalation: bool,
    /// A limit on processes and threads, for a runtime whose own kernel hides them from the host's cgroups.
    pub process_limit: Option<u32>,
    /// Whether the agent keeps `CAP_SYS_PTRACE` and stops the workload with that, since SIGSTOP would harm it.
    pub stops_by_tracing: bool,
    /// A seccomp program, as `(code, jt, jf, k)` instructions.
    pub seccomp: Vec<(u16, u8, u8, u32)>,
}

/// The first line of stdin for an agent that has no keeper.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resident {
    /// Its settings.
    pub boot: Boot,
    /// How long the sandbox may live.
    pub lifetime: std::time::Duration,
    /// Whether the cgroup that it sees counts this sandbox's out-of-memory kills.
    pub memory_is_limited: bool,
    /// How to apply the layer that follows this line.
    pub restore: Option<Restore>,
    /// The mounts that are the sandbox's own, into which that layer may write.
    pub volumes: Vec<Raw>,
    /// A socket on which the owner waits to be called and shown the key. An agent that cannot
    /// call prints one byte, and serves on stdin and stdout.
    pub shortcut: Option<Raw>,
}

/// The exit code of such an agent when its owner's channel closed.
pub const OWNER_GONE: i32 = 0;
/// Its exit code when the lifetime ran out.
pub const EXPIRED: i32 = 124;
