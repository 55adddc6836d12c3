//! Divides the time of a run among its phases.

use std::time::{Duration, Instant};

use crate::report::{Phase, Phases};

pub(super) struct PhaseClock {
    phase_started: Instant,
    pub(super) phases: Phases,
}

impl PhaseClock {
    pub(super) fn start() -> Self {
        Self {
            phase_started: Instant::now(),
            phases: Phases::new(),
        }
    }

    /// Adds the time since the previous phase's end to `phase`.
    pub(super) fn end_phase(&mut self, phase: Phase) {
        self.end_phase_at(phase, Instant::now());
    }

    /// Leaves the time since the previous phase's end out of the run, and returns that time.
    pub(super) fn discard_time(&mut self) -> Duration {
        std::mem::replace(&mut self.phase_started, Instant::now()).elapsed()
    }

    /// Moves up to `time` from the phase `from`, if the run has that phase, to the phase `to`.
    pub(super) fn move_time(&mut self, time: Duration, from: Phase, to: Phase) {
        if let Some(source) = self.phases.get_mut(&from) {
            let moved = time.min(*source);
            *source -= moved;
            *self.phases.entry(to).or_default() += moved;
        }
    }

    pub(super) fn end_phase_at(&mut self, phase: Phase, end: Instant) {
        let start = std::mem::replace(&mut self.phase_started, end);
        *self.phases.entry(phase).or_default() += end - start;
    }
}
