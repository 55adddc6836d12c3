//! The limits that a service's smallest plan puts on creating sandboxes.

use std::sync::Mutex;
use std::time::{Duration, Instant};

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    /// How much may be created in one `window`: sandboxes, or on Vercel their CPUs.
    pub quota: u32,
    pub window: Duration,
    /// How many sandboxes may run at once.
    pub concurrency: usize,
}

impl Plan {
    /// E2B's smallest plan.
    pub const HOBBY: Self = Self {
        quota: 1,
        window: Duration::from_secs(1),
        concurrency: 20,
    };
    /// Daytona states no rate. Its mock refuses a burst for lack of capacity.
    pub const DAYTONA: Self = Self {
        quota: 8,
        window: Duration::from_secs(2),
        concurrency: usize::MAX,
    };
    /// Vercel's smallest plan. The real window is ten minutes, with which the conformance suite would take hours.
    pub const VERCEL: Self = Self {
        quota: 40,
        window: Duration::from_secs(5),
        concurrency: 10,
    };

    /// The same rate, with any number of sandboxes at once. Two conformance checks that each fork eight ways would
    /// otherwise wait for each other.
    #[must_use]
    pub fn rate_only(self) -> Self {
        Self {
            concurrency: usize::MAX,
            ..self
        }
    }
}

/// Counts creations against a plan. Without a plan, nothing is refused.
#[derive(Default)]
pub(crate) struct Limiter {
    state: Mutex<Option<Window>>,
}

struct Window {
    plan: Plan,
    started_at: Instant,
    used: u32,
}

impl Limiter {
    pub(crate) fn set_plan(&self, plan: Plan) {
        *self.state.lock().unwrap() = Some(Window {
            plan,
            started_at: Instant::now(),
            used: 0,
        });
    }

    /// Admits a creation that uses `cost` of the quota while `running` sandboxes run, or says in how many seconds to
    /// come back.
    pub(crate) fn admit(&self, cost: u32, running: usize) -> Result<(), u64> {
        let mut state = self.state.lock().unwrap();
        let Some(window) = state.as_mut() else {
            return Ok(());
        };
        if running >= window.plan.concurrency {
            return Err(1);
        }
        if window.used == 0 || window.started_at.elapsed() >= window.plan.window {
            window.started_at = Instant::now();
            window.used = 0;
        }
        if window.used + cost > window.plan.quota {
            let rest = window.plan.window.saturating_sub(window.started_at.elapsed());
            return Err(rest.as_secs() + 1);
        }
        window.used += cost;
        Ok(())
    }
}
