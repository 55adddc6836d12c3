//! The driver of one fake sandbox.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{StreamExt, stream};
use sandkit_core::driver::{
    AttachRequest, ControlRequest, DialRequest, Dialled, DiffRequest, Done, DownloadRequest, ExecRequest, Execution,
    ExtendRequest, Extended, ForwardRequest, Forwarding, ImageConfigRequest, InfoRequest, Listing, Location,
    MkdirRequest, NetworkRequest, ObserveRequest, PauseRequest, ProcessesRequest, ReadDirRequest, ReadRequest,
    RemoveRequest, RenameRequest, RestoreRequest, ResumeRequest, SandboxDriver, SecretRequest, SnapshotRequest,
    StatRequest, StopRequest, TeardownRequest, TreeItem, UploadRequest, WaitRequest, WriteRequest, async_trait,
};
use sandkit_core::internal::without_parents;
use sandkit_core::{
    Bytes, Difference, EndCause, Entry, Error, ErrorKind, Exit, GuestPath, ImageConfig, Metadata, PortStream,
    ProcessInfo, Result, SandboxInfo, Signal, SnapshotInfo,
};
use sandkit_memfs::{diff, files};
use sandkit_support::lock;
use tokio::time::Instant;

use crate::image::make_spec_folders;
use crate::snapshots::SavedState;
use crate::state::{SharedState, State};
use crate::world::World;
use crate::{FileCall, Operation, commands};

pub(crate) struct FakeSandbox {
    pub(crate) world: Arc<World>,
    pub(crate) state: Arc<SharedState>,
    /// True for the driver that `spawn` made, unless the sandbox is detached.
    pub(crate) ends_when_dropped: bool,
}

impl Drop for FakeSandbox {
    fn drop(&mut self) {
        if self.ends_when_dropped {
            self.state.update(|state| state.end(EndCause::OwnerGone));
        }
    }
}

impl FakeSandbox {
    fn check_faults(&self, operation: Operation) -> Result<()> {
        self.world.faults.check(operation, self.state.id.as_str())
    }

    /// Applies `change` to a sandbox that is running or paused.
    fn change(&self, change: impl FnOnce(&mut State)) -> Result<Done> {
        self.state.when_started(|state| {
            change(state);
            Ok(Done::new())
        })
    }

    /// Records a file call, and fails it if a fault or a read-only mount says so.
    fn begin_file_call(&self, operation: Operation, at: &Location, to: Option<&GuestPath>) -> Result<()> {
        if at.is_internal {
            return Ok(());
        }
        let path = &at.path;
        lock(&self.world.seen).file_calls.push(FileCall {
            sandbox: self.state.id.clone(),
            operation,
            path: path.clone(),
            to: to.cloned(),
        });
        self.state.when_running(|_| Ok(()))?;
        self.world
            .faults
            .check(operation, &String::from_utf8_lossy(path.as_bytes()))?;
        let only_reads = matches!(
            operation,
            Operation::Read | Operation::Stat | Operation::List | Operation::Download
        );
        let is_refused = |path| {
            let path = without_parents(path);
            self.is_read_only(&path) || (operation == Operation::Remove && self.has_read_only_mount_under(&path))
        };
        if !only_reads && [path].into_iter().chain(to).any(is_refused) {
            return Err(Error::new(ErrorKind::ReadOnly, "Read-only file system"));
        }
        Ok(())
    }

    fn has_read_only_mount_under(&self, folder: &GuestPath) -> bool {
        let mut mounts = self.state.spec.get_mounts().iter();
        mounts.any(|mount| !mount.is_writable() && mount.guest().starts_with(folder))
    }

    fn is_read_only(&self, path: &GuestPath) -> bool {
        let mounts = self.state.spec.get_mounts().iter();
        let innermost = mounts
            .filter(|mount| path.starts_with(mount.guest()))
            .max_by_key(|mount| mount.guest().components().count());
        innermost.is_some_and(|mount| !mount.is_writable())
    }
}

