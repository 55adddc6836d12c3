//! Freezes the workload, for a pause or while a snapshot is made.
//!
//! The agent itself keeps running. So a paused sandbox still ends with its owner or its lifetime, and
//! refuses calls instead of leaving them to hang.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use sandkit_linux::{FreezeMethod, Freezer};
use sandkit_protocol::wire::{Failure, FailureKind};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::process::Processes;

/// A pause is enforced again this often, since a process can arrange for a SIGCONT to wake it.
const REFREEZE_INTERVAL: Duration = Duration::from_millis(500);
/// A thaw is repeated this often while any traced thread is still in the kernel.
const RETHAW_INTERVAL: Duration = Duration::from_millis(5);

/// Keeps the workload frozen while the sandbox is paused or any [`FreezeGuard`] exists.
pub(crate) struct FreezeControl {
    processes: Rc<Processes>,
    freezer: RefCell<Freezer>,
    is_paused: Cell<bool>,
    guard_count: Cell<usize>,
    changed: Notify,
}

/// Keeps the workload frozen, and new calls on it waiting, until it is dropped.
pub(crate) struct FreezeGuard<'a>(&'a FreezeControl);

impl FreezeControl {
    pub(crate) fn start(processes: Rc<Processes>, method: FreezeMethod) -> Rc<Self> {
        let control = Rc::new(Self {
            processes,
            freezer: RefCell::new(Freezer::new(method)),
            is_paused: Cell::new(false),
            guard_count: Cell::new(0),
            changed: Notify::new(),
        });
        tokio::task::spawn_local(Rc::clone(&control).keep_enforcing());
        control
    }

    pub(crate) async fn pause(&self) {
        let _frozen = self.freeze().await;
        self.is_paused.set(true);
    }

    pub(crate) fn resume(&self) {
        self.is_paused.set(false);
        self.enforce();
        self.changed.notify_waiters();
    }

    /// Freezes the workload, after waiting for the commands that are starting.
    pub(crate) async fn freeze(&self) -> FreezeGuard<'_> {
        self.guard_count.update(|count| count + 1);
        let guard = FreezeGuard(self);
        self.processes.held_time.start();
        self.processes.all_started().await;
        self.enforce();
        guard
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused.get()
    }

    pub(crate) fn refuse_if_paused(&self) -> Result<(), Failure> {
        if self.is_paused.get() {
            Err(Failure::new(FailureKind::Paused, "the sandbox is paused"))
        } else {
            Ok(())
        }
    }

    /// Waits until no [`FreezeGuard`] is left.
    pub(crate) async fn wait_for_snapshots(&self) {
        while self.guard_count.get() > 0 {
            self.changed.notified().await;
        }
    }

    /// Repeats [`enforce`](Self::enforce) during a pause, and until a thaw is complete.
    async fn keep_enforcing(self: Rc<Self>) {
        loop {
            let Some(interval) = self.enforcement_interval() else {
                self.changed.notified().await;
                continue;
            };
            let timed_out = timeout(interval, self.changed.notified()).await.is_err();
            // Checked again, because a guard made meanwhile may still be waiting for commands to start.
            if timed_out && self.enforcement_interval().is_some() {
                self.enforce();
            }
        }
    }

    fn enforcement_interval(&self) -> Option<Duration> {
        if self.is_paused.get() {
            Some(REFREEZE_INTERVAL)
        } else if self.guard_count.get() == 0 && !self.freezer.borrow().is_thawed() {
            Some(RETHAW_INTERVAL)
        } else {
            None
        }
    }

    fn should_be_frozen(&self) -> bool {
        self.is_paused.get() || self.guard_count.get() > 0
    }

    /// Freezes or thaws the workload to match the present state.
    fn enforce(&self) {
        let mut freezer = self.freezer.borrow_mut();
        if self.should_be_frozen() {
            freezer.freeze_below(&self.processes.workload_roots());
        } else {
            freezer.thaw();
        }
    }
}

impl FreezeGuard<'_> {
    /// Kills the workload before it can run again, and waits for its end. New calls still wait for this guard.
    pub(crate) async fn kill_workload(&self) {
        let control = self.0;
        control.processes.kill_all();
        // A traced thread is not reaped until its tracer lets go.
        loop {
            control.freezer.borrow_mut().thaw();
            if timeout(RETHAW_INTERVAL, control.processes.all_ended()).await.is_ok() {
                return;
            }
        }
    }
}

impl Drop for FreezeGuard<'_> {
    fn drop(&mut self) {
        let control = self.0;
        control.guard_count.update(|count| count - 1);
        if control.guard_count.get() == 0 {
            control.processes.held_time.stop();
        }
        if !control.should_be_frozen() {
            control.enforce();
        }
        control.changed.notify_waiters();
    }
}
