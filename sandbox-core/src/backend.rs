//! A handle on one kind of sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future, stream};

use crate::choice::{Choice, Driver};
use crate::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, GcRequest, ImagesRequest, ListRequest,
    ProbeRequest, PruneRequest, PullRequest, Reporter, SnapshotsRequest, SpawnRequest,
};
use crate::{
    Capabilities, Capability, Error, ImageInfo, Isolation, Progress, PruneReport, Result, Sandbox, SandboxId,
    SandboxInfo, SnapshotId, SnapshotInfo, Spec, Streamed,
};

/// Spawns, finds and collects sandboxes. Clones share the backend.
///
/// `auto` describes itself as the backend that it prefers, and turns to the others for a spec that
/// this one cannot honour.
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(backend: Backend) -> Result<()> {
/// let sandbox = backend.spawn(Spec::new().label("job", "42").detached()).await?;
/// for found in backend.list(Filter::all().label("job", "42")).await? {
///     backend.connect(&found.id).await?.teardown().await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Backend {
    choice: Arc<Choice>,
    description: Arc<Description>,
    progress: Reporter,
}

impl Backend {
    /// A handle on your own backend.
    pub fn new(driver: Arc<dyn BackendDriver>) -> Self {
        Self::of(Choice::only(driver))
    }

    pub(crate) fn of(choice: Choice) -> Self {
        Self {
            description: choice.preferred.describe().into(),
            choice: choice.into(),
            progress: Reporter::default(),
        }
    }

    /// One of this handle's drivers alone.
    pub(crate) fn with_driver(&self, driver: Driver) -> Self {
        Self {
            progress: self.progress.clone(),
            ..Self::new(driver)
        }
    }

    pub(crate) async fn named(&self, name: &str) -> Option<Result<Driver>> {
        self.choice.named(name).await
    }

    /// Has `listener` told of slow steps in `spawn` and `pull`. It must not block.
    #[must_use]
    pub fn on_progress(mut self, listener: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.progress = Reporter::new(listener);
        self
    }

    /// This backend with `wrapper` around its driver, or for `auto`, around each that it may pick.
    #[must_use]
    pub fn wrapped(
        &self,
        wrapper: impl Fn(Arc<dyn BackendDriver>) -> Arc<dyn BackendDriver> + Send + Sync + 'static,
    ) -> Self {
        Self {
            progress: self.progress.clone(),
            ..Self::of(self.choice.wrapped(Arc::new(wrapper)))
        }
    }

    /// The driver behind this handle, for a wrapper to forward to.
    pub fn driver(&self) -> Arc<dyn BackendDriver> {
        Arc::clone(&self.choice.preferred)
    }

    /// Its name, as [`Registry::open`](crate::Registry::open) takes it.
    pub fn name(&self) -> &str {
        &self.description.name
    }

    /// What stands between its workloads and the host.
    pub fn isolation(&self) -> Isolation {
        self.description.isolation
    }

    /// What it can do on this host, for this user.
    pub fn capabilities(&self) -> &Capabilities {
        &self.description.capabilities
    }

    /// Facts for people, such as the runtime's version.
    pub fn details(&self) -> &BTreeMap<String, String> {
        &self.description.details
    }

    /// Proves that the runtime really works on this host, or says why not and how to fix it.
    pub async fn probe(&self) -> Result<()> {
        self.choice
            .first_able("probe", |driver| async move {
                driver.probe(ProbeRequest::new()).await.map(drop)
            })
            .await
    }

    /// Starts a sandbox, fresh or from a saved state, fetching its image first if need be.
    /// An option that cannot be enforced is
    /// [`Unsupported`](crate::ErrorKind::Unsupported). Dropping the future leaves nothing behind.
    pub async fn spawn(&self, mut spec: Spec) -> Result<Sandbox> {
        let spawned = async {
            match spec.take_source()? {
                Some(source) => Box::pin(self.restore(source, spec)).await,
                None => self.spawn_fresh(spec).await,
            }
        };
        spawned.await.map_err(|error| error.during(self.name(), "spawn"))
    }

    pub(crate) async fn spawn_fresh(&self, spec: Spec) -> Result<Sandbox> {
        spec.validate()?;
        let attempt = |driver: Driver| {
            let mut request = SpawnRequest::new(spec.clone());
            request.progress = self.progress.clone();
            async move {
                request.spec.check_against(&driver.describe())?;
                let secrets = request.spec.get_secrets().to_vec();
                let sandbox = Sandbox::new(driver.spawn(request).await?, self.with_driver(driver));
                *sandbox.supplied() = secrets;
                Ok(sandbox)
            }
        };
        self.choice.first_able("spawn", attempt).await
    }

