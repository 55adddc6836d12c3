//! The vsock socket on which the agent in a VM accepts its keeper's connections.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, accept_with, listen, socket_with};
use sandkit_linux::context;
use sandkit_protocol::vm::{AGENT_PORT, VmHello};

/// A VM whose keeper died during the boot must not wait for ever.
const FIRST_KEEPER_TIMEOUT: Duration = Duration::from_secs(600);
const BACKLOG: i32 = 4;

pub(super) struct Listener(OwnedFd);

impl Listener {
    pub(super) fn bind() -> io::Result<Self> {
        let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .map_err(context("the kernel has no vsock"))?;
        let family = AddressFamily::VSOCK.as_raw();
        let address = libc::sockaddr_vm {
            svm_family: family,
            svm_reserved1: 0,
            svm_port: AGENT_PORT,
            svm_cid: libc::VMADDR_CID_ANY,
            svm_zero: [0; 4],
        };
        let length = size_of_val(&address).try_into().map_err(io::Error::other)?;
        // SAFETY: the address is of that length, and outlives the call.
        if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) } != 0 {
            return Err(io::Error::last_os_error());
        }
        listen(&socket, BACKLOG)?;
        set_socket_timeout(&socket, Timeout::Recv, Some(FIRST_KEEPER_TIMEOUT))?;
        Ok(Self(socket))
    }

    /// After the first keeper has come, the agent waits only while the VM is being saved, which can take any time.
    pub(super) fn clear_timeout(&self) -> io::Result<()> {
        Ok(set_socket_timeout(&self.0, Timeout::Recv, None)?)
    }

    /// Blocks until a keeper connects. There is no hello if the keeper continues its previous connection.
    pub(super) fn accept_keeper(&self) -> io::Result<(File, Option<VmHello>)> {
        loop {
            let accepted = rustix::io::retry_on_intr(|| accept_with(&self.0, SocketFlags::CLOEXEC));
            let mut keeper = File::from(accepted.map_err(context("no keeper came"))?);
            let mut length = [0; 4];
            // A connection that sends nothing was only checking whether the VM has booted.
            if keeper.read_exact(&mut length).is_ok() {
                let mut body = vec![0; u32::from_be_bytes(length) as usize];
                keeper.read_exact(&mut body)?;
                let hello = if body.is_empty() {
                    None
                } else {
                    Some(serde_json::from_slice(&body)?)
                };
                return Ok((keeper, hello));
            }
        }
    }
}
