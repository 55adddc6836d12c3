//! Guards that remove a sandbox or a snapshot when the call that made it fails or is cancelled.

use std::sync::Arc;
use std::time::Instant;

use sandkit_support::CleanupGuard;

use crate::driver::{BackendDriver, DeleteSnapshotRequest};
use crate::internal::none_if_not_found;
use crate::{Result, Sandbox, SnapshotId};

/// Tears a sandbox down when dropped, even a detached one, unless [`keep`](Self::keep) was called.
#[derive(Debug)]
pub struct TeardownGuard {
    sandbox: Sandbox,
    teardown: CleanupGuard,
}

impl TeardownGuard {
    /// Guards `sandbox`.
    pub fn new(sandbox: Sandbox) -> Self {
        let guarded = sandbox.clone();
        let teardown = CleanupGuard::new("tear down the sandbox", async move { guarded.teardown().await });
        Self { sandbox, teardown }
    }

    /// Disarms the guard, and returns the sandbox.
    pub fn keep(self) -> Sandbox {
        self.teardown.disarm();
        self.sandbox
    }

    /// Runs the last steps of a spawn, and returns the sandbox. If they fail or are cancelled, it is torn down.
    pub(crate) async fn keep_after(self, steps: impl Future<Output = Result<()>>) -> Result<Sandbox> {
        if let Err(error) = steps.await {
            self.tear_down().await;
            return Err(error);
        }
        Ok(self.keep())
    }

    /// Tears the sandbox down now, and waits for that. A failure is logged.
    pub(crate) async fn tear_down(self) {
        self.teardown.run().await;
    }
}

/// A guard that deletes the snapshot `id` unless it is disarmed.
pub(crate) fn snapshot_deletion_guard(backend: Arc<dyn BackendDriver>, id: SnapshotId) -> CleanupGuard {
    CleanupGuard::new("delete the snapshot", delete_snapshot_if_present(backend, id))
}

pub(crate) async fn delete_snapshot_if_present(backend: Arc<dyn BackendDriver>, id: SnapshotId) -> Result<()> {
    none_if_not_found(backend.delete_snapshot(DeleteSnapshotRequest::new(id)).await).map(drop)
}

/// Tears `sandbox` down, for a process that owns it and must exit by `deadline`. A local sandbox ends with its owner
/// anyway, so its teardown is not awaited for longer. A service would charge until the lease ran out.
pub async fn tear_down_by(sandbox: &Sandbox, deadline: Option<Instant>) -> Result<()> {
    match deadline {
        Some(deadline) if sandbox.backend().driver().describe().lease.is_none() => {
            let teardown = tokio::time::timeout_at(deadline.into(), sandbox.teardown());
            teardown.await.unwrap_or(Ok(()))
        }
        _ => sandbox.teardown().await,
    }
}
