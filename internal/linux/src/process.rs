//! Forks this process, and changes its signal mask and open file descriptors.

use std::io;

use rustix::process::Pid;

/// The lowest file descriptor after stdin, stdout and stderr.
const FIRST_EXTRA_FD: i32 = 3;

/// Forks. Returns the child's pid in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: only `Removal::force_in_parallel` starts threads, and joins them before it returns. So the child
    // inherits no held lock.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Makes this process a subreaper, which adopts the orphans among its descendants.
pub fn become_subreaper() -> io::Result<()> {
    // rustix types the argument as a pid, but the kernel reads it as a flag.
    Ok(rustix::process::set_child_subreaper(Some(Pid::INIT))?)
}

/// Blocks every signal that can be blocked, so that a workload's `kill -TERM -1` does no harm.
pub fn block_signals() {
    // SIGKILL cannot be blocked, so this exception changes nothing.
    block_signals_except(libc::SIGKILL);
}

/// Blocks every signal except `allowed`.
pub fn block_signals_except(allowed: libc::c_int) {
    let mut blocked = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        libc::sigdelset(blocked.as_mut_ptr(), allowed);
        libc::sigprocmask(libc::SIG_SETMASK, blocked.as_ptr(), std::ptr::null_mut());
    }
}

/// Closes every file descriptor except stdin, stdout and stderr.
///
/// # Safety
/// No value that owns one of the closed file descriptors may be used or dropped afterwards.
pub unsafe fn close_inherited() -> io::Result<()> {
    // SAFETY: the caller has given these file descriptors up.
    if unsafe { libc::syscall(libc::SYS_close_range, FIRST_EXTRA_FD, u32::MAX, 0) } == 0 {
        return Ok(());
    }
    // Older kernels lack `close_range`.
    let fds: Vec<i32> = std::fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .filter(|fd| *fd >= FIRST_EXTRA_FD)
        .collect();
    for fd in fds {
        // SAFETY: as above. The listing's own file descriptor is closed already, which is harmless.
        unsafe { libc::close(fd) };
    }
    Ok(())
}
