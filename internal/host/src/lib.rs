//! What the backends that launch a runtime share.
//!
//! Each runs the same static agent. [`AgentSandbox`] implements the whole sandbox contract over
//! the agent's channel, so a backend only has to launch, connect and destroy: see [`Launched`].
//!
//! This crate is internal to sandkit: any release may change it.

#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "some of it serves only Linux's backends")
)]

mod client;
mod ending;
#[cfg(target_os = "linux")]
mod keeper;
mod layer_job;
#[cfg(target_os = "linux")]
mod local;
mod mounts;
mod program;
mod record;
mod snapshots;

pub use client::{
    AgentSandbox, Changes, Channel, Checkpoint, Held, Launched, ROOT_CAPABILITIES, Saver, agent_capabilities,
};
pub use ending::{gone, no_such_sandbox};
#[cfg(target_os = "linux")]
pub use keeper::Launch;
pub use layer_job::layer_job_outcome;
#[cfg(target_os = "linux")]
pub use local::{AGENT, Bind, Cgroups, Layout, LocalBackend, LocalRuntime, Start, find_program};
pub use mounts::{HostMount, host_mounts, met_vanished_mount, shared_memory};
pub use program::{GuestProgram, PortableAgent};
pub use record::{MemoryTerms, Record};
pub use sandkit_image::{DiskTools, Form};
pub use snapshots::{Restoring, SavedMemory, Snapshots};
