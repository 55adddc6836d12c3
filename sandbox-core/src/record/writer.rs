//! Queues one record's entries for the writer thread.
//!
//! Queueing never blocks, so a `Drop` or the proxy's callback may do it. The queue is bounded in two ways:
//!
//! - An async call queues its entry and then waits in [`RecordWriter::flush`]. So each call in flight has about one
//!   entry queued, and a client that is killed has lost no entry of a call that returned.
//! - The proxy cannot wait, and the workload decides how many entries it makes. Past [`MAX_QUEUED`], those entries
//!   are counted, and the record says how many it lacks.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use sandkit_support::lock;

use super::file::{Budget, RecordFile};
use super::writer_thread::WriterThread;
use super::{Activity, Entry, RecordOutcome, Records};
use crate::SandboxId;

/// How many entries one record may have in the queue before the proxy's are only counted.
const MAX_QUEUED: usize = 4096;
/// Refusals are counted sooner, so that a flood of them leaves room for the connections that were allowed.
const MAX_QUEUED_FOR_REFUSALS: usize = MAX_QUEUED / 2;
/// How many entries a long listing may queue at a time. The rest of the queue stays free for the proxy.
const MAX_QUEUED_IN_BULK: usize = 256;

/// Writes one sandbox's record, in the order of the calls.
pub(super) struct RecordWriter {
    thread: WriterThread,
    state: Arc<State>,
}

/// What a writer shares with its queued tasks.
struct State {
    file: RecordFile,
    queued_count: AtomicUsize,
    /// The numbers of entries that found the queue full. For each key, one queued task will write the number down.
    overflow_counts: Mutex<BTreeMap<Budget, u64>>,
}

impl RecordWriter {
    pub(super) fn new(thread: WriterThread, records: &Records, id: &SandboxId) -> Self {
        let state = State {
            file: RecordFile::new(records.path(id), records.max_size.as_u64()),
            queued_count: AtomicUsize::new(0),
            overflow_counts: Mutex::default(),
        };
        Self {
            thread,
            state: Arc::new(state),
        }
    }

    /// Queues an entry that one of the client's own calls made.
    pub(super) fn queue(&self, activity: Activity) {
        let budget = Budget::of(&activity);
        self.queue_with_budget(activity, budget);
    }

    pub(super) fn queue_with_budget(&self, activity: Activity, budget: Budget) {
        let entry = Entry::now(activity);
        self.submit(move |state| state.file.append(&entry, budget));
    }

    /// Queues one entry of a long listing, and waits if the writer thread has fallen behind.
    pub(super) async fn queue_in_bulk(&self, activity: Activity) {
        self.queue(activity);
        if self.queued_count() >= MAX_QUEUED_IN_BULK {
            self.flush().await;
        }
    }

    /// Queues an entry that the workload caused, or counts it if the queue is full.
    pub(super) fn queue_or_count(&self, activity: Activity) {
        let max_queued = match activity {
            Activity::Refused { .. } => MAX_QUEUED_FOR_REFUSALS,
            _ => MAX_QUEUED,
        };
        if self.queued_count() < max_queued {
            return self.queue(activity);
        }
        let budget = Budget::of(&activity);
        let mut overflow_counts = lock(&self.state.overflow_counts);
        let count = overflow_counts.entry(budget).or_default();
        *count += 1;
        if *count == 1 {
            let time = SystemTime::now();
            self.submit(move |state| {
                let count = lock(&state.overflow_counts).remove(&budget).unwrap_or_default();
                state.file.append_overflow(budget, count, time);
            });
        }
    }

    /// Queues the end. With no `outcome`, the end gets that of the last command.
    pub(super) fn queue_end(&self, cause: String, outcome: Option<RecordOutcome>) {
        let time = SystemTime::now();
        self.submit(move |state| state.file.append_end(cause, outcome, time));
    }

    /// Queues the numbers of entries that have found no room in the record.
    pub(super) fn queue_omitted_counts(&self) {
        let time = SystemTime::now();
        self.submit(move |state| state.file.append_omitted_counts(time));
    }

    /// Waits until every entry that is queued for this record has been written.
    pub(super) async fn flush(&self) {
        if self.queued_count() > 0 {
            self.thread.flush().await;
        }
    }

    /// Writes `activities`, and returns the first failure in place of logging it.
    pub(super) async fn try_write_all(&self, activities: Vec<Activity>) -> io::Result<()> {
        let state = Arc::clone(&self.state);
        let entries: Vec<_> = activities.into_iter().map(Entry::now).collect();
        let write_all = move || {
            for entry in &entries {
                state.file.try_append(entry, Budget::of(&entry.activity))?;
            }
            Ok(())
        };
        self.thread.run(write_all).await
    }

    fn queued_count(&self) -> usize {
        self.state.queued_count.load(Ordering::Acquire)
    }

    fn submit(&self, task: impl FnOnce(&State) + Send + 'static) {
        let state = Arc::clone(&self.state);
        state.queued_count.fetch_add(1, Ordering::AcqRel);
        self.thread.submit(move || {
            task(&state);
            state.queued_count.fetch_sub(1, Ordering::AcqRel);
        });
    }
}

