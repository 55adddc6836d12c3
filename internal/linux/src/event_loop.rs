//! The single-threaded Tokio runtime, and the file descriptors that are registered with it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use sandkit_protocol::wire::MAX_DATA;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;

/// Runs `work` on this thread alone. With no other thread, forking is sound, changing user is
/// simple, and a sandbox at its process limit can still be served.
pub fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    block_on_with(|| (), work)
}

/// Like [`block_on`], and calls `before_sleep` each time that the event loop has nothing to do.
pub fn block_on_with<T>(
    before_sleep: impl Fn() + Send + Sync + 'static,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    keep_freed_buffers();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(before_sleep)
        .build()?;
    tokio::task::LocalSet::new().block_on(&runtime, work)
}

/// Tunes glibc's allocator, which would otherwise return each frame's buffer to the kernel and take page faults
/// for the next.
fn keep_freed_buffers() {
    // SAFETY: `mallopt` takes only numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Makes `fd` non-blocking, and registers it with the event loop.
pub fn register_nonblocking(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped with the `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// Duplicates two file descriptors as async streams. Runtimes give pipes or sockets, which read and write alike.
pub fn async_streams(input: impl AsFd, output: impl AsFd) -> io::Result<(pipe::Receiver, pipe::Sender)> {
    let input = input.as_fd().try_clone_to_owned()?;
    let output = output.as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&input, true)?;
    rustix::io::ioctl_fionbio(&output, true)?;
    let reader = pipe::Receiver::from_owned_fd_unchecked(input)?;
    let writer = pipe::Sender::from_owned_fd_unchecked(output)?;
    Ok((reader, writer))
}

/// Raises `SO_SNDBUF` so that a whole frame goes out in one write, as far as the host allows.
pub fn enlarge_send_buffer(socket: impl AsFd) {
    rustix::net::sockopt::set_socket_send_buffer_size(socket, 2 * MAX_DATA).ok();
}
