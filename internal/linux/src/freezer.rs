//! Freezes process trees and thaws them, with SIGSTOP or ptrace rather than the cgroup freezer.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::descendants::{ProcessTree, state};
use crate::tracer::Tracer;

/// How long to wait for processes to stop. A process that is stuck in the kernel for longer stops when it comes
/// out, and does nothing until then.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
const STOP_POLL_INTERVAL: Duration = Duration::from_micros(200);

// The state letters in `/proc/PID/stat`.
const STOPPED: char = 'T';
const TRACE_STOPPED: char = 't';
const ZOMBIE: char = 'Z';
const DEAD: char = 'X';

/// How a [`Freezer`] stops a process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FreezeMethod {
    /// With SIGSTOP.
    Signal,
    /// With ptrace, and with SIGSTOP only where the process cannot be traced.
    Ptrace,
}

/// Freezes processes, and remembers them so that it can thaw exactly those.
#[derive(Debug)]
pub struct Freezer {
    /// The processes that got SIGSTOP, parents first.
    signalled: Vec<Pid>,
    tracer: Option<Tracer>,
}

impl Freezer {
    /// A freezer that has frozen nothing yet.
    pub fn new(method: FreezeMethod) -> Self {
        Self {
            signalled: Vec::new(),
            tracer: (method == FreezeMethod::Ptrace).then(Tracer::default),
        }
    }

    /// Freezes the descendants of `roots`, and not the roots themselves.
    ///
    /// Parents are stopped before their children, so no process forks unseen and no shell sees its job stop.
    /// A process that the workload itself has stopped is left alone, and stays stopped after a thaw.
    pub fn freeze_below(&mut self, roots: &[Pid]) {
        let mut already_signalled: HashSet<_> = self.signalled.iter().copied().collect();
        let mut seen: HashSet<_> = roots.iter().copied().collect();
        let mut parents = roots.to_vec();
        loop {
            // The roots are read in each round, since they adopt the children of a process that exits meanwhile.
            let tree = ProcessTree::read();
            let children = parents.iter().chain(roots).flat_map(|parent| tree.children(*parent));
            let children: Vec<_> = children.filter(|child| seen.insert(*child)).collect();
            if children.is_empty() {
                return;
            }
            let running: Vec<_> = children
                .iter()
                .copied()
                .filter(|pid| self.may_be_running(*pid))
                .collect();
            for &pid in &running {
                if self.stop_with_ptrace(pid).is_none() {
                    kill_process(pid, Signal::STOP).ok();
                    if already_signalled.insert(pid) {
                        self.signalled.push(pid);
                    }
                }
            }
            self.wait_until_stopped(running);
            parents = children;
        }
    }

    fn wait_until_stopped(&mut self, mut running: Vec<Pid>) {
        let started = Instant::now();
        while !running.is_empty() && started.elapsed() < STOP_TIMEOUT {
            std::thread::sleep(STOP_POLL_INTERVAL);
            running.retain(|pid| match state(*pid) {
                None | Some(STOPPED | ZOMBIE | DEAD) => false,
                Some(state) => !self.stop_with_ptrace(*pid).unwrap_or(state == TRACE_STOPPED),
            });
        }
    }

    fn may_be_running(&self, pid: Pid) -> bool {
        match state(pid) {
            Some(STOPPED) => false,
            // The state is only the first thread's, so the tracer must check the other threads of its processes.
            Some(TRACE_STOPPED) => self.tracer.as_ref().is_some_and(|tracer| tracer.is_tracing(pid)),
            _ => true,
        }
    }

    /// Returns whether all threads have stopped, or `None` if ptrace is not used or cannot attach.
    fn stop_with_ptrace(&mut self, pid: Pid) -> Option<bool> {
        self.tracer.as_mut()?.stop(pid)
    }

    /// Lets the frozen processes run again, children first. Repeat until [`is_thawed`](Self::is_thawed).
    pub fn thaw(&mut self) {
        while let Some(pid) = self.signalled.pop() {
            kill_process(pid, Signal::CONT).ok();
        }
        if let Some(tracer) = &mut self.tracer {
            tracer.detach_stopped();
        }
    }

    /// Whether no process is left to thaw.
    pub fn is_thawed(&self) -> bool {
        self.signalled.is_empty() && self.tracer.as_ref().is_none_or(Tracer::is_idle)
    }
}