    /// A handle on a running sandbox, from any process. It does not keep the sandbox alive.
    pub async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        let connected = async {
            let driver = self.named(id.backend()).await.ok_or_else(|| {
                Error::invalid(format!("{id} belongs to another backend")).with_fix(format!("open `{}`", id.backend()))
            })??;
            driver
                .describe()
                .capabilities
                .require(Capability::Detach, "`connect`")?;
            Ok(Sandbox::new(
                driver.connect(ConnectRequest::new(id.clone())).await?,
                self.with_driver(driver),
            ))
        };
        connected
            .await
            .map_err(|error: Error| error.during(id.backend(), "connect"))
    }

    /// The running sandboxes that match `filter`.
    pub async fn list(&self, filter: Filter) -> Result<Vec<SandboxInfo>> {
        self.list_stream(filter).try_collect().await
    }

    /// Like [`list`](Self::list), fetched as the stream is read.
    pub fn list_stream(&self, filter: Filter) -> Streamed<SandboxInfo> {
        let (backend, wanted) = (self.clone(), filter.clone());
        let listings = async move {
            let list = |driver: Driver| {
                let request = ListRequest::new(filter.clone());
                async move { Ok(driver.list(request).await?.items) }
            };
            Ok(stream::iter(backend.on_each("list", Capability::Labels, list).await?).flatten())
        };
        listings
            .try_flatten_stream()
            .try_filter(move |info| future::ready(wanted.matches(info)))
            .boxed()
    }

    /// Removes what dead owners left behind, and nothing else.
    pub async fn gc(&self) -> Result<GcReport> {
        let reports = self.on_each("gc", Capability::Labels, |driver| async move {
            driver.gc(GcRequest::new()).await
        });
        Ok(GcReport::new(
            reports.await?.into_iter().flat_map(|report| report.removed).collect(),
        ))
    }

    /// The snapshots that this backend has taken, oldest first.
    pub async fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let list = |driver: Driver| async move {
            driver
                .snapshots(SnapshotsRequest::new())
                .await?
                .items
                .try_collect::<Vec<_>>()
                .await
        };
        let mut listed = self
            .on_each("snapshots", Capability::FilesSnapshot, list)
            .await?
            .concat();
        listed.sort_by_key(|snapshot| snapshot.created_at);
        Ok(listed)
    }

    /// Deletes a snapshot. Sandboxes that started from it go on. One that does not exist is
    /// [`NotFound`](crate::ErrorKind::NotFound).
    pub async fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let deleted = async {
            let driver = self.holder_of(id).await?;
            driver
                .describe()
                .capabilities
                .require(Capability::FilesSnapshot, "`delete_snapshot`")?;
            driver
                .delete_snapshot(DeleteSnapshotRequest::new(id.clone()))
                .await
                .map(drop)
        };
        deleted
            .await
            .map_err(|error| error.during(id.backend(), "delete_snapshot"))
    }

    /// Gets `image` ready, so that no spawn has to wait for it. Unlike `spawn`, this asks the
    /// registry again what a tag means.
    pub async fn pull(&self, image: &str) -> Result<ImageInfo> {
        let attempt = |driver: Driver| {
            let mut request = PullRequest::new(image.to_owned());
            request.progress = self.progress.clone();
            async move {
                driver.describe().capabilities.require(Capability::Images, "`pull`")?;
                driver.pull(request).await
            }
        };
        self.choice.first_able("pull", attempt).await
    }

    /// The images that are ready.
    pub async fn images(&self) -> Result<Vec<ImageInfo>> {
        let list = |driver: Driver| async move {
            driver
                .images(ImagesRequest::new())
                .await?
                .items
                .try_collect::<Vec<_>>()
                .await
        };
        Ok(self.on_each("images", Capability::Images, list).await?.concat())
    }

    /// Removes sandkit's own copies of images, except those that a sandbox or a snapshot needs.
    pub async fn prune_images(&self) -> Result<PruneReport> {
        let prune = |driver: Driver| async move { driver.prune(PruneRequest::new()).await };
        let reports = self.on_each("prune_images", Capability::Images, prune).await?;
        Ok(PruneReport::new(
            reports.into_iter().flat_map(|report| report.removed).collect(),
        ))
    }

    /// Does `work` on each usable driver that has the capability. The preferred one must.
    async fn on_each<T, F>(
        &self,
        operation: &'static str,
        needs: Capability,
        work: impl Fn(Driver) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T>>,
    {
        self.capabilities()
            .require(needs, &format!("`{operation}`"))
            .map_err(|error| error.during(self.name(), operation))?;
        let mut results = Vec::new();
        for driver in self.choice.usable().await? {
            let Description { name, capabilities, .. } = driver.describe();
            if capabilities.supports(needs) {
                results.push(work(driver).await.map_err(|error| error.during(&name, operation))?);
            }
        }
        Ok(results)
    }
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Backend").field(&self.name()).finish()
    }
}

/// Chooses sandboxes for [`Backend::list`].
#[derive(Debug, Clone, Default)]
pub struct Filter {
    labels: Vec<(String, String)>,
}

impl Filter {
    /// Matches every sandbox.
    pub fn all() -> Self {
        Self::default()
    }

    /// Also requires this label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.push((key.into(), value.into()));
        self
    }

    /// The labels required.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    fn matches(&self, info: &SandboxInfo) -> bool {
        self.labels
            .iter()
            .all(|(key, value)| info.labels.get(key) == Some(value))
    }
}

/// What [`Backend::gc`] did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct GcReport {
    /// The sandboxes whose remains were removed.
    pub removed: Vec<SandboxId>,
}

impl GcReport {
    /// A report that `removed` are gone.
    pub fn new(removed: Vec<SandboxId>) -> Self {
        Self { removed }
    }
}
