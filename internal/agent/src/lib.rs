//! The agent: the first process in a sandbox, which runs its commands and serves its files.
//!
//! This crate is internal to sandkit: any release may change it. It is linked into a small static program that has
//! one thread and forks. It does not use `tracing`: what the agent writes to stderr reaches the keeper's log, or
//! the container's stderr where there is no keeper.
//!
//! # Flow
//!
//! Each runtime has an entry module, named for its [`Role`](sandkit_protocol::Role). The entry module reads the
//! settings, starts an `agent::Agent`, and passes each client's connection to `Agent::serve`. Every request then
//! runs as a task of its own, and `dispatch` routes it to the module that does the work.
//!
//! | Entry module | Runtime | How clients arrive |
//! |---|---|---|
//! | [`handover`] | bubblewrap | The keeper passes each client's socket |
//! | [`tunnel`] | gVisor | The keeper tunnels them through stdin or stdout |
//! | [`vm`] | Firecracker | The keeper tunnels them through vsock |
//! | [`container`] | Docker | The owner directly, and others through a `relay` |
//! | [`pod`] | Kubernetes | All through a `relay`, on resumable streams |
//!
//! | Module | Job |
//! |---|---|
//! | `system`, `confine`, `environment`, `hosts_file`, `users` | Set the sandbox up, and act as its users |
//! | `process`, `usage` | Run commands, and report what they use |
//! | `files` | File calls |
//! | `ports`, `egress`, `ca_bundle` | TCP connections into and out of the sandbox |
//! | [`link`], `resolver_file` | The network interface and the DNS server, for programs that know no proxy |
//! | `freeze`, `held_time`, `checkpoint` | Pause the workload, and check that its memory can be saved |
//! | `snapshot`, `volumes`, `mappings`, `rollback` | Pack the workload's files, and put a snapshot's files back |
//! | `exit_conditions`, `idle` | End a sandbox that has no keeper, and stop one that is idle |
//! | `compat` | Workarounds for old versions of gVisor |

#![cfg(all(feature = "program", target_os = "linux"))]

pub mod container;
pub mod describe_image;
pub mod handover;
pub mod link;
pub mod pod;
pub mod tunnel;
pub mod vm;

mod agent;
mod ca_bundle;
mod checkpoint;
mod compat;
mod confine;
mod dispatch;
mod egress;
mod environment;
mod exit_conditions;
mod files;
mod freeze;
mod held_time;
mod hosts_file;
mod idle;
mod mappings;
mod memory;
mod mounts;
mod ports;
mod process;
mod relay;
mod resolver_file;
mod rollback;
mod snapshot;
mod system;
mod usage;
mod users;
mod volumes;

use sandkit_protocol::wire::{Failure, Message};

/// The last message of the reply to a request.
type Reply = Result<Message, Failure>;
