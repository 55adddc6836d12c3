//! The sandbox's file system: its root, and what is mounted on it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_guest::plan::Content;
use sandkit_guest::wire::Raw;
use sandkit_host::HostMount;
use sandkit_image::resolve_links;

/// Where the agent appears: on the sandbox's own `/dev`, so that it is no change to the image.
pub(crate) const AGENT: &str = "/dev/.sandkit";

/// Folders in the sandbox's own folder.
pub(crate) const ROOT: &str = "root";
pub(crate) const CHANGES: &str = "changes";
pub(crate) const OVERLAY_WORK: &str = "work";

pub(crate) struct Layout {
    /// The unpacked image that an overlay shows. Without one the root is a plain folder.
    pub(crate) lower: Option<PathBuf>,
    /// What the keeper makes in the sandbox's folder.
    pub(crate) contents: Vec<Content>,
    /// Outermost first.
    binds: Vec<Bind>,
}

struct Bind {
    /// `None` hides what is there behind an empty folder.
    host: Option<PathBuf>,
    guest: PathBuf,
    writable: bool,
}

impl Layout {
    pub(crate) fn plain() -> Self {
        Self { lower: None, contents: vec![Content::Folder(Raw::os(ROOT))], binds: Vec::new() }
    }

    pub(crate) fn overlay(lower: PathBuf) -> Self {
        let contents = [ROOT, CHANGES, OVERLAY_WORK].map(|name| Content::Folder(Raw::os(name)));
        Self { lower: Some(lower), contents: contents.into(), binds: Vec::new() }
    }

    /// Shows a host path at the same place, read-only.
    pub(crate) fn show(&mut self, path: &Path) {
        self.binds.push(Bind { host: Some(path.to_owned()), guest: path.to_owned(), writable: false });
    }

    pub(crate) fn hide(&mut self, guest: PathBuf) {
        self.binds.push(Bind { host: None, guest, writable: false });
    }

    pub(crate) fn mount(&mut self, mounts: Vec<HostMount>) -> Result<()> {
        let first = self.binds.len();
        for mount in mounts {
            let refuse = |reason: &str| {
                Error::new(ErrorKind::InvalidInput, format!("cannot mount there: {reason}")).with_path(&mount.guest)
            };
            // bubblewrap would follow the image's links while the host's files are still in reach.
            let guest = self.resolve(Path::new(OsStr::from_bytes(mount.guest.as_bytes())))?;
            if guest.starts_with("/proc") || Path::new(AGENT).starts_with(&guest) {
                return Err(refuse("the sandbox needs that place itself"));
            }
            if self.covering(&guest).is_some_and(|outer| !outer.writable) && !self.on_host(&guest).exists() {
                return Err(refuse("it is inside a read-only mount that lacks it").with_fix("mount it somewhere else"));
            }
            if self.binds[first..].iter().any(|earlier| earlier.guest.starts_with(&guest)) {
                return Err(refuse("through a link in the image, it would cover another mount")
                    .with_fix("name both by their real paths"));
            }
            self.binds.push(Bind { host: Some(mount.host), guest: guest.clone(), writable: mount.writable });
            mount.hidden.into_iter().for_each(|inside| self.hide(guest.join(inside)));
        }
        Ok(())
    }

    /// Reads a small file as the sandbox will see it. One that is missing is empty.
    pub(crate) fn read(&self, guest: &str) -> String {
        let path = self.resolve(Path::new(guest)).map(|path| self.on_host(&path)).ok();
        let small = path.filter(|path| path.metadata().is_ok_and(|found| found.is_file() && found.len() < 4 << 20));
        String::from_utf8_lossy(&small.and_then(|path| std::fs::read(path).ok()).unwrap_or_default()).into_owned()
    }

    /// Refuses an image that would redirect the mounts that every sandbox has.
    pub(crate) fn check_image(&self) -> Result<()> {
        for place in ["/proc", "/dev"].map(Path::new) {
            if self.on_host(place).symlink_metadata().is_ok_and(|found| !found.is_dir()) {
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
        let (host, top) = self.covering(guest).map_or((&self.lower, Path::new("/")), |bind| (&bind.host, &bind.guest));
        let (Some(host), Ok(rest)) = (host, guest.strip_prefix(top)) else { return PathBuf::new() };
        host.components().chain(rest.components()).collect()
    }

    /// The arguments that mount all but the root.
    pub(crate) fn arguments(&self, agent: &Path, shared_memory: Option<u64>) -> Vec<Raw> {
        let mut arguments: Vec<_> = ["--proc", "/proc", "--dev", "/dev", "--ro-bind"].map(Raw::os).into();
        arguments.extend([Raw::os(agent), Raw::os(AGENT)]);
        arguments.extend(
            shared_memory
                .into_iter()
                .flat_map(|size| ["--size", &size.to_string(), "--tmpfs", "/dev/shm"].map(Raw::os)),
        );
        for Bind { host, guest, writable } in &self.binds {
            match host {
                Some(host) => {
                    arguments.extend([Raw::os(if *writable { "--bind" } else { "--ro-bind" }), Raw::os(host)])
                }
                None => arguments.extend([Raw::os("--tmpfs"), Raw::os(guest), Raw::os("--remount-ro")]),
            }
            arguments.push(Raw::os(guest));
        }
        arguments
    }
}
