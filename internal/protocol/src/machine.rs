//! What a keeper needs to run a virtual machine, and what it tells the guest.
//!
//! Each connection over vsock starts with a parcel. An [`Arrival`] starts or takes over the
//! sandbox, and an empty one goes on where the last connection left off.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::boot::Boot;
use crate::layer::Restore;
use crate::wire::Raw;

/// Where the guest listens.
pub const PORT: u32 = 1024;
/// The folder of the initramfs whose modules are loaded, in the order of their names.
pub const MODULES: &str = "modules";
/// The monitor's sockets and files, in its folder.
pub const API_SOCKET: &str = "api.sock";
/// See [`API_SOCKET`].
pub const VSOCK: &str = "v.sock";
/// See [`API_SOCKET`].
pub const STATE: &str = "state";
/// See [`API_SOCKET`].
pub const MEMORY: &str = "memory";
/// See [`API_SOCKET`].
pub const IMAGE_DISK: &str = "image.ext4";
/// See [`API_SOCKET`].
pub const OWN_DISK: &str = "own.ext4";

/// A virtual machine, whose monitor the plan's command line starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The monitor's own folder, in the sandbox's.
    pub folder: Raw,
    /// The user and group that the monitor becomes, who must own what it writes.
    pub owner: Option<u32>,
    /// Makes [`OWN_DISK`], unless the plan's contents have.
    pub format: Option<Vec<Raw>>,
    /// Boots it, or loads it.
    pub start: Vec<ApiCall>,
    /// Pauses it, and writes [`STATE`] and [`MEMORY`].
    pub save: Vec<ApiCall>,
    /// Lets it go on.
    pub resume: ApiCall,
    /// `None` when it is a clone.
    pub booted: Option<Booted>,
    /// How long it may take to answer.
    pub patience: Duration,
    /// For the guest.
    pub furnishing: Furnishing,
}

/// The folder of a machine that has only booted, which later sandboxes load.
#[derive(Debug, Serialize, Deserialize)]
pub enum Booted {
    /// This machine boots, and is saved there.
    KeepAs(Raw),
    /// This machine is loaded from there.
    Load(Raw),
}

/// A request to the monitor's HTTP API.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ApiCall {
    /// `PUT` or `PATCH`.
    pub method: String,
    /// The route.
    pub path: String,
    /// Its JSON.
    pub body: serde_json::Value,
}

/// How a guest that has only booted sets its sandbox up.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Furnishing {
    /// Files of the sandbox's cgroup, and their values.
    pub limits: Vec<(String, String)>,
    /// The size of `/dev/shm`.
    pub shared_memory: u64,
    /// How to apply the layer that follows the parcel.
    pub restore: Option<Restore>,
}

/// A keeper's first word to a guest, which may be a clone.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Arrival {
    /// The agent's settings.
    pub boot: Boot,
    /// For the guest's clock, which stood still while it was saved.
    pub now: SystemTime,
    /// For its random generator, which it shares with its siblings.
    pub seed: [u8; 32],
    /// A clone has had its own.
    pub furnishing: Furnishing,
}
