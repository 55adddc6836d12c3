//! The wrapper around a sandbox's driver that records each call.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use sandkit_support::{LogFailure, lock};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::changes::ChangeTracker;
use super::file::Budget;
use super::file_call::FileCall;
use super::output::{OutputPolicy, SecretValues};
use super::reports::{REPLY_TIMEOUT, SandboxReporter};
use super::running::RunningCommands;
use super::truncate::{truncate, truncate_list};
use super::writer::RecordWriter;
use super::{Activity, RecordOutcome, Records};
use crate::driver::scan::{FindRequest, ScanItem, ScanRequest};
use crate::driver::{
    AttachRequest, Attributes, AttributesRequest, BackendDriver, CommitRequest, Control, ControlRequest, DialRequest,
    Dialled, Done, DownloadRequest, ExecMode, ExecRequest, Execution, ExtendRequest, Extended, ForwardRequest,
    Forwarding, InfoRequest, LayerItem, LayerRequest, Listing, Location, MkdirRequest, NetworkRequest, Opened,
    PauseRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, RestoreRequest, ResumeRequest,
    SandboxDriver, SecretRequest, SetAttributeRequest, SnapshotRequest, StatRequest, StopRequest, TeardownRequest,
    TreeItem, UploadRequest, WaitRequest, WatchRequest, WriteRequest, async_trait,
};
use crate::guards::snapshot_deletion_guard;
use crate::{
    Capabilities, Capability, Entry, ErrorKind, Exit, GuestPath, ImageInfo, Metadata, ProcessId, Result, SandboxInfo,
    Secret, SnapshotInfo, WatchEvent,
};

/// The `cause` of an end that a client's teardown brought about, and so of one that follows a diff.
pub(super) const TORN_DOWN: &str = "torn down";

/// Whether dropping a client's driver ends the sandbox.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ownership {
    Owner,
    NotOwner,
}

/// Records each call on `inner`. A call returns only after its entry has been written.
pub(super) struct RecordedSandbox {
    inner: Arc<dyn SandboxDriver>,
    backend: Arc<dyn BackendDriver>,
    writer: Arc<RecordWriter>,
    capabilities: Capabilities,
    diff_timeout: Duration,
    ownership: Ownership,
    has_summary: AtomicBool,
    has_ended: AtomicBool,
    reporter: Arc<SandboxReporter>,
    changes: Option<Arc<ChangeTracker>>,
    /// Set if the record keeps output.
    secret_values: Option<Arc<SecretValues>>,
    running: Arc<RunningCommands>,
    /// Tasks that wait for the commands from `start`, whose callers may never do so.
    exit_waiters: Mutex<JoinSet<()>>,
}

/// A call in flight. Dropping it queues the call's entry, so a cancelled call is recorded too.
struct PendingCall<F: FnMut(Option<String>)> {
    queue_entry: F,
    error: Option<String>,
}

impl<F: FnMut(Option<String>)> Drop for PendingCall<F> {
    fn drop(&mut self) {
        (self.queue_entry)(self.error.take());
    }
}

/// Runs `call`, and then gives `queue_entry` the call's error, if any, even when the future is dropped.
async fn with_entry<T>(call: impl Future<Output = Result<T>>, queue_entry: impl FnMut(Option<String>)) -> Result<T> {
    let mut pending = PendingCall {
        queue_entry,
        error: Some("it was cancelled".into()),
    };
    let result = call.await;
    pending.error = result.as_ref().err().map(|error| truncate(error.message()));
    result
}

