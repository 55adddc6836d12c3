//! Linux helpers that the agent and the keeper share.
//!
//! This crate is internal to sandkit: any release may change it.

#![cfg(all(feature = "program", target_os = "linux"))]

pub mod accounts;
pub mod content;
mod deadline;
pub mod descendants;
pub mod interfaces;
pub mod layer;
mod regular_file;
pub mod removal;
pub mod rootfs;
pub mod sparse;
mod stopped;
mod tracer;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

pub use deadline::Deadline;
pub use regular_file::{open_regular, require_regular};
use rustix::process::Pid;
pub use stopped::Stopped;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::unix::pipe;

/// Runs `work` on this thread alone. With no other thread, forking is sound, changing user is
/// simple, and a sandbox at its process limit can still be served.
pub fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    block_on_with(|| (), work)
}

/// The same, calling `before_sleep` each time that there is nothing to do.
pub fn block_on_with<T>(
    before_sleep: impl Fn() + Send + Sync + 'static,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    reuse_buffers();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .on_thread_park(before_sleep)
        .build()?;
    tokio::task::LocalSet::new().block_on(&runtime, work)
}

/// Makes `descriptor` non-blocking, and registers it with the runtime.
pub fn watched(descriptor: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped with the `AsyncFd`.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// Forks, and returns the child's pid in the parent only.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: this program never starts a second thread, so the child inherits no held lock.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Has this process adopt the orphans below it.
pub fn adopt_orphans() -> io::Result<()> {
    // The argument is only a flag.
    Ok(rustix::process::set_child_subreaper(Some(Pid::INIT))?)
}

/// Blocks every signal that can be, so that a workload's `kill -TERM -1` does no harm.
pub fn block_signals() {
    block_signals_except(libc::SIGKILL);
}

pub fn block_signals_except(spared: libc::c_int) {
    let mut blocked = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        libc::sigdelset(blocked.as_mut_ptr(), spared);
        libc::sigprocmask(libc::SIG_SETMASK, blocked.as_ptr(), std::ptr::null_mut());
    }
}

/// Copies of two descriptors, as streams. Runtimes give pipes or sockets, which read and write alike.
pub fn streams(input: impl AsFd, output: impl AsFd) -> io::Result<(pipe::Receiver, pipe::Sender)> {
    let (input, output) = (
        input.as_fd().try_clone_to_owned()?,
        output.as_fd().try_clone_to_owned()?,
    );
    for stream in [&input, &output] {
        rustix::io::ioctl_fionbio(stream, true)?;
    }
    Ok((
        pipe::Receiver::from_owned_fd_unchecked(input)?,
        pipe::Sender::from_owned_fd_unchecked(output)?,
    ))
}

/// Lets whole frames go out on `socket` in one write, as far as the host allows.
pub fn widen(socket: impl AsFd) {
    rustix::net::sockopt::set_socket_send_buffer_size(socket, 2 * sandkit_protocol::wire::MAX_DATA).ok();
}

/// Unless this is root, enters a user namespace in which this user is.
pub fn become_root() -> io::Result<()> {
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    if uid == 0 {
        return Ok(());
    }
    let enter = || {
        // SAFETY: only `CLONE_FILES` can make this unsound.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUSER) }?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
        std::fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
    };
    enter().map_err(context("cannot make a user namespace"))
}

/// Closes every descriptor from 3 up.
///
/// # Safety
/// No value that owns one of them may be used or dropped afterwards.
pub unsafe fn close_inherited() -> io::Result<()> {
    // SAFETY: the caller has given them up.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } == 0 {
        return Ok(());
    }
    let names = std::fs::read_dir("/proc/self/fd")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    for descriptor in names.filter(|descriptor| *descriptor > 2).collect::<Vec<i32>>() {
        // SAFETY: as above. The listing's own descriptor is closed already, which is harmless.
        unsafe { libc::close(descriptor) };
    }
    Ok(())
}

/// Reads the kill count from a cgroup's `memory.events` (v2) or `memory.oom_control` (v1).
pub fn oom_kills(counter: &File) -> Option<u64> {
    let mut text = [0; 256];
    let length = counter.read_at(&mut text, 0).ok()?;
    std::str::from_utf8(&text[..length])
        .ok()?
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Puts what was being done in front of an error.
pub fn context<E: Into<io::Error>>(action: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |cause| {
        let cause = cause.into();
        io::Error::new(cause.kind(), format!("{action}: {cause}"))
    }
}

/// Has the allocator keep freed buffers. It would else give each frame's back to the kernel, and fault the next one in.
fn reuse_buffers() {
    // SAFETY: it takes only numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}
