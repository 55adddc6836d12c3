//! Runs each command in an interpreter of its own, on a thread of its own.

mod guard;
mod hazards;
mod interpreter;
mod mount;
mod names;
mod script;
mod tools;
mod workplace;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub(crate) use interpreter::programs;
use sandkit_core::driver::{ExecRequest, Execution, Stdin};
use sandkit_core::{Error, ErrorKind, Event, NotStarted, Outcome, Result};
pub(crate) use script::check;

use self::interpreter::Job;
use self::script::Script;
use self::workplace::Workplace;
use crate::NO_NATIVE_PROGRAMS;
use crate::limits::Shares;
use crate::machine::Machine;
use crate::run::Run;

pub(crate) const HOME: &str = "/root";
pub(crate) const HOST_NAME: &str = "sandbox";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Address space, of which only what is touched takes memory. The interpreter recurses, and an
/// overflow would abort the process.
const STACK: usize = 256 << 20;

pub(crate) fn start(machine: &Arc<Machine>, mut request: ExecRequest) -> Result<Execution> {
    let info = machine.info()?;
    let defaults = [("PATH", PATH), ("HOME", HOME)].map(|(name, value)| (name.to_owned(), value.to_owned()));
    request.env = defaults.into_iter().chain(info.env).chain(request.env).collect();
    let mut script = Script::of(&request)?;
    script.native_programs = machine.with_tree(|tree| script::native_programs(tree, &request))?;
    let stdin = match std::mem::take(&mut request.stdin) {
        Stdin::Closed => None,
        Stdin::Data(data) => Some(data),
        _ => {
            let message = "`open_stdin` cannot work here: a virtual command reads all its input before it starts";
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("supply the whole input with `stdin`"));
        }
    };
    let (run, reader) = Run::new();
    let execution = Execution::new(run.id.clone(), Box::pin(reader));

    let obstacle = match machine.with_tree(|tree| script::obstacle(tree, &request))? {
        None if !machine.admit(&run)? => Some(NotStarted::NoResources),
        obstacle => obstacle,
    };
    if let Some(reason) = obstacle {
        if reason == NotStarted::NoSuchProgram {
            run.emit(Event::Stderr(format!("sandkit: {NO_NATIVE_PROGRAMS}\n").into()));
        }
        run.finish(Ok(Outcome::NotStarted(reason)));
        return Ok(execution);
    }
    request.timeout.map_or(Ok(()), |limit| run.set_timeout(limit))?;
    let place = Arc::new(Workplace::new(
        Arc::clone(machine),
        Arc::clone(&run),
        Shares::of(&info.limits),
    ));
    let job = Job {
        place,
        script,
        stdin,
        cwd: request.cwd,
        env: request.env,
    };
    on_a_thread(&run, move || job.run());
    Ok(execution)
}

/// Runs what `work` makes, and reports how it ends.
fn on_a_thread<F: Future<Output = Result<Outcome>>>(run: &Arc<Run>, work: impl FnOnce() -> F + Send + 'static) {
    let own = Arc::clone(run);
    let thread = std::thread::Builder::new()
        .name("sandkit-shell".into())
        .stack_size(STACK)
        .spawn(move || {
            // The interpreter parses long scripts on the runtime's blocking threads.
            match tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .thread_stack_size(STACK)
                .build()
            {
                Ok(runtime) => own.finish(
                    catch_unwind(AssertUnwindSafe(|| runtime.block_on(work()))).unwrap_or_else(|_| {
                        Err(Error::new(
                            ErrorKind::OutcomeUnknown,
                            "the interpreter crashed while it ran the command",
                        )
                        .with_fix("word the command differently, or pick another backend"))
                    }),
                ),
                Err(cause) => own.finish(Err(Error::io("cannot start the interpreter", cause))),
            }
        });
    if thread.is_err() {
        run.finish(Ok(Outcome::NotStarted(NotStarted::NoResources)));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_is_an_error_for_its_own_command() {
        let (run, mut reader) = Run::new();
        on_a_thread(&run, async || panic!("on purpose"));
        assert_eq!(
            reader.next().await.unwrap().unwrap_err().kind(),
            ErrorKind::OutcomeUnknown
        );
    }
}
