//! Keeps the agent's event loop working across a checkpoint and restore on the gVisor of 2022.
//!
//! After a restore, that version's epoll has two defects:
//!
//! - It reports no events for a socket from the host until some call blocks on that socket. See [`rearm`].
//! - It brings deleted registrations back. See [`__wrap_epoll_ctl`].

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use libc::{c_int, epoll_event};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Shorter than any restore takes. Rearming wakes the event loop, so it cannot be done before every sleep.
const MIN_REARM_INTERVAL_MILLIS: u64 = 20;

static CLEARS_TOKENS: AtomicBool = AtomicBool::new(false);
static REARMS: AtomicBool = AtomicBool::new(false);
static LAST_REARM_MILLIS: AtomicU64 = AtomicU64::new(0);

/// Turns on the workaround in [`__wrap_epoll_ctl`]. Must be called before the event loop starts.
pub(crate) fn enable_token_clearing() {
    CLEARS_TOKENS.store(true, Relaxed);
}

/// Turns on [`rearm`]. Called before the first checkpoint, after which any moment may be the first after a restore.
pub(crate) fn enable_rearming() {
    REARMS.store(true, Relaxed);
}

/// Makes epoll report events for `socket` again, by a `poll` with the shortest timeout that can block.
pub(crate) fn rearm(socket: impl AsFd) {
    let now_millis = SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(0));
    if REARMS.load(Relaxed) && LAST_REARM_MILLIS.load(Relaxed).abs_diff(now_millis) >= MIN_REARM_INTERVAL_MILLIS {
        LAST_REARM_MILLIS.store(now_millis, Relaxed);
        let timeout = Timespec { tv_sec: 0, tv_nsec: 1 };
        poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&timeout)).ok();
    }
}

/// The static program is linked with `--wrap=epoll_ctl`, so Tokio calls this in place of `epoll_ctl`.
///
/// Tokio uses a registration's token as a pointer, which dangles if a deleted registration comes back. So before a
/// deletion the token is set to 0, which Tokio treats as a plain wake-up.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
    // SAFETY: `event` is the caller's own, or outlives the call.
    let epoll_ctl = |operation: c_int, event: *mut epoll_event| unsafe {
        libc::syscall(libc::SYS_epoll_ctl, epoll, operation, fd, event)
    };
    if operation == libc::EPOLL_CTL_DEL && CLEARS_TOKENS.load(Relaxed) {
        let mut harmless = epoll_event {
            events: libc::EPOLLONESHOT.cast_unsigned(),
            u64: 0,
        };
        epoll_ctl(libc::EPOLL_CTL_MOD, &raw mut harmless);
    }
    epoll_ctl(operation, event).try_into().unwrap_or(-1)
}
