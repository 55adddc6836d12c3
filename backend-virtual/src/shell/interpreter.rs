//! Configures the interpreter for one command, runs the command, and turns the result into an outcome.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bashkit::{
    Bash, BashBuilder, ExecOptions, ExecutionBudgetExceeded, ExecutionLimits, LimitExceeded, MemoryLimits,
    SessionLimits,
};
use bytes::Bytes;
use futures_util::FutureExt;
use sandkit_core::{ByteSize, Event, GuestPath, Outcome, Result, Signal};
use tokio::sync::watch;

use super::context::{ShellContext, yield_turn};
use super::file_system::TreeFileSystem;
use super::script::Script;
use super::{HOST_NAME, builtins, guard, names, tools};
use crate::command::StopReason;
use crate::limits::MemoryBudget;

/// Longer than any sandbox lives. It turns the interpreter's own timeouts off, since the timer thread keeps the real
/// one.
pub(super) const NEVER: Duration = Duration::from_secs(400 * 24 * 3600);
/// An empty loop in `awk` never checks whether it should stop, so only this limit ends such a loop.
const MAX_LOOP_ITERATIONS: usize = 100_000_000;
/// About 30,000 commands. A parsed script takes far more memory than its text.
pub(super) const MAX_PARSER_STEPS: usize = 100_000;
pub(super) const MAX_SYNTAX_DEPTH: usize = 100;
/// Enough bytes for the longest command line that the core allows, after quoting.
pub(super) const MAX_SCRIPT_BYTES: usize = 5 << 20;
/// After a command exits, its output counts as drained once this many turns of its task have passed without any.
const TURNS_TO_DRAIN: u32 = 64;

/// The commands that a real shell has only as built-ins, and that therefore get no file in `/usr/bin`.
const SHELL_ONLY: &str = ". : alias bg bind break builtin caller cd command compgen complete compopt continue declare \
    dirs disown enable eval exec exit export fc fg getopts hash help history jobs let local logout mapfile popd pushd \
    read readarray readonly return set shift shopt source suspend times trap type typeset umask unalias unset wait";

/// An interpreter for a tool to run commands in. `bundled` names the one tool
/// that is to be the interpreter's own.
pub(super) fn nested_interpreter(
    files: TreeFileSystem,
    cwd: &str,
    env: &HashMap<String, String>,
    bundled: Option<&str>,
) -> Bash {
    let command = Arc::clone(&files.shell.command);
    let mut builder = builder(files, bundled).cwd(cwd);
    for (name, value) in env {
        builder = builder.env(name, value);
    }
    let mut bash = builder.build();
    become_root(&mut bash);
    command.set_on_stop(&bash.cancellation_token());
    bash
}

/// A builder for an interpreter with this backend's commands, and no limits but those on memory and depth.
fn builder(files: TreeFileSystem, bundled: Option<&str>) -> BashBuilder {
    let shell = Arc::clone(&files.shell);
    let to_usize = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let MemoryBudget {
        data, variables, words, ..
    } = shell.budget;
    let limits = ExecutionLimits {
        max_work_units: u64::MAX,
        max_commands: usize::MAX,
        max_loop_iterations: MAX_LOOP_ITERATIONS,
        max_total_loop_iterations: usize::MAX,
        max_ast_depth: MAX_SYNTAX_DEPTH,
        max_parser_operations: MAX_PARSER_STEPS,
        max_stdout_bytes: usize::MAX,
        max_stderr_bytes: usize::MAX,
        timeout: NEVER,
        parser_timeout: NEVER,
        // The interpreter counts a loop's whole input again for each command in the loop, so this limit would stop
        // sound scripts.
        max_aggregate_input_bytes: u64::MAX,
        max_live_intermediate_bytes: data,
        max_input_bytes: MAX_SCRIPT_BYTES,
        max_word_split_bytes: to_usize(variables),
        max_word_split_fields: to_usize(words),
        ..ExecutionLimits::default()
    };
    let memory = MemoryLimits {
        max_total_variable_bytes: to_usize(variables),
        max_function_body_bytes: to_usize(variables),
        max_variable_count: to_usize(words),
        // The interpreter silently drops whatever exceeds these two limits. The limits on bytes apply instead.
        max_array_entries: usize::MAX,
        max_function_count: usize::MAX,
    };
    let builder = Bash::builder()
        .rootfs(false)
        .username("root")
        .hostname(HOST_NAME)
        .builtin_filter(|name| SHELL_ONLY.split(' ').chain(tools::names()).any(|known| known == name))
        .fs(Arc::new(files))
        .limits(limits)
        .memory_limits(memory)
        .session_limits(SessionLimits::unlimited())
        .before_tool(guard::before_each_command(&shell));
    tools::add_all(builtins::add_all(builder, &shell), &shell, bundled)
}

