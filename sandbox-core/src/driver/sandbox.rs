//! The trait for one running sandbox.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use super::scan::{FindRequest, ScanItem, ScanRequest};
use super::{
    AttachRequest, Attributes, AttributesRequest, CommitRequest, ControlRequest, DiffRequest, Done, DownloadRequest,
    ExecRequest, Execution, ForwardRequest, Forwarding, LayerItem, LayerRequest, Listing, MkdirRequest, NetworkRequest,
    ObserveRequest, PauseRequest, ProcessesRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest,
    RestoreRequest, ResumeRequest, SecretRequest, SetAttributeRequest, SnapshotRequest, StatRequest, TreeItem,
    UploadRequest, WaitRequest, WatchRequest, WriteRequest, async_trait, unsupported,
};
use crate::files::via_exec;
use crate::{
    Difference, Entry, Exit, ImageConfig, ImageInfo, Metadata, PortStream, ProcessInfo, Result, SandboxInfo,
    SnapshotInfo, Usage, WatchEvent,
};

/// Serves the calls on one running sandbox. Unless the sandbox is detached, dropping the driver that `spawn` made must
/// end the sandbox, without blocking.
///
/// The default file calls need a POSIX shell, coreutils or BusyBox in the image, and
/// [`Capability::Stdin`](crate::Capability::Stdin). They run a command for each
/// file, so override them where the runtime has a better way.
#[async_trait]
pub trait SandboxDriver: Send + Sync + 'static {
    /// Runs a command.
    async fn exec(&self, request: ExecRequest) -> Result<Execution>;

    /// Ends the sandbox. A sandbox that has already ended is a success.
    async fn teardown(&self, request: TeardownRequest) -> Result<Done>;

    /// Reports the sandbox's current settings and state.
    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo>;

    /// For a wrapper, the sandbox to which the defaults forward.
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        None
    }

    /// Reads the configuration of the sandbox's image.
    async fn image_config(&self, request: ImageConfigRequest) -> Result<ImageConfig> {
        self.inner()
            .ok_or_else(|| unsupported("image_config"))?
            .image_config(request)
            .await
    }

    /// Moves the end of the lifetime later.
    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.inner().ok_or_else(|| unsupported("extend"))?.extend(request).await
    }

    /// Freezes the workload. Commands and file calls then fail as [`Paused`](crate::ErrorKind::Paused).
    async fn pause(&self, request: PauseRequest) -> Result<Done> {
        self.inner().ok_or_else(|| unsupported("pause"))?.pause(request).await
    }

    /// Lets a paused workload continue.
    async fn resume(&self, request: ResumeRequest) -> Result<Done> {
        self.inner().ok_or_else(|| unsupported("resume"))?.resume(request).await
    }

    /// Takes a snapshot. If the future is dropped, no snapshot may be left behind.
    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        self.inner()
            .ok_or_else(|| unsupported("snapshot"))?
            .snapshot(request)
            .await
    }

    /// Rolls the sandbox back to a snapshot.
    async fn restore(&self, request: RestoreRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("restore"))?
            .restore(request)
            .await
    }

    /// Makes an image of the sandbox.
    async fn commit(&self, request: CommitRequest) -> Result<ImageInfo> {
        self.inner().ok_or_else(|| unsupported("commit"))?.commit(request).await
    }

    /// Stops a persistent sandbox. Calls on its commands and files then fail as [`Stopped`](crate::ErrorKind::Stopped).
    async fn stop(&self, request: StopRequest) -> Result<Done> {
        self.inner().ok_or_else(|| unsupported("stop"))?.stop(request).await
    }

    /// Streams the file changes since the image, as an OCI layer.
    async fn layer(&self, request: LayerRequest) -> Result<Listing<LayerItem>> {
        self.inner().ok_or_else(|| unsupported("layer"))?.layer(request).await
    }

    /// Lists the file changes.
    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        self.inner().ok_or_else(|| unsupported("diff"))?.diff(request).await
    }

    /// Writes to a command's input, resizes its terminal, signals it or kills it.
    async fn control(&self, request: ControlRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("control"))?
            .control(request)
            .await
    }

    /// Waits for a command's main process.
    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        self.inner().ok_or_else(|| unsupported("wait"))?.wait(request).await
    }

    /// Reads a command's log.
    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        self.inner().ok_or_else(|| unsupported("attach"))?.attach(request).await
    }

    /// Lists commands, oldest first.
    async fn processes(&self, request: ProcessesRequest) -> Result<Listing<ProcessInfo>> {
        self.inner()
            .ok_or_else(|| unsupported("processes"))?
            .processes(request)
            .await
    }

    /// Reports file changes.
    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        self.inner().ok_or_else(|| unsupported("watch"))?.watch(request).await
    }

    /// Reads extended attributes.
    async fn attributes(&self, request: AttributesRequest) -> Result<Attributes> {
        self.inner()
            .ok_or_else(|| unsupported("attributes"))?
            .attributes(request)
            .await
    }

    /// Sets or removes an extended attribute.
    async fn set_attribute(&self, request: SetAttributeRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("set_attribute"))?
            .set_attribute(request)
            .await
    }

    /// Connects to a port, or fails as [`PortClosed`](crate::ErrorKind::PortClosed).
    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        self.inner().ok_or_else(|| unsupported("dial"))?.dial(request).await
    }

    /// Replaces what the sandbox may contact.
    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("set_network"))?
            .set_network(request)
            .await
    }

    /// Forwards a port inside to an address that the policy allows.
    async fn forward(&self, request: ForwardRequest) -> Result<Forwarding> {
        self.inner()
            .ok_or_else(|| unsupported("forward"))?
            .forward(request)
            .await
    }

    /// Stores a secret's value for this client's proxy.
    async fn supply_secret(&self, request: SecretRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("supply_secret"))?
            .supply_secret(request)
            .await
    }

    /// Reports connections from now on.
    async fn observe(&self, request: ObserveRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("observe"))?
            .observe(request)
            .await
    }

    /// Reports the live processes, and the CPU time and memory used.
    async fn usage(&self, request: UsageRequest) -> Result<Usage> {
        self.inner().ok_or_else(|| unsupported("usage"))?.usage(request).await
    }

    /// Reads a file. A missing or forbidden file must fail this call, and not the stream.
    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        match self.inner() {
            Some(inner) => inner.read(request).await,
            None => via_exec::read(self, &request.at).await.map(Listing::new),
        }
    }

    /// Replaces a file.
    async fn write(&self, request: WriteRequest) -> Result<Done> {
        match self.inner() {
            Some(inner) => inner.write(request).await,
            None => via_exec::write(self, request).await,
        }
    }

    /// Describes a path.
    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        match self.inner() {
            Some(inner) => inner.stat(request).await,
            None => via_exec::stat(self, &request.at).await,
        }
    }

    /// Lists a folder.
    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        match self.inner() {
            Some(inner) => inner.read_dir(request).await,
            None => via_exec::read_dir(self, &request.at).await.map(Listing::of),
        }
    }

    /// Makes a folder.
    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        match self.inner() {
            Some(inner) => inner.mkdir(request).await,
            None => via_exec::mkdir(self, &request.at).await,
        }
    }

    /// Moves a path.
    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        match self.inner() {
            Some(inner) => inner.rename(request).await,
            None => via_exec::rename(self, request).await,
        }
    }

    /// Removes a path.
    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        match self.inner() {
            Some(inner) => inner.remove(request).await,
            None => via_exec::remove(self, request).await,
        }
    }

    /// Merges a tree into a folder.
    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        match self.inner() {
            Some(inner) => inner.upload(request).await,
            None => via_exec::upload(self, request).await,
        }
    }

    /// Streams the tree under a folder.
    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        match self.inner() {
            Some(inner) => inner.download(request).await,
            None => via_exec::download(self, &request.at).await.map(Listing::new),
        }
    }

    /// Reports what has changed under a folder. This method is no part of the API.
    ///
    /// The default does not forward, so that a wrapper which guards the file calls sees every read.
    #[doc(hidden)]
    async fn scan(&self, _: ScanRequest) -> Result<Listing<ScanItem>> {
        Err(unsupported("scan"))
    }

    /// Lists or searches a tree. This method is no part of the API, and its default does not forward either.
    #[doc(hidden)]
    async fn find(&self, _: FindRequest) -> Result<Listing<Bytes>> {
        Err(unsupported("find"))
    }
}

extensible! {
    /// Asks for the sandbox to end.
    TeardownRequest();

    /// Asks for a persistent sandbox's processes to end. A sandbox that is already stopped is a success.
    StopRequest() {
        /// Whether the next start continues the processes.
        keep_memory: bool,
    };

    /// Asks for the sandbox's current settings and state.
    InfoRequest();

    /// Asks for the configuration of the sandbox's image.
    ImageConfigRequest();

    /// Asks for a TCP connection to a server in the sandbox, whichever address it is bound to.
    DialRequest(
        /// The port.
        port: u16,
    );

    /// A connection that has been made.
    Dialled(
        /// The connection's byte stream.
        stream: PortStream,
    );

    /// Asks for the live processes, and the CPU time and memory used.
    UsageRequest();

    /// Asks for a longer lifetime.
    ExtendRequest(
        /// The least time that should remain.
        remaining: Duration,
    );

    /// The lifetime after an extension.
    Extended(
        /// When the lifetime ends.
        expires_at: SystemTime,
    );
}