impl RecordedSandbox {
    pub(super) fn new(
        opened: &Opened,
        backend: Arc<dyn BackendDriver>,
        writer: Arc<RecordWriter>,
        records: Records,
        ownership: Ownership,
    ) -> Self {
        let capabilities = backend.describe().capabilities;
        let diff_timeout = records.diff_timeout;
        let output_policy = records.output_cap.map(|cap| OutputPolicy {
            cap,
            secrets: Arc::default(),
        });
        let reporter = Arc::new(SandboxReporter::new(Arc::clone(&opened.driver), Arc::clone(&writer)));
        let tracks_changes = records.diffs_after_commands && capabilities.supports(Capability::Diff);
        let new_tracker = || {
            Arc::new(ChangeTracker::new(
                Arc::clone(&reporter),
                records,
                opened.info.id.clone(),
            ))
        };
        Self {
            inner: Arc::clone(&opened.driver),
            capabilities,
            backend,
            secret_values: output_policy.as_ref().map(|policy| Arc::clone(&policy.secrets)),
            running: RunningCommands::new(Arc::clone(&writer), output_policy),
            writer,
            diff_timeout,
            ownership,
            has_summary: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            changes: tracks_changes.then(new_tracker),
            reporter,
            exit_waiters: Mutex::default(),
        }
    }

    /// Keeps the value of `secret` out of the recorded output.
    pub(super) fn mask(&self, secret: &Secret) {
        if let Some(values) = &self.secret_values {
            values.add(secret);
        }
    }

    /// Runs `work`, and waits until the entries that it queued have been written.
    async fn flush_after<T>(&self, work: impl Future<Output = T>) -> T {
        let result = work.await;
        self.writer.flush().await;
        result
    }

    async fn record_file_call<T>(
        &self,
        call: FileCall,
        at: Location,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if at.is_bookkeeping && call.only_reads() {
            return work.await;
        }
        let queue_entry = |error| self.queue_file_call(call, &at, None, error);
        self.flush_after(with_entry(work, queue_entry)).await
    }

    fn queue_file_call(&self, call: FileCall, at: &Location, to: Option<&GuestPath>, error: Option<String>) {
        let activity = Activity::File {
            call: call.name().into(),
            path: truncate(&at.path),
            to: to.map(truncate),
            user: at.user.as_ref().map(truncate),
            error,
        };
        self.writer.queue_with_budget(activity, Budget::of_file_call(call));
    }

    async fn record_lifecycle_call<T>(
        &self,
        call: &str,
        detail: &str,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let queue_entry = |error| {
            self.writer.queue(Activity::Lifecycle {
                call: call.into(),
                detail: truncate(detail),
                error,
            });
        };
        self.flush_after(with_entry(work, queue_entry)).await
    }

    /// Sends a command, queues its entry, and arranges for its exit to be recorded.
    async fn start_command(&self, request: ExecRequest) -> Result<Execution> {
        let argv = truncate_list(request.argv.iter());
        let cwd = truncate(&request.cwd);
        let user = request.user.as_ref().map(truncate);
        let line = request.session.as_ref().map(|call| truncate(call.line()));
        let session = request.session.as_ref().and_then(|call| call.name()).map(truncate);
        let mode = request.mode;
        let background = mode == ExecMode::Start;
        let internal = request.is_internal;
        let process = OnceLock::new();
        let send = async {
            let execution = self.inner.exec(request).await?;
            process.get_or_init(|| execution.id.clone());
            Ok(execution)
        };
        let queue_entry = |error| {
            self.writer.queue(Activity::Command {
                process: process.get().cloned(),
                argv: argv.clone(),
                cwd: cwd.clone(),
                user: user.clone(),
                error,
                line: line.clone(),
                session: session.clone(),
                background,
                internal,
            });
        };
        let mut execution = with_entry(send, queue_entry).await?;
        let keeps_output = !internal && self.running.keep_output(&execution.id, mode);
        let changes = if background || internal {
            None
        } else {
            self.changes.clone()
        };
        execution.events = self
            .running
            .track(execution.id.clone(), mode, execution.events, changes);
        if background {
            self.spawn_exit_waiter(execution.id.clone(), keeps_output);
        }
        Ok(execution)
    }

