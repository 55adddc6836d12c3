//! Sets the interpreter up for one command, and tells how that ends.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bashkit::{
    Bash, BashBuilder, ExecOptions, ExecutionBudgetExceeded, ExecutionLimits, LimitExceeded, MemoryLimits,
    SessionLimits,
};
use bytes::Bytes;
use futures_util::FutureExt;
use sandkit_core::{ByteSize, Event, GuestPath, Outcome, Result, Signal};
use tokio::sync::watch;

use super::mount::Mount;
use super::script::Script;
use super::workplace::{Workplace, give_way};
use super::{HOST_NAME, guard, names, tools};
use crate::limits::Shares;
use crate::run::Stop;

/// Longer than any sandbox lives. The real timeout is kept from outside.
pub(super) const NEVER: Duration = Duration::from_secs(400 * 24 * 3600);
/// An empty loop in `awk` never looks whether it should stop, so only this ends it.
const MAX_ROUNDS_OF_A_LOOP: usize = 100_000_000;
/// About 30,000 commands. A parsed script takes far more memory than its text.
const MAX_PARSER_STEPS: usize = 100_000;
/// Holds the longest command line, quoted.
const MAX_SCRIPT: usize = 5 << 20;
/// With no output for this many turns after its end, a command has handed over all that it wrote.
const TURNS_TO_DRAIN: u32 = 64;

/// The interpreter's commands that need a network, only pretend to work, exist on no other backend, or
/// (`bc`) recurse without bound.
const LEFT_OUT: &[&str] = &[
    "assert", "bc", "chgrp", "chown", "csv", "curl", "dotenv", "free", "glob", "http", "json", "link", "log",
    "parallel", "retry", "semver", "sudo", "template", "tomlq", "ulimit", "verify", "watch", "wget",
];

/// Commands that are part of the shell, and no program of their own.
const SHELL_ONLY: &str = ". : alias bg bind break builtin caller cd command compgen complete compopt continue declare \
    dirs disown enable eval exec exit export fc fg getopts hash help history jobs let local logout mapfile popd pushd \
    read readarray readonly return set shift shopt source suspend times trap type typeset umask unalias unset wait";

/// The commands that stand in for programs.
pub(crate) fn programs() -> impl Iterator<Item = &'static str> {
    static PROGRAMS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let mut names = builder().build().builtin_names();
        names.extend(["sh".into(), "bash".into()]);
        names.retain(|name| !SHELL_ONLY.split(' ').any(|own| own == name));
        names.sort_unstable();
        names.dedup();
        names
    });
    PROGRAMS.iter().map(String::as_str)
}

fn builder() -> BashBuilder {
    Bash::builder()
        .rootfs(false)
        .username("root")
        .hostname(HOST_NAME)
        .builtin_filter(|name| !LEFT_OUT.contains(&name))
}

/// An interpreter with only its own commands, and no limits but those on memory and depth.
pub(super) fn plain(place: &Arc<Workplace>) -> BashBuilder {
    let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
    let Shares {
        data, variables, words, ..
    } = place.shares;
    let limits = ExecutionLimits {
        max_work_units: u64::MAX,
        max_commands: usize::MAX,
        max_loop_iterations: MAX_ROUNDS_OF_A_LOOP,
        max_total_loop_iterations: usize::MAX,
        max_parser_operations: MAX_PARSER_STEPS,
        max_stdout_bytes: usize::MAX,
        max_stderr_bytes: usize::MAX,
        timeout: NEVER,
        parser_timeout: NEVER,
        // It counts a loop's whole input again for each command in the loop.
        max_aggregate_input_bytes: u64::MAX,
        max_live_intermediate_bytes: data,
        max_input_bytes: MAX_SCRIPT,
        max_word_split_bytes: size(variables),
        max_word_split_fields: size(words),
        ..ExecutionLimits::default()
    };
    let memory = MemoryLimits {
        max_total_variable_bytes: size(variables),
        max_function_body_bytes: size(variables),
        max_variable_count: size(words),
        // These two drop what is over them without a word. The limits on bytes hold instead.
        max_array_entries: usize::MAX,
        max_function_count: usize::MAX,
    };
    let files = Arc::new(Mount(Arc::clone(place)));
    builder()
        .fs(files)
        .limits(limits)
        .memory_limits(memory)
        .session_limits(SessionLimits::unlimited())
}

