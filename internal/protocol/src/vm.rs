//! What a keeper needs to run a virtual machine, and what it tells the agent inside.
//!
//! Each vsock connection starts with a message that follows its 4-byte length. A [`VmHello`] starts a sandbox, or
//! takes over a clone. An empty message continues the byte stream of the previous connection.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::config::AgentConfig;
use crate::layer::RestoreOptions;
use crate::wire::ByteString;

/// The vsock port on which the agent listens.
pub const AGENT_PORT: u32 = 1024;
/// The folder in the initramfs whose kernel modules are loaded, in the order of their names.
pub const MODULES_FOLDER: &str = "modules";
/// The socket of the VMM's HTTP API, in the VMM's folder.
pub const API_SOCKET: &str = "api.sock";
/// The host's end of the vsock device, in the VMM's folder.
pub const VSOCK_SOCKET: &str = "v.sock";
/// A saved VM's CPU and device state, in the VMM's folder.
pub const STATE_FILE: &str = "state";
/// A saved VM's memory, in the VMM's folder.
pub const MEMORY_FILE: &str = "memory";
/// The read-only disk that holds the image, in the VMM's folder.
pub const IMAGE_DISK: &str = "image.ext4";
/// The disk that holds what the sandbox writes, in the VMM's folder.
pub const WRITABLE_DISK: &str = "own.ext4";

/// How to run a virtual machine, whose VMM the launch plan's command line starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct VmPlan {
    /// The VMM's folder, inside the sandbox's folder.
    pub folder: ByteString,
    /// The uid and gid that the VMM switches to, which must own the files that the VMM writes.
    #[serde(rename = "owner")]
    pub jail_uid: Option<u32>,
    /// The command line that formats [`WRITABLE_DISK`]. `None` if the plan's contents include that disk.
    #[serde(rename = "format")]
    pub format_command: Option<Vec<ByteString>>,
    /// The calls that boot the VM, or load a saved one.
    pub start: Vec<ApiCall>,
    /// The calls that pause the VM and write [`STATE_FILE`] and [`MEMORY_FILE`].
    pub save: Vec<ApiCall>,
    /// The call that resumes a paused VM.
    pub resume: ApiCall,
    /// The boot snapshot to make or load. `None` for a clone.
    #[serde(rename = "booted")]
    pub boot_snapshot: Option<BootSnapshot>,
    /// How long the VM may take to answer.
    #[serde(rename = "patience")]
    pub timeout: Duration,
    /// How the agent sets the sandbox up.
    #[serde(rename = "furnishing")]
    pub setup: VmSetup,
}

/// A snapshot of a VM that has booted and done nothing else. Later sandboxes load it instead of booting.
#[derive(Debug, Serialize, Deserialize)]
pub enum BootSnapshot {
    /// Boot this VM, and save the snapshot in this folder.
    #[serde(rename = "KeepAs")]
    SaveTo(ByteString),
    /// Load this VM from the snapshot in this folder.
    #[serde(rename = "Load")]
    LoadFrom(ByteString),
}

/// A request to the VMM's HTTP API.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApiCall {
    /// `PUT` or `PATCH`.
    pub method: String,
    /// The route.
    pub path: String,
    /// The JSON body.
    pub body: serde_json::Value,
}

/// How the agent in a freshly booted VM sets the sandbox up.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VmSetup {
    /// Files of the sandbox's cgroup, and their values.
    pub limits: Vec<(String, String)>,
    /// The size of `/dev/shm`, in bytes.
    pub shared_memory: u64,
    /// How to apply the layer that follows the [`VmHello`].
    pub restore: Option<RestoreOptions>,
}

/// A keeper's first message to the agent in a VM, which may be a clone.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VmHello {
    /// The agent's settings.
    #[serde(rename = "boot")]
    pub config: AgentConfig,
    /// The time for the VM's clock, which stood still while the VM was saved.
    pub now: SystemTime,
    /// Entropy for the VM's random generator, whose state all clones of one snapshot share.
    pub seed: [u8; 32],
    /// How to set the sandbox up. A clone is set up already, and ignores this.
    #[serde(rename = "furnishing")]
    pub setup: VmSetup,
}

/// Hides the seed.
impl fmt::Debug for VmHello {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("VmHello")
            .field("config", &self.config)
            .field("now", &self.now)
            .field("setup", &self.setup)
            .finish_non_exhaustive()
    }
}
