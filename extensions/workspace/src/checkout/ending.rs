//! Ends a checkout. The sandbox holds the only copy of whatever the last save missed, so that is kept in a snapshot.

use std::time::{Duration, Instant, SystemTime};

use sandkit_core::internal::{Thoroughness, blocking, tear_down_by};
use sandkit_core::{Capability, Error, ErrorKind, Result, SnapshotId, SnapshotKind};
use sandkit_support::{LogFailure, lock};

use super::{Checkout, SaveRight, Saved};
use crate::errors::{recovery_fix, save_failed};
use crate::left_out::{LeftOut, LeftOutReason};

/// How long the sandbox must still last when the last save begins.
const TIME_TO_SAVE: Duration = Duration::from_secs(10 * 60);
/// How long before the lifetime ends the time to save is asked for. If a service refuses, this is all the time there is.
const MAX_NOTICE: Duration = Duration::from_secs(60);
/// Bounds a snapshot that nobody asked for, whose size the workload decides.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(2 * 60);

impl Checkout {
    /// Saves, frees the workspace and tears the sandbox down. If the save fails, the sandbox is left running.
    ///
    /// If the save is [not complete](Saved::is_complete), a [snapshot](Saved::recovery_snapshot) keeps the sandbox's
    /// files. Where no snapshot can be taken, the call fails.
    pub async fn close(&self) -> Result<Saved> {
        let saved = self.save_for_the_last_time(None).await?;
        self.end(saved, None).await
    }

    /// Like [`close`](Self::close), but tears the sandbox down even if the save fails.
    ///
    /// # Errors
    ///
    /// `Other` if the save fails, whatever becomes of the teardown. The workspace is then as it was last saved, and
    /// the error names a snapshot of the sandbox if one could be taken.
    pub async fn finish(&self) -> Result<Saved> {
        self.finish_with(None).await
    }

    /// Like [`finish`](Self::finish), for a process that owns the sandbox and will be killed soon after `deadline`.
    ///
    /// In a large work folder, the last save goes by the kernel's events instead of reading every file. The deadline
    /// never cuts that save short. It cuts short a second look at every file's times, and the wait for a local
    /// sandbox's teardown, which goes on when this process exits.
    pub async fn finish_by(&self, deadline: Instant) -> Result<Saved> {
        self.finish_with(Some(deadline)).await
    }

    async fn finish_with(&self, deadline: Option<Instant>) -> Result<Saved> {
        let ended = match self.save_for_the_last_time(deadline).await {
            Ok(saved) => self.end(saved, deadline).await,
            Err(cause) => {
                let snapshot = self.take_recovery_snapshot().await.ok();
                Err(with_recovery_fix(save_failed(&cause), snapshot.as_ref()))
            }
        };
        if ended.is_err() {
            let torn_down = self.inner.sandbox.teardown().await;
            torn_down.log_failure("tear down the sandbox after a failed save");
        }
        ended
    }

    /// Waits for the end of the sandbox's lifetime, and keeps the sandbox alive past it for a [`close`](Self::close).
    /// Where the lifetime cannot be extended, this returns up to a minute early.
    ///
    /// Race this call with the work in the sandbox, whose unsaved changes would otherwise end with the lifetime.
    pub async fn wait_for_end_of_lifetime(&self) -> Result<()> {
        let sandbox = &self.inner.sandbox;
        if !sandbox.capabilities().supports(Capability::Lifetime) {
            return std::future::pending().await;
        }
        let mut expires_at = self.inner.expires_at_start;
        loop {
            let remaining = time_until(expires_at);
            tokio::time::sleep(remaining - MAX_NOTICE.min(remaining / 2)).await;
            let extended_to = sandbox.info().await.map_or(expires_at, |info| info.expires_at);
            if extended_to <= expires_at {
                break;
            }
            expires_at = extended_to;
        }
        let extended_to = sandbox.extend_lifetime(MAX_NOTICE + TIME_TO_SAVE).await;
        if extended_to.is_ok_and(|extended_to| extended_to > expires_at + MAX_NOTICE) {
            tokio::time::sleep(time_until(expires_at)).await;
        }
        Ok(())
    }

