//! The state of one running check: its backend, its time limits, and the sandboxes and snapshots to clean up.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandkit_core::{
    Backend, Capability, ErrorKind, Filter, Fork, Sandbox, SandboxId, SandboxInfo, Snapshot, SnapshotId, SnapshotInfo,
    SnapshotKind, Spec,
};
use sandkit_support::lock;

use crate::Suite;

/// The label that ties a sandbox to one run of one check.
pub(crate) const RUN_LABEL: &str = "sandkit-conformance";
/// A failure's reason can quote megabytes of output, so it is cut to this many characters.
const MAX_REASON_CHARS: usize = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_CONCURRENT_TEARDOWNS: usize = 4;

/// Why a check stopped without passing. Each variant holds the reason for the report.
#[derive(Debug)]
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
}

/// The result of a check, or of one step of a check.
pub(crate) type Checked<T = ()> = Result<T, Stop>;

/// Lets `?` fail a check on any error.
impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(cause: E) -> Self {
        fail(format!("unexpected error: {cause}"))
    }
}

/// A failure with `reason`, followed by the caller's file and line.
#[track_caller]
pub(crate) fn fail(reason: impl AsRef<str>) -> Stop {
    let caller = std::panic::Location::caller();
    let file = Path::new(caller.file()).file_name().unwrap_or_default().display();
    let reason: String = reason.as_ref().chars().take(MAX_REASON_CHARS).collect();
    Stop::Failed(format!("{reason} ({file}:{})", caller.line()))
}

/// What each check receives, as `cx`. Clones share the list of resources to clean up.
#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) suite: Suite,
    /// The value of [`RUN_LABEL`] on this check's sandboxes.
    pub(crate) run_id: String,
    resources: Arc<Mutex<Resources>>,
}

/// What [`Context::clean_up`] removes after the check.
#[derive(Default)]
struct Resources {
    sandboxes: Vec<Sandbox>,
    snapshots: Vec<SnapshotId>,
}

impl Context {
    pub(crate) fn new(suite: Suite) -> Checked<Self> {
        Ok(Self {
            suite,
            run_id: SandboxId::random("run")?.to_string(),
            resources: Arc::default(),
        })
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.suite.backend
    }

    pub(crate) fn supports(&self, capability: Capability) -> bool {
        self.backend().capabilities().supports(capability)
    }

    /// Multiplies a time limit by the suite's [scale](Suite::scale), for a slow host.
    pub(crate) fn scaled_time(&self, limit: Duration) -> Duration {
        limit.saturating_mul(self.suite.scale.get())
    }

    /// A number of seconds, multiplied by the suite's scale.
    pub(crate) fn scaled_seconds(&self, seconds: u64) -> Duration {
        self.scaled_time(Duration::from_secs(seconds))
    }

    /// A data size or a number of rounds: `full` divided by the suite's scale, or `min` in a quick suite.
    ///
    /// The result is never below `min`, the smallest amount with which the check proves the same thing.
    pub(crate) fn scaled_amount(&self, full: usize, min: usize) -> usize {
        if self.suite.is_quick {
            min
        } else {
            (full / self.suite.scale.get() as usize).max(min)
        }
    }

    /// The default spec: the suite's image, and this check's label.
    pub(crate) fn spec(&self) -> Spec {
        self.with_run_label(self.suite.image.as_ref().map_or_else(Spec::new, Spec::image))
    }

    /// Adds [`RUN_LABEL`] to `spec`, if the backend has labels.
    pub(crate) fn with_run_label(&self, spec: Spec) -> Spec {
        if self.supports(Capability::Labels) {
            spec.label(RUN_LABEL, &self.run_id)
        } else {
            spec
        }
    }

    /// Spawns a sandbox that is torn down after the check.
    pub(crate) async fn spawn(&self, spec: Spec) -> sandkit_core::Result<Sandbox> {
        let sandbox = self.backend().spawn(spec).await?;
        Ok(self.track(sandbox))
    }

    /// Spawns a sandbox from the default [`spec`](Self::spec).
    pub(crate) async fn spawn_default(&self) -> Checked<Sandbox> {
        Ok(self.spawn(self.spec()).await?)
    }

    /// Spawns two sandboxes from `spec`, concurrently.
    pub(crate) async fn spawn_pair(&self, spec: Spec) -> Checked<(Sandbox, Sandbox)> {
        let (first, second) = tokio::join!(self.spawn(spec.clone()), self.spawn(spec));
        Ok((first?, second?))
    }

