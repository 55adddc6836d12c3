//! A Unix socket from the agent straight to its owner, so that calls bypass two of the engine's processes.
//!
//! The socket's file is mounted in the container. The socket accepts one connection, before any workload runs.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use bollard::models::{ContainerCreateBody, Mount, MountType};
use sandkit_core::internal::Home;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::Key;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};

/// Where the agent finds the socket. `/dev` is a tmpfs, so the mount point does not count as a change to the image.
pub(crate) const GUEST_PATH: &str = "/dev/.sandkit-socket";

pub(crate) struct ChannelSocket {
    listener: UnixListener,
    host_path: String,
    /// Keeps other spawns from replacing the socket's file.
    _slot_lock: File,
}

impl ChannelSocket {
    /// Returns `None` if no socket can be made. Blocks, and needs a Tokio runtime.
    pub(crate) fn open(home: &Home) -> Option<Self> {
        let folder = home
            .state_folder("docker-sockets")
            .inspect_err(|error| tracing::debug!(cause = ?error.message(), "there is no folder for a channel socket"))
            .ok()?;
        Self::bind_in_free_slot(&folder)
            .inspect_err(|cause| tracing::debug!(%cause, "cannot bind a channel socket"))
            .ok()
    }

    /// Binds a socket whose file name is the lowest number that no other spawn has locked.
    ///
    /// The file is never removed, because `docker cp` needs the source of every mount to exist. Reusing numbers
    /// keeps the files from piling up. An older container still has the replaced socket mounted, which is closed.
    fn bind_in_free_slot(folder: &Path) -> io::Result<Self> {
        let mut slot = 0_u32;
        let slot_lock = loop {
            let file = File::create(folder.join(format!("{slot}.lock")))?;
            match file.try_lock() {
                Ok(()) => break file,
                Err(TryLockError::WouldBlock) => slot += 1,
                Err(TryLockError::Error(cause)) => return Err(cause),
            }
        };
        Self::bind(folder, slot, slot_lock)
    }

    /// Binds the socket at `host_path` again, for a container that has it mounted. Blocks, and needs a Tokio runtime.
    pub(crate) fn reopen(host_path: &Path) -> Option<Self> {
        let slot_lock = File::create(host_path.with_extension("lock")).ok()?;
        slot_lock.lock().ok()?;
        Self::bind(
            host_path.parent()?,
            host_path.file_name()?.to_str()?.parse().ok()?,
            slot_lock,
        )
        .ok()
    }

    fn bind(folder: &Path, slot: u32, slot_lock: File) -> io::Result<Self> {
        let host_path = folder.join(slot.to_string());
        // A slot has no file at its first use.
        fs::remove_file(&host_path).ok();
        // The path goes through the folder's file descriptor, because a socket's path may have only 107 bytes.
        let folder = File::open(folder)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{slot}", folder.as_raw_fd()))?;
        let host_path = host_path
            .into_os_string()
            .into_string()
            .map_err(|_| io::ErrorKind::InvalidFilename)?;
        Ok(Self {
            listener,
            host_path,
            _slot_lock: slot_lock,
        })
    }

    pub(crate) fn add_mount(&self, config: &mut ContainerCreateBody) {
        let host_config = config.host_config.get_or_insert_default();
        host_config.mounts.get_or_insert_default().push(Mount {
            typ: Some(MountType::BIND),
            source: Some(self.host_path.clone()),
            target: Some(GUEST_PATH.into()),
            read_only: Some(true),
            ..Default::default()
        });
    }

    /// Waits for the agent to connect.
    ///
    /// Every frame holds the sandbox's key, so no frame is sent until the peer has shown that it knows the key.
    pub(crate) async fn accept(self, key: Key) -> io::Result<UnixStream> {
        let expected = to_line(&key)?;
        let (mut peer, _) = self.listener.accept().await?;
        let mut received = vec![0; expected.len()];
        peer.read_exact(&mut received).await?;
        if received != expected {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "the peer did not send the sandbox's key",
            ));
        }
        Ok(peer)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_peer_with_the_wrong_key_gets_nothing_and_slots_are_reused() {
        let folder = tempfile::tempdir().unwrap();
        let bind = || ChannelSocket::bind_in_free_slot(folder.path()).unwrap();
        let first = bind();
        let second = bind();
        let first_path = first.host_path.clone();
        assert_ne!(first_path, second.host_path);

        let mut peer = UnixStream::connect(&first_path).await.unwrap();
        peer.write_all(&to_line(&Key([2; 16])).unwrap()).await.unwrap();
        assert_eq!(
            first.accept(Key([1; 16])).await.unwrap_err().kind(),
            io::ErrorKind::PermissionDenied
        );
        assert_eq!(peer.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(bind().host_path, first_path);
    }
}
