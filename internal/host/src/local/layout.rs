//! The sandbox's file system: its root, and what is mounted on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkit_core::{Error, ErrorKind, Result, Tmpfs};
use sandkit_image::{find_in_layers, resolve_links};
use sandkit_protocol::layer::RUNTIME_FOLDERS;
use sandkit_protocol::plan::PlannedEntry;
use sandkit_protocol::wire::ByteString;

use crate::HostMount;

/// Where the agent's program is mounted: on the sandbox's own `/dev`, so that no diff or snapshot sees it.
pub const AGENT_PATH: &str = "/dev/.sandkit";

const MAX_SMALL_FILE_BYTES: u64 = 4 << 20;

/// A sandbox's file system.
#[derive(Debug)]
pub struct Layout {
    /// The image's disk or its layers in the cache, topmost first. Empty for the image `host`.
    pub(super) image_layers: Vec<PathBuf>,
    /// The files that a plain root folder starts with.
    pub(super) skeleton: Vec<PlannedEntry>,
    /// What is mounted on the root, outermost first.
    pub binds: Vec<Bind>,
}

/// One mount.
#[derive(Debug)]
pub struct Bind {
    /// The source. Without one or a `tmpfs`, the target is hidden behind an empty folder.
    pub host: Option<PathBuf>,
    /// The options of a tmpfs.
    pub tmpfs: Option<Tmpfs>,
    /// The target, free of symbolic links.
    pub guest: PathBuf,
    /// Whether the sandbox can change the mounted files.
    pub writable: bool,
}

impl Layout {
    pub(super) fn plain() -> Self {
        Self {
            image_layers: Vec::new(),
            skeleton: Vec::new(),
            binds: Vec::new(),
        }
    }

    pub(super) fn overlay(image_layers: Vec<PathBuf>) -> Self {
        Self {
            image_layers,
            ..Self::plain()
        }
    }

    /// The targets of the runtime's own mounts and of the binds.
    pub fn mount_points(&self) -> Vec<ByteString> {
        RUNTIME_FOLDERS
            .map(ByteString::from_os_str)
            .into_iter()
            .chain(self.binds.iter().map(|bind| ByteString::from_os_str(&bind.guest)))
            .collect()
    }

    /// Mounts a host path read-only, at the same path in the sandbox.
    pub(super) fn bind_read_only(&mut self, path: &Path) {
        self.binds.push(Bind {
            host: Some(path.to_owned()),
            tmpfs: None,
            guest: path.to_owned(),
            writable: false,
        });
    }

    pub(super) fn hide(&mut self, guest: PathBuf) {
        self.binds.push(Bind {
            host: None,
            tmpfs: None,
            guest,
            writable: false,
        });
    }

    /// Adds the spec's mounts, which must be sorted outermost first.
    pub(super) fn add_mounts(&mut self, mounts: Vec<HostMount>) -> Result<()> {
        let first_added = self.binds.len();
        for mount in mounts {
            let refuse = |reason: &str| {
                Error::new(ErrorKind::InvalidInput, format!("cannot mount there: {reason}")).with_path(&mount.guest)
            };
            // A runtime may follow the image's symbolic links before it changes root, and so reach the host's files.
            let guest = self.resolve(Path::new(OsStr::from_bytes(mount.guest.as_bytes())))?;
            let is_in_kernels_folder = guest.starts_with("/proc") || guest.starts_with("/sys");
            if is_in_kernels_folder || guest == Path::new("/dev/shm") || Path::new(AGENT_PATH).starts_with(&guest) {
                return Err(refuse("the sandbox needs that place itself"));
            }
            if self.innermost_bind(&guest).is_some_and(|outer| !outer.writable) && !self.host_path(&guest).exists() {
                return Err(refuse("it is inside a read-only mount that lacks it").with_fix("mount it somewhere else"));
            }
            if self.binds[first_added..]
                .iter()
                .any(|earlier| earlier.guest.starts_with(&guest))
            {
                return Err(refuse("through a link in the image, it would cover another mount")
                    .with_fix("name both by their real paths"));
            }
            self.binds.push(Bind {
                host: mount.tmpfs.is_none().then_some(mount.host),
                tmpfs: mount.tmpfs,
                guest: guest.clone(),
                writable: mount.writable,
            });
            for folder in mount.hidden {
                self.hide(guest.join(folder));
            }
        }
        Ok(())
    }

    /// Reads a small file as the sandbox will see it. A file that is missing or too large reads as empty.
    pub(super) fn read_small_file(&self, guest: &str) -> String {
        let read = || {
            let path = self.host_path(&self.resolve(Path::new(guest)).ok()?);
            let metadata = path.metadata().ok()?;
            if !metadata.is_file() || metadata.len() >= MAX_SMALL_FILE_BYTES {
                return None;
            }
            std::fs::read(path).ok()
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).into_owned()
    }

    /// Whether the sandbox starts with a file at `guest`. Always true for a disk, into which the host does not look.
    pub(super) fn may_have(&self, guest: &str) -> bool {
        match self.image_layers.first() {
            Some(disk) if disk.is_file() => true,
            Some(_) => self
                .resolve(Path::new(guest))
                .is_ok_and(|path| self.host_path(&path).exists()),
            None => Path::new(guest).exists(),
        }
    }

    /// Refuses an image that would redirect the mounts that every sandbox has.
    pub(super) fn check_image(&self) -> Result<()> {
        for folder in RUNTIME_FOLDERS.map(Path::new) {
            if self
                .host_path(folder)
                .symlink_metadata()
                .is_ok_and(|metadata| !metadata.is_dir())
            {
                return Err(Error::new(
                    ErrorKind::InvalidImage,
                    format!("the image's {} is not a folder", folder.display()),
                )
                .with_fix("remove it from the image"));
            }
        }
        Ok(())
    }

    /// Follows the symbolic links in `guest` as the sandbox would.
    fn resolve(&self, guest: &Path) -> Result<PathBuf> {
        resolve_links(guest, |path| self.host_path(path))
            .map_err(|cause| Error::io(format_args!("cannot resolve {}", guest.display()), cause))
    }

    fn innermost_bind(&self, guest: &Path) -> Option<&Bind> {
        self.binds.iter().rfind(|bind| guest.starts_with(&bind.guest))
    }

    /// Where a guest path that is free of symbolic links is on the host. Empty if no host folder backs the path.
    fn host_path(&self, guest: &Path) -> PathBuf {
        let Some(bind) = self.innermost_bind(guest) else {
            return find_in_layers(&self.image_layers, guest);
        };
        let (Some(host), Ok(rest)) = (&bind.host, guest.strip_prefix(&bind.guest)) else {
            return PathBuf::new();
        };
        host.components().chain(rest.components()).collect()
    }
}
