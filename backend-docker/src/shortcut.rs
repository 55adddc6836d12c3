//! A socket from the agent straight to its owner, which spares every call two of the engine's processes.
//!
//! The socket's file is mounted in the container. It takes one connection, before any workload runs.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use bollard::models::{ContainerCreateBody, Mount, MountType};
use sandkit_core::internal::Home;
use sandkit_host::Channel;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::Key;
use tokio::io::AsyncReadExt;
use tokio::net::UnixListener;

/// On the container's own `/dev`, so that it is no change to the image.
pub(crate) const INSIDE: &str = "/dev/.sandkit-socket";

pub(crate) struct Shortcut {
    listener: UnixListener,
    source: String,
    _claim: File,
}

impl Shortcut {
    /// Blocks, and needs a runtime.
    pub(crate) fn open(home: &Home) -> Option<Self> {
        Self::in_free_place(&home.state_folder("docker-sockets").ok()?).ok()
    }

    /// The file must stay, since `docker cp` needs every mount's source. So that none pile up, each
    /// start puts a new one at the first free number. An older container keeps its own, which is dead.
    fn in_free_place(folder: &Path) -> io::Result<Self> {
        let mut number = 0_u32;
        let claim = loop {
            let claim = File::create(folder.join(format!("{number}.lock")))?;
            match claim.try_lock() {
                Err(TryLockError::WouldBlock) => number += 1,
                locked => break locked.map(|()| claim)?,
            }
        };
        let source = folder.join(number.to_string());
        fs::remove_file(&source).ok();
        // Through a descriptor, because a socket's path may have only 107 bytes.
        let folder = File::open(folder)?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{number}", folder.as_raw_fd()))?;
        let source = source
            .into_os_string()
            .into_string()
            .map_err(|_| io::ErrorKind::InvalidFilename)?;
        Ok(Self {
            listener,
            source,
            _claim: claim,
        })
    }

    pub(crate) fn mounted_in(&self, mut body: ContainerCreateBody) -> ContainerCreateBody {
        body.host_config
            .get_or_insert_default()
            .mounts
            .get_or_insert_default()
            .push(Mount {
                typ: Some(MountType::BIND),
                source: Some(self.source.clone()),
                target: Some(INSIDE.into()),
                read_only: Some(true),
                ..Default::default()
            });
        body
    }

    /// Waits for the agent. Every frame holds the key, so none is sent until the caller has shown it.
    pub(crate) async fn accept(self, key: Key) -> io::Result<Channel> {
        let expected = to_line(&key)?;
        let (mut caller, mut shown) = (self.listener.accept().await?.0, vec![0; expected.len()]);
        caller.read_exact(&mut shown).await?;
        if shown != expected {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "something else has called",
            ));
        }
        let (reader, writer) = caller.into_split();
        Ok(Channel::new(reader, writer))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn a_stranger_hears_nothing_and_places_are_used_again() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| Shortcut::in_free_place(folder.path()).unwrap());
        let place = first.source.clone();
        assert_ne!(place, second.source);
        let mut stranger = UnixStream::connect(&place).await.unwrap();
        stranger.write_all(&to_line(&Key([2; 16])).unwrap()).await.unwrap();
        assert_eq!(
            first.accept(Key([1; 16])).await.unwrap_err().kind(),
            io::ErrorKind::PermissionDenied
        );
        assert_eq!(stranger.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(Shortcut::in_free_place(folder.path()).unwrap().source, place);
    }
}
