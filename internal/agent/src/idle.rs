//! Exits when the sandbox has been idle for long enough. A persistent sandbox is then stopped.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use sandkit_protocol::config::EXIT_IDLE;
use sandkit_protocol::wire::Request;

use crate::freeze::FreezeControl;
use crate::process::Processes;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// A sandbox is idle while it is not paused, serves no call, and runs no command.
pub(crate) struct IdleWatch {
    timeout: Cell<Option<Duration>>,
    is_watching: Cell<bool>,
    calls_in_flight: Cell<usize>,
    last_active: Cell<Instant>,
}

/// Keeps the sandbox from being idle.
pub(crate) struct Activity<'a>(&'a IdleWatch);

impl IdleWatch {
    pub(crate) fn new() -> Rc<Self> {
        Rc::new(Self {
            timeout: Cell::default(),
            is_watching: Cell::default(),
            calls_in_flight: Cell::default(),
            last_active: Instant::now().into(),
        })
    }

    /// Counts from now. A clone calls this again, with its own timeout.
    pub(crate) fn set_timeout(
        self: &Rc<Self>,
        timeout: Option<Duration>,
        processes: &Rc<Processes>,
        freeze: &Rc<FreezeControl>,
    ) {
        self.timeout.set(timeout);
        self.last_active.set(Instant::now());
        if timeout.is_some() && !self.is_watching.replace(true) {
            tokio::task::spawn_local(Rc::clone(self).watch(Rc::clone(processes), Rc::clone(freeze)));
        }
    }

    /// `None` for what keepers and routers ask by themselves.
    pub(crate) fn begin(&self, request: &Request) -> Option<Activity<'_>> {
        if matches!(
            request,
            Request::Tunnel | Request::Listen(_) | Request::Accept(_) | Request::FreeMemory(_)
        ) {
            return None;
        }
        self.calls_in_flight.update(|count| count + 1);
        Some(Activity(self))
    }

    async fn watch(self: Rc<Self>, processes: Rc<Processes>, freeze: Rc<FreezeControl>) {
        while let Some(timeout) = self.timeout.get() {
            if self.calls_in_flight.get() > 0 || processes.has_running_command() || freeze.is_paused() {
                self.last_active.set(Instant::now());
            } else if self.last_active.get().elapsed() >= timeout + CHECK_INTERVAL {
                std::process::exit(EXIT_IDLE);
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
        self.is_watching.set(false);
    }
}

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.0.calls_in_flight.update(|count| count - 1);
        self.0.last_active.set(Instant::now());
    }
}
