//! The traits for opening a backend and managing its sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{
    DeleteSnapshotRequest, Done, FindSnapshotRequest, Listing, Reporter, SandboxDriver, SnapshotsRequest, async_trait,
    unsupported,
};
use crate::{
    Capabilities, Caveat, Filter, GcReport, ImageDetails, ImageInfo, Isolation, PruneReport, Result, SandboxId,
    SandboxInfo, SnapshotInfo, Spec, SpecReport,
};

/// Opens a backend by name, once it is in a [`Registry`](crate::Registry).
#[async_trait]
pub trait BackendFactory: Send + Sync + 'static {
    /// The backend's name: lower-case letters, digits and `_`.
    fn name(&self) -> &str;

    /// The keys allowed after `NAME?`. The registry refuses any other.
    fn settings(&self) -> &[&str] {
        &[]
    }

    /// Whether `auto` may pick this backend: true for a local backend that runs native programs.
    fn joins_auto(&self) -> bool {
        false
    }

    /// The backend's isolation and capabilities on the most capable host, runtime and settings.
    fn best_case(&self) -> Option<Description> {
        None
    }

    /// What a spawn would refuse or add a caveat for, beyond what the backend's [`Description`] shows. This must need
    /// no runtime and no login.
    async fn check(&self, _request: CheckRequest) -> Result<SpecReport> {
        Ok(SpecReport::new())
    }

    /// Finds the runtime, and learns what it can do on this host. A missing runtime is
    /// [`Unavailable`](crate::ErrorKind::Unavailable), with the fix.
    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>>;
}

/// The `KEY=VALUE` pairs after a backend's name.
#[derive(Clone, Default)]
pub struct Settings(pub(crate) BTreeMap<String, String>);

impl Settings {
    /// The value given for `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }
}

/// Shows only the keys: a value may be a credential.
impl std::fmt::Debug for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Spawns and manages one kind of sandbox.
#[async_trait]
pub trait BackendDriver: Send + Sync + 'static {
    /// Describes the backend. The call must be cheap, and give the same answer every time.
    fn describe(&self) -> Description;

    /// Starts a sandbox. If the future is dropped, nothing may be left behind.
    async fn spawn(&self, request: SpawnRequest) -> Result<Opened>;

    /// For a wrapper, the backend to which the defaults forward.
    ///
    /// A sandbox's driver comes from `spawn`, `connect` or `start`, so a wrapper that wraps the driver must override all
    /// three. [`Backend::wrap_sandboxes`](crate::Backend::wrap_sandboxes) does that. The defaults of `connect` and
    /// `start` log a warning when they forward.
    fn inner(&self) -> Option<&dyn BackendDriver> {
        None
    }

    /// Checks that the runtime works, more thoroughly than [`BackendFactory::open`] did.
    async fn probe(&self, request: ProbeRequest) -> Result<Done> {
        match self.inner() {
            Some(inner) => inner.probe(request).await,
            None => Ok(Done::new()),
        }
    }

    /// Opens a running or stopped sandbox, or fails as [`Gone`](crate::ErrorKind::Gone).
    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        let inner = self.inner().ok_or_else(|| unsupported("connect"))?;
        warn_of_unwrapped_sandbox::<Self>("connect");
        inner.connect(request).await
    }

    /// Starts a stopped sandbox again. A sandbox that runs is opened as by `connect`.
    async fn start(&self, request: StartRequest) -> Result<Opened> {
        let inner = self.inner().ok_or_else(|| unsupported("start"))?;
        warn_of_unwrapped_sandbox::<Self>("start");
        inner.start(request).await
    }

    /// Lists the running and the stopped sandboxes. The filter is only a hint, because the handle applies it too.
    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        self.inner().ok_or_else(|| unsupported("list"))?.list(request).await
    }

    /// Removes the remains of sandboxes whose owners have died.
    async fn gc(&self, request: GcRequest) -> Result<GcReport> {
        self.inner().ok_or_else(|| unsupported("gc"))?.gc(request).await
    }

    /// Pulls and unpacks an image.
    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        self.inner().ok_or_else(|| unsupported("pull"))?.pull(request).await
    }

    /// Lists the images that can start without a pull.
    async fn images(&self, request: ImagesRequest) -> Result<Listing<ImageInfo>> {
        self.inner().ok_or_else(|| unsupported("images"))?.images(request).await
    }

    /// Removes the copies of images that sandkit made and no sandbox uses.
    async fn prune(&self, request: PruneRequest) -> Result<PruneReport> {
        self.inner().ok_or_else(|| unsupported("prune"))?.prune(request).await
    }

    /// Reads an image's id and configuration, after pulling the image if need be.
    async fn inspect_image(&self, request: InspectImageRequest) -> Result<ImageDetails> {
        self.inner()
            .ok_or_else(|| unsupported("inspect_image"))?
            .inspect_image(request)
            .await
    }

    /// Gives an image a local name, as a commit does.
    async fn tag_image(&self, request: TagImageRequest) -> Result<ImageInfo> {
        self.inner()
            .ok_or_else(|| unsupported("tag_image"))?
            .tag_image(request)
            .await
    }

    /// Writes an image as an archive that `docker load` takes.
    async fn save_image(&self, request: SaveImageRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("save_image"))?
            .save_image(request)
            .await
    }

    /// Forgets an image's local name, or fails as [`ImageNotFound`](crate::ErrorKind::ImageNotFound).
    async fn remove_image(&self, request: RemoveImageRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("remove_image"))?
            .remove_image(request)
            .await
    }

    /// Lists the snapshots that this backend took.
    async fn snapshots(&self, request: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.inner()
            .ok_or_else(|| unsupported("snapshots"))?
            .snapshots(request)
            .await
    }

    /// Describes a snapshot that this backend can start from.
    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.inner()
            .ok_or_else(|| unsupported("find_snapshot"))?
            .find_snapshot(request)
            .await
    }

    /// Deletes a snapshot, or fails as [`NotFound`](crate::ErrorKind::NotFound).
    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.inner()
            .ok_or_else(|| unsupported("delete_snapshot"))?
            .delete_snapshot(request)
            .await
    }
}