    /// Keeps what `saved` lacks, frees the workspace and tears the sandbox down.
    async fn end(&self, mut saved: Saved, deadline: Option<Instant>) -> Result<Saved> {
        if !saved.is_complete {
            let snapshot = self.take_recovery_snapshot().await;
            saved.recovery_snapshot = Some(snapshot.map_err(|cause| not_recoverable(&saved, &cause))?);
        }
        lock(&self.inner.cached_tree).take();
        let release_and_tear_down = async {
            let mut locked = self.lock_state().await?;
            let save_right = std::mem::replace(&mut *lock(&self.inner.save_right), SaveRight::Closed);
            blocking(move || {
                drop(save_right);
                locked.release()
            })
            .await?;
            tear_down_by(&self.inner.sandbox, deadline).await
        };
        match release_and_tear_down.await {
            Ok(()) => Ok(saved),
            Err(error) => Err(with_recovery_fix(error, saved.recovery_snapshot.as_ref())),
        }
    }

    async fn make_time_to_save(&self) -> Result<()> {
        let sandbox = &self.inner.sandbox;
        if sandbox.capabilities().supports(Capability::Lifetime)
            && time_until(sandbox.info().await?.expires_at) < TIME_TO_SAVE
        {
            sandbox.extend_lifetime(TIME_TO_SAVE).await?;
        }
        Ok(())
    }

    async fn save_for_the_last_time(&self, deadline: Option<Instant>) -> Result<Saved> {
        self.make_time_to_save()
            .await
            .log_failure("extend the lifetime for a save");
        if !self.inner.folder.exists().await? {
            // The folder may have been moved, with work in it. Saving would record every file as deleted.
            let mut left_out = LeftOut::default();
            left_out.add(self.inner.folder.root.clone(), LeftOutReason::Missing);
            return Ok(Saved::of(&self.lock_state().await?, false, left_out));
        }
        // Save quickly first: the caller may be killed soon, as an MCP server is once its client has left.
        let quick = self.lock_and_save(Thoroughness::Mappings).await?;
        let is_watched = self.is_watched(&self.lock_state().await?);
        let mut saved = match deadline {
            Some(deadline) if is_watched => {
                let half_of_the_time = deadline.saturating_duration_since(Instant::now()) / 2;
                match tokio::time::timeout(half_of_the_time, self.lock_and_save(Thoroughness::Metadata)).await {
                    Ok(saved) => saved?,
                    Err(_) => return Ok(quick),
                }
            }
            _ => self.save().await?,
        };
        saved.is_new |= quick.is_new;
        saved.is_emptied |= quick.is_emptied;
        Ok(saved)
    }

    pub(super) async fn take_recovery_snapshot(&self) -> Result<SnapshotId> {
        let snapshot = tokio::time::timeout(SNAPSHOT_TIMEOUT, self.inner.sandbox.snapshot(SnapshotKind::Files)).await;
        let too_large = |_| {
            Error::new(
                ErrorKind::LimitExceeded,
                format!("a snapshot takes over {SNAPSHOT_TIMEOUT:?}"),
            )
        };
        Ok(snapshot.map_err(too_large)??.id)
    }
}

fn with_recovery_fix(error: Error, snapshot: Option<&SnapshotId>) -> Error {
    match snapshot {
        Some(id) => error.with_fix(recovery_fix(id)),
        None => error,
    }
}

fn time_until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}

fn not_recoverable(saved: &Saved, cause: &Error) -> Error {
    let example = saved.left_out.first().map(ToString::to_string).unwrap_or_default();
    let message = format!(
        "version {} lacks some files, such as {example}, and no snapshot can keep them: {}",
        saved.version.number,
        cause.message()
    );
    Error::new(ErrorKind::Other, message)
}
