//! Stops threads with ptrace, as a debugger does.
//!
//! gVisor sends SIGHUP to a process group that has a member stopped by SIGSTOP whenever another member
//! leaves the group or is reaped. A thread in a ptrace stop does not count as stopped.

use std::collections::{HashMap, HashSet};

use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::descendants::{parse_pid, pids_in};

#[derive(Debug, Default)]
pub(super) struct Tracer {
    /// Maps each traced thread to its process.
    traced: HashMap<Pid, Pid>,
}

impl Tracer {
    /// Asks each thread of `process` to stop, and returns whether all had stopped already.
    /// Returns `None` if the process has another tracer, or has ended.
    pub(super) fn stop(&mut self, process: Pid) -> Option<bool> {
        // Checked before the listing: only a thread that had stopped by then cannot have started an unlisted one.
        let stopped: Vec<_> = self
            .threads(process)
            .filter(|thread| stop_reason(*thread).is_some())
            .collect();
        let mut all_stopped = true;
        for thread in pids_in(&format!("/proc/{process}/task")).filter(|thread| !stopped.contains(thread)) {
            if self.traced.contains_key(&thread) || ptrace(PtraceRequest::Seize, thread) {
                self.traced.insert(thread, process);
                if send_sigstop(process, thread) {
                    all_stopped = false;
                }
            }
        }
        self.is_tracing(process).then_some(all_stopped)
    }

    pub(super) fn is_tracing(&self, process: Pid) -> bool {
        self.threads(process).next().is_some()
    }

    /// Detaches from the threads that have stopped. The rest are still in the kernel, as in a `vfork`, and need
    /// another call.
    pub(super) fn detach_stopped(&mut self) {
        let mut stopped = Vec::new();
        let mut in_kernel = Vec::new();
        let mut stopped_by_workload = HashSet::new();
        for (thread, process) in self.traced.drain() {
            let Some(reason) = stop_reason(thread) else {
                in_kernel.push((thread, process));
                continue;
            };
            if reason == StopReason::GroupStop {
                stopped_by_workload.insert(process);
            }
            stopped.push((thread, process, reason));
        }
        for (thread, process, reason) in stopped {
            if !stopped_by_workload.contains(&process) {
                // SIGCONT discards any SIGSTOP that is still pending.
                kill_process(process, Signal::CONT).ok();
            }
            let signal_to_deliver = match reason {
                StopReason::Signal(signal) if signal != libc::SIGSTOP => signal.unsigned_abs() as usize,
                _ => 0,
            };
            ptrace(
                PtraceRequest::Detach {
                    signal: signal_to_deliver,
                },
                thread,
            );
        }
        for (thread, process) in in_kernel {
            // A thread that calls `execve` takes its process's id.
            let current_id = [thread, process]
                .into_iter()
                .find(|id| is_traced_by_this_process(*id) && send_sigstop(process, *id));
            if let Some(thread) = current_id {
                self.traced.insert(thread, process);
            }
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.traced.is_empty()
    }

    fn threads(&self, process: Pid) -> impl Iterator<Item = Pid> {
        self.traced
            .iter()
            .filter(move |(_, owner)| **owner == process)
            .map(|(thread, _)| *thread)
    }
}

/// Returns whether the thread exists.
fn send_sigstop(process: Pid, thread: Pid) -> bool {
    // SAFETY: `tgkill` takes only numbers.
    unsafe {
        libc::syscall(
            libc::SYS_tgkill,
            process.as_raw_pid(),
            thread.as_raw_pid(),
            libc::SIGSTOP,
        ) == 0
    }
}

fn is_traced_by_this_process(thread: Pid) -> bool {
    let status = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let tracer = |line: &str| parse_pid(line.strip_prefix("TracerPid:")?.trim());
    String::from_utf8_lossy(&status).lines().rev().find_map(tracer) == Some(getpid())
}

#[derive(Clone, Copy, PartialEq)]
enum StopReason {
    /// A signal-delivery-stop: the thread was about to get this signal.
    Signal(libc::c_int),
    /// The workload had begun to stop the thread's process.
    GroupStop,
}

/// Why `thread` is in a ptrace stop, or `None` if it is not in one.
fn stop_reason(thread: Pid) -> Option<StopReason> {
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
    if result != 0 {
        None
    } else if info.si_code >> 8 == libc::PTRACE_EVENT_STOP {
        Some(StopReason::GroupStop)
    } else {
        Some(StopReason::Signal(info.si_signo))
    }
}

enum PtraceRequest {
    Seize,
    Detach { signal: usize },
}

/// Returns whether the request succeeded.
fn ptrace(request: PtraceRequest, thread: Pid) -> bool {
    let (operation, data) = match request {
        PtraceRequest::Seize => (i64::from(libc::PTRACE_SEIZE), 0),
        PtraceRequest::Detach { signal } => (i64::from(libc::PTRACE_DETACH), signal),
    };
    // SAFETY: neither request takes a pointer.
    unsafe { libc::syscall(libc::SYS_ptrace, operation, thread.as_raw_pid(), 0_usize, data) == 0 }
}
