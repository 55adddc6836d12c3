//! The sandbox's file system: its root, and what is mounted on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_image::resolve_links;
use sandkit_protocol::layer::RUNTIME_FOLDERS;
use sandkit_protocol::plan::Content;
use sandkit_protocol::wire::Raw;

use crate::HostMount;

/// Where the agent appears: on the sandbox's own `/dev`, so that it is no change to the image.
pub const AGENT: &str = "/dev/.sandkit";

/// A sandbox's file system.
#[derive(Debug)]
pub struct Layout {
    /// The unpacked image that an overlay shows. Without one the root is a plain folder.
    pub(super) lower: Option<PathBuf>,
    /// What such a folder starts with.
    pub(super) skeleton: Vec<Content>,
    /// What is mounted on the root, outermost first.
    pub binds: Vec<Bind>,
}

/// One mount.
#[derive(Debug)]
pub struct Bind {
    /// Its source. `None` hides what is there behind an empty folder.
    pub host: Option<PathBuf>,
    /// Its target, free of links.
    pub guest: PathBuf,
    /// Whether the sandbox can change it.
    pub writable: bool,
}

impl Layout {
    pub(super) fn plain() -> Self {
        Self {
            lower: None,
            skeleton: Vec::new(),
            binds: Vec::new(),
        }
    }

    pub(super) fn overlay(lower: PathBuf) -> Self {
        Self {
            lower: Some(lower),
            ..Self::plain()
        }
    }

    pub(super) fn mounted(&self) -> Vec<Raw> {
        RUNTIME_FOLDERS
            .map(Raw::os)
            .into_iter()
            .chain(self.binds.iter().map(|bind| Raw::os(&bind.guest)))
            .collect()
    }

    /// Shows a host path at the same place, read-only.
    pub(super) fn show(&mut self, path: &Path) {
        self.binds.push(Bind {
            host: Some(path.to_owned()),
            guest: path.to_owned(),
            writable: false,
        });
    }

    pub(super) fn hide(&mut self, guest: PathBuf) {
        self.binds.push(Bind {
            host: None,
            guest,
            writable: false,
        });
    }

    pub(super) fn mount(&mut self, mounts: Vec<HostMount>) -> Result<()> {
        let first = self.binds.len();
        for mount in mounts {
            let refuse = |reason: &str| {
                Error::new(ErrorKind::InvalidInput, format!("cannot mount there: {reason}")).with_path(&mount.guest)
            };
            // A runtime may follow the image's links while the host's files are still in reach.
            let guest = self.resolve(Path::new(OsStr::from_bytes(mount.guest.as_bytes())))?;
            if guest.starts_with("/proc") || Path::new(AGENT).starts_with(&guest) {
                return Err(refuse("the sandbox needs that place itself"));
            }
            if self.covering(&guest).is_some_and(|outer| !outer.writable) && !self.on_host(&guest).exists() {
                return Err(refuse("it is inside a read-only mount that lacks it").with_fix("mount it somewhere else"));
            }
            if self.binds[first..]
                .iter()
                .any(|earlier| earlier.guest.starts_with(&guest))
            {
                return Err(refuse("through a link in the image, it would cover another mount")
                    .with_fix("name both by their real paths"));
            }
            self.binds.push(Bind {
                host: Some(mount.host),
                guest: guest.clone(),
                writable: mount.writable,
            });
            mount
                .hidden
                .into_iter()
                .for_each(|inside| self.hide(guest.join(inside)));
        }
        Ok(())
    }

    /// Reads a small file as the sandbox will see it. One that is missing is empty.
    pub(super) fn read(&self, guest: &str) -> String {
        let path = self.resolve(Path::new(guest)).map(|path| self.on_host(&path)).ok();
        let small = path.filter(|path| {
            path.metadata()
                .is_ok_and(|found| found.is_file() && found.len() < 4 << 20)
        });
        String::from_utf8_lossy(&small.and_then(|path| std::fs::read(path).ok()).unwrap_or_default()).into_owned()
    }

    /// Refuses an image that would redirect the mounts that every sandbox has.
    pub(super) fn check_image(&self) -> Result<()> {
        for place in RUNTIME_FOLDERS.map(Path::new) {
            if self
                .on_host(place)
                .symlink_metadata()
                .is_ok_and(|found| !found.is_dir())
            {
                return Err(Error::new(
                    ErrorKind::InvalidImage,
                    format!("the image's {} is not a folder", place.display()),
                )
                .with_fix("remove it from the image"));
            }
        }
        Ok(())
    }

    fn resolve(&self, guest: &Path) -> Result<PathBuf> {
        resolve_links(guest, |path| self.on_host(path))
            .map_err(|cause| Error::io(format_args!("cannot resolve {}", guest.display()), cause))
    }

    fn covering(&self, guest: &Path) -> Option<&Bind> {
        self.binds.iter().rfind(|bind| guest.starts_with(&bind.guest))
    }

    /// Where a link-free guest path is on the host. What is not there yet gives an empty path.
    fn on_host(&self, guest: &Path) -> PathBuf {
        let (host, top) = self
            .covering(guest)
            .map_or((&self.lower, Path::new("/")), |bind| (&bind.host, &bind.guest));
        let (Some(host), Ok(rest)) = (host, guest.strip_prefix(top)) else {
            return PathBuf::new();
        };
        host.components().chain(rest.components()).collect()
    }
}
