//! The public description of a version, and the rule for names.

use std::fmt;
use std::time::SystemTime;

use sandkit_core::Result;
use sandkit_core::internal::escaped;

use crate::errors::invalid;

const MAX_NAME_LENGTH: usize = 64;
const MAX_CALL_CHARS: usize = 100;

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
    /// The call that made the changes, such as `run: make test`, if the save was [told](crate::Checkout::for_call).
    /// This is one line of at most 100 characters.
    pub call: Option<String>,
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

/// The start of `call` on one line, with nothing in it that could control a terminal.
pub(crate) fn describe_call(call: &str) -> String {
    const ELLIPSIS: &str = "...";
    let start: String = call.trim().chars().take(MAX_CALL_CHARS + 1).collect();
    let line = escaped(&start);
    if line.chars().count() <= MAX_CALL_CHARS {
        return line;
    }
    line.chars()
        .take(MAX_CALL_CHARS - ELLIPSIS.len())
        .chain(ELLIPSIS.chars())
        .collect()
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
