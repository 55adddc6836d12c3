//! One sandbox's files and running commands, from its start to its end.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use sandkit_core::{EndCause, Error, ErrorKind, Result, SandboxId, SandboxInfo};

use crate::clock::Alarm;
use crate::lock;
use crate::run::{Run, Stop};
use crate::tree::Tree;

/// Each has a thread, as long as it or one of its background jobs runs.
const MAX_COMMANDS: usize = 256;

static LIVING: Mutex<BTreeMap<SandboxId, Arc<Machine>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Machine(Mutex<Result<Alive, EndCause>>);

struct Alive {
    info: SandboxInfo,
    tree: Tree,
    runs: Vec<Weak<Run>>,
    expiry: Option<Alarm>,
}

impl Machine {
    pub(crate) fn start(info: SandboxInfo, tree: Tree, lifetime: Duration) -> Result<Arc<Self>> {
        let id = info.id.clone();
        let machine = Arc::new(Self(Mutex::new(Ok(Alive {
            info,
            tree,
            runs: Vec::new(),
            expiry: None,
        }))));
        lock(&LIVING).insert(id, Arc::clone(&machine));
        let armed = machine
            .alarm(lifetime)
            .and_then(|alarm| machine.with(|alive| alive.expiry = Some(alarm)));
        armed.inspect_err(|_| machine.end(EndCause::TornDown))?;
        Ok(machine)
    }

    pub(crate) fn all() -> Vec<SandboxInfo> {
        let living: Vec<_> = lock(&LIVING).values().cloned().collect();
        living.iter().filter_map(|machine| machine.info().ok()).collect()
    }

    fn with<T>(&self, work: impl FnOnce(&mut Alive) -> T) -> Result<T> {
        lock(&self.0).as_mut().map(work).map_err(|cause| gone(*cause))
    }

    pub(crate) fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> Result<T> {
        self.with(|alive| work(&mut alive.tree))
    }

    pub(crate) fn info(&self) -> Result<SandboxInfo> {
        self.with(|alive| alive.info.clone())
    }

    fn alarm(self: &Arc<Self>, after: Duration) -> Result<Alarm> {
        let (machine, deadline) = (Arc::clone(self), Instant::now() + after);
        Alarm::set(async move {
            tokio::time::sleep_until(deadline.into()).await;
            machine.end(EndCause::Expired);
        })
    }

    pub(crate) fn extend(self: &Arc<Self>, remaining: Duration) -> Result<SystemTime> {
        let (wanted, alarm) = (SystemTime::now() + remaining, self.alarm(remaining)?);
        self.with(|alive| {
            if wanted > alive.info.expires_at {
                (alive.info.expires_at, alive.expiry) = (wanted, Some(alarm));
            }
            alive.info.expires_at
        })
    }

    /// Ties `run` to this sandbox's end, unless too many are running.
    pub(crate) fn admit(&self, run: &Arc<Run>) -> Result<bool> {
        self.with(|alive| {
            alive.runs.retain(|run| run.strong_count() > 0);
            let has_room = alive.runs.len() < MAX_COMMANDS;
            alive.runs.extend(has_room.then(|| Arc::downgrade(run)));
            has_room
        })
    }

    /// Stops every command and frees the files. Only the first cause counts.
    pub(crate) fn end(&self, cause: EndCause) {
        let mut state = lock(&self.0);
        let cause = *state.as_ref().err().unwrap_or(&cause);
        let Ok(alive) = std::mem::replace(&mut *state, Err(cause)) else {
            return;
        };
        // Before the lock is freed, so that no command sees its files vanish and reports that as its own failure.
        for run in alive.runs.iter().filter_map(Weak::upgrade) {
            // In this order, or it might report the stop as a signal.
            run.finish(Err(gone(cause)));
            run.stop(Stop::Abandoned);
        }
        drop(state);
        lock(&LIVING).remove(&alive.info.id);
    }
}

fn gone(cause: EndCause) -> Error {
    let why = match cause {
        EndCause::Expired => "its lifetime ran out",
        EndCause::OwnerGone => "its last handle was dropped",
        _ => "it was torn down",
    };
    Error::new(ErrorKind::Gone, format!("the sandbox has ended: {why}")).with_end_cause(cause)
}
