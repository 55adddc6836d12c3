//! Messages with file descriptors attached, over a Unix stream socket: a 4-byte length, then the body.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use tokio::io::{AsyncWriteExt, Interest};

/// Room for the most file descriptors that a message carries: a command's stdin, stdout and stderr.
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(3));

/// A received message.
pub struct FdMessage {
    /// The message's bytes.
    pub body: Vec<u8>,
    /// The attached file descriptors, which are close-on-exec.
    pub fds: Vec<OwnedFd>,
}

/// Hides the body, which may hold a key or variables.
impl std::fmt::Debug for FdMessage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FdMessage")
            .field("fds", &self.fds)
            .finish_non_exhaustive()
    }
}

/// Encodes a message that has no file descriptors, so that it can be written to any stream.
pub fn with_length_prefix(body: &[u8]) -> io::Result<Vec<u8>> {
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    Ok([&length.to_be_bytes(), body].concat())
}

/// Sends `body`, with `fds` attached.
pub async fn send(socket: &mut tokio::net::UnixStream, body: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let bytes = with_length_prefix(body)?;
    let send_first_part = || {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(fds));
        Ok(sendmsg(
            &*socket,
            &[IoSlice::new(&bytes)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?)
    };
    let sent = socket.async_io(Interest::WRITABLE, send_first_part).await?;
    socket.write_all(&bytes[sent..]).await
}

/// Receives the next message, or `None` at the end of the stream.
///
/// On a non-blocking socket only messages with an empty body are safe, since a body may arrive in parts.
pub fn receive(mut socket: &std::os::unix::net::UnixStream) -> io::Result<Option<FdMessage>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    // A checkpoint makes the call fail with EINTR, even though no signal is caught.
    let receive = || {
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut length)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    };
    let received = rustix::io::retry_on_intr(receive)?.bytes;
    if received == 0 {
        return Ok(None);
    }
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(attached) = message {
            fds.extend(attached);
        }
    }
    socket.read_exact(&mut length[received..])?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    socket.read_exact(&mut body)?;
    Ok(Some(FdMessage { body, fds }))
}
