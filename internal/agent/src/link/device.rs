//! Reads and writes the link's device without blocking.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use sandkit_linux::register_nonblocking;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) enum Device {
    PacketSocket(AsyncFd<OwnedFd>),
    /// gVisor's epoll may keep pointing at a file that was removed from it, and a checkpoint fails if that file is a
    /// TUN device. So the device is in an epoll of its own, which is closed with the device.
    Tun {
        tun: OwnedFd,
        own_epoll: AsyncFd<OwnedFd>,
    },
}

impl Device {
    pub(super) fn from_packet_socket(socket: OwnedFd) -> io::Result<Self> {
        register_nonblocking(socket, Interest::READABLE).map(Self::PacketSocket)
    }

    /// `tun` must not block.
    pub(super) fn from_tun(tun: OwnedFd) -> io::Result<Self> {
        let own_epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&own_epoll, &tun, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        let own_epoll = register_nonblocking(own_epoll, Interest::READABLE)?;
        Ok(Self::Tun { tun, own_epoll })
    }

    /// Waits for the next packet, and returns its length.
    pub(super) async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::PacketSocket(socket) => {
                let read = |socket: &OwnedFd| Ok(rustix::io::read(socket, &mut *buffer)?);
                socket.async_io(Interest::READABLE, read).await
            }
            Self::Tun { tun, own_epoll } => {
                let read = |own_epoll: &OwnedFd| loop {
                    match rustix::io::read(tun, &mut *buffer) {
                        // The epoll announces another packet only after it has seen that there is none.
                        Err(Errno::AGAIN) if has_event(own_epoll)? => {}
                        result => return Ok(result?),
                    }
                };
                own_epoll.async_io(Interest::READABLE, read).await
            }
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::PacketSocket(socket) => socket.as_fd(),
            Self::Tun { tun, .. } => tun.as_fd(),
        }
    }
}

fn has_event(epoll: &OwnedFd) -> io::Result<bool> {
    let mut space = [MaybeUninit::uninit()];
    let (events, _) = epoll::wait(epoll, &mut space, Some(&Timespec::default()))?;
    Ok(!events.is_empty())
}
