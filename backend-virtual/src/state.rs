//! The state of one sandbox, from its start to its end: its files, its running commands and its lifetime.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use sandkit_core::{EndCause, Error, ErrorKind, Result, SandboxId, SandboxInfo};
use sandkit_support::lock;

use crate::command::{CommandState, StopReason};
use crate::files::SharedTree;
use crate::timer::TimerTask;
use crate::tree::Tree;

/// How many commands one sandbox may run at once. A command has a thread until it and its background jobs end.
const MAX_COMMANDS: usize = 256;

/// Every sandbox of this process that has not ended.
static RUNNING_SANDBOXES: Mutex<BTreeMap<SandboxId, Arc<SandboxState>>> = Mutex::new(BTreeMap::new());

/// The state that a sandbox's handle, commands and lifetime timer share. After the end, every call fails as `Gone`.
pub(crate) struct SandboxState {
    phase: Mutex<Phase>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "there is one value for each sandbox, and it starts as `Running`"
)]
enum Phase {
    Running(Running),
    Ended(EndCause),
}

struct Running {
    info: SandboxInfo,
    tree: Tree,
    commands: Vec<Weak<CommandState>>,
    /// Ends the sandbox when its lifetime runs out.
    lifetime_timer: Option<TimerTask>,
}

impl SandboxState {
    /// Registers a new sandbox, and starts its lifetime.
    pub(crate) fn start(info: SandboxInfo, tree: Tree, lifetime: Duration) -> Result<Arc<Self>> {
        let id = info.id.clone();
        let running = Running {
            info,
            tree,
            commands: Vec::new(),
            lifetime_timer: None,
        };
        let sandbox = Arc::new(Self {
            phase: Mutex::new(Phase::Running(running)),
        });
        lock(&RUNNING_SANDBOXES).insert(id, Arc::clone(&sandbox));
        let timer_result = sandbox
            .expire_after(lifetime)
            .and_then(|timer| sandbox.with_running(|running| running.lifetime_timer = Some(timer)));
        if let Err(error) = timer_result {
            sandbox.end(EndCause::TornDown);
            return Err(error);
        }
        Ok(sandbox)
    }

    /// Describes every running sandbox of this process.
    pub(crate) fn list() -> Vec<SandboxInfo> {
        let sandboxes: Vec<_> = lock(&RUNNING_SANDBOXES).values().cloned().collect();
        sandboxes.iter().filter_map(|sandbox| sandbox.info().ok()).collect()
    }

    fn with_running<T>(&self, work: impl FnOnce(&mut Running) -> T) -> Result<T> {
        match &mut *lock(&self.phase) {
            Phase::Running(running) => Ok(work(running)),
            Phase::Ended(cause) => Err(gone_error(*cause)),
        }
    }

    /// Runs `work` on the sandbox's files, under the sandbox's lock.
    pub(crate) fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> Result<T> {
        self.with_running(|running| work(&mut running.tree))
    }

    pub(crate) fn info(&self) -> Result<SandboxInfo> {
        self.with_running(|running| running.info.clone())
    }

    fn expire_after(self: &Arc<Self>, delay: Duration) -> Result<TimerTask> {
        let sandbox = Arc::clone(self);
        let deadline = Instant::now() + delay;
        TimerTask::spawn(async move {
            tokio::time::sleep_until(deadline.into()).await;
            sandbox.end(EndCause::Expired);
        })
    }

    /// Makes the sandbox live for at least `remaining` more, and returns when it will expire.
    pub(crate) fn extend_lifetime(self: &Arc<Self>, remaining: Duration) -> Result<SystemTime> {
        let requested_expiry = SystemTime::now() + remaining;
        let timer = self.expire_after(remaining)?;
        self.with_running(|running| {
            if requested_expiry > running.info.expires_at {
                running.info.expires_at = requested_expiry;
                running.lifetime_timer = Some(timer);
            }
            running.info.expires_at
        })
    }

    /// Registers `command` to be stopped when the sandbox ends. Returns `false` if [`MAX_COMMANDS`] are running.
    pub(crate) fn try_add_command(&self, command: &Arc<CommandState>) -> Result<bool> {
        self.with_running(|running| {
            running.commands.retain(|command| command.strong_count() > 0);
            let has_room = running.commands.len() < MAX_COMMANDS;
            if has_room {
                running.commands.push(Arc::downgrade(command));
            }
            has_room
        })
    }

    /// Stops every command and frees the files. A sandbox that has already ended keeps its first cause.
    pub(crate) fn end(&self, cause: EndCause) {
        let mut phase = lock(&self.phase);
        if matches!(*phase, Phase::Ended(_)) {
            return;
        }
        let Phase::Running(running) = std::mem::replace(&mut *phase, Phase::Ended(cause)) else {
            return;
        };
        // The lock is still held, so that no command sees its files vanish and reports that as its own failure.
        for command in running.commands.iter().filter_map(Weak::upgrade) {
            // `finish` comes first, or the command's thread might report the stop as a signal.
            command.finish(Err(gone_error(cause)));
            command.stop(StopReason::Abandoned);
        }
        drop(phase);
        lock(&RUNNING_SANDBOXES).remove(&running.info.id);
        tracing::debug!(sandbox = %running.info.id, ?cause, "the sandbox ended");
    }
}

impl SharedTree for SandboxState {
    fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> T) -> Result<T> {
        SandboxState::with_tree(self, work)
    }
}

fn gone_error(cause: EndCause) -> Error {
    let reason = match cause {
        EndCause::Expired => "its lifetime ran out",
        EndCause::OwnerGone => "its last handle was dropped",
        _ => "it was torn down",
    };
    Error::new(ErrorKind::Gone, format!("the sandbox has ended: {reason}")).with_end_cause(cause)
}
