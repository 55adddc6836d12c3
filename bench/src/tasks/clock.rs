//! Divides the time of a run among its phases.

use std::time::Instant;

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

    pub(super) fn end_phase_at(&mut self, phase: Phase, end: Instant) {
        let start = std::mem::replace(&mut self.phase_started, end);
        *self.phases.entry(phase).or_default() += end - start;
    }
}
