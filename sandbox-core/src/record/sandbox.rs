//! The wrapper that writes down each call on one sandbox.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Activity;
use super::entry::millis;
use super::exits::Running;
use super::writer::{Writer, cut, cut_all, missing};
use crate::driver::{
    Attributes, AttributesRequest, Control, ControlRequest, DialRequest, Dialled, DiffRequest, Done, DownloadRequest,
    ExecMode, ExecRequest, Execution, ExtendRequest, Extended, ForwardRequest, Forwarding, InfoRequest, LayerItem,
    LayerRequest, Listing, Location, MkdirRequest, NetworkRequest, PauseRequest, ReadDirRequest, ReadRequest,
    RemoveRequest, RenameRequest, ResumeRequest, SandboxDriver, SecretRequest, SetAttributeRequest, SnapshotRequest,
    StatRequest, TeardownRequest, TreeItem, UploadRequest, UsageRequest, WaitRequest, WatchRequest, WriteRequest,
    async_trait,
};
use crate::{
    Capabilities, Capability, Entry, ErrorKind, Exit, GuestPath, Metadata, Result, SandboxInfo, SnapshotInfo,
    WatchEvent, lock,
};

/// A sandbox that has stopped answering must still be torn down soon.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Recorded {
    inner: Arc<dyn SandboxDriver>,
    writer: Arc<Writer>,
    capabilities: Capabilities,
    diff_timeout: Duration,
    /// Whether dropping this ends the sandbox.
    is_owner: bool,
    has_summed_up: AtomicBool,
    has_ended: AtomicBool,
    running: Arc<Running>,
    /// Waits for started commands, whose callers may not.
    waiters: Mutex<JoinSet<()>>,
}

/// A call in flight, which is written down even if its caller leaves.
struct Pending<'a, F: FnMut(Option<String>) -> Activity> {
    writer: &'a Writer,
    activity: F,
    error: Option<String>,
}

impl<F: FnMut(Option<String>) -> Activity> Drop for Pending<'_, F> {
    fn drop(&mut self) {
        self.writer.write((self.activity)(self.error.take()));
    }
}

impl Recorded {
    pub(super) fn new(
        inner: Arc<dyn SandboxDriver>,
        writer: Arc<Writer>,
        capabilities: Capabilities,
        diff_timeout: Duration,
        is_owner: bool,
    ) -> Self {
        let running = Running::new(Arc::clone(&writer));
        let (has_summed_up, has_ended, waiters) = Default::default();
        Self {
            inner,
            writer,
            capabilities,
            diff_timeout,
            is_owner,
            has_summed_up,
            has_ended,
            running,
            waiters,
        }
    }

    async fn noted<T>(
        &self,
        work: impl Future<Output = Result<T>>,
        activity: impl FnMut(Option<String>) -> Activity,
    ) -> Result<T> {
        let mut pending = Pending {
            writer: &self.writer,
            activity,
            error: Some("it was cancelled".into()),
        };
        let result = work.await;
        pending.error = result.as_ref().err().map(|error| cut(error.message()));
        result
    }

    async fn file<T>(
        &self,
        call: &str,
        (Location { path, user }, to): (Location, Option<GuestPath>),
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.noted(work, |error| {
            let (path, to, user) = (cut(&path), to.as_ref().map(cut), user.as_ref().map(cut));
            Activity::File {
                call: call.into(),
                path,
                to,
                user,
                error,
            }
        })
        .await
    }

    async fn lifecycle<T>(&self, call: &str, detail: String, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.noted(work, |error| Activity::Lifecycle {
            call: call.into(),
            detail: cut(&detail),
            error,
        })
        .await
    }

    /// Writes what can only be learnt while the sandbox lives.
    async fn sum_up(&self) {
        let usage = async {
            let usage = self.inner.usage(UsageRequest::new()).await?;
            let processes = cut_all(
                usage
                    .processes
                    .iter()
                    .map(|process| format!("{} {}", process.pid, process.command)),
            );
            self.writer.write(Activity::Usage {
                cpu_ms: millis(usage.cpu),
                memory: usage.memory.as_u64(),
                processes,
            });
            Ok(())
        };
        self.part("usage", Capability::Usage, USAGE_TIMEOUT, usage).await;
        let diff = async {
            let mut changes = self.inner.diff(DiffRequest::new()).await?.items;
            while let Some(change) = changes.try_next().await? {
                self.writer.write(Activity::Changed {
                    kind: change.kind,
                    path: cut(change.path),
                });
                tokio::task::coop::consume_budget().await;
            }
            Ok(())
        };
        self.part("diff", Capability::Diff, self.diff_timeout, diff).await;
    }

    async fn part(&self, part: &str, needs: Capability, limit: Duration, work: impl Future<Output = Result<()>>) {
        let reason = match (self.capabilities.supports(needs), limit.is_zero()) {
            (false, _) => return,
            (true, true) => "it was not asked for".into(),
            (true, false) => match timeout(limit, work).await {
                Ok(Ok(())) => return,
                Ok(Err(error)) => error.message().to_owned(),
                Err(_) => format!("it took longer than {}", humantime::format_duration(limit)),
            },
        };
        self.writer.write(missing(part, reason));
    }

