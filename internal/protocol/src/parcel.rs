//! Bytes with descriptors attached, over a Unix stream socket: a 4-byte length, then the bytes.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use tokio::io::{AsyncWriteExt, Interest};

const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(3));

#[derive(Debug)]
pub struct Parcel {
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

pub fn wrap(body: &[u8]) -> io::Result<Vec<u8>> {
    Ok([
        &u32::try_from(body.len()).map_err(io::Error::other)?.to_be_bytes(),
        body,
    ]
    .concat())
}

/// Sends `body`, with `descriptors` attached.
pub async fn send(socket: &mut tokio::net::UnixStream, body: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let bytes = wrap(body)?;
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        Ok(sendmsg(
            &*socket,
            &[IoSlice::new(&bytes)],
            &mut control,
            SendFlags::NOSIGNAL,
        )?)
    };
    let sent = socket.async_io(Interest::WRITABLE, attempt).await?;
    socket.write_all(&bytes[sent..]).await
}

/// The next parcel, or `None` at the end. A non-blocking socket can carry only empty ones.
pub fn receive(mut socket: &std::os::unix::net::UnixStream) -> io::Result<Option<Parcel>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    // A checkpoint interrupts it, though no signal is caught.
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
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(attached) = message {
            descriptors.extend(attached);
        }
    }
    socket.read_exact(&mut length[received..])?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    socket.read_exact(&mut body)?;
    Ok(Some(Parcel { body, descriptors }))
}
