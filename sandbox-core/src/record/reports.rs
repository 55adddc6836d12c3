//! The entries that only a live sandbox can report: its usage and its changed files. They precede a teardown.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use super::Activity;
use super::entry::millis;
use super::truncate::{truncate, truncate_list};
use super::writer::RecordWriter;
use crate::driver::{DiffRequest, SandboxDriver, UsageRequest};
use crate::{Capabilities, Capability, Difference, DifferenceKind, GuestPath, Result, Streamed};

/// A sandbox that has stopped answering must still be torn down soon.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Asks a sandbox for its usage and its diff.
pub(super) struct SandboxReporter {
    sandbox: Arc<dyn SandboxDriver>,
    pub(super) writer: Arc<RecordWriter>,
    /// The work folder, if it is a large workspace. Every file there differs from the image because sandkit loaded it,
    /// so the diff leaves the folder out.
    pub(super) workspace_folder: OnceLock<GuestPath>,
}

impl SandboxReporter {
    pub(super) fn new(sandbox: Arc<dyn SandboxDriver>, writer: Arc<RecordWriter>) -> Self {
        Self {
            sandbox,
            writer,
            workspace_folder: OnceLock::new(),
        }
    }

    /// Queues the usage and the diff, where the backend has the capabilities for them.
    pub(super) async fn record_before_teardown(&self, capabilities: &Capabilities, diff_timeout: Duration) {
        if capabilities.supports(Capability::Usage) {
            record_part(&self.writer, "usage", REPLY_TIMEOUT, self.record_usage()).await;
        }
        if capabilities.supports(Capability::Diff) {
            record_part(&self.writer, "diff", diff_timeout, self.record_diff()).await;
        }
    }

    async fn record_usage(&self) -> Result<()> {
        let usage = self.sandbox.usage(UsageRequest::new()).await?;
        let processes = usage
            .processes
            .iter()
            .map(|process| format!("{} {}", process.pid, process.command));
        self.writer.queue(Activity::Usage {
            cpu_ms: millis(usage.cpu),
            memory: usage.memory.as_u64(),
            processes: truncate_list(processes),
        });
        Ok(())
    }

    async fn record_diff(&self) -> Result<()> {
        if let Some(folder) = self.workspace_folder.get() {
            let reason = format!("{folder} is a large workspace, whose versions show its changes");
            self.writer.queue(Activity::missing("diff", reason));
        }
        let mut changes = self.diff().await?;
        while let Some((kind, path)) = changes.try_next().await? {
            let activity = Activity::Changed {
                kind,
                path,
                after: None,
            };
            self.writer.queue_in_bulk(activity).await;
        }
        Ok(())
    }

    /// The paths that differ from the image, as an entry stores them.
    pub(super) async fn diff(&self) -> Result<Streamed<(DifferenceKind, String)>> {
        let unwanted = self.workspace_folder.get().cloned();
        let mut request = DiffRequest::new();
        request.unwanted.clone_from(&unwanted);
        let changes = self.sandbox.diff(request).await?.items;
        let wanted = changes.try_filter_map(move |Difference { kind, path }| {
            let is_wanted = !unwanted.as_ref().is_some_and(|folder| path.starts_with(folder));
            async move {
                // The stream may always be ready, and the timeout can only fire when this task yields.
                tokio::task::coop::consume_budget().await;
                Ok(is_wanted.then(|| (kind, truncate(path))))
            }
        });
        Ok(wanted.boxed())
    }
}

/// Runs `work`, or records why `part` is missing. A `time_limit` of zero skips the work.
pub(super) async fn record_part(
    writer: &RecordWriter,
    part: &str,
    time_limit: Duration,
    work: impl Future<Output = Result<()>>,
) {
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
