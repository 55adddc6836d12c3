//! The public description of a version, and the rule for names.

use std::fmt;
use std::time::SystemTime;

use sandkit_core::Result;

use crate::errors::invalid;

const MAX_NAME_LENGTH: usize = 64;

/// A saved state of a workspace. Calls take its number or one of its names.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Version {
    /// Counts up from 0, which is named `start`.
    pub number: u64,
    /// The names of the snapshots that refer to this version. A version with no name is pruned eventually.
    pub names: Vec<String>,
    /// When the version was saved.
    pub saved_at: SystemTime,
    /// How many paths are new since the version before.
    pub added: u64,
    /// How many paths have another content or mode.
    pub changed: u64,
    /// How many paths were deleted.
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

/// The number of the version before the latest, or 0 if there is only one. `versions` is oldest first.
pub fn previous_version_number(versions: &[Version]) -> u64 {
    versions.iter().rev().nth(1).map_or(0, |version| version.number)
}

/// Checks the name of a workspace or a snapshot. `what` says which, for the error.
pub(crate) fn validate_name(what: &str, name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    if name.len() > MAX_NAME_LENGTH
        || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !name.chars().all(is_allowed)
    {
        return Err(invalid(format!("{name:?} cannot name {what}"))
            .with_fix("start with a letter or a digit, then use up to 63 more of those, `-`, `_` and `.`"));
    }
    Ok(())
}
