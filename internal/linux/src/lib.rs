//! The Linux system calls that the agent and the keeper share.
//!
//! This crate is internal to sandkit: any release may change it. It is linked into a small static program that has
//! one thread and forks, so nothing here starts a thread or logs.
//!
//! | Module | Job |
//! |---|---|
//! | The crate's root | The event loop, forking, signal masks, file descriptors and error context |
//! | [`descendants`], [`Freezer`] | Find, kill and freeze process trees |
//! | [`layer`] | Find a sandbox's file changes, pack them as a tar, and apply such a tar |
//! | [`planned_entry`], [`sparse`], [`removal`] | Create, copy and remove files |
//! | [`UserNamespace`], [`namespace_job`] | Make user namespaces, and work on files as their root |
//! | [`accounts`], [`rootfs`], [`overlay`], [`interfaces`] | A sandbox's users, root file system and network interfaces |
//! | [`link`] | Create the interface through which a sandbox's packets reach the agent |

#![cfg(all(feature = "program", target_os = "linux"))]

pub mod accounts;
mod deadline;
pub mod descendants;
mod event_loop;
mod freezer;
pub mod interfaces;
pub mod layer;
pub mod link;
pub mod namespace_job;
mod netlink;
pub mod overlay;
pub mod planned_entry;
mod process;
mod regular_file;
pub mod removal;
pub mod rootfs;
pub mod sparse;
mod tracer;
mod user_namespace;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

pub use deadline::Deadline;
pub use event_loop::{async_streams, block_on, block_on_with, enlarge_send_buffer, register_nonblocking};
pub use freezer::{FreezeMethod, Freezer};
pub use process::{become_subreaper, block_signals, block_signals_except, close_inherited, fork};
pub use regular_file::{open_regular, require_regular};
pub use user_namespace::{UserNamespace, become_namespace_root, check_capabilities};

/// Reads the number of OOM kills from a cgroup's `memory.events` (v2) or `memory.oom_control` (v1).
pub fn oom_kills(counter: &File) -> Option<u64> {
    let mut buffer = [0; 256];
    let length = counter.read_at(&mut buffer, 0).ok()?;
    let text = std::str::from_utf8(&buffer[..length]).ok()?;
    text.lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Returns a function for `map_err` that puts `action` in front of an error's message, and keeps its kind.
pub fn context<E: Into<io::Error>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |cause| {
        let cause = cause.into();
        io::Error::new(cause.kind(), format!("{action}: {cause}"))
    }
}
