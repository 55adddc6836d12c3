//! Notices the exit of an owner whose forked child still holds the owner socket, as under Python's `multiprocessing`.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream as StdUnixStream;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sandkit_linux::register_nonblocking;
use tokio::io::Interest;
use tokio::net::UnixStream;

/// Gives the reader of `owner_socket` an end of file once the process that made the socket has exited.
///
/// The reader still gets what the owner had sent, such as a `Detach`. After an error, as on a kernel before 5.3, only
/// the closing of the socket shows the owner's exit.
pub(super) async fn end_input_at_exit(owner_socket: StdUnixStream) -> io::Result<()> {
    let owner_socket = UnixStream::from_std(owner_socket)?;
    let pid = owner_socket.peer_cred()?.pid().and_then(Pid::from_raw);
    let owner_socket = owner_socket.into_std()?;
    match pidfd_open(pid.ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty()) {
        Ok(owner) => drop(register_nonblocking(owner, Interest::READABLE)?.readable().await?),
        Err(Errno::SRCH) => {}
        Err(cause) => return Err(cause.into()),
    }
    owner_socket.shutdown(Shutdown::Read)
}
