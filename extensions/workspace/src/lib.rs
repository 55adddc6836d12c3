//! Named sets of files that outlive sandboxes.

mod apply;
mod capture;
mod checkout;
mod git;
mod handle;
mod host;
mod ignores;
mod objects;
mod patch;
mod paths;
mod restore;
mod seed;
mod state;
mod store;
mod tree;
mod walk;
mod work_folder;

use std::fmt;
use std::time::SystemTime;

pub use apply::Apply;
pub use checkout::{Checkout, Saved};
pub use handle::{Workspace, WorkspaceInfo};
pub use patch::Patch;
use sandkit_core::{Error, ErrorKind, Result};
pub use seed::Seed;
pub use store::Workspaces;

/// A saved state of a workspace. Calls take its number or one of its names.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// Counts up from 0, which is named `start`.
    pub number: u64,
    /// The snapshots that name it. A version with none is dropped in time.
    pub names: Vec<String>,
    /// When it was saved.
    pub saved_at: SystemTime,
    /// How many paths are new since the version before.
    pub added: u64,
    /// How many have another content or mode.
    pub changed: u64,
    /// How many are gone.
    pub deleted: u64,
}

/// Such as `3` or `7 (tests-pass)`.
impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number)?;
        if self.names.is_empty() {
            Ok(())
        } else {
            write!(f, " ({})", self.names.join(", "))
        }
    }
}

fn validate_name(what: &str, name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.len() > 64 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_allowed) {
        return Err(crate::invalid(format!("{name:?} cannot name {what}"))
            .with_fix("start with a letter or a digit, then use up to 63 more of those, `-`, `_` and `.`"));
    }
    Ok(())
}

fn corrupt(reason: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidData, format!("the workspace is corrupt: {reason}"))
        .with_fix("roll it back to a version that is whole, or restore its folder from a backup")
}

fn invalid(message: impl Into<String>) -> sandkit_core::Error {
    sandkit_core::Error::new(sandkit_core::ErrorKind::InvalidInput, message)
}

/// What sandkit-tools shares with this crate. It is no part of the API, and any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::paths::{is_in_git, is_plain, relative};
    pub use crate::walk::{AT_ONCE, Walk, Walked, has_vanished, is_unreadable, read_within};
}