impl Drop for RecordWriter {
    fn drop(&mut self) {
        self.queue_omitted_counts();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use futures_util::FutureExt;

    use super::*;
    use crate::ByteSize;
    use crate::record::file_call::FileCall;

    fn id() -> SandboxId {
        SandboxId::new("test", "a").unwrap()
    }

    fn refusal() -> Activity {
        Activity::refused("example.com".into(), 443, "not allowed".into())
    }

    fn ended() -> Activity {
        Activity::Ended {
            cause: "torn down".into(),
            outcome: None,
        }
    }

    /// Stalls `thread`, as a slow disk would, until the result is dropped.
    fn stall(thread: &WriterThread) -> mpsc::Sender<()> {
        let (sender, released) = mpsc::channel();
        thread.submit(move || while released.recv().is_ok() {});
        sender
    }

    fn count_lines(records: &Records, text: &str) -> usize {
        std::fs::read_to_string(records.path(&id()))
            .unwrap()
            .matches(text)
            .count()
    }

    #[tokio::test]
    async fn a_full_queue_counts_the_proxys_entries_and_keeps_the_clients() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::at(folder.path());
        let thread = WriterThread::start().unwrap();
        let writer = RecordWriter::new(thread.clone(), &records, &id());
        let stalled = stall(&thread);
        for _ in 0..MAX_QUEUED_FOR_REFUSALS + 7 {
            writer.queue_or_count(refusal());
        }
        writer.queue_or_count(Activity::Inbound { port: 80 });
        writer.queue(ended());
        assert_eq!(writer.queued_count(), MAX_QUEUED_FOR_REFUSALS + 3);
        assert!(writer.flush().now_or_never().is_none());

        drop(stalled);
        writer.flush().await;
        assert_eq!(count_lines(&records, r#""type":"refused""#), MAX_QUEUED_FOR_REFUSALS);
        assert_eq!(count_lines(&records, r#""type":"inbound""#), 1);
        assert_eq!(count_lines(&records, r#""refusals","reason":"entries left out: 7,"#), 1);
        assert_eq!(count_lines(&records, r#""type":"ended""#), 1);
    }

    #[tokio::test]
    async fn allowed_connections_are_counted_once_the_whole_queue_is_full() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::at(folder.path());
        let thread = WriterThread::start().unwrap();
        let writer = RecordWriter::new(thread.clone(), &records, &id());
        let stalled = stall(&thread);
        for _ in 0..MAX_QUEUED + 5 {
            writer.queue_or_count(Activity::Inbound { port: 80 });
        }
        drop(stalled);
        writer.flush().await;
        assert_eq!(count_lines(&records, r#""type":"inbound""#), MAX_QUEUED);
        assert_eq!(count_lines(&records, "entries left out: 5,"), 1);
    }

    #[tokio::test]
    async fn a_flood_of_reads_stops_at_its_budget_and_is_counted() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::at(folder.path()).max_size(ByteSize::kib(64));
        let writer = RecordWriter::new(WriterThread::start().unwrap(), &records, &id());
        for call in [FileCall::Stat; 1000].into_iter().chain([FileCall::Write]) {
            let activity = Activity::File {
                call: call.name().into(),
                path: "/a".into(),
                to: None,
                user: None,
                error: None,
            };
            writer.queue_with_budget(activity, Budget::of_file_call(call));
        }
        writer.queue_omitted_counts();
        writer.flush().await;
        let omitted = 1000 - count_lines(&records, r#""call":"stat""#);
        assert_eq!(
            count_lines(&records, &format!(r#""reads","reason":"entries left out: {omitted}""#)),
            1
        );
        assert_eq!(count_lines(&records, "no room for more"), 1);
        assert_eq!(count_lines(&records, r#""call":"write""#), 1);
        assert!(records.path(&id()).metadata().unwrap().len() < 25 * 1024);
    }

    /// Queues an entry that the process's writer thread reaches only after a delay.
    fn queue_late_entry(records: &Records) {
        let thread = WriterThread::shared().unwrap();
        thread.submit(|| std::thread::sleep(Duration::from_millis(200)));
        RecordWriter::new(thread, records, &id()).queue(ended());
    }

    #[tokio::test]
    async fn a_reader_sees_what_was_queued_before_its_call() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::at(folder.path());
        queue_late_entry(&records);
        let entries = records.read(&id()).await.unwrap();
        assert!(matches!(entries.last().unwrap().activity, Activity::Ended { .. }));
    }

    #[cfg(unix)]
    #[test]
    fn a_process_that_exits_writes_its_queue_first() {
        const CHILD_FOLDER: &str = "SANDKIT_TEST_RECORD_FOLDER";
        if let Some(folder) = std::env::var_os(CHILD_FOLDER) {
            queue_late_entry(&Records::at(folder));
            std::process::exit(0);
        }
        let folder = tempfile::tempdir().unwrap();
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .arg("a_process_that_exits_writes_its_queue_first")
            .env(CHILD_FOLDER, folder.path())
            .output()
            .unwrap();
        assert!(child.status.success());
        assert_eq!(count_lines(&Records::at(folder.path()), r#""type":"ended""#), 1);
    }
}
