//! Where the keeper connects.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, accept_with, listen, socket_with};

use sandkit_linux::context;
use sandkit_protocol::machine::{Arrival, PORT};

/// A machine whose keeper died during the boot must not wait for ever.
const PATIENCE: Duration = Duration::from_secs(600);

pub(super) struct Listener(OwnedFd);

impl Listener {
    pub(super) fn bind() -> io::Result<Self> {
        let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .map_err(context("the kernel has no vsock"))?;
        let family = AddressFamily::VSOCK.as_raw();
        let address = libc::sockaddr_vm {
            svm_family: family,
            svm_reserved1: 0,
            svm_port: PORT,
            svm_cid: libc::VMADDR_CID_ANY,
            svm_zero: [0; 4],
        };
        let length = size_of_val(&address).try_into().map_err(io::Error::other)?;
        // SAFETY: the address is of that length, and outlives the call.
        if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) } != 0 {
            return Err(io::Error::last_os_error());
        }
        listen(&socket, 4)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
        Ok(Self(socket))
    }

    /// From here on it waits only while it is saved, which can take any time.
    pub(super) fn wait_without_limit(&self) -> io::Result<()> {
        Ok(set_socket_timeout(&self.0, Timeout::Recv, None)?)
    }

    /// Blocks. A connection that says nothing only asked whether the machine has booted.
    pub(super) fn accept_keeper(&self) -> io::Result<(File, Option<Arrival>)> {
        loop {
            let accepted = rustix::io::retry_on_intr(|| accept_with(&self.0, SocketFlags::CLOEXEC));
            let (mut keeper, mut length) = (File::from(accepted.map_err(context("no keeper came"))?), [0; 4]);
            if keeper.read_exact(&mut length).is_ok() {
                let mut parcel = vec![0; u32::from_be_bytes(length) as usize];
                keeper.read_exact(&mut parcel)?;
                return Ok((
                    keeper,
                    (!parcel.is_empty())
                        .then(|| serde_json::from_slice(&parcel))
                        .transpose()?,
                ));
            }
        }
    }
}
