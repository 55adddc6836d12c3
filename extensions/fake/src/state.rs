//! The state of one sandbox, and its progress through time.
//!
//! No task runs in the background. Whoever locks the state first carries out everything that has become due, in the
//! order of its time. So the result does not depend on scheduling, and follows Tokio's clock when a test pauses it.

use std::sync::{Mutex, MutexGuard};

use sandkit_core::{EndCause, Error, ErrorKind, ImageConfig, Result, SandboxId, SandboxInfo, Spec};
use sandkit_memfs::files::SharedTree;
use sandkit_memfs::tree::Tree;
use sandkit_support::lock;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::image::Image;
use crate::process_table::ProcessTable;

const STOPPED_MESSAGE: &str = "the sandbox is stopped";

/// The state that a sandbox's handles, its commands' readers and the test's views share.
pub(crate) struct SharedState {
    pub(crate) id: SandboxId,
    pub(crate) spec: Spec,
    state: Mutex<State>,
    changed: Notify,
}

impl SharedState {
    pub(crate) fn new(spec: Spec, state: State) -> Self {
        Self {
            id: state.info.id.clone(),
            spec,
            state: Mutex::new(state),
            changed: Notify::new(),
        }
    }

    /// The state as of now, to read. A change must go through [`update`](Self::update), which wakes the waiters.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        state.advance_to(Instant::now());
        state
    }

    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_waiters();
        result
    }

    /// Like [`update`](Self::update), for a call that needs the sandbox to be neither paused nor stopped.
    pub(crate) fn when_running<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.when_started(|state| {
            if state.info.paused {
                return Err(Error::new(ErrorKind::Paused, "the sandbox is paused").with_fix("resume it"));
            }
            call(state)
        })
    }

    /// Like [`update`](Self::update), for a call that a paused sandbox serves too.
    pub(crate) fn when_started<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.when_alive(|state| {
            if state.info.stopped {
                return Err(Error::new(ErrorKind::Stopped, STOPPED_MESSAGE).with_fix("start it again"));
            }
            state.last_active_at = Instant::now();
            call(state)
        })
    }

    /// Like [`update`](Self::update), for a call that a stopped sandbox serves too.
    pub(crate) fn when_alive<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.update(|state| {
            state.require_alive()?;
            call(state)
        })
    }

    /// Waits until `check` has a result, or the sandbox has ended.
    pub(crate) async fn wait_for<T>(&self, check: impl Fn(&State) -> Option<Result<T>>) -> Result<T> {
        loop {
            let changed = self.changed.notified();
            let (next_due_at, _) = {
                let state = self.lock();
                if let Some(result) = check(&state) {
                    return result;
                }
                state.require_alive()?;
                state.next_due()
            };
            timeout_at(next_due_at, changed).await.ok();
        }
    }
}

impl SharedTree for SharedState {
    fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> Result<T> {
        self.when_running(|state| Ok(work(&mut state.tree)))
    }
}

pub(crate) struct State {
    pub(crate) info: SandboxInfo,
    /// The files. They stay after the end, for the test to read.
    pub(crate) tree: Tree,
    /// The image's files, which `diff` compares with.
    pub(crate) image_tree: Tree,
    pub(crate) image_config: ImageConfig,
    pub(crate) processes: ProcessTable,
    pub(crate) expires_at: Instant,
    pub(crate) end_cause: Option<EndCause>,
    /// Set while the sandbox is paused or stopped.
    pub(crate) frozen_at: Option<Instant>,
    last_active_at: Instant,
}

/// Something that happens by itself when its time comes.
enum Due {
    Expiry,
    IdleStop,
    Process(usize),
}

impl State {
    /// A sandbox that starts now, with its image's files.
    pub(crate) fn new(info: SandboxInfo, image: Image, spec: &Spec) -> Self {
        let now = Instant::now();
        Self {
            info,
            tree: image.tree.clone(),
            image_tree: image.tree,
            image_config: image.config,
            processes: ProcessTable::default(),
            expires_at: now + spec.get_lifetime(),
            end_cause: None,
            frozen_at: None,
            last_active_at: now,
        }
    }

    fn require_alive(&self) -> Result<()> {
        match self.end_cause {
            Some(cause) => Err(gone_error(cause)),
            None => Ok(()),
        }
    }

    fn next_due(&self) -> (Instant, Due) {
        let process = self.processes.next_due(self.frozen_at.is_some());
        let is_idle = !self.info.stopped && self.processes.running().next().is_none();
        let next = match (process, self.info.stop_when_idle) {
            (Some((time, index)), _) => Some((time, Due::Process(index))),
            (None, Some(timeout)) if is_idle => Some((self.last_active_at + timeout, Due::IdleStop)),
            (None, _) => None,
        };
        next.filter(|(time, _)| *time < self.expires_at)
            .unwrap_or((self.expires_at, Due::Expiry))
    }

    fn advance_to(&mut self, now: Instant) {
        while self.end_cause.is_none() {
            let (time, due) = self.next_due();
            if time > now {
                return;
            }
            match due {
                Due::Expiry => self.end(EndCause::Expired),
                Due::IdleStop => self.stop_and_lose_memory(),
                Due::Process(index) => {
                    self.last_active_at = self.last_active_at.max(time);
                    let end_cause = self
                        .processes
                        .update(index, |process| process.step(time, &mut self.tree));
                    self.end_cause = end_cause;
                }
            }
        }
    }

    /// Ends the sandbox. A sandbox that has already ended keeps its first cause.
    pub(crate) fn end(&mut self, cause: EndCause) {
        self.end_cause.get_or_insert(cause);
    }

    pub(crate) fn pause(&mut self) {
        self.info.paused = true;
        self.frozen_at.get_or_insert_with(Instant::now);
    }

    /// Undoes a pause or a stop.
    pub(crate) fn resume(&mut self) {
        self.info.paused = false;
        self.info.stopped = false;
        self.last_active_at = Instant::now();
        if let Some(frozen_at) = self.frozen_at.take() {
            let frozen_for = frozen_at.elapsed();
            self.processes
                .update_running(|process| process.postpone_steps(frozen_for));
        }
    }

    pub(crate) fn stop_and_keep_memory(&mut self) {
        self.info.paused = false;
        self.info.stopped = true;
        self.frozen_at.get_or_insert_with(Instant::now);
    }

    pub(crate) fn stop_and_lose_memory(&mut self) {
        self.stop_and_keep_memory();
        self.processes
            .update_running(|process| process.fail(ErrorKind::Stopped, STOPPED_MESSAGE.into()));
        self.processes.forget_all();
    }
}

pub(crate) fn gone_error(cause: EndCause) -> Error {
    Error::new(ErrorKind::Gone, format!("the sandbox has ended ({cause:?})")).with_end_cause(cause)
}
