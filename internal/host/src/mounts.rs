//! Resolves a spec's mounts against the host's file system.

use std::path::{Path, PathBuf};

use sandkit_core::internal::Home;
use sandkit_core::{Error, GuestPath, Mount, Result, SandboxInfo, Spec, Tmpfs};

/// The size of `/dev/shm` in a sandbox that has no memory limit.
const DEFAULT_SHARED_MEMORY_BYTES: u64 = 1 << 30;

/// A mount whose source exists.
#[derive(Debug)]
pub struct HostMount {
    /// The source, absolute and free of symbolic links. Empty for a tmpfs.
    pub host: PathBuf,
    /// The options of a tmpfs.
    pub tmpfs: Option<Tmpfs>,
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
        if let Some(options) = mount.get_tmpfs() {
            return Ok(Self {
                host: PathBuf::new(),
                tmpfs: Some(options.clone()),
                guest: mount.guest().clone(),
                writable: true,
                hidden: Vec::new(),
            });
        }
        let host = mount.host().canonicalize().map_err(|cause| {
            Error::io(format_args!("cannot mount {}", mount.host().display()), cause)
                .with_fix("name a file or folder that exists")
        })?;
        let inside_source = |folder: &Path| Some(folder.canonicalize().ok()?.strip_prefix(&host).ok()?.to_owned());
        let hidden = home.folders().into_iter().filter_map(inside_source).collect();
        Ok(Self {
            host,
            tmpfs: None,
            guest: mount.guest().clone(),
            writable: mount.is_writable(),
            hidden,
        })
    }
}

/// Resolves the mounts of `info`, outermost target first, and writes that order and the real sources back. Blocks.
pub fn resolve_mounts(info: &mut SandboxInfo, home: &Home) -> Result<Vec<HostMount>> {
    info.mounts
        .sort_by(|a, b| a.guest().components().cmp(b.guest().components()));
    let mut mounts = Vec::new();
    for mount in &mut info.mounts {
        let resolved = HostMount::resolve(mount, home)?;
        *mount = mount.clone().with_host(&resolved.host);
        mounts.push(resolved);
    }
    Ok(mounts)
}

/// The size of `/dev/shm`. Its files count as memory, so a full one must leave room for the `rm` that empties it.
pub fn shared_memory_size(spec: &Spec) -> u64 {
    let limits = spec.get_limits();
    match (limits.shared_memory, limits.memory) {
        (Some(size), _) => size.as_u64(),
        (None, Some(limit)) => limit.as_u64() / 2,
        (None, None) => DEFAULT_SHARED_MEMORY_BYTES,
    }
}

/// The options with which Linux mounts `tmpfs`.
pub fn tmpfs_options(tmpfs: &Tmpfs) -> Vec<String> {
    let size = tmpfs.get_size().map(|size| format!("size={}", size.as_u64()));
    std::iter::once(format!("mode={:o}", tmpfs.get_mode()))
        .chain(size)
        .collect()
}
