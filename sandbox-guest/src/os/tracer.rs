//! Holds threads still as a debugger does.
//!
//! gVisor hangs up on a process group that has a member stopped by SIGSTOP whenever another member
//! leaves it or is reaped. A thread that its tracer holds does not count as stopped.

use std::collections::HashMap;

use rustix::process::{Pid, Signal, kill_process};

use super::descendants::numbered;

/// Each traced thread, with its process.
#[derive(Default)]
pub(super) struct Tracer(HashMap<Pid, Pid>);

impl Tracer {
    /// Asks each thread of `process` to stop, and returns whether all had. `None` if it has another tracer, or has ended.
    pub(super) fn hold(&mut self, process: Pid) -> Option<bool> {
        // First, since only a thread that was held before the listing cannot have started one that this misses.
        let held: Vec<_> = self.threads(process).filter(|thread| held_at(*thread).is_some()).collect();
        let mut is_still = true;
        for thread in numbered(&format!("/proc/{process}/task")).filter(|thread| !held.contains(thread)) {
            if self.0.contains_key(&thread) || request(libc::PTRACE_SEIZE.into(), thread, 0) {
                self.0.insert(thread, process);
                is_still &= !interrupt(process, thread);
            }
        }
        self.has(process).then_some(is_still)
    }

    pub(super) fn has(&self, process: Pid) -> bool {
        self.threads(process).next().is_some()
    }

    /// Lets go of those that are held. The rest are still in the kernel, as in a `vfork`, and need another call.
    pub(super) fn release(&mut self) {
        self.0.retain(|thread, process| {
            let Some(signal) = held_at(*thread) else { return interrupt(*process, *thread) };
            // This discards any SIGSTOP that is still on its way.
            kill_process(*process, Signal::CONT).ok();
            let passed_on = if signal == libc::SIGSTOP { 0 } else { signal };
            !request(libc::PTRACE_DETACH.into(), *thread, passed_on.unsigned_abs() as usize)
        });
    }

    pub(super) fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    fn threads(&self, process: Pid) -> impl Iterator<Item = Pid> {
        self.0.iter().filter(move |(_, owner)| **owner == process).map(|(thread, _)| *thread)
    }
}

/// Returns whether the thread is there.
fn interrupt(process: Pid, thread: Pid) -> bool {
    // SAFETY: it takes only numbers.
    unsafe { libc::syscall(libc::SYS_tgkill, process.as_raw_pid(), thread.as_raw_pid(), libc::SIGSTOP) == 0 }
}

/// The signal that a held thread was about to get.
fn held_at(thread: Pid) -> Option<libc::c_int> {
    // SAFETY: all zeroes is a valid `siginfo_t`.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes one `siginfo_t`.
    let result = unsafe {
        libc::syscall(libc::SYS_ptrace, i64::from(libc::PTRACE_GETSIGINFO), thread.as_raw_pid(), 0_usize, &raw mut info)
    };
    (result == 0).then_some(info.si_signo)
}

fn request(what: i64, thread: Pid, number: usize) -> bool {
    // SAFETY: the requests made through this take no pointer.
    unsafe { libc::syscall(libc::SYS_ptrace, what, thread.as_raw_pid(), 0_usize, number) == 0 }
}
