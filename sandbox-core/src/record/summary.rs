//! The entries that precede a teardown: the usage and the changed files, which only a live sandbox can report.

use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::timeout;

use super::Activity;
use super::entry::millis;
use super::truncate::{truncate, truncate_list};
use super::writer::RecordWriter;
use crate::driver::{DiffRequest, SandboxDriver, UsageRequest};
use crate::{Capabilities, Capability, GuestPath, Result};

/// A sandbox that has stopped answering must still be torn down soon.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Queues the usage and the diff, where the backend has the capabilities for them.
///
/// The diff leaves out `workspace_folder`, where every file differs from the image because sandkit loaded it.
pub(super) async fn record_summary(
    sandbox: &dyn SandboxDriver,
    writer: &RecordWriter,
    capabilities: &Capabilities,
    diff_timeout: Duration,
    workspace_folder: Option<&GuestPath>,
) {
    if capabilities.supports(Capability::Usage) {
        record_part(writer, "usage", REPLY_TIMEOUT, record_usage(sandbox, writer)).await;
    }
    if capabilities.supports(Capability::Diff) {
        record_part(
            writer,
            "diff",
            diff_timeout,
            record_diff(sandbox, writer, workspace_folder),
        )
        .await;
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

async fn record_diff(
    sandbox: &dyn SandboxDriver,
    writer: &RecordWriter,
    workspace_folder: Option<&GuestPath>,
) -> Result<()> {
    if let Some(folder) = workspace_folder {
        let reason = format!("{folder} is a large workspace, whose versions show its changes");
        writer.queue(Activity::missing("diff", reason));
    }
    let mut request = DiffRequest::new();
    request.unwanted = workspace_folder.cloned();
    let mut changes = sandbox.diff(request).await?.items;
    while let Some(change) = changes.try_next().await? {
        if !workspace_folder.is_some_and(|folder| change.path.starts_with(folder)) {
            let activity = Activity::Changed {
                kind: change.kind,
                path: truncate(change.path),
            };
            writer.queue_in_bulk(activity).await;
        }
        // The stream may always be ready, and the timeout can only fire when this task yields.
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}
