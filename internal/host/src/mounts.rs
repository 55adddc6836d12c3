//! Resolves a spec's mounts against the host's file system.

use std::path::{Path, PathBuf};

use sandkit_core::internal::Home;
use sandkit_core::{Error, GuestPath, Mount, Result, SandboxInfo, Spec};

/// The size of `/dev/shm` in a sandbox that has no memory limit.
const DEFAULT_SHARED_MEMORY_BYTES: u64 = 1 << 30;

/// A mount whose source exists.
#[derive(Debug)]
pub struct HostMount {
    /// The source, absolute and free of symbolic links.
    pub host: PathBuf,
    /// The target.
    pub guest: GuestPath,
    /// Whether the sandbox can change the mounted files.
    pub writable: bool,
    /// sandkit's own folders inside the source, as relative paths. They must be covered,
    /// because they hold the sockets of other sandboxes.
    pub hidden: Vec<PathBuf>,
}

impl HostMount {
    fn resolve(mount: &Mount, home: &Home) -> Result<Self> {
        let host = mount.host().canonicalize().map_err(|cause| {
            Error::io(format_args!("cannot mount {}", mount.host().display()), cause)
                .with_fix("name a file or folder that exists")
        })?;
        let inside_source = |folder: &Path| Some(folder.canonicalize().ok()?.strip_prefix(&host).ok()?.to_owned());
        let hidden = home.folders().into_iter().filter_map(inside_source).collect();
        Ok(Self {
            host,
            guest: mount.guest().clone(),
            writable: mount.is_writable(),
            hidden,
        })
    }

    fn to_mount(&self) -> Mount {
        if self.writable {
            Mount::writable(&self.host, &self.guest)
        } else {
            Mount::read_only(&self.host, &self.guest)
        }
    }
}

/// Resolves the mounts of `info`, outermost target first, and writes that order and the real sources back. Blocks.
pub fn resolve_mounts(info: &mut SandboxInfo, home: &Home) -> Result<Vec<HostMount>> {
    let resolved = info.mounts.iter().map(|mount| HostMount::resolve(mount, home));
    let mut mounts = resolved.collect::<Result<Vec<_>>>()?;
    mounts.sort_by(|a, b| a.guest.components().cmp(b.guest.components()));
    info.mounts = mounts.iter().map(HostMount::to_mount).collect();
    Ok(mounts)
}

/// The size of `/dev/shm`. Its files count as memory, so a full one must leave room for the `rm` that empties it.
pub fn shared_memory_size(spec: &Spec) -> u64 {
    match spec.get_limits().memory {
        Some(limit) => limit.as_u64() / 2,
        None => DEFAULT_SHARED_MEMORY_BYTES,
    }
}
