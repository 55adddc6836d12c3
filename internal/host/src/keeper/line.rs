//! One connection to a keeper.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream as StdStream;
use std::path::Path;

use sandkit_protocol::plan::{Answer, Call, SOCKET, read_line, to_line};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

/// Belongs to no async runtime between uses, so a sandbox outlives the runtime that spawned it.
pub(super) struct Line {
    socket: StdStream,
    unread: Vec<u8>,
}

impl Line {
    pub(super) fn new(socket: StdStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            unread: Vec::new(),
        })
    }

    /// Makes `call` on a new connection to the keeper of `folder`.
    pub(super) async fn open(folder: &Path, call: &Call) -> io::Result<Self> {
        // Through a descriptor, because a socket's path may have only 107 bytes.
        let folder = std::fs::File::open(folder)?;
        let mut socket = UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())).await?;
        socket.write_all(&to_line(call)?).await?;
        Self::new(socket.into_std()?)
    }

    pub(super) fn stream(&self) -> io::Result<UnixStream> {
        UnixStream::from_std(self.socket.try_clone()?)
    }

    pub(super) async fn send(&self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        self.stream()?.write_all(&to_line(message)?).await
    }

    /// Sends a short call with no chance of being cancelled half-way.
    pub(super) fn send_now(&self, call: &Call) -> io::Result<()> {
        io::Write::write_all(&mut &self.socket, &to_line(call)?)
    }

    /// The next answer, or `None` once the keeper has exited. Safe to cancel.
    pub(super) async fn receive(&mut self) -> io::Result<Option<Answer>> {
        read_line(&mut self.stream()?, &mut self.unread).await
    }
}
