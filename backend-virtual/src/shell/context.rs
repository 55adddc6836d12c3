//! The context that one command's built-ins, hooks and file system share.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;

use bashkit::BuiltinContext;
use memchr::memmem;
use sandkit_core::{Event, SandboxId};

use super::hazards;
use super::script_reads::ScriptReads;
use crate::command::{CommandState, StopReason};
use crate::limits::MemoryBudget;
use crate::state::SandboxState;
use crate::tree::Tree;

/// The bytes that each line is charged beyond its length. `sort` and the like keep far more for a short line than its
/// bytes.
const LINE_COST: u64 = 16;
pub(super) const REFUSAL_EXIT_CODE: i32 = 2;
pub(super) const DEFAULT_UMASK: u32 = 0o022;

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
    /// Whether any script so far has `export -f`, so that a new shell must look for functions to import.
    pub(super) may_export_functions: AtomicBool,
    /// Whether any input had the character U+FFFD. If none had, that character stands for bytes that were lost.
    has_seen_replacement_character: AtomicBool,
    /// The length of the file that the interpreter read last, which tells `wc <FILE` from a pipe.
    pub(super) last_read_length: Mutex<Option<usize>>,
    pub(super) script_reads: Mutex<ScriptReads>,
    /// The position of the thread's stack when the first interpreter was made.
    pub(super) stack_base: OnceLock<usize>,
    /// The umask of the shell that last ran one of this backend's commands.
    umask: AtomicU32,
    /// The message of the first refusal.
    refusal: OnceLock<String>,
    has_caller_seen_refusal: AtomicBool,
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
            may_export_functions: false.into(),
            has_seen_replacement_character: false.into(),
            last_read_length: Mutex::default(),
            script_reads: Mutex::default(),
            stack_base: OnceLock::new(),
            umask: DEFAULT_UMASK.into(),
            refusal: OnceLock::new(),
            has_caller_seen_refusal: false.into(),
            charged_bytes: 0.into(),
        }
    }

    /// Notes that `tool` does not support `what`, and returns the message for its stderr.
    pub(super) fn refuse(&self, tool: &str, what: &str) -> String {
        let message = format!("{tool}: the virtual backend does not support {what}\n");
        self.refusal.get_or_init(|| message.clone());
        message
    }

    /// Notes a chunk of stderr that goes to the caller.
    pub(super) fn note_stderr(&self, chunk: &[u8]) {
        if self
            .refusal
            .get()
            .is_some_and(|message| memmem::find(chunk, message.as_bytes()).is_some())
        {
            self.has_caller_seen_refusal.store(true, Ordering::Relaxed);
        }
    }

    /// The exit code to report for the script's. A script can hide a refusal with `2>/dev/null` or a pipeline, and then
    /// go on to a result that bash would not give. So a refusal always reaches stderr, and is never a success.
    pub(super) fn final_exit_code(&self, code: i32) -> i32 {
        let Some(message) = self.refusal.get() else { return code };
        if !self.has_caller_seen_refusal.swap(true, Ordering::Relaxed) {
            self.command.emit(Event::Stderr(message.clone().into()));
        }
        if code == 0 { REFUSAL_EXIT_CODE } else { code }
    }

    pub(super) fn umask(&self) -> u32 {
        self.umask.load(Ordering::Relaxed)
    }

    pub(super) fn set_umask(&self, umask: u32) {
        self.umask.store(umask, Ordering::Relaxed);
    }

    /// Takes over the umask of the shell that makes `call`. The interpreter keeps that in a hidden variable.
    pub(super) fn adopt_umask(&self, call: &BuiltinContext<'_>) {
        let umask = call
            .variables
            .get("_UMASK")
            .and_then(|octal| u32::from_str_radix(octal, 8).ok());
        self.set_umask(umask.unwrap_or(DEFAULT_UMASK));
    }

    /// Notes data that the script may put into a variable.
    pub(super) fn note_input(&self, data: &[u8]) {
        if has_replacement_character(data) {
            self.has_seen_replacement_character.store(true, Ordering::Relaxed);
        }
    }

    /// Fails if `data` has lost bytes on its way through a variable. The error names what is not supported.
    pub(super) fn require_intact(&self, data: &[u8]) -> Result<(), &'static str> {
        if self.has_seen_replacement_character.load(Ordering::Relaxed) || !has_replacement_character(data) {
            return Ok(());
        }
        Err("bytes that are not UTF-8 in a variable or `$(…)`. Pass them through a pipe or a file")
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
        self.note_input(data);
        let cost = memory_cost(data);
        if self.charged_bytes.fetch_add(cost, Ordering::Relaxed) + cost <= self.budget.data {
            return Ok(());
        }
        self.command.stop(StopReason::OutOfMemory);
        Err(bashkit::Error::Cancelled)
    }

    /// Fails if the command has been stopped. If a buffer of `length` bytes is over the budget, this stops it first.
    pub(super) fn require_room(&self, length: u64) -> bashkit::Result<()> {
        if length > self.budget.data {
            self.command.stop(StopReason::OutOfMemory);
        }
        self.command
            .stop_reason()
            .map_or(Ok(()), |_| Err(bashkit::Error::Cancelled))
    }

    /// Credits `data` that has left the interpreter.
    pub(super) fn release_memory(&self, data: &[u8]) {
        self.release_cost(memory_cost(data));
    }

    /// Only the command's own thread changes the count, so a separate load and store do not race.
    pub(super) fn release_cost(&self, cost: u64) {
        let charged = self.charged_bytes.load(Ordering::Relaxed);
        self.charged_bytes
            .store(charged.saturating_sub(cost), Ordering::Relaxed);
    }
}

fn has_replacement_character(data: &[u8]) -> bool {
    !data.is_ascii() && memmem::find(data, "\u{fffd}".as_bytes()).is_some()
}

pub(super) fn memory_cost(data: &[u8]) -> u64 {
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