pub(super) struct Job {
    pub(super) place: Arc<Workplace>,
    pub(super) script: Script,
    pub(super) stdin: Option<Bytes>,
    pub(super) cwd: GuestPath,
    pub(super) env: BTreeMap<String, String>,
}

impl Job {
    pub(super) async fn run(self) -> Result<Outcome> {
        let Self {
            place,
            script,
            stdin,
            cwd,
            env,
        } = self;
        let (run, (exit, mut exited)) = (&place.run, watch::channel(None));
        place.note_text(script.command.as_bytes());
        script
            .parameters
            .iter()
            .for_each(|parameter| place.note_text(parameter.as_bytes()));
        let noted = exited.clone();
        let text = tools::framed(&script.command);
        let builder = tools::add_all(plain(&place), &place, exit).before_tool(guard::before_each_command(&place));
        let builder = script.native_programs.into_iter().fold(builder, tools::add_missing);
        let builder = env
            .into_iter()
            .fold(builder, |builder, (name, value)| builder.env(name, value));
        let mut bash = builder
            .cwd(bashkit::normalize_path(names::to_text(cwd.as_bytes()).as_ref()))
            .build();
        become_root(&mut bash);

        // A chunk is passed on before the future is made, since a stopped interpreter never polls that.
        let quiet_turns = AtomicU32::new(0);
        let sink = |event: fn(Bytes) -> Event| {
            let (place, quiet_turns) = (&place, &quiet_turns);
            move |chunk: Vec<u8>| {
                quiet_turns.store(0, Ordering::Relaxed);
                place.release(&chunk);
                run.emit(event(chunk.into()));
                run.wait_for_reader().map(Ok)
            }
        };
        let options = ExecOptions::new().arg0(script.name).positional(script.parameters);
        let options = stdin
            .into_iter()
            .fold(options, |options, stdin| options.stdin(Vec::from(stdin)));
        let execution = bash
            .execute(&text)
            .options(options)
            .stdout_fn(sink(Event::Stdout))
            .stderr_fn(sink(Event::Stderr));
        // The interpreter goes on until its background jobs end, and the caller must not wait for those.
        let leave_jobs_running = async {
            if let Ok(Some(code)) = exited.wait_for(Option::is_some).await.map(|code| *code) {
                run.stop_waiting_for_reader();
                quiet_turns.store(0, Ordering::Relaxed);
                while quiet_turns.fetch_add(1, Ordering::Relaxed) < TURNS_TO_DRAIN {
                    give_way().await;
                }
                if run.stop_reason().is_none() {
                    run.finish(Ok(Outcome::Exited(code)));
                }
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            never = leave_jobs_running => never,
            result = execution.into_future() => result.map(|result| result.exit_code),
            // One more turn hands over the last output.
            () = run.until_stopped().then(|()| give_way()) => Err(bashkit::Error::Cancelled),
        };
        let result = result.map(|code| noted.borrow().unwrap_or(code));
        let (outcome, remark) = explain(result, run.stop_reason(), place.shares);
        remark
            .into_iter()
            .for_each(|remark| run.emit(Event::Stderr(format!("sandkit: {remark}\n").into())));
        Ok(outcome)
    }
}

/// No permission is checked, which is root's lot.
fn become_root(bash: &mut Bash) {
    let mut state = bash.shell_state();
    state
        .variables
        .extend(["UID", "EUID"].map(|name| (name.into(), "0".into())));
    bash.restore_shell_state(&state);
}

/// The outcome, and what to say of it on stderr.
fn explain(result: bashkit::Result<i32>, stop: Option<Stop>, shares: Shares) -> (Outcome, Option<String>) {
    let out_of_memory = |detail: String| {
        let memory = ByteSize::bytes(shares.memory);
        (
            Outcome::OutOfMemory,
            Some(format!("the command reached the `memory` limit of {memory}: {detail}")),
        )
    };
    let too_much_data = || out_of_memory(format!("it may handle {} of data", ByteSize::bytes(shares.data)));
    match (stop, result) {
        (Some(Stop::TimedOut), _) => (Outcome::TimedOut, None),
        (Some(Stop::Abandoned), _) => (Outcome::Signalled(Signal::KILL), None),
        (Some(Stop::OutOfMemory), _) => too_much_data(),
        (Some(Stop::TooManyWords), _) => out_of_memory(format!("one command may have {} arguments", shares.words)),
        (Some(Stop::Refused(reason)), _) => (Outcome::Exited(2), Some(reason.into())),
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
