//! Stops the workload, for a pause or while its files are read.
//!
//! The agent itself runs on. So a paused sandbox still ends with its owner or its lifetime, and
//! refuses calls instead of leaving them to hang.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use super::process::Processes;
use sandkit_linux::Stopped;
use sandkit_protocol::wire::{Failure, FailureKind};

/// A process can arrange for a signal to wake it.
const STOP_AGAIN_AFTER: Duration = Duration::from_millis(500);
const RELEASE_AGAIN_AFTER: Duration = Duration::from_millis(5);

pub(super) struct Halt {
    processes: Rc<Processes>,
    stopped: RefCell<Stopped>,
    paused: Cell<bool>,
    holds: Cell<usize>,
    changed: Notify,
}

/// Keeps the workload stopped, and new calls waiting, until it is dropped.
pub(super) struct Hold<'a>(&'a Halt);

impl Halt {
    pub(super) fn start(processes: Rc<Processes>, by_tracing: bool) -> Rc<Self> {
        let (stopped, (paused, holds)) = (Stopped::new(by_tracing).into(), Default::default());
        let halt = Rc::new(Self {
            processes,
            stopped,
            paused,
            holds,
            changed: Notify::new(),
        });
        let warden = Rc::clone(&halt);
        tokio::task::spawn_local(async move {
            loop {
                let Some(delay) = warden.look_again_after() else {
                    warden.changed.notified().await;
                    continue;
                };
                // A hold that came meanwhile may be waiting for commands to start.
                if timeout(delay, warden.changed.notified()).await.is_err() && warden.look_again_after().is_some() {
                    warden.settle();
                }
            }
        });
        halt
    }

    pub(super) async fn pause(&self) {
        let _hold = self.hold().await;
        self.paused.set(true);
    }

    pub(super) fn resume(&self) {
        self.paused.set(false);
        self.settle();
        self.changed.notify_waiters();
    }

    pub(super) async fn hold(&self) -> Hold<'_> {
        self.holds.update(|holds| holds + 1);
        let hold = Hold(self);
        self.processes.all_started().await;
        self.settle();
        hold
    }

    pub(super) fn refuse_if_paused(&self) -> Result<(), Failure> {
        if self.paused.get() {
            Err(Failure::new(FailureKind::Paused, "the sandbox is paused"))
        } else {
            Ok(())
        }
    }

    pub(super) async fn released(&self) {
        while self.holds.get() > 0 {
            self.changed.notified().await;
        }
    }

    fn look_again_after(&self) -> Option<Duration> {
        let is_releasing = self.holds.get() == 0 && !self.stopped.borrow().is_empty();
        if self.paused.get() {
            Some(STOP_AGAIN_AFTER)
        } else {
            is_releasing.then_some(RELEASE_AGAIN_AFTER)
        }
    }

    fn settle(&self) {
        let mut stopped = self.stopped.borrow_mut();
        if self.paused.get() || self.holds.get() > 0 {
            stopped.stop_below(self.processes.adopters())
        } else {
            stopped.release()
        }
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.holds.update(|holds| holds - 1);
        if !self.0.paused.get() && self.0.holds.get() == 0 {
            self.0.settle();
        }
        self.0.changed.notify_waiters();
    }
}
