//! The entries that precede a teardown: the usage and the changed files, which only a live sandbox can report.

use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::timeout;

use super::Activity;
use super::entry::millis;
use super::truncate::{truncate, truncate_list};
use super::writer::RecordWriter;
use crate::driver::{DiffRequest, SandboxDriver, UsageRequest};
use crate::{Capabilities, Capability, Result};

/// A sandbox that has stopped answering must still be torn down soon.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Queues the usage and the diff, where the backend has the capabilities for them.
pub(super) async fn record_summary(
    sandbox: &dyn SandboxDriver,
    writer: &RecordWriter,
    capabilities: &Capabilities,
    diff_timeout: Duration,
) {
    if capabilities.supports(Capability::Usage) {
        record_part(writer, "usage", REPLY_TIMEOUT, record_usage(sandbox, writer)).await;
    }
    if capabilities.supports(Capability::Diff) {
        record_part(writer, "diff", diff_timeout, record_diff(sandbox, writer)).await;
    }
}

/// Runs `work`, or records why `part` is missing. A `time_limit` of zero skips the work.
async fn record_part(writer: &RecordWriter, part: &str, time_limit: Duration, work: impl Future<Output = Result<()>>) {
    let reason = if time_limit.is_zero() {
        "it was not asked for".into()
    } else {
        match timeout(time_limit, work).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.message().to_owned(),
            Err(_) => format!("it took longer than {}", humantime::format_duration(time_limit)),
        }
    };
    writer.queue(Activity::missing(part, reason));
}

async fn record_usage(sandbox: &dyn SandboxDriver, writer: &RecordWriter) -> Result<()> {
    let usage = sandbox.usage(UsageRequest::new()).await?;
    let processes = usage
        .processes
        .iter()
        .map(|process| format!("{} {}", process.pid, process.command));
    writer.queue(Activity::Usage {
        cpu_ms: millis(usage.cpu),
        memory: usage.memory.as_u64(),
        processes: truncate_list(processes),
    });
    Ok(())
}

async fn record_diff(sandbox: &dyn SandboxDriver, writer: &RecordWriter) -> Result<()> {
    let mut changes = sandbox.diff(DiffRequest::new()).await?.items;
    while let Some(change) = changes.try_next().await? {
        let activity = Activity::Changed {
            kind: change.kind,
            path: truncate(change.path),
        };
        writer.queue_in_bulk(activity).await;
        // The stream may always be ready, and the timeout can only fire when this task yields.
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}