/// Everything that a command's thread needs to run the command.
pub(super) struct Invocation {
    pub(super) shell: Arc<ShellContext>,
    pub(super) script: Script,
    pub(super) stdin: Option<Bytes>,
    pub(super) cwd: GuestPath,
    pub(super) env: BTreeMap<String, String>,
}

impl Invocation {
    /// Runs the script until it and its background jobs have ended, or it is stopped.
    ///
    /// If background jobs outlast the script, the caller gets the outcome earlier, through `CommandState::finish`.
    pub(super) async fn execute(self) -> Result<Outcome> {
        let Self {
            shell,
            script,
            stdin,
            cwd,
            env,
        } = self;
        let command = &shell.command;
        for text in script.parameters.iter().chain([&script.command]) {
            shell.scan_for_hazards(text.as_bytes());
            shell.note_input(text.as_bytes());
        }
        shell.note_input(stdin.as_deref().unwrap_or_default());
        let wrapped_script = builtins::wrap_command(&script.command);
        let (exit_code_sender, exit_code) = watch::channel(None);
        let mut builder = builtins::add_wrapper(builder(TreeFileSystem::new(&shell), None), command, exit_code_sender);
        for (name, value) in env {
            shell.note_input(value.as_bytes());
            builder = builder.env(name, value);
        }
        let cwd = bashkit::normalize_path(names::to_text(cwd.as_bytes()).as_ref());
        let mut bash = builder.cwd(cwd).build();
        become_root(&mut bash);

        let quiet_turns = AtomicU32::new(0);
        let forward_as = |event: fn(Bytes) -> Event| {
            let shell = &shell;
            let quiet_turns = &quiet_turns;
            move |chunk: Vec<u8>| {
                quiet_turns.store(0, Ordering::Relaxed);
                shell.release_memory(&chunk);
                // Emitted here and not in the returned future, which a stopped interpreter never polls.
                let event = event(chunk.into());
                if let Event::Stderr(chunk) = &event {
                    shell.note_stderr(chunk);
                }
                command.emit(event);
                command.wait_for_reader().map(Ok)
            }
        };
        let mut options = ExecOptions::new().arg0(script.name).positional(script.parameters);
        if let Some(stdin) = stdin {
            options = options.stdin(Vec::from(stdin));
        }
        let execution = bash
            .execute(&wrapped_script)
            .options(options)
            .stdout_fn(forward_as(Event::Stdout))
            .stderr_fn(forward_as(Event::Stderr));

        let result = tokio::select! {
            biased;
            never = report_exit_early(&shell, exit_code.clone(), &quiet_turns) => match never {},
            result = execution.into_future() => result.map(|result| result.exit_code),
            // After a stop, one more turn lets the interpreter flush its last output.
            () = command.until_stopped().then(|()| yield_turn()) => Err(bashkit::Error::Cancelled),
        };
        // The script's own exit code takes precedence over that of the wrapper around it.
        let result = result.map(|wrapper_code| shell.final_exit_code(exit_code.borrow().unwrap_or(wrapper_code)));
        let stop_reason = command.stop_reason();
        log_limit(&shell, &result, stop_reason);
        let (outcome, message) = to_outcome(result, stop_reason, shell.budget);
        if let Some(message) = message {
            command.emit(Event::Stderr(format!("sandkit: {message}\n").into()));
        }
        Ok(outcome)
    }
}

