//! What sandkit's client, keeper and agent say to each other, and the format of a layer.
//!
//! This crate is internal to sandkit: any release may change it. Its serialised names do not change, because a
//! detached sandbox keeps the keeper and agent of the release that started it.
//!
//! A client starts the keeper with a [`plan::LaunchPlan`]. The keeper starts the runtime and gives the agent an
//! [`config::AgentConfig`]. From then on the client sends [`wire::Request`]s to the agent over a [`wire::Connection`].
//!
//! | Module | Contents |
//! |---|---|
//! | [`wire`] | Client to agent: frames, streams, requests and replies |
//! | [`plan`] | Client to keeper: the launch plan, requests and responses |
//! | [`config`] | The agent's settings |
//! | [`vm`], [`pod`] | The extra set-up messages of a virtual machine and of a Kubernetes pod |
//! | [`layer`] | A sandbox's file changes as a tar |
//! | [`persistent`], [`tombstone`] | What a stopped sandbox keeps, and why an ended one ended |
//! | [`id_map`] | The host's ids for a sandbox's users |
//! | [`accounts`] | Looks up users in `/etc/passwd` and `/etc/group` |
//! | `fd_message` | Messages with file descriptors attached (Linux only) |
//! | [`Role`] | The first argument of the static program |

#![forbid(unsafe_code)]

pub mod accounts;
pub mod config;
#[cfg(target_os = "linux")]
pub mod fd_message;
pub mod id_map;
pub mod layer;
pub mod persistent;
pub mod plan;
pub mod pod;
mod role;
#[cfg(test)]
mod serialised_names;
pub mod tombstone;
pub mod vm;
pub mod wire;

pub use role::Role;
