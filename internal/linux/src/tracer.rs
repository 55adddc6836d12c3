//! Holds threads still as a debugger does.
//!
//! gVisor hangs up on a process group that has a member stopped by SIGSTOP whenever another member
//! leaves it or is reaped. A thread that its tracer holds does not count as stopped.

use std::collections::{HashMap, HashSet};

use rustix::process::{Pid, Signal, getpid, kill_process};

use super::descendants::{numbered, parse_pid};

/// Each traced thread, with its process.
#[derive(Default)]
pub(super) struct Tracer(HashMap<Pid, Pid>);

impl Tracer {
    /// Asks each thread of `process` to stop, and returns whether all had. `None` if it has another tracer, or has ended.
    pub(super) fn hold(&mut self, process: Pid) -> Option<bool> {
        // First, since only a thread that was held before the listing cannot have started one that this misses.
        let held: Vec<_> = self
            .threads(process)
            .filter(|thread| held_at(*thread).is_some())
            .collect();
        let mut is_still = true;
        for thread in numbered(&format!("/proc/{process}/task")).filter(|thread| !held.contains(thread)) {
            if self.0.contains_key(&thread) || request(Request::Seize, thread) {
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
        let stops: Vec<_> = self
            .0
            .drain()
            .map(|(thread, process)| (thread, process, held_at(thread)))
            .collect();
        let stopped_themselves: HashSet<_> = stops
            .iter()
            .filter(|(.., stop)| *stop == Some(Stop::Group))
            .map(|(_, process, _)| *process)
            .collect();
        for (thread, process, stop) in stops.iter().copied().filter(|(.., stop)| stop.is_some()) {
            if !stopped_themselves.contains(&process) {
                // This discards any SIGSTOP that is still on its way.
                kill_process(process, Signal::CONT).ok();
            }
            let passed_on = match stop {
                Some(Stop::Signal(signal)) if signal != libc::SIGSTOP => signal.unsigned_abs() as usize,
                _ => 0,
            };
            request(Request::Detach { signal: passed_on }, thread);
        }
        for (thread, process, _) in stops.into_iter().filter(|(.., stop)| stop.is_none()) {
            // A thread that execs takes its process's number.
            let now = [thread, process]
                .into_iter()
                .find(|thread| is_traced(*thread) && interrupt(process, *thread));
            self.0.extend(now.map(|thread| (thread, process)));
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    fn threads(&self, process: Pid) -> impl Iterator<Item = Pid> {
        self.0
            .iter()
            .filter(move |(_, owner)| **owner == process)
            .map(|(thread, _)| *thread)
    }
}

/// Returns whether the thread is there.
fn interrupt(process: Pid, thread: Pid) -> bool {
    // SAFETY: it takes only numbers.
    unsafe {
        libc::syscall(
            libc::SYS_tgkill,
            process.as_raw_pid(),
            thread.as_raw_pid(),
            libc::SIGSTOP,
        ) == 0
    }
}

fn is_traced(thread: Pid) -> bool {
    let status = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let tracer = |line: &str| parse_pid(line.strip_prefix("TracerPid:")?.trim());
    String::from_utf8_lossy(&status).lines().rev().find_map(tracer) == Some(getpid())
}

#[derive(Clone, Copy, PartialEq)]
enum Stop {
    /// It was about to get this.
    Signal(libc::c_int),
    /// The workload had begun to stop its process.
    Group,
}

fn held_at(thread: Pid) -> Option<Stop> {
    // SAFETY: all zeroes is a valid `siginfo_t`.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes one `siginfo_t`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_ptrace,
            i64::from(libc::PTRACE_GETSIGINFO),
            thread.as_raw_pid(),
            0_usize,
            &raw mut info,
        )
    };
    let is_group = info.si_code >> 8 == libc::PTRACE_EVENT_STOP;
    (result == 0).then_some(if is_group {
        Stop::Group
    } else {
        Stop::Signal(info.si_signo)
    })
}

enum Request {
    Seize,
    Detach { signal: usize },
}

fn request(what: Request, thread: Pid) -> bool {
    let (what, number) = match what {
        Request::Seize => (i64::from(libc::PTRACE_SEIZE), 0),
        Request::Detach { signal } => (i64::from(libc::PTRACE_DETACH), signal),
    };
    // SAFETY: neither request takes a pointer.
    unsafe { libc::syscall(libc::SYS_ptrace, what, thread.as_raw_pid(), 0_usize, number) == 0 }
}
