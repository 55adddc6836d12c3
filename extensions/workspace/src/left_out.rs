//! The paths that a save leaves out, and why.

use std::collections::BTreeMap;
use std::fmt;

use sandkit_core::GuestPath;

use crate::tree::MAX_BYTES;

/// Why a save left a path out. `Display` gives the reason in words.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LeftOutReason {
    /// The sandbox's user may not read the path, or the path is longer than Linux allows.
    Unreadable,
    /// With this file, the version would be larger than a workspace may be.
    TooLarge,
    /// The path is a pipe, a socket or a device, which has no content.
    Special,
    /// The path is the work folder, and no folder is there any more.
    Missing,
}

impl fmt::Display for LeftOutReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable => f.write_str("it is unreadable, or its path is too long"),
            Self::TooLarge => write!(f, "it is too large, since a version holds at most {MAX_BYTES}"),
            Self::Special => f.write_str("it is a socket, a pipe or a device"),
            Self::Missing => f.write_str("no folder is there any more"),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct LeftOut(BTreeMap<GuestPath, LeftOutReason>);

impl LeftOut {
    pub(crate) fn add(&mut self, path: GuestPath, reason: LeftOutReason) {
        self.0.insert(path, reason);
    }

    pub(crate) fn reason(&self, path: &GuestPath) -> Option<LeftOutReason> {
        self.0.get(path).copied()
    }

    /// Every path, those with content first.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &GuestPath> {
        let special = self.0.iter().filter(|(_, reason)| **reason == LeftOutReason::Special);
        self.with_content().chain(special.map(|(path, _)| path))
    }

    /// The paths whose content only the sandbox has.
    pub(crate) fn with_content(&self) -> impl Iterator<Item = &GuestPath> {
        let with_content = self.0.iter().filter(|(_, reason)| **reason != LeftOutReason::Special);
        with_content.map(|(path, _)| path)
    }
}
