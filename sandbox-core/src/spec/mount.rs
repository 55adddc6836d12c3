//! Host folders and files that are mounted in a sandbox.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::GuestPath;
/// A host folder or file that is mounted in a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    host: PathBuf,
    guest: GuestPath,
    #[serde(default)]
    writable: bool,
}

impl Mount {
    /// Mounts `host` at `guest`, where the sandbox can only read it.
    pub fn read_only(host: impl Into<PathBuf>, guest: impl Into<GuestPath>) -> Self {
        Self {
            host: host.into(),
            guest: guest.into(),
            writable: false,
        }
    }

    /// Mounts `host` at `guest`, where the sandbox can read, change and delete its contents.
    pub fn writable(host: impl Into<PathBuf>, guest: impl Into<GuestPath>) -> Self {
        Self {
            writable: true,
            ..Self::read_only(host, guest)
        }
    }

    /// The path on the host.
    pub fn host(&self) -> &Path {
        &self.host
    }

    /// The path in the sandbox.
    pub fn guest(&self) -> &GuestPath {
        &self.guest
    }

    /// Whether the sandbox can change the host's files.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    pub(super) fn has_same_target(&self, other: &Self) -> bool {
        self.guest.components().eq(other.guest.components())
    }
}