    fn spawn_exit_waiter(&self, process: ProcessId, keeps_output: bool) {
        let sandbox = Arc::clone(&self.inner);
        let running = Arc::clone(&self.running);
        let mut waiters = lock(&self.exit_waiters);
        // A finished task stays in the set until it is joined.
        while waiters.try_join_next().is_some() {}
        waiters.spawn(async move {
            if keeps_output {
                let read = async {
                    let mut events = sandbox.attach(AttachRequest::new(process.clone(), 0)).await?.events;
                    while let Some(event) = events.try_next().await? {
                        running.add_output(&process, &event);
                    }
                    Ok(())
                };
                let read: Result<()> = read.await;
                read.log_failure("read a background command's output for the record");
                running.record_output(&process);
            }
            if let Ok(exit) = sandbox.wait(WaitRequest::new(process.clone())).await {
                running.record_exit(&process, &exit);
            }
        });
    }

    async fn record_summary_or_end(&self) {
        match timeout(REPLY_TIMEOUT, self.inner.info(InfoRequest::new())).await {
            Ok(Err(error)) if error.kind() == ErrorKind::Gone => {
                let outcome = error.end_cause().and_then(RecordOutcome::of_end_cause);
                self.record_end(error.message(), outcome);
            }
            _ => {
                self.reporter
                    .record_before_teardown(&self.capabilities, self.diff_timeout)
                    .await;
            }
        }
    }

    /// Queues the record's last entries, once. With no `outcome`, the last command decides.
    fn record_end(&self, cause: &str, outcome: Option<RecordOutcome>) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.running.record_all_cancelled();
            self.writer.queue_omitted_counts();
            self.writer.queue_end(truncate(cause), outcome);
        }
    }
}

impl Drop for RecordedSandbox {
    fn drop(&mut self) {
        if self.ownership == Ownership::Owner {
            if !*self.has_summary.get_mut() && self.capabilities.supports(Capability::Diff) {
                self.writer.queue(Activity::missing("diff", "only `teardown` takes it"));
            }
            self.record_end("its owner dropped it", None);
        }
        self.running.record_client_left();
    }
}

