//! A spec's mounts, as every runtime needs them.

use std::path::{Path, PathBuf};

use sandkit_core::internal::Home;
use sandkit_core::{Error, GuestPath, Mount, Result, SandboxInfo, Spec};

/// A mount whose source exists.
#[derive(Debug)]
pub struct HostMount {
    /// The source, absolute and free of links.
    pub host: PathBuf,
    /// The target.
    pub guest: GuestPath,
    /// Whether the sandbox can change it.
    pub writable: bool,
    /// Folders inside it to cover: sandkit's own, which hold the way into other sandboxes.
    pub hidden: Vec<PathBuf>,
}

pub(crate) fn mount(host: &Path, guest: &GuestPath, writable: bool) -> Mount {
    if writable {
        Mount::writable(host, guest)
    } else {
        Mount::read_only(host, guest)
    }
}

/// The mounts of `info`, outermost first. It gets them in that order too, with their real sources. Blocks.
pub fn host_mounts(info: &mut SandboxInfo, home: &Home) -> Result<Vec<HostMount>> {
    let resolve = |mount: &Mount| {
        let host = mount.host().canonicalize().map_err(|cause| {
            Error::io(format_args!("cannot mount {}", mount.host().display()), cause)
                .with_fix("name a file or folder that exists")
        })?;
        let inside = |folder: &Path| Some(folder.canonicalize().ok()?.strip_prefix(&host).ok()?.to_owned());
        let hidden = home.folders().into_iter().filter_map(inside).collect();
        Ok(HostMount {
            guest: mount.guest().clone(),
            writable: mount.is_writable(),
            hidden,
            host,
        })
    };
    let mut mounts = info.mounts.iter().map(resolve).collect::<Result<Vec<_>>>()?;
    mounts.sort_by(|a, b| a.guest.components().cmp(b.guest.components()));
    info.mounts = mounts
        .iter()
        .map(|found| mount(&found.host, &found.guest, found.writable))
        .collect();
    Ok(mounts)
}

/// The size of `/dev/shm`. Its files count as memory, so a full one must leave room to delete them.
pub fn shared_memory(spec: &Spec) -> u64 {
    spec.get_limits().memory.map_or(1 << 30, |limit| limit.as_u64() / 2)
}

/// Whether trying again will help. bubblewrap lists the host's mounts and then sets flags on each, and
/// one may go in between, as a container's does.
pub fn met_vanished_mount(error: &Error) -> bool {
    error.message().contains("Unable to apply mount flags")
}
