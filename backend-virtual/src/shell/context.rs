//! The context that one command's built-ins, hooks and file system share.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Poll;

use sandkit_core::SandboxId;

use super::hazards;
use crate::command::{CommandState, StopReason};
use crate::limits::MemoryBudget;
use crate::state::SandboxState;
use crate::tree::Tree;

/// The bytes that each line is charged beyond its length. `sort` and the like keep far more for a short line than its
/// bytes.
const LINE_COST: u64 = 16;

/// One command's access to its sandbox, and the account of the memory that the command holds.
pub(super) struct ShellContext {
    pub(super) sandbox_id: SandboxId,
    sandbox: Arc<SandboxState>,
    pub(super) command: Arc<CommandState>,
    pub(super) budget: MemoryBudget,
    /// Whether an endless device has been read as a file, and so truncated.
    pub(super) has_truncated_a_device: AtomicBool,
    /// Whether any text that the command could run has `exec` redirect stdout or stderr.
    pub(super) may_redirect_with_exec: AtomicBool,
    /// The bytes that went into the interpreter and have not come out. The interpreter does not count all of its own
    /// buffers.
    charged_bytes: AtomicU64,
}

impl ShellContext {
    pub(super) fn new(
        sandbox_id: SandboxId,
        sandbox: Arc<SandboxState>,
        command: Arc<CommandState>,
        budget: MemoryBudget,
    ) -> Self {
        Self {
            sandbox_id,
            sandbox,
            command,
            budget,
            has_truncated_a_device: false.into(),
            may_redirect_with_exec: false.into(),
            charged_bytes: 0.into(),
        }
    }

    /// Scans text that the command may later run as a script, for what `hazards` detects.
    pub(super) fn scan_for_hazards(&self, text: &[u8]) {
        let Ok(text) = std::str::from_utf8(text) else { return };
        self.may_redirect_with_exec
            .fetch_or(hazards::redirects_the_shell(text), Ordering::Relaxed);
        if hazards::chains_too_many_keywords(text) {
            self.command.stop(StopReason::Refused(hazards::TOO_MANY_KEYWORDS));
        }
    }

    /// Runs `work` on the sandbox's files. Fails once the command has been stopped, so that it changes no file however
    /// long it takes to notice the stop.
    pub(super) fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> io::Result<T>) -> bashkit::Result<T> {
        let result = self.sandbox.with_tree(|tree| {
            if self.command.stop_reason().is_some() {
                return Err(bashkit::Error::Cancelled);
            }
            Ok(work(tree)?)
        });
        result.unwrap_or(Err(bashkit::Error::Cancelled))
    }

    /// Charges `data` to the command's memory budget. Over the budget, this stops the command as out of memory.
    pub(super) fn charge_memory(&self, data: &[u8]) -> bashkit::Result<()> {
        let cost = memory_cost(data);
        if self.charged_bytes.fetch_add(cost, Ordering::Relaxed) + cost <= self.budget.data {
            return Ok(());
        }
        self.command.stop(StopReason::OutOfMemory);
        Err(bashkit::Error::Cancelled)
    }

    /// Credits `data` that has left the interpreter. Only the command's own thread changes the count, so a separate
    /// load and store do not race.
    pub(super) fn release_memory(&self, data: &[u8]) {
        self.charged_bytes.store(
            self.charged_bytes
                .load(Ordering::Relaxed)
                .saturating_sub(memory_cost(data)),
            Ordering::Relaxed,
        );
    }
}

fn memory_cost(data: &[u8]) -> u64 {
    data.len() as u64 + LINE_COST * memchr::memchr_iter(b'\n', data).count() as u64
}

/// Yields once, so that the command's output and background jobs, which share its task, get a turn.
pub(super) async fn yield_turn() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
