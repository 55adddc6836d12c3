//! The text around every command, which lets it be stopped and notes when it has ended.

use std::sync::Arc;

use bashkit::{BashBuilder, Builtin, BuiltinContext, ExecResult, Result, async_trait};
use tokio::sync::watch;

use crate::run::Run;

const BEGUN: &str = "__sandkit_begun";
const ENDED: &str = "__sandkit_ended";

/// The subshell catches `exit`, `set -e` and the `EXIT` trap, so that the note comes after them all.
pub(crate) fn framed(command: &str) -> String {
    // The interpreter drops the output of a job that nothing waits for. 127 means that none is left.
    format!("{BEGUN}; ( {command} ); {ENDED} $?; until wait -n; (($? == 127)); do ((1)); done; wait")
}

pub(super) fn add(builder: BashBuilder, run: &Arc<Run>, exit: watch::Sender<Option<i32>>) -> BashBuilder {
    builder
        .builtin(BEGUN, Box::new(Begun(Arc::clone(run))))
        .builtin(ENDED, Box::new(Ended(exit)))
}

struct Begun(Arc<Run>);

#[async_trait]
impl Builtin for Begun {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let budget = call
            .execution_budget()
            .and_then(|budget| budget.try_with(Clone::clone).ok());
        let budget = budget.ok_or_else(|| bashkit::Error::Internal("the command could not be stopped".into()))?;
        // An overdrawn budget fails every later step. Cancelling would too, but drops the unread output.
        self.0.on_stop(move || drop(budget.lease_bytes(usize::MAX)));
        Ok(ExecResult::default())
    }
}

struct Ended(watch::Sender<Option<i32>>);

#[async_trait]
impl Builtin for Ended {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        self.0.send_replace(
            call.args
                .first()
                .and_then(|code| code.parse::<i32>().ok())
                .map(|code| code & 0xff),
        );
        Ok(ExecResult::default())
    }
}
