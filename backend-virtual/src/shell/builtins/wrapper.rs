//! The shell text that wraps every command, and the two hidden built-ins which that text calls.
//!
//! The first built-in makes the command stoppable. The second reports the command's exit code while its background
//! jobs may still be running.

use std::sync::Arc;

use bashkit::{BashBuilder, Builtin, BuiltinContext, ExecResult, Result, async_trait};
use tokio::sync::watch;

use crate::command::CommandState;

const INSTALL_INTERRUPT: &str = "__sandkit_begun";
const REPORT_EXIT: &str = "__sandkit_ended";

/// Wraps `command`. The subshell contains `exit`, `set -e` and the `EXIT` trap, so that the exit code is reported
/// after all of those.
pub(crate) fn wrap_command(command: &str) -> String {
    // The loop waits for every background job, since the interpreter drops the output of a job that nothing waits for.
    // `wait -n` gives 127 when no job is left.
    format!("{INSTALL_INTERRUPT}; ( {command} ); {REPORT_EXIT} $?; until wait -n; (($? == 127)); do ((1)); done; wait")
}

pub(in crate::shell) fn add_wrapper(
    builder: BashBuilder,
    command: &Arc<CommandState>,
    exit_code_sender: watch::Sender<Option<i32>>,
) -> BashBuilder {
    builder
        .builtin(INSTALL_INTERRUPT, Box::new(InstallInterrupt(Arc::clone(command))))
        .builtin(REPORT_EXIT, Box::new(ReportExit(exit_code_sender)))
}

/// Registers the interrupt that stops this interpreter.
struct InstallInterrupt(Arc<CommandState>);

#[async_trait]
impl Builtin for InstallInterrupt {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let budget = call
            .execution_budget()
            .and_then(|budget| budget.try_with(Clone::clone).ok());
        let budget = budget.ok_or_else(|| bashkit::Error::Internal("the command could not be stopped".into()))?;
        // Overdrawing the execution budget makes every later step fail. Cancelling would too, but would drop unread
        // output.
        self.0.on_stop(move || drop(budget.lease_bytes(usize::MAX)));
        Ok(ExecResult::default())
    }
}

/// Publishes its argument as the command's exit code.
struct ReportExit(watch::Sender<Option<i32>>);

#[async_trait]
impl Builtin for ReportExit {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let exit_code = call.args.first().and_then(|code| code.parse::<i32>().ok());
        self.0.send_replace(exit_code.map(|code| code & 0xff));
        Ok(ExecResult::default())
    }
}