    /// Has `sandbox` torn down after the check, and returns it.
    pub(crate) fn track(&self, sandbox: Sandbox) -> Sandbox {
        lock(&self.resources).sandboxes.push(sandbox.clone());
        sandbox
    }

    /// Takes a snapshot that is deleted after the check.
    pub(crate) async fn snapshot(&self, sandbox: &Sandbox, kind: SnapshotKind) -> sandkit_core::Result<SnapshotInfo> {
        self.snapshot_with(sandbox, Snapshot::new(kind)).await
    }

    /// Like [`snapshot`](Self::snapshot), with options.
    pub(crate) async fn snapshot_with(
        &self,
        sandbox: &Sandbox,
        options: Snapshot,
    ) -> sandkit_core::Result<SnapshotInfo> {
        let snapshot = sandbox.snapshot_with(options).await?;
        lock(&self.resources).snapshots.push(snapshot.id.clone());
        Ok(snapshot)
    }

    /// Spawns a sandbox from `snapshot`, which is torn down after the check.
    pub(crate) async fn restore(&self, snapshot: &SnapshotInfo) -> sandkit_core::Result<Sandbox> {
        self.spawn(self.with_run_label(Spec::snapshot(snapshot.id.clone())))
            .await
    }

    /// Forks `count` clones that are torn down after the check.
    pub(crate) async fn fork(
        &self,
        source: &Sandbox,
        count: usize,
        options: Fork,
    ) -> sandkit_core::Result<Vec<Sandbox>> {
        let forked = source.fork_with(count, options).await?;
        let clones: Vec<_> = forked.sandboxes.into_iter().map(|clone| self.track(clone)).collect();
        // Checks loop over the clones, and an empty loop would pass. The suite reports a panic as a failure.
        assert_eq!(clones.len(), count, "the fork gave the wrong number of clones");
        Ok(clones)
    }

    /// The ids of the listed snapshots that were taken of `source`.
    pub(crate) async fn snapshots_of(&self, source: &Sandbox) -> Checked<Vec<SnapshotId>> {
        let mut snapshots = self.backend().snapshots().await?;
        snapshots.retain(|snapshot| snapshot.source.id == *source.id());
        Ok(snapshots.into_iter().map(|snapshot| snapshot.id).collect())
    }

    /// Lists the running sandboxes that have this check's label.
    pub(crate) async fn list_sandboxes(&self) -> Checked<Vec<SandboxInfo>> {
        let filter = Filter::all().label(RUN_LABEL, &self.run_id);
        Ok(self.backend().list(filter).await?)
    }

    /// Polls `condition` until it is true. Checks order events this way, and never by how long something takes.
    ///
    /// `awaited` completes the failure's reason, "waited 30s for …".
    pub(crate) async fn wait_until<F: Future<Output = Checked<bool>>>(
        &self,
        awaited: &str,
        condition: impl Fn() -> F,
    ) -> Checked {
        let polling = async {
            while !condition().await? {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            Ok(())
        };
        self.with_timeout(awaited, polling).await?
    }

    /// Awaits `work`, and fails if that takes longer than the suite's [patience](Suite::patience).
    ///
    /// `awaited` completes the failure's reason, "waited 30s for …".
    pub(crate) async fn with_timeout<T>(&self, awaited: &str, work: impl Future<Output = T>) -> Checked<T> {
        // On a backend with leases, a dead owner's sandboxes end only when their lease expires.
        let lease = self.backend().driver().describe().lease.unwrap_or_default();
        let timeout = self.scaled_time(self.suite.patience) + lease;
        tokio::time::timeout(timeout, work)
            .await
            .map_err(|_| Stop::Failed(format!("waited {timeout:?} for {awaited}")))
    }

    /// Tears down the check's sandboxes, and then deletes its snapshots.
    pub(crate) async fn clean_up(&self) -> Checked {
        let Resources { sandboxes, snapshots } = std::mem::take(&mut *lock(&self.resources));
        let teardowns = stream::iter(sandboxes)
            .map(|sandbox| async move { sandbox.teardown().await })
            .buffered(MAX_CONCURRENT_TEARDOWNS);
        for result in teardowns.collect::<Vec<_>>().await {
            result?;
        }
        for snapshot in snapshots {
            match self.backend().delete_snapshot(&snapshot).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => result?,
            }
        }
        Ok(())
    }
}
