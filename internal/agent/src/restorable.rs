//! Keeps the agent's event loop sound across gVisor's save and restore.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use libc::{c_int, epoll_event};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Less than any restore takes. Rearming wakes the loop, so it cannot be done every time.
const REARM_AFTER_MILLIS: u64 = 20;

static MAY_BE_RESTORED: AtomicBool = AtomicBool::new(false);
static MAY_BE_DEAF: AtomicBool = AtomicBool::new(false);

pub(super) fn expect_restores() {
    MAY_BE_RESTORED.store(true, Relaxed);
}

/// From here on, any moment may be the first after a restore.
pub(super) fn note_checkpoint() {
    MAY_BE_DEAF.store(true, Relaxed);
}

/// After a restore, the gVisor of 2022 is deaf to a host's socket until a call offers to wait on it.
pub(super) fn rearm(socket: impl AsFd) {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_millis().try_into().unwrap_or(0));
    if MAY_BE_DEAF.load(Relaxed) && LAST.load(Relaxed).abs_diff(now) >= REARM_AFTER_MILLIS {
        LAST.store(now, Relaxed);
        poll(
            &mut [PollFd::new(&socket, PollFlags::OUT)],
            Some(&Timespec { tv_sec: 0, tv_nsec: 1 }),
        )
        .ok();
    }
}

/// The static program is linked to call this in place of `epoll_ctl`.
///
/// The same gVisor brings deleted registrations back, and Tokio takes a token for a pointer. So the
/// token first becomes 0, which to Tokio is an idle wake-up.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_epoll_ctl(
    epoll: c_int,
    operation: c_int,
    descriptor: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: `event` is the caller's own, or outlives the call.
    let control = |operation: c_int, event: *mut epoll_event| unsafe {
        libc::syscall(libc::SYS_epoll_ctl, epoll, operation, descriptor, event)
    };
    if operation == libc::EPOLL_CTL_DEL && MAY_BE_RESTORED.load(Relaxed) {
        control(
            libc::EPOLL_CTL_MOD,
            &mut epoll_event {
                events: libc::EPOLLONESHOT.cast_unsigned(),
                u64: 0,
            },
        );
    }
    control(operation, event).try_into().unwrap_or(-1)
}
