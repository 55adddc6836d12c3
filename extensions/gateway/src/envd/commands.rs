//! What envd knows of a command and the contract does not.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use sandkit_core::{ProcessId, ProcessInfo, Result, Sandbox};
use sandkit_e2b_protocol::process::Config;
use serde::{Deserialize, Serialize};

use crate::lock;

/// Past this many, those that have ended unseen are looked for.
const SWEEP_EVERY: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Started {
    pub(super) id: ProcessId,
    pub(super) config: Config,
    pub(super) tag: Option<String>,
    pub(super) has_terminal: bool,
    /// How much of its output has gone to some client. `Connect` goes on from there.
    pub(super) delivered: u64,
}

pub(super) struct Tracked {
    pub(super) started: Started,
    pub(super) delivered: AtomicU64,
    noted_at: Instant,
}

pub(crate) struct Commands(Mutex<Vec<Arc<Tracked>>>);

impl Commands {
    pub(crate) fn new(stored: Vec<Started>) -> Self {
        Self(Mutex::new(stored.into_iter().map(track).collect()))
    }

    /// Without their variables, which may be secrets.
    pub(crate) fn to_store(&self) -> Vec<Started> {
        let stored = |tracked: &Arc<Tracked>| {
            let mut started = tracked.started.clone();
            started.config.envs.clear();
            Started {
                delivered: tracked.delivered.load(Ordering::Relaxed),
                ..started
            }
        };
        lock(&self.0).iter().map(stored).collect()
    }

    pub(super) async fn add(&self, sandbox: &Sandbox, started: Started) -> Arc<Tracked> {
        let tracked = track(started);
        let count = {
            let mut all = lock(&self.0);
            all.push(Arc::clone(&tracked));
            all.len()
        };
        if count.is_multiple_of(SWEEP_EVERY) {
            self.list(sandbox).await.ok();
        }
        tracked
    }

    pub(super) fn remove(&self, id: &ProcessId) {
        lock(&self.0).retain(|tracked| tracked.started.id != *id);
    }

    /// The sandbox's commands, oldest first, each with what is known of it.
    pub(super) async fn list(&self, sandbox: &Sandbox) -> Result<Vec<(ProcessInfo, Option<Arc<Tracked>>)>> {
        let asked_at = Instant::now();
        let listed = sandbox.processes().await?;
        let mut all = lock(&self.0);
        all.retain(|tracked| tracked.noted_at >= asked_at || listed.iter().any(|info| info.id == tracked.started.id));
        let known = |info: &ProcessInfo| all.iter().find(|tracked| tracked.started.id == info.id).cloned();
        Ok(listed
            .into_iter()
            .map(|info| (known(&info), info))
            .map(|(tracked, info)| (info, tracked))
            .collect())
    }
}

fn track(started: Started) -> Arc<Tracked> {
    Arc::new(Tracked {
        delivered: started.delivered.into(),
        started,
        noted_at: Instant::now(),
    })
}
