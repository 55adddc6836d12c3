//! One connection to a keeper, which carries lines of JSON.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::Path;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::plan::{KEEPER_SOCKET, KeeperRequest, KeeperResponse, Status, read_line, to_line};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

/// A keeper answers at once, unless its process is stopped.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// A socket to a keeper. The socket is registered with Tokio only during each use, so that a sandbox can outlive the
/// Tokio runtime that spawned it.
pub(super) struct KeeperConnection {
    socket: StdUnixStream,
    /// Bytes that were read, and are not a whole line yet.
    unread: Vec<u8>,
}

impl KeeperConnection {
    pub(super) fn new(socket: StdUnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            unread: Vec::new(),
        })
    }

    /// Connects to the keeper of `folder`, and sends `request`.
    pub(super) async fn open(folder: &Path, request: &KeeperRequest) -> io::Result<Self> {
        let mut socket = connect_in_folder(folder, KEEPER_SOCKET).await?;
        socket.write_all(&to_line(request)?).await?;
        Self::new(socket.into_std()?)
    }

    /// Makes a request that a status answers. Returns `None` if no keeper serves `folder`.
    pub(super) async fn request_status(folder: &Path, request: &KeeperRequest) -> Result<Option<(Self, Status)>> {
        let exchange = async {
            let mut connection = Self::open(folder, request).await?;
            match connection.receive().await? {
                Some(KeeperResponse::Status(status)) => Ok(Some((connection, status))),
                _ => Ok(None),
            }
        };
        match tokio::time::timeout(ANSWER_TIMEOUT, exchange).await {
            Ok(Err(cause)) if means_no_keeper(&cause) => Ok(None),
            Ok(answer) => answer.map_err(unreachable_error),
            Err(elapsed) => Err(unreachable_error(elapsed.into())),
        }
    }

    /// A duplicate of the socket, registered with the current Tokio runtime.
    pub(super) fn stream(&self) -> io::Result<UnixStream> {
        UnixStream::from_std(self.socket.try_clone()?)
    }

    pub(super) async fn send(&self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        self.stream()?.write_all(&to_line(message)?).await
    }

    /// Sends a short request without awaiting, so that the request cannot be cancelled half-way.
    pub(super) fn send_now(&self, request: &KeeperRequest) -> io::Result<()> {
        (&self.socket).write_all(&to_line(request)?)
    }

    /// The next answer, or `None` once the keeper has exited. Safe to cancel.
    pub(super) async fn receive(&mut self) -> io::Result<Option<KeeperResponse>> {
        read_line(&mut self.stream()?, &mut self.unread).await
    }
}

/// Connects to the socket `name` in a sandbox's folder.
pub async fn connect_in_folder(folder: &Path, name: &str) -> io::Result<UnixStream> {
    // The folder is named by file descriptor, because a socket's path may have only 107 bytes.
    // Opening the folder is the same path lookup that `connect` does, so it needs no blocking thread.
    let folder = std::fs::File::open(folder)?;
    UnixStream::connect(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd())).await
}

/// Whether `cause` shows that the process behind such a socket has exited or never existed.
pub fn means_no_keeper(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotADirectory, NotFound};
    matches!(
        cause.kind(),
        NotFound | NotADirectory | ConnectionRefused | ConnectionReset | BrokenPipe
    )
}

pub(super) fn unreachable_error(cause: io::Error) -> Error {
    let message = format!("cannot reach the sandbox's keeper: {cause}");
    Error::new(ErrorKind::Unreachable, message).with_source(cause)
}