    fn end(&self, cause: &str) {
        if !self.has_ended.swap(true, Ordering::Relaxed) {
            self.running.cancel_all();
            self.writer.account();
            self.writer.write(Activity::Ended { cause: cut(cause) });
        }
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        if self.is_owner {
            if !*self.has_summed_up.get_mut() && self.capabilities.supports(Capability::Diff) {
                self.writer.write(missing("diff", "only `teardown` takes it"));
            }
            self.end("its owner dropped it");
        }
        self.running.leave();
    }
}

#[async_trait]
impl SandboxDriver for Recorded {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.inner)
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.inner.info(request).await
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        let (argv, cwd, user) = (
            cut_all(request.argv.iter()),
            cut(&request.cwd),
            request.user.as_ref().map(cut),
        );
        let (is_tied, sent) = (request.mode != ExecMode::Start, Mutex::new(None));
        let work = async {
            self.inner
                .exec(request)
                .await
                .inspect(|started| *lock(&sent) = Some(started.id.clone()))
        };
        let command = |error| {
            let (argv, cwd, user) = (argv.clone(), cwd.clone(), user.clone());
            Activity::Command {
                process: lock(&sent).take(),
                argv,
                cwd,
                user,
                error,
            }
        };
        let mut execution = self.noted(work, command).await?;
        let reader = self.running.add(execution.id.clone(), is_tied);
        if !is_tied {
            let (inner, running, process) = (Arc::clone(&self.inner), Arc::clone(&self.running), execution.id.clone());
            let mut waiters = lock(&self.waiters);
            while waiters.try_join_next().is_some() {}
            waiters.spawn(async move {
                if let Ok(exit) = inner.wait(WaitRequest::new(process.clone())).await {
                    running.exited(&process, &exit);
                }
            });
        }
        execution.events = execution.events.inspect(move |event| reader.see(event)).boxed();
        Ok(execution)
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let process = request.id.clone();
        self.inner
            .wait(request)
            .await
            .inspect(|exit| self.running.exited(&process, exit))
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        let (call, detail) = match request.action {
            Control::Signal(signal) => ("signal", format!("[{}] {}", request.id, signal.number())),
            Control::Kill => ("kill", format!("[{}]", request.id)),
            _ => return self.inner.control(request).await,
        };
        self.lifecycle(call, detail, self.inner.control(request)).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        if !self.has_summed_up.swap(true, Ordering::Relaxed) {
            match timeout(USAGE_TIMEOUT, self.inner.info(InfoRequest::new())).await {
                Ok(Err(error)) if error.kind() == ErrorKind::Gone => self.end(error.message()),
                _ => self.sum_up().await,
            }
        }
        self.inner.teardown(request).await.inspect(|_| self.end("torn down"))
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        let detail = humantime::format_duration(request.remaining).to_string();
        self.lifecycle("extend", detail, self.inner.extend(request)).await
    }

    async fn pause(&self, request: PauseRequest) -> Result<Done> {
        self.lifecycle("pause", String::new(), self.inner.pause(request)).await
    }

    async fn resume(&self, request: ResumeRequest) -> Result<Done> {
        self.lifecycle("resume", String::new(), self.inner.resume(request))
            .await
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let call = if request.temporary { "fork" } else { "snapshot" };
        self.lifecycle(call, request.kind.to_string(), self.inner.snapshot(request))
            .await
    }

    async fn layer(&self, request: LayerRequest) -> Result<Listing<LayerItem>> {
        self.lifecycle("export", String::new(), self.inner.layer(request)).await
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        // Not those that fail, since a wait for a port makes many.
        let port = request.port;
        self.inner
            .dial(request)
            .await
            .inspect(|_| self.writer.write(Activity::Inbound { port }))
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.lifecycle(
            "set_network",
            request.network.to_string(),
            self.inner.set_network(request),
        )
        .await
    }

    async fn forward(&self, request: ForwardRequest) -> Result<Forwarding> {
        let detail = format!("{} to {}:{}", request.port, request.host, request.host_port);
        self.lifecycle("forward", detail, self.inner.forward(request)).await
    }

    async fn supply_secret(&self, request: SecretRequest) -> Result<Done> {
        self.lifecycle(
            "supply_secret",
            request.secret.to_string(),
            self.inner.supply_secret(request),
        )
        .await
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        self.file(
            "rename",
            (request.at.clone(), Some(request.to.clone())),
            self.inner.rename(request),
        )
        .await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        self.file("read", (request.at.clone(), None), self.inner.read(request))
            .await
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        self.file("write", (request.at.clone(), None), self.inner.write(request))
            .await
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        self.file("stat", (request.at.clone(), None), self.inner.stat(request))
            .await
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        self.file("list", (request.at.clone(), None), self.inner.read_dir(request))
            .await
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        self.file("mkdir", (request.at.clone(), None), self.inner.mkdir(request))
            .await
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        self.file("remove", (request.at.clone(), None), self.inner.remove(request))
            .await
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        self.file("upload", (request.at.clone(), None), self.inner.upload(request))
            .await
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        self.file("download", (request.at.clone(), None), self.inner.download(request))
            .await
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        self.file("watch", (request.at.clone(), None), self.inner.watch(request))
            .await
    }

    async fn attributes(&self, request: AttributesRequest) -> Result<Attributes> {
        self.file("attributes", (request.at.clone(), None), self.inner.attributes(request))
            .await
    }

    async fn set_attribute(&self, request: SetAttributeRequest) -> Result<Done> {
        self.file(
            "set_attribute",
            (request.at.clone(), None),
            self.inner.set_attribute(request),
        )
        .await
    }
}
