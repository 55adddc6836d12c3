//! Runs each command in a new interpreter, on a new thread.
//!
//! [`start`] turns the request into shell text (`script`) and runs that text (`interpreter`). The interpreter reaches
//! the sandbox's files through `file_system`. Its commands are the `tools`, and its own built-ins but for those in
//! `builtins`. `guard` checks each simple command, and `sources` each script, for what the interpreter cannot run
//! safely or would get wrong: `constructs` finds what is refused, and `rewrite` and `outputs` mend the rest.

mod builtins;
mod charset;
mod constructs;
mod context;
mod file_system;
mod floats;
mod guard;
mod hazards;
mod interpreter;
mod names;
mod outputs;
mod regex_operand;
mod rewrite;
mod script;
mod script_reads;
mod sources;
mod syntax;
mod tools;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use sandkit_core::driver::{ExecRequest, Execution, Stdin};
use sandkit_core::{Error, ErrorKind, Event, NotStarted, Outcome, Result};
pub(crate) use script::check_shell;
pub(crate) use tools::names as programs;

use self::context::ShellContext;
use self::interpreter::Invocation;
use self::script::Script;
use crate::NO_NATIVE_PROGRAMS;
use crate::command::CommandState;
use crate::limits::MemoryBudget;
use crate::state::SandboxState;

pub(crate) const HOME: &str = "/root";
pub(crate) const HOST_NAME: &str = "sandbox";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The stack size of an interpreter's thread. The interpreter recurses, and a stack overflow would abort the whole
/// process. Only the pages that are touched take memory.
const STACK_SIZE: usize = 256 << 20;

/// Starts a command, and returns its stream of events. A command that cannot start reports that as its outcome.
pub(crate) fn start(sandbox: &Arc<SandboxState>, mut request: ExecRequest) -> Result<Execution> {
    let info = sandbox.info()?;
    let defaults = [("PATH", PATH), ("HOME", HOME)].map(|(name, value)| (name.to_owned(), value.to_owned()));
    request.env = defaults.into_iter().chain(info.env).chain(request.env).collect();
    let script = Script::of(&request)?;
    let stdin = match std::mem::take(&mut request.stdin) {
        Stdin::Closed => None,
        Stdin::Data(data) => Some(data),
        _ => {
            let message = "`open_stdin` cannot work here: a virtual command reads all its input before it starts";
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("supply the whole input with `stdin`"));
        }
    };
    let (command, events) = CommandState::new();
    let execution = Execution::new(command.id.clone(), Box::pin(events));

    let mut not_started = sandbox.with_tree(|tree| script::why_not_startable(tree, &request))?;
    if not_started.is_none() && !sandbox.try_add_command(&command)? {
        tracing::debug!(sandbox = %info.id, "the sandbox reached its limit of concurrent commands");
        not_started = Some(NotStarted::NoResources);
    }
    if let Some(reason) = not_started {
        if reason == NotStarted::NoSuchProgram {
            command.emit(Event::Stderr(format!("sandkit: {NO_NATIVE_PROGRAMS}\n").into()));
        }
        command.finish(Ok(Outcome::NotStarted(reason)));
        return Ok(execution);
    }
    if let Some(timeout) = request.timeout {
        command.set_timeout(timeout)?;
    }
    let shell = Arc::new(ShellContext::new(
        info.id,
        Arc::clone(sandbox),
        Arc::clone(&command),
        MemoryBudget::of(&info.limits),
    ));
    let invocation = Invocation {
        shell,
        script,
        stdin,
        cwd: request.cwd,
        env: request.env,
    };
    run_on_new_thread(&command, move || invocation.execute());
    Ok(execution)
}

/// Runs the future that `work` makes on a new thread, and finishes `command` with the result.
fn run_on_new_thread<F: Future<Output = Result<Outcome>>>(
    command: &Arc<CommandState>,
    work: impl FnOnce() -> F + Send + 'static,
) {
    let thread_command = Arc::clone(command);
    let thread = std::thread::Builder::new()
        .name("sandkit-shell".into())
        .stack_size(STACK_SIZE)
        .spawn(move || run_on_new_runtime(&thread_command, work));
    if let Err(error) = thread {
        tracing::debug!(%error, "cannot start a thread for the command");
        command.finish(Ok(Outcome::NotStarted(NotStarted::NoResources)));
    }
}

/// Blocks on the future that `work` makes, and finishes `command` with the result. A panic becomes an error.
fn run_on_new_runtime<F: Future<Output = Result<Outcome>>>(command: &CommandState, work: impl FnOnce() -> F) {
    // The interpreter parses long scripts on the runtime's blocking threads, so those need the large stack too.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .thread_stack_size(STACK_SIZE)
        .build();
    let runtime = match runtime {
        Ok(runtime) => runtime,
        Err(cause) => return command.finish(Err(Error::io("cannot start the interpreter", cause))),
    };
    let result = catch_unwind(AssertUnwindSafe(|| runtime.block_on(work()))).unwrap_or_else(|_| {
        Err(Error::new(
            ErrorKind::OutcomeUnknown,
            "the interpreter crashed while it ran the command",
        )
        .with_fix("word the command differently, or pick another backend"))
    });
    // The outcome is sent before the runtime is dropped, because that drop waits for the blocking threads.
    command.finish(result);
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_is_an_error_for_its_own_command() {
        let (command, mut events) = CommandState::new();
        run_on_new_thread(&command, async || panic!("on purpose"));
        assert_eq!(
            events.next().await.unwrap().unwrap_err().kind(),
            ErrorKind::OutcomeUnknown
        );
    }
}
