//! Lists records with their summaries.

use std::cmp::Reverse;

use super::store::{list_oldest_first, no_record_error};
use super::writer_thread::flush_all_records;
use super::{RecordFilter, RecordOutcome, RecordSummary, Records};
use crate::internal::blocking;
use crate::{Result, SandboxId};

/// The result of [`Records::search`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RecordList {
    /// The records that match, with the latest start first.
    pub records: Vec<RecordSummary>,
    /// The records that are damaged or whose outcome is unknown, even those that the filter could not match for that
    /// reason. Each has a [`problem`](RecordSummary::problem).
    pub problems: Vec<RecordSummary>,
}

impl Records {
    /// Lists the records that `filter` matches. Only the start and the end of each record are read.
    ///
    /// ```no_run
    /// # use sandkit_core::Records;
    /// # use sandkit_core::record::{RecordFilter, RecordOutcome};
    /// # async fn example(records: Records) -> sandkit_core::Result<()> {
    /// let filter = RecordFilter::all().label("job", "nightly").outcome(RecordOutcome::Failed);
    /// for record in records.search(&filter).await?.records {
    ///     println!("{} {}", record.id, record.outcome);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Only if the folder cannot be listed. A record that cannot be read is one of the list's `problems`.
    pub async fn search(&self, filter: &RecordFilter) -> Result<RecordList> {
        flush_all_records().await;
        let store = self.clone();
        let owned_filter = filter.clone();
        let mut records = blocking(move || store.read_summaries(&owned_filter)).await?;
        self.settle_outcomes(&mut records).await;
        records.sort_by_key(|record| Reverse(record.started_at));
        let mut problems = records.clone();
        problems.retain(|record| record.problem.is_some());
        records.retain(|record| filter.matches_stored(record) && filter.matches_outcome(record.outcome));
        Ok(RecordList { records, problems })
    }

    /// The summary of one record.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such record.
    pub async fn summary(&self, id: &SandboxId) -> Result<RecordSummary> {
        flush_all_records().await;
        let path = self.path(id);
        let id = id.clone();
        let read = move || RecordSummary::read(id.clone(), &path).ok_or_else(|| no_record_error(&id));
        let mut summary = blocking(read).await?;
        self.settle_outcomes(std::slice::from_mut(&mut summary)).await;
        Ok(summary)
    }

    /// The records that are damaged or may match `filter`, from the most recently written. Blocks.
    fn read_summaries(&self, filter: &RecordFilter) -> Result<Vec<RecordSummary>> {
        let mut summaries = Vec::new();
        for stored in list_oldest_first(&self.folder)?.into_iter().rev() {
            let path = self.path(&stored.id);
            if filter.matches_id(&stored.id)
                && let Some(summary) = RecordSummary::read(stored.id, &path)
                && (filter.matches_stored(&summary) || summary.outcome == RecordOutcome::Damaged)
            {
                summaries.push(summary);
            }
        }
        Ok(summaries)
    }
}
