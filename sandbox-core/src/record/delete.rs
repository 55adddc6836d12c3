//! Deletes records, and keeps those whose sandboxes may still run.

use std::{fs, io};

use super::store::no_record_error;
use super::writer_thread::flush_all_records;
use super::{RecordFilter, RecordOutcome, RecordSummary, Records};
use crate::internal::blocking;
use crate::{Error, ErrorKind, Result, SandboxId};

/// The result of [`Records::delete_matching`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Deleted {
    /// The records that were deleted.
    pub ids: Vec<SandboxId>,
    /// The records that matched and are still there. Each error names its record, and the reason.
    pub kept: Vec<(SandboxId, Error)>,
}

impl Records {
    /// Deletes the record of a sandbox that has ended.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is no such record, and [`InvalidInput`](ErrorKind::InvalidInput)
    /// unless the sandbox is [known to have ended](RecordOutcome::has_ended).
    pub async fn delete(&self, id: &SandboxId) -> Result<()> {
        require_ended(&self.summary(id).await?)?;
        self.force_delete(id).await
    }

    /// Deletes a record, even a damaged one or that of a running sandbox. The sandbox's next entry then starts a new
    /// record, which says that it lacks the earlier entries.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is no such record.
    pub async fn force_delete(&self, id: &SandboxId) -> Result<()> {
        flush_all_records().await;
        let records = self.clone();
        let id = id.clone();
        // The record's aliases are left to `prune`, since finding them would mean reading every alias for each record.
        blocking(move || records.remove_file(&id)).await
    }

    /// Deletes the records that `filter` matches. It keeps those that [`delete`](Self::delete) would refuse, and those
    /// that have entries after the filter's [`until`](RecordFilter::until).
    ///
    /// ```no_run
    /// # use std::time::{Duration, SystemTime};
    /// # use sandkit_core::{Records, record::RecordFilter};
    /// # async fn example(records: Records) -> sandkit_core::Result<()> {
    /// let a_week_ago = SystemTime::now() - Duration::from_secs(7 * 24 * 3600);
    /// let deleted = records.delete_matching(&RecordFilter::all().until(a_week_ago)).await?;
    /// println!("{} deleted, {} kept", deleted.ids.len(), deleted.kept.len());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Only if the folder cannot be listed. A record that cannot be deleted is among the result's `kept`.
    pub async fn delete_matching(&self, filter: &RecordFilter) -> Result<Deleted> {
        let matching = self.search(filter).await?.records;
        let records = self.clone();
        let until = filter.until;
        blocking(move || {
            let mut deleted = Deleted::default();
            for record in matching {
                let removed = if until.is_some_and(|until| record.last_entry_at > until) {
                    Err(kept_error(&record.id, "it has entries after the end of the period"))
                } else {
                    require_ended(&record).and_then(|()| records.remove_file(&record.id))
                };
                match removed {
                    Ok(()) => deleted.ids.push(record.id),
                    // Another process has deleted or pruned the record.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => deleted.kept.push((record.id, error)),
                }
            }
            records.prune_aliases();
            Ok(deleted)
        })
        .await
    }

    fn remove_file(&self, id: &SandboxId) -> Result<()> {
        fs::remove_file(self.path(id)).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => no_record_error(id),
            _ => Error::io(format_args!("cannot delete the record of {id}"), cause),
        })
    }
}

fn require_ended(record: &RecordSummary) -> Result<()> {
    let reason = match record.outcome {
        outcome if outcome.has_ended() => return Ok(()),
        RecordOutcome::Unknown => "the sandbox may still be running".into(),
        RecordOutcome::Damaged => "it is damaged, so it cannot show that the sandbox has ended".into(),
        outcome => format!("the sandbox is {outcome}"),
    };
    Err(kept_error(&record.id, &reason))
}

fn kept_error(id: &SandboxId, reason: &str) -> Error {
    Error::invalid(format!("the record of {id} is kept: {reason}"))
        .with_fix("to delete it anyway, use `sandkit log --rm --force` or `Records::force_delete`")
}
