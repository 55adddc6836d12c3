//! What the backends that launch a runtime share.
//!
//! Each runs the same static agent. [`AgentSandbox`] implements the whole sandbox contract over
//! the agent's channel, so a backend only has to launch, connect and destroy: see [`Launched`].
//!
//! This crate is internal to sandkit: any release may change it.

#[cfg(target_os = "linux")]
mod cgroups;
mod client;
mod ending;
#[cfg(target_os = "linux")]
mod keeper;
mod mounts;
mod program;
mod record;

#[cfg(target_os = "linux")]
pub use cgroups::Cgroups;
pub use client::{AgentSandbox, Channel, Launched, agent_capabilities};
pub use ending::{gone, no_such_sandbox};
#[cfg(target_os = "linux")]
pub use keeper::{Keepers, Launch};
pub use mounts::{HostMount, host_mounts, shared_memory};
pub use program::GuestProgram;
pub use record::Record;