#[async_trait]
impl SandboxDriver for RecordedSandbox {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.inner)
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.inner.info(request).await
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.flush_after(self.start_command(request)).await
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let process = request.id.clone();
        let exit = self.inner.wait(request).await?;
        timeout(REPLY_TIMEOUT, self.running.wait_for_output(&process))
            .await
            .ok();
        self.running.record_exit(&process, &exit);
        self.writer.flush().await;
        Ok(exit)
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        let (call, detail) = match request.action {
            Control::Signal(signal) => ("signal", format!("[{}] {}", request.id, signal.number())),
            Control::Kill => ("kill", format!("[{}]", request.id)),
            _ => return self.inner.control(request).await,
        };
        self.record_lifecycle_call(call, &detail, self.inner.control(request))
            .await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        if !self.has_summary.swap(true, Ordering::Relaxed) {
            self.record_summary_or_end().await;
        }
        let result = self.inner.teardown(request).await;
        if result.is_ok() {
            self.record_end(TORN_DOWN, None);
        }
        self.writer.flush().await;
        result
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        let detail = humantime::format_duration(request.remaining).to_string();
        self.record_lifecycle_call("extend", &detail, self.inner.extend(request))
            .await
    }

    async fn pause(&self, request: PauseRequest) -> Result<Done> {
        self.record_lifecycle_call("pause", "", self.inner.pause(request)).await
    }

    async fn resume(&self, request: ResumeRequest) -> Result<Done> {
        self.record_lifecycle_call("resume", "", self.inner.resume(request))
            .await
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let call = if request.temporary { "fork" } else { "snapshot" };
        let detail = request.kind.to_string();
        // A caller that is cancelled while the entry is being written must leave no snapshot behind.
        let take_guarded = async {
            let snapshot = self.inner.snapshot(request).await?;
            let guard = snapshot_deletion_guard(Arc::clone(&self.backend), snapshot.id.clone());
            Ok((snapshot, guard))
        };
        let (snapshot, guard) = self.record_lifecycle_call(call, &detail, take_guarded).await?;
        guard.disarm();
        Ok(snapshot)
    }

    async fn restore(&self, request: RestoreRequest) -> Result<Done> {
        let detail = request.id.to_string();
        self.record_lifecycle_call("restore", &detail, self.inner.restore(request))
            .await
    }

    async fn commit(&self, request: CommitRequest) -> Result<ImageInfo> {
        let detail = request.name.clone();
        self.record_lifecycle_call("commit", &detail, self.inner.commit(request))
            .await
    }

    async fn stop(&self, request: StopRequest) -> Result<Done> {
        let detail = if request.keep_memory { "with memory" } else { "" };
        self.record_lifecycle_call("stop", detail, self.inner.stop(request))
            .await
    }

    async fn layer(&self, request: LayerRequest) -> Result<Listing<LayerItem>> {
        self.record_lifecycle_call("export", "", self.inner.layer(request))
            .await
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        // Failed dials are not recorded, because waiting for a port makes many.
        let port = request.port;
        let dialled = self.inner.dial(request).await?;
        self.writer.queue(Activity::Inbound { port });
        self.writer.flush().await;
        Ok(dialled)
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        let detail = request.network.to_string();
        self.record_lifecycle_call("set_network", &detail, self.inner.set_network(request))
            .await
    }

    async fn forward(&self, request: ForwardRequest) -> Result<Forwarding> {
        let detail = format!("{} to {}:{}", request.port, request.host, request.host_port);
        self.record_lifecycle_call("forward", &detail, self.inner.forward(request))
            .await
    }

    async fn supply_secret(&self, request: SecretRequest) -> Result<Done> {
        self.mask(&request.secret);
        let detail = request.secret.to_string();
        self.record_lifecycle_call("supply_secret", &detail, self.inner.supply_secret(request))
            .await
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        let at = request.at.clone();
        let to = request.to.clone();
        let queue_entry = |error| self.queue_file_call(FileCall::Rename, &at, Some(&to), error);
        self.flush_after(with_entry(self.inner.rename(request), queue_entry))
            .await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        self.record_file_call(FileCall::Read, request.at.clone(), self.inner.read(request))
            .await
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        self.record_file_call(FileCall::Write, request.at.clone(), self.inner.write(request))
            .await
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        self.record_file_call(FileCall::Stat, request.at.clone(), self.inner.stat(request))
            .await
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        self.record_file_call(FileCall::List, request.at.clone(), self.inner.read_dir(request))
            .await
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        self.record_file_call(FileCall::Mkdir, request.at.clone(), self.inner.mkdir(request))
            .await
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        self.record_file_call(FileCall::Remove, request.at.clone(), self.inner.remove(request))
            .await
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        self.record_file_call(FileCall::Upload, request.at.clone(), self.inner.upload(request))
            .await
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        self.record_file_call(FileCall::Download, request.at.clone(), self.inner.download(request))
            .await
    }

    async fn scan(&self, request: ScanRequest) -> Result<Listing<ScanItem>> {
        if request.is_large_workspace {
            self.reporter.workspace_folder.get_or_init(|| request.at.path.clone());
        }
        self.inner.scan(request).await
    }

    async fn find(&self, request: FindRequest) -> Result<Listing<Bytes>> {
        let at = Location::new(request.root.clone(), request.at.user.clone());
        // After `Unsupported` the client runs the query itself, so this entry stands for that run and has no error.
        let find = async {
            match self.inner.find(request).await {
                Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
                reply => Ok(reply),
            }
        };
        self.record_file_call(FileCall::Find, at, find).await?
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        self.record_file_call(FileCall::Watch, request.at.clone(), self.inner.watch(request))
            .await
    }

    async fn attributes(&self, request: AttributesRequest) -> Result<Attributes> {
        self.record_file_call(FileCall::Attributes, request.at.clone(), self.inner.attributes(request))
            .await
    }

    async fn set_attribute(&self, request: SetAttributeRequest) -> Result<Done> {
        self.record_file_call(
            FileCall::SetAttribute,
            request.at.clone(),
            self.inner.set_attribute(request),
        )
        .await
    }
}