/// Reports the outcome as soon as the script has exited and its output is drained, and then never returns.
///
/// The interpreter goes on until the script's background jobs end, and the caller must not wait for those.
/// `quiet_turns` counts the turns of this task since the last output, which resets it.
async fn report_exit_early(
    shell: &ShellContext,
    mut exit_code: watch::Receiver<Option<i32>>,
    quiet_turns: &AtomicU32,
) -> Infallible {
    let command = &shell.command;
    if let Ok(Some(code)) = exit_code.wait_for(Option::is_some).await.map(|code| *code) {
        command.stop_waiting_for_reader();
        quiet_turns.store(0, Ordering::Relaxed);
        while quiet_turns.fetch_add(1, Ordering::Relaxed) < TURNS_TO_DRAIN {
            yield_turn().await;
        }
        if command.stop_reason().is_none() {
            command.finish(Ok(Outcome::Exited(shell.final_exit_code(code))));
        }
    }
    std::future::pending().await
}

/// Logs which limit ended the command, if one did. The interpreter's messages can quote the script, so none is logged.
fn log_limit(shell: &ShellContext, result: &bashkit::Result<i32>, stop_reason: Option<StopReason>) {
    let limit = match (stop_reason, result) {
        (Some(StopReason::TimedOut), _) => "the timeout",
        (Some(StopReason::OutOfMemory), _) => "the memory for data",
        (Some(StopReason::TooManyArguments), _) => "the number of arguments",
        (Some(StopReason::Refused(reason)), _) => reason,
        (None, Err(bashkit::Error::ResourceLimit(LimitExceeded::Memory(_)))) => "the memory for variables",
        (None, Err(bashkit::Error::ResourceLimit(_))) => "a limit of the interpreter",
        _ => return,
    };
    tracing::debug!(sandbox = %shell.sandbox_id, process = %shell.command.id, limit, "a limit stopped the command");
}

/// Sets `$UID` and `$EUID` to 0. The tree checks no permissions, so every command in effect runs as root.
fn become_root(bash: &mut Bash) {
    let mut state = bash.shell_state();
    state
        .variables
        .extend(["UID", "EUID"].map(|name| (name.into(), "0".into())));
    bash.restore_shell_state(&state);
}

/// The command's outcome, and the message to add to its stderr, if any.
fn to_outcome(
    result: bashkit::Result<i32>,
    stop: Option<StopReason>,
    budget: MemoryBudget,
) -> (Outcome, Option<String>) {
    let out_of_memory = |detail: String| {
        let memory = ByteSize::bytes(budget.memory);
        (
            Outcome::OutOfMemory,
            Some(format!("the command reached the `memory` limit of {memory}: {detail}")),
        )
    };
    let too_much_data = || out_of_memory(format!("it may handle {} of data", ByteSize::bytes(budget.data)));
    match (stop, result) {
        (Some(StopReason::TimedOut), _) => (Outcome::TimedOut, None),
        (Some(StopReason::Abandoned), _) => (Outcome::Signalled(Signal::KILL), None),
        (Some(StopReason::OutOfMemory), _) => too_much_data(),
        (Some(StopReason::TooManyArguments), _) => {
            out_of_memory(format!("one command may have {} arguments", budget.words))
        }
        (Some(StopReason::Refused(reason)), _) => (Outcome::Exited(2), Some(reason.into())),
        (None, Ok(code)) => (Outcome::Exited(code & 0xff), None),
        (None, Err(bashkit::Error::ResourceLimit(limit))) => match limit {
            LimitExceeded::ExecutionBudget(ExecutionBudgetExceeded::LiveBytes { .. }) => too_much_data(),
            LimitExceeded::Memory(detail) => out_of_memory(detail),
            limit => (
                Outcome::Exited(2),
                Some(format!("the command reached a limit of the virtual backend: {limit}")),
            ),
        },
        (None, Err(cause)) => (Outcome::Exited(1), Some(cause.to_string())),
    }
}
