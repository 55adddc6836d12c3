//! What is mounted in a sandbox: host folders and files, named volumes and tmpfs.

use std::path::{Path, PathBuf};

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::{ByteSize, GuestPath};

/// A host folder or file, a named volume or a tmpfs that is mounted in a sandbox.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "MountFields", try_from = "MountFields")]
pub struct Mount {
    host: PathBuf,
    guest: GuestPath,
    writable: bool,
    kind: MountKind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum MountKind {
    Host,
    Volume { name: String, copies_image: bool },
    Tmpfs(Tmpfs),
}

impl Mount {
    /// Mounts `host` at `guest`, where the sandbox can only read it.
    pub fn read_only(host: impl Into<PathBuf>, guest: impl Into<GuestPath>) -> Self {
        Self {
            host: host.into(),
            guest: guest.into(),
            writable: false,
            kind: MountKind::Host,
        }
    }

    /// Mounts `host` at `guest`, where the sandbox can read, change and delete its contents.
    pub fn writable(host: impl Into<PathBuf>, guest: impl Into<GuestPath>) -> Self {
        Self {
            writable: true,
            ..Self::read_only(host, guest)
        }
    }

    /// Mounts the [`Volume`](crate::Volume) `name` at `guest`, and makes the volume if it is missing. An empty volume
    /// first gets what the image has at `guest`.
    pub fn volume(name: impl Into<String>, guest: impl Into<GuestPath>) -> Self {
        Self {
            kind: MountKind::Volume {
                name: name.into(),
                copies_image: true,
            },
            ..Self::writable("", guest)
        }
    }

    /// Mounts an empty file system in memory at `guest`. Its files count towards the memory limit, and no snapshot of
    /// files holds them.
    pub fn tmpfs(guest: impl Into<GuestPath>, options: Tmpfs) -> Self {
        Self {
            kind: MountKind::Tmpfs(options),
            ..Self::writable("", guest)
        }
    }

    /// Lets the sandbox only read the mount.
    #[must_use]
    pub fn into_read_only(mut self) -> Self {
        self.writable = false;
        self
    }

    /// Leaves an empty volume empty, whatever the image has at the target. No other kind of mount copies anything.
    #[must_use]
    pub fn without_copy(mut self) -> Self {
        if let MountKind::Volume { copies_image, .. } = &mut self.kind {
            *copies_image = false;
        }
        self
    }

    /// The path on the host. It is empty for a tmpfs, and for a volume until a spawn has found the volume's folder.
    pub fn host(&self) -> &Path {
        &self.host
    }

    /// The same mount of another path on the host, for a backend that has resolved the path.
    #[doc(hidden)]
    #[must_use]
    pub fn with_host(mut self, host: impl Into<PathBuf>) -> Self {
        self.host = host.into();
        self
    }

    /// The path in the sandbox.
    pub fn guest(&self) -> &GuestPath {
        &self.guest
    }

    /// Whether the sandbox can change the mounted files.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the mount shows a path that the caller chose on the host, and so is no volume and no tmpfs.
    pub fn is_host_path(&self) -> bool {
        self.kind == MountKind::Host
    }

    /// The volume's name, if the mount is of a volume.
    pub fn get_volume(&self) -> Option<&str> {
        match &self.kind {
            MountKind::Volume { name, .. } => Some(name),
            _ => None,
        }
    }

    /// The options of the tmpfs, if the mount is one.
    pub fn get_tmpfs(&self) -> Option<&Tmpfs> {
        match &self.kind {
            MountKind::Tmpfs(options) => Some(options),
            _ => None,
        }
    }

    /// Whether the mount is a volume that gets, while it is empty, what the image has at that path.
    pub fn copies_image(&self) -> bool {
        matches!(self.kind, MountKind::Volume { copies_image: true, .. })
    }

    pub(super) fn has_same_target(&self, other: &Self) -> bool {
        self.guest.components().eq(other.guest.components())
    }
}

/// A mount as a spec file gives it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct MountFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    volume: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tmpfs: Option<TmpfsText>,
    guest: GuestPath,
    writable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    copy: Option<bool>,
}

/// Writes a tmpfs's size as text, like a spec's other sizes. `Tmpfs`'s own form is part of stored formats.
#[derive(Deserialize)]
#[serde(transparent)]
struct TmpfsText(Tmpfs);

impl Serialize for TmpfsText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Tmpfs { size, mode } = &self.0;
        let mut table = serializer.serialize_map(None)?;
        if let Some(size) = size {
            table.serialize_entry("size", &size.to_string())?;
        }
        table.serialize_entry("mode", mode)?;
        table.end()
    }
}

/// Leaves out a volume's folder on the host, which each spawn finds from the volume's name.
impl From<Mount> for MountFields {
    fn from(mount: Mount) -> Self {
        let Mount {
            host,
            guest,
            writable,
            kind,
        } = mount;
        let mut fields = Self {
            host: None,
            volume: None,
            tmpfs: None,
            guest,
            writable: Some(writable),
            copy: None,
        };
        match kind {
            MountKind::Host => fields.host = Some(host),
            MountKind::Volume { name, copies_image } => {
                fields.volume = Some(name);
                fields.copy = (!copies_image).then_some(false);
            }
            MountKind::Tmpfs(options) => fields.tmpfs = Some(TmpfsText(options)),
        }
        fields
    }
}

impl TryFrom<MountFields> for Mount {
    type Error = &'static str;

    fn try_from(fields: MountFields) -> Result<Self, Self::Error> {
        let mut mount = match (fields.host, fields.volume, fields.tmpfs) {
            (Some(host), None, None) => Self::read_only(host, fields.guest),
            (None, Some(name), None) => Self::volume(name, fields.guest),
            (None, None, Some(TmpfsText(options))) => Self::tmpfs(fields.guest, options),
            _ => return Err("a mount needs exactly one of `host`, `volume` and `tmpfs`"),
        };
        mount.writable = fields.writable.unwrap_or(mount.writable);
        match fields.copy {
            Some(_) if mount.get_volume().is_none() => Err("only a volume takes `copy`"),
            Some(false) => Ok(mount.without_copy()),
            _ => Ok(mount),
        }
    }
}

/// The options of a [`Mount::tmpfs`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tmpfs {
    size: Option<ByteSize>,
    mode: u32,
}

impl Tmpfs {
    /// A tmpfs that any user can write, whose size is the kernel's default.
    pub fn new() -> Self {
        Self {
            size: None,
            mode: 0o1777,
        }
    }

    /// Limits the bytes that the tmpfs holds.
    #[must_use]
    pub fn size(mut self, size: ByteSize) -> Self {
        self.size = Some(size);
        self
    }

    /// Sets the permission bits of its top folder, which belongs to root.
    #[must_use]
    pub fn mode(mut self, mode: u32) -> Self {
        self.mode = mode;
        self
    }

    /// The limit on its bytes.
    pub fn get_size(&self) -> Option<ByteSize> {
        self.size
    }

    /// The permission bits of its top folder.
    pub fn get_mode(&self) -> u32 {
        self.mode
    }
}

impl Default for Tmpfs {
    fn default() -> Self {
        Self::new()
    }
}
