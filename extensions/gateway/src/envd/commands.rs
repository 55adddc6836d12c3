//! Tracks the facts about a command that envd must report, but that no backend keeps: its configuration, its tag and
//! its read offset.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use sandkit_core::{ProcessId, ProcessInfo, Result, Sandbox};
use sandkit_e2b_protocol::process::Config;
use sandkit_support::lock;
use serde::{Deserialize, Serialize};

/// Each time the list reaches a multiple of this length, the commands that the sandbox has forgotten are dropped.
const PRUNE_INTERVAL: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CommandDescriptor {
    pub(super) id: ProcessId,
    pub(super) config: Config,
    pub(super) tag: Option<String>,
    pub(super) has_terminal: bool,
    /// How many bytes of the command's output have gone to some client. The RPC `Connect` resumes the output at this
    /// offset.
    pub(super) delivered: u64,
    /// How many of those bytes had left the command's log before any client asked.
    #[serde(default)]
    pub(super) lost: u64,
}

pub(super) struct TrackedCommand {
    pub(super) descriptor: CommandDescriptor,
    pub(super) delivered: AtomicU64,
    pub(super) lost: AtomicU64,
    tracked_at: Instant,
}

impl TrackedCommand {
    /// Notes a gap in the output that ends at `offset`. The part that no client was sent is lost for good.
    pub(super) fn note_gap(&self, offset: u64) {
        let delivered = self.delivered.fetch_max(offset, Ordering::Relaxed);
        self.lost.fetch_add(offset.saturating_sub(delivered), Ordering::Relaxed);
    }
}

pub(crate) struct Commands(Mutex<Vec<Arc<TrackedCommand>>>);

impl Commands {
    pub(crate) fn new(stored: Vec<CommandDescriptor>) -> Self {
        Self(Mutex::new(stored.into_iter().map(track).collect()))
    }

    /// The commands' descriptors, without their variables, which may be secrets.
    pub(crate) fn to_store(&self) -> Vec<CommandDescriptor> {
        let stored = |tracked: &Arc<TrackedCommand>| {
            let mut descriptor = tracked.descriptor.clone();
            descriptor.config.envs.clear();
            CommandDescriptor {
                delivered: tracked.delivered.load(Ordering::Relaxed),
                lost: tracked.lost.load(Ordering::Relaxed),
                ..descriptor
            }
        };
        lock(&self.0).iter().map(stored).collect()
    }

    pub(super) async fn add(&self, sandbox: &Sandbox, descriptor: CommandDescriptor) -> Arc<TrackedCommand> {
        let tracked = track(descriptor);
        let count = {
            let mut all = lock(&self.0);
            all.push(Arc::clone(&tracked));
            all.len()
        };
        if count.is_multiple_of(PRUNE_INTERVAL) {
            // Listing prunes as a side effect. If it fails, a later listing prunes instead.
            self.list(sandbox).await.ok();
        }
        tracked
    }

    /// Notes that a client has been sent a command's exit, after `delivered` bytes of output. Only the counts are kept.
    /// A command with no entry at all is one whose output may never have been sent, as after a crash of the gateway.
    pub(super) fn mark_finished(&self, id: &ProcessId, delivered: u64) {
        if let Some(tracked) = lock(&self.0).iter_mut().find(|tracked| tracked.descriptor.id == *id) {
            *tracked = track(CommandDescriptor {
                id: id.clone(),
                config: Config::default(),
                tag: None,
                has_terminal: tracked.descriptor.has_terminal,
                delivered,
                lost: tracked.lost.load(Ordering::Relaxed),
            });
        }
    }

    /// The sandbox's commands, oldest first, each with its entry here if it has one. Drops the entries
    /// of commands that the sandbox has forgotten.
    pub(super) async fn list(&self, sandbox: &Sandbox) -> Result<Vec<(ProcessInfo, Option<Arc<TrackedCommand>>)>> {
        let asked_at = Instant::now();
        let listed = sandbox.processes().await?;
        let mut all = lock(&self.0);
        all.retain(|tracked| {
            tracked.tracked_at >= asked_at || listed.iter().any(|info| info.id == tracked.descriptor.id)
        });
        let known = |info: &ProcessInfo| all.iter().find(|tracked| tracked.descriptor.id == info.id).cloned();
        let with_entry = |info| {
            let tracked = known(&info);
            (info, tracked)
        };
        Ok(listed.into_iter().map(with_entry).collect())
    }
}

fn track(descriptor: CommandDescriptor) -> Arc<TrackedCommand> {
    Arc::new(TrackedCommand {
        delivered: descriptor.delivered.into(),
        lost: descriptor.lost.into(),
        descriptor,
        tracked_at: Instant::now(),
    })
}