/// A wrapper that overrides only `spawn` may hold a rule, which the sandbox from `method` would silently lack.
fn warn_of_unwrapped_sandbox<Wrapper: ?Sized>(method: &str) {
    tracing::warn!(
        wrapper = std::any::type_name::<Wrapper>(),
        method,
        "the wrapper does not see this sandbox's calls: override the method, or use `Backend::wrap_sandboxes`"
    );
}

/// What a backend is, and can do on this host.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Description {
    /// The backend's name, which starts each of its ids.
    pub name: String,
    /// How strongly the backend isolates workloads from the host.
    pub isolation: Isolation,
    /// What the backend can do.
    pub capabilities: Capabilities,
    /// How programs may behave otherwise than under plain `docker run`. The driver copies those that
    /// [apply](Caveat::can_affect) to a sandbox into its [`SandboxInfo`].
    pub caveats: Vec<Caveat>,
    /// Facts for people, such as the runtime's version.
    pub details: BTreeMap<String, String>,
    /// On a service, how long a sandbox may outlive an owner that has died.
    pub lease: Option<std::time::Duration>,
    /// Where the backend keeps its state, if not in the home that the environment names.
    #[doc(hidden)]
    pub home: Option<crate::internal::Home>,
}

impl Description {
    /// A description with no caveats and no details.
    pub fn new(name: impl Into<String>, isolation: Isolation, capabilities: Capabilities) -> Self {
        Self {
            name: name.into(),
            isolation,
            capabilities,
            caveats: Vec::new(),
            details: BTreeMap::new(),
            lease: None,
            home: None,
        }
    }
}

extensible! {
    /// Asks for a sandbox.
    SpawnRequest(
        /// The sandbox's spec.
        spec: Spec,
    ) {
        /// Where to report slow steps.
        progress: Reporter,
    };

    /// Asks what a backend would make of a spec.
    CheckRequest(
        /// The settings with which the backend would be opened.
        settings: Settings,
        /// The spec, which is valid.
        spec: Spec,
    );

    /// Asks for an image to be pulled. A tag is resolved again, even if its image is stored.
    PullRequest(
        /// The image's reference or path.
        image: String,
    ) {
        /// Where to report slow steps.
        progress: Reporter,
    };

    /// Asks about an image. A tag that is stored is not resolved again.
    InspectImageRequest(
        /// The image's name or path.
        image: String,
    ) {
        /// Where to report slow steps.
        progress: Reporter,
        /// Whether only an image with a local name counts. Any other is then `ImageNotFound`.
        is_named_only: bool,
    };

    /// Asks for an image to get a local name. An earlier image of that name is replaced.
    TagImageRequest(
        /// The image's present name or path.
        image: String,
        /// The new name.
        name: String,
    ) {
        /// Where to report slow steps.
        progress: Reporter,
    };

    /// Asks for an image to be written to a file, which must be replaced whole or not at all.
    SaveImageRequest(
        /// The image's name or path.
        image: String,
        /// The file on the host.
        file: std::path::PathBuf,
    ) {
        /// Where to report slow steps.
        progress: Reporter,
    };

    /// Asks for the images that are ready.
    ImagesRequest();

    /// Asks for unused images to be removed.
    PruneRequest();

    /// Asks for a running sandbox.
    ConnectRequest(
        /// The sandbox's id.
        id: SandboxId,
    );

    /// Asks for a stopped sandbox to run again.
    StartRequest(
        /// The sandbox's id.
        id: SandboxId,
    ) {
        /// Whether to discard any memory that the stop kept.
        files_only: bool,
        /// Where to report slow steps.
        progress: Reporter,
    };

    /// Asks for a committed image to be removed.
    RemoveImageRequest(
        /// The image's name.
        name: String,
    ) {
        /// Whether to also remove the backend's own copies of the image, unless a sandbox or a snapshot needs them.
        removes_copies: bool,
    };

    /// A sandbox that is ready for calls.
    Opened(
        /// The driver that serves the sandbox's calls.
        driver: Arc<dyn SandboxDriver>,
        /// The sandbox's settings and state.
        info: SandboxInfo,
    );

    /// Asks for the running sandboxes.
    ListRequest(
        /// The labels that the sandboxes must have.
        filter: Filter,
    );

    /// Asks for garbage collection.
    GcRequest();

    /// Asks whether the runtime works.
    ProbeRequest();
}