#[async_trait]
impl SandboxDriver for FakeSandbox {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        // A real command lets other tasks run, so a loop that retries one must not starve them here.
        tokio::task::consume_budget().await;
        commands::start(&self.world, &self.state, &request)
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        commands::control(&self.world, &self.state, request).map(|()| Done::new())
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let index = self.state.when_running(|state| state.processes.find(&request.id))?;
        self.state.wait_for(|state| state.processes.get(index).result()).await
    }

    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        commands::attach(&self.state, request)
    }

    async fn processes(&self, _: ProcessesRequest) -> Result<Listing<ProcessInfo>> {
        self.state.when_running(|state| Ok(Listing::of(state.processes.list())))
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        self.check_faults(Operation::Teardown)?;
        self.state.update(|state| state.end(EndCause::TornDown));
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        self.state.when_alive(|state| Ok(state.info.clone()))
    }

    async fn image_config(&self, _: ImageConfigRequest) -> Result<ImageConfig> {
        self.state.when_started(|state| Ok(state.image_config.clone()))
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.state.when_alive(|state| {
            let requested = Instant::now() + request.remaining;
            if requested > state.expires_at {
                state.expires_at = requested;
                state.info.expires_at = SystemTime::now() + request.remaining;
            }
            Ok(Extended::new(state.info.expires_at))
        })
    }

    async fn pause(&self, _: PauseRequest) -> Result<Done> {
        self.change(State::pause)
    }

    async fn resume(&self, _: ResumeRequest) -> Result<Done> {
        self.change(State::resume)
    }

    async fn stop(&self, request: StopRequest) -> Result<Done> {
        self.state.when_alive(|state| {
            if request.keep_memory || state.info.stopped {
                state.stop_and_keep_memory();
            } else {
                state.stop_and_lose_memory();
            }
            Ok(Done::new())
        })
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let saved = self.state.when_started(|state| SavedState::of(state, request))?;
        self.check_faults(Operation::Snapshot)?;
        let info = saved.info.clone();
        self.world.snapshots.add(saved);
        Ok(info)
    }

    async fn restore(&self, request: RestoreRequest) -> Result<Done> {
        self.state.when_running(|state| {
            self.check_faults(Operation::Restore)?;
            let mut saved = self.world.snapshots.find(&request.id)?;
            if saved.info.source.image_id != state.info.image_id {
                let message = format!("{} was taken on the image {}", request.id, saved.info.source.image);
                return Err(Error::new(ErrorKind::ImageMismatch, message));
            }
            make_spec_folders(&mut saved.tree, &state.info)?;
            state.processes.update_running(|process| process.signal(Signal::KILL));
            state.tree = saved.tree;
            Ok(Done::new())
        })
    }

    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        let since = request.since.map(|id| self.world.snapshots.find(&id)).transpose()?;
        self.state.when_started(|state| {
            let old = since.as_ref().map_or(&state.image_tree, |saved| &saved.tree);
            Ok(Listing::of(diff::between(old, &state.tree)))
        })
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        let port = request.port;
        let response = self.state.when_running(|state| {
            let mut processes = state.processes.running();
            let response = processes.find_map(|process| process.ports.get(&port).cloned());
            response.ok_or_else(|| Error::new(ErrorKind::PortClosed, format!("nothing listens on port {port}")))
        })?;
        // An empty chunk closes the server's side. The client can still write, as it can to a real server.
        let chunks = stream::iter([Ok(response), Ok(Bytes::new())]).chain(stream::pending());
        Ok(Dialled::new(PortStream::new(chunks.boxed(), |_| async { Ok(()) })))
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.change(|state| state.info.network = request.network)
    }

    // No program runs here to open a connection. So these three calls have nothing to carry, to add a secret to, or to
    // report.

    async fn forward(&self, _: ForwardRequest) -> Result<Forwarding> {
        self.state.when_running(|_| Ok(Forwarding::new(Box::new(()))))
    }

    async fn supply_secret(&self, _: SecretRequest) -> Result<Done> {
        self.state.when_started(|_| Ok(Done::new()))
    }

    async fn observe(&self, _: ObserveRequest) -> Result<Done> {
        self.state.when_alive(|_| Ok(Done::new()))
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        self.begin_file_call(Operation::Read, &request.at, None)?;
        files::read(&self.state, &request.at.path)
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        self.begin_file_call(Operation::Write, &request.at, None)?;
        files::write(&self.state, request).await?;
        Ok(Done::new())
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        self.begin_file_call(Operation::Stat, &request.at, None)?;
        files::stat(&self.state, &request.at.path)
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        self.begin_file_call(Operation::List, &request.at, None)?;
        files::list(&self.state, &request.at.path).map(Listing::of)
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        self.begin_file_call(Operation::Mkdir, &request.at, None)?;
        files::mkdir(&self.state, &request.at.path)?;
        Ok(Done::new())
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        self.begin_file_call(Operation::Rename, &request.at, Some(&request.to))?;
        files::rename(&self.state, &request)?;
        Ok(Done::new())
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        self.begin_file_call(Operation::Remove, &request.at, None)?;
        files::remove(&self.state, &request)?;
        Ok(Done::new())
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        self.begin_file_call(Operation::Upload, &request.at, None)?;
        files::upload(&self.state, &request.at.path, request.items).await?;
        Ok(Done::new())
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        self.begin_file_call(Operation::Download, &request.at, None)?;
        files::download(&self.state, &request.at.path)
    }
}
