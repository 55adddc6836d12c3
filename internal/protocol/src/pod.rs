//! What a client and the agent in a pod tell each other, outside the agent's protocol.
//!
//! A relay's stream starts with a [`Greeting`] as a line of JSON. The agent answers with eight bytes:
//! how much of that [`Tether`](crate::wire::Tether) it has received, or [`FORGOTTEN`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::boot::Boot;
use crate::wire::Key;

/// The answer for a tether that cannot go on.
pub const FORGOTTEN: u64 = u64::MAX;
/// How long the agent keeps a client's calls after its stream is cut.
pub const KEPT_FOR: Duration = Duration::from_secs(20);
/// How long each of a new pod's containers waits for the client that made it.
pub const UNCLAIMED_FOR: Duration = Duration::from_secs(120);

/// Begins a tether, or takes one up again.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Greeting {
    /// The sandbox's.
    pub key: Key,
    /// Chosen by the client.
    pub tether: u64,
    /// How much of it the client has received.
    pub received: u64,
    /// From the owner, until it has had an answer. Only the first counts.
    pub claim: Option<Claim>,
}

/// The agent's settings. They are in no file, so no workload can read the key.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    /// Its variables go over the container's own.
    pub boot: Boot,
    /// How long the sandbox may live.
    pub lifetime: Duration,
    /// How long it lives unless its owner renews or detaches it.
    pub lease: Duration,
    /// Whether the cgroup that it sees counts this sandbox's out-of-memory kills.
    pub memory_is_limited: bool,
    /// Whether it must refuse to work if an interface is up.
    pub is_offline: bool,
}

/// An image's `USER` and `WORKDIR`, which Kubernetes tells to nobody but a container of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImageFacts {
    /// As a spec would name it.
    pub user: String,
    /// `/` if it names none.
    pub workdir: String,
}
