//! Paths inside a sandbox.

use std::fmt;

use sandkit_support::EscapedPath;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Error, Result};

/// A Linux path inside a sandbox: any bytes but NUL, whatever system the client runs on.
///
/// A relative path starts at the sandbox's work folder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GuestPath(Vec<u8>);

impl GuestPath {
    /// The path's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The path as text, if it is UTF-8.
    pub fn to_str(&self) -> Option<&str> {
        std::str::from_utf8(&self.0).ok()
    }

    /// Whether the path starts at the root.
    pub fn is_absolute(&self) -> bool {
        self.0.starts_with(b"/")
    }

    /// Appends `other` to this path. An absolute `other` replaces the path.
    #[must_use]
    pub fn join(&self, other: impl Into<GuestPath>) -> Self {
        let other = other.into();
        if other.is_absolute() || self.0.is_empty() {
            return other;
        }
        let separator: &[u8] = if self.0.ends_with(b"/") || other.0.is_empty() {
            b""
        } else {
            b"/"
        };
        Self([&self.0, separator, &other.0].concat())
    }

    /// The names between the slashes, without empty ones and `.`.
    pub fn components(&self) -> impl Iterator<Item = &[u8]> {
        self.0
            .split(|byte| *byte == b'/')
            .filter(|name| !matches!(*name, b"" | b"."))
    }

    /// The last name, unless the path is the root or ends in `..`.
    pub fn file_name(&self) -> Option<GuestPath> {
        self.components().last().filter(|name| *name != b"..").map(Self::from)
    }

    /// Whether the path is `folder` or lies under it. Only the names are compared, and no link is followed.
    pub fn starts_with(&self, folder: &GuestPath) -> bool {
        let mut names = self.components();
        self.is_absolute() == folder.is_absolute() && folder.components().all(|name| names.next() == Some(name))
    }

    /// The path as an absolute one, without `.` and without repeated or trailing slashes. Any `..` stays.
    pub(crate) fn normalized(&self) -> Self {
        self.components().fold(Self::from("/"), |path, name| path.join(name))
    }

    /// The parent and the last name of a [normalized](Self::normalized) path.
    pub(crate) fn split_last(&self) -> (Self, Self) {
        let slash = self.0.iter().rposition(|byte| *byte == b'/').unwrap_or(0);
        (self.0[..slash.max(1)].into(), self.0[slash + 1..].into())
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.0.is_empty() {
            return Err(Error::invalid("the path is empty").with_fix("use `.` for the work folder"));
        }
        if self.0.contains(&0) {
            return Err(Error::invalid("a path cannot hold a NUL byte").with_path(self));
        }
        Ok(())
    }
}

macro_rules! from_bytes {
    ($($source:ty),+) => {$(
        impl From<$source> for GuestPath {
            fn from(path: $source) -> Self {
                Self(AsRef::<[u8]>::as_ref(&path).to_vec())
            }
        }
    )+};
}

from_bytes!(&str, String, &String, &[u8], Vec<u8>, &GuestPath);

impl AsRef<[u8]> for GuestPath {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl PartialEq<&str> for GuestPath {
    fn eq(&self, other: &&str) -> bool {
        self.0 == other.as_bytes()
    }
}

/// Escapes control characters and bytes that are not UTF-8, since the guest chooses names.
/// `path` as an absolute one, with each `..` taken as the folder above. No link is followed.
pub fn without_parents(path: &GuestPath) -> GuestPath {
    let step = |folder: GuestPath, name: &[u8]| match name {
        b".." => folder.split_last().0,
        _ => folder.join(name),
    };
    path.components().fold("/".into(), step)
}

impl fmt::Display for GuestPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&EscapedPath(&self.0), f)
    }
}

impl fmt::Debug for GuestPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

/// A string when the path is UTF-8, and otherwise an array of bytes.
impl Serialize for GuestPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.to_str() {
            Some(text) => serializer.serialize_str(text),
            None => self.0.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for GuestPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a path")]
        enum SerializedPath {
            Text(String),
            Bytes(Vec<u8>),
        }
        Ok(match SerializedPath::deserialize(deserializer)? {
            SerializedPath::Text(text) => text.into(),
            SerializedPath::Bytes(bytes) => Self(bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn joins_as_a_shell_would() {
        assert_eq!(GuestPath::from("/w").join("a/b"), "/w/a/b");
        assert_eq!(GuestPath::from("/").join("a"), "/a");
        assert_eq!(GuestPath::from("/w").join("/a"), "/a");
        assert_eq!(GuestPath::from("/w").join(""), "/w");
    }

    #[test]
    fn display_cannot_drive_a_terminal() {
        assert_eq!(GuestPath::from(&b"\x1b[2J\xff\n"[..]).to_string(), r"\u{1b}[2J\xff\n");
    }
}
