//! Stops process trees, and lets them go on.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::descendants::{Family, state};
use super::tracer::Tracer;

pub struct Stopped {
    /// Those that got SIGSTOP, parents first.
    signalled: Vec<Pid>,
    /// Where there is one, only what it cannot hold gets the signal.
    tracer: Option<Tracer>,
}

impl Stopped {
    /// A process that is stuck in the kernel stops when it comes out, and does nothing until then.
    const PATIENCE: Duration = Duration::from_millis(500);

    pub fn new(by_tracing: bool) -> Self {
        Self {
            signalled: Vec::new(),
            tracer: by_tracing.then(Tracer::default),
        }
    }

    /// Stops the descendants of `roots` that are none of them, a generation at a time. So none forks unseen, and no
    /// shell sees its job stop. One that the workload has stopped is left to the workload.
    pub fn stop_below(&mut self, roots: Vec<Pid>) {
        let (mut known, mut seen): (HashSet<_>, HashSet<_>) = (
            self.signalled.iter().copied().collect(),
            roots.iter().copied().collect(),
        );
        let mut parents = roots.clone();
        loop {
            // The roots are looked at each time, since they adopt the children of one that exits meanwhile.
            let family = Family::read();
            let children = parents.iter().chain(&roots).flat_map(|parent| family.children(*parent));
            let children: Vec<_> = children.filter(|child| seen.insert(*child)).collect();
            if children.is_empty() {
                return;
            }
            let mut running: Vec<_> = children.iter().copied().filter(|pid| self.may_run(*pid)).collect();
            for pid in &running {
                if self.trace(*pid).is_none() {
                    kill_process(*pid, Signal::STOP).ok();
                    self.signalled.extend(known.insert(*pid).then_some(*pid));
                }
            }
            let start = Instant::now();
            while !running.is_empty() && start.elapsed() < Self::PATIENCE {
                std::thread::sleep(Duration::from_micros(200));
                running.retain(|pid| match state(*pid) {
                    None | Some('T' | 'Z' | 'X') => false,
                    Some(state) => !self.trace(*pid).unwrap_or(state == 't'),
                });
            }
            parents = children;
        }
    }

    fn may_run(&self, pid: Pid) -> bool {
        match state(pid) {
            Some('T') => false,
            // That is only its first thread's state.
            Some('t') => self.tracer.as_ref().is_some_and(|tracer| tracer.has(pid)),
            _ => true,
        }
    }

    fn trace(&mut self, pid: Pid) -> Option<bool> {
        self.tracer.as_mut()?.hold(pid)
    }

    pub fn release(&mut self) {
        while let Some(pid) = self.signalled.pop() {
            kill_process(pid, Signal::CONT).ok();
        }
        self.tracer.iter_mut().for_each(Tracer::release);
    }

    /// Whether a release has left nothing for the next.
    pub fn is_empty(&self) -> bool {
        self.signalled.is_empty() && self.tracer.as_ref().is_none_or(Tracer::is_idle)
    }
}
