//! What a client and the agent in a Kubernetes pod tell each other, outside the agent's protocol.
//!
//! A relay's connection starts with a [`RelayHello`] as a line of JSON. The agent answers with eight bytes: how
//! many bytes of that [`ResumableStream`](crate::wire::ResumableStream) it has received, or [`UNKNOWN_STREAM`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::AgentConfig;
use crate::wire::Key;

/// The agent's answer when it no longer has the stream that the client wants to resume.
pub const UNKNOWN_STREAM: u64 = u64::MAX;
/// How long the agent keeps a client's calls after the client's connection breaks.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long each of a new pod's containers waits for the owner to connect.
pub const OWNER_CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// A client's first message on a relay, which begins a resumable stream or resumes one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RelayHello {
    /// The sandbox's key.
    pub key: Key,
    /// Identifies the resumable stream. The client chooses it.
    #[serde(rename = "tether")]
    pub stream_id: u64,
    /// How many bytes of the stream the client has received.
    pub received: u64,
    /// The owner sends this until the agent has answered once. The agent uses only the first that arrives.
    #[serde(rename = "claim")]
    pub pod_config: Option<PodConfig>,
}

/// The settings of the agent in a pod. They are in no file, so no workload can read the key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PodConfig {
    /// The settings common to all agents. Their variables override the container's.
    #[serde(rename = "boot")]
    pub config: AgentConfig,
    /// How long the sandbox may live.
    pub lifetime: Duration,
    /// How long the sandbox lives unless the owner renews the lease or detaches.
    pub lease: Duration,
    /// Whether the cgroup that the agent sees counts this sandbox's out-of-memory kills.
    pub memory_is_limited: bool,
    /// Whether the agent must refuse to work if a network interface other than the loopback is up.
    pub is_offline: bool,
}

/// An image's `USER` and `WORKDIR`, which Kubernetes reveals only to a container of that image.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImageDefaults {
    /// A user name or `UID:GID`, as a sandbox's spec would give it.
    pub user: String,
    /// The working directory, which is `/` if the image names none.
    pub workdir: String,
}

/// How the processes of a pod's running container start.
#[derive(Debug, Serialize, Deserialize)]
pub struct ContainerReport {
    /// Whether both the uid and the gid are 0, as the agent needs.
    pub is_root: bool,
    /// The user is the image's only if the pod names none.
    pub defaults: ImageDefaults,
}
