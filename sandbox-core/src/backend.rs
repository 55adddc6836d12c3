//! A handle on one kind of sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future, stream};

use crate::candidates::{Candidates, SharedDriver};
use crate::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, FindSnapshotRequest, GcRequest, ListRequest,
    ProbeRequest, Reporter, SnapshotsRequest, SpawnRequest,
};
use crate::guards::TeardownGuard;
use crate::internal::Home;
use crate::volumes::{open_up_shared_volumes, prepare_volumes};
use crate::{
    Capabilities, Capability, Caveat, Error, Isolation, Progress, Result, Sandbox, SandboxId, SandboxInfo, SnapshotId,
    SnapshotInfo, Spec, Streamed,
};

/// Spawns and finds sandboxes, and removes the remains of dead ones. Clones share the backend.
///
/// The backend `auto` describes itself as the local backend that it prefers. It falls back to the other local backends
/// for a spec that the preferred one cannot honour, or that one of its caveats
/// [is likely to affect](Caveat::is_likely_to_affect).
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
    candidates: Arc<Candidates>,
    description: Arc<Description>,
    progress: Reporter,
}

impl Backend {
    /// Makes a handle on a driver of your own.
    pub fn new(driver: Arc<dyn BackendDriver>) -> Self {
        Self::from_candidates(Candidates::single(driver))
    }

    pub(crate) fn from_candidates(candidates: Candidates) -> Self {
        Self {
            description: candidates.preferred.describe().into(),
            candidates: candidates.into(),
            progress: Reporter::default(),
        }
    }

    /// A handle that uses only `driver`, and keeps this handle's progress listener.
    pub(crate) fn with_driver(&self, driver: SharedDriver) -> Self {
        Self {
            progress: self.progress.clone(),
            ..Self::new(driver)
        }
    }

    /// The driver that took the snapshot `id`, or else the preferred driver, which may be able to read the snapshot.
    pub(crate) async fn driver_for_snapshot(&self, id: &SnapshotId) -> Result<SharedDriver> {
        let named = self.candidates.driver_named(id.backend()).await;
        named.unwrap_or_else(|| Ok(self.driver()))
    }

    /// The driver that made the sandbox `id`.
    pub(crate) async fn driver_for_sandbox(&self, id: &SandboxId) -> Result<SharedDriver> {
        self.candidates.driver_named(id.backend()).await.unwrap_or_else(|| {
            let error = Error::invalid(format!("{id} belongs to another backend"));
            Err(error.with_fix(format!("open `{}`", id.backend())))
        })
    }

    pub(crate) fn progress(&self) -> Reporter {
        self.progress.clone()
    }

    /// Calls `listener` with the progress of slow steps in `spawn` and `pull`. The listener must not block.
    #[must_use]
    pub fn on_progress(mut self, listener: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.progress = Reporter::new(listener);
        self
    }

    /// Returns this backend with `wrapper` around its driver. For `auto`, the wrapper goes around each driver that may
    /// be picked. To wrap each sandbox's driver, use [`wrap_sandboxes`](Self::wrap_sandboxes), which also holds at
    /// [`connect`](Self::connect) and [`start`](Self::start).
    #[must_use]
    pub fn wrapped(
        &self,
        wrapper: impl Fn(Arc<dyn BackendDriver>) -> Arc<dyn BackendDriver> + Send + Sync + 'static,
    ) -> Self {
        Self {
            progress: self.progress.clone(),
            ..Self::from_candidates(self.candidates.wrapped(Arc::new(wrapper)))
        }
    }

    /// The driver behind this handle, for a wrapper to forward to.
    pub fn driver(&self) -> Arc<dyn BackendDriver> {
        Arc::clone(&self.candidates.preferred)
    }

    /// The backend's name, as [`Registry::open`](crate::Registry::open) takes it.
    pub fn name(&self) -> &str {
        &self.description.name
    }

    /// How strongly the backend isolates workloads from the host.
    pub fn isolation(&self) -> Isolation {
        self.description.isolation
    }

    /// What the backend can do on this host, for this user.
    pub fn capabilities(&self) -> &Capabilities {
        &self.description.capabilities
    }

    /// How programs on this backend and this host may behave otherwise than under plain `docker run`.
    pub fn caveats(&self) -> &[Caveat] {
        &self.description.caveats
    }

    /// Facts for people, such as the runtime's version.
    pub fn details(&self) -> &BTreeMap<String, String> {
        &self.description.details
    }

    /// Checks that the runtime really works on this host. If it does not, the error says why, and how to fix it.
    pub async fn probe(&self) -> Result<()> {
        self.candidates
            .try_in_order("probe", |driver| async move {
                driver.probe(ProbeRequest::new()).await.map(drop)
            })
            .await
    }

    /// Starts a sandbox from an image, a snapshot or an archive, and pulls the image first if need be. Dropping the
    /// future leaves nothing behind.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(backend: Backend) -> Result<()> {
    /// let spec = Spec::image("python:3.12").memory(ByteSize::gib(2)).allow("pypi.org");
    /// let sandbox = backend.spawn(spec).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for a spec that no backend could accept.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for an option that this backend cannot enforce.
    /// - [`Unavailable`](crate::ErrorKind::Unavailable) if the runtime cannot run here.
    /// - [`ImageNotFound`](crate::ErrorKind::ImageNotFound), [`InvalidImage`](crate::ErrorKind::InvalidImage) or
    ///   [`Unauthorized`](crate::ErrorKind::Unauthorized) if the image cannot be used.
    /// - [`AlreadyExists`](crate::ErrorKind::AlreadyExists) if a member of the group has the host name.
    /// - [`QuotaExceeded`](crate::ErrorKind::QuotaExceeded) if a quota has no room.
    /// - [`NotReady`](crate::ErrorKind::NotReady) if the entry point does not start, or does not become healthy.
    /// - For a snapshot or an archive, also [`NotFound`](crate::ErrorKind::NotFound),
    ///   [`InvalidData`](crate::ErrorKind::InvalidData), [`ImageMismatch`](crate::ErrorKind::ImageMismatch) and
    ///   [`HookFailed`](crate::ErrorKind::HookFailed).
    pub async fn spawn(&self, mut spec: Spec) -> Result<Sandbox> {
        let spawned = async {
            let sandbox = match spec.take_snapshot_or_archive()? {
                Some(source) => Box::pin(self.restore(source, spec.clone())).await?,
                None => self.spawn_on_first_capable(spec.clone()).await?,
            };
            Box::pin(sandbox.with_entrypoint_of(&spec)).await
        };
        spawned.await.map_err(|error| error.during(self.name(), "spawn"))
    }

    /// Gives `spec` to the first driver that can honour it. Any snapshot or archive has been resolved by now.
    pub(crate) async fn spawn_on_first_capable(&self, spec: Spec) -> Result<Sandbox> {
        spec.validate()?;
        let attempt = |driver| self.spawn_on(driver, spec.clone());
        let relevant_caveat = |description: Description| {
            let mut caveats = description.caveats.into_iter();
            caveats.find(|caveat| caveat.is_likely_to_affect(&spec))
        };
        self.candidates
            .try_preferring_no_caveat("spawn", relevant_caveat, attempt)
            .await
    }

    async fn spawn_on(&self, driver: SharedDriver, spec: Spec) -> Result<Sandbox> {
        spec.check_against(&driver.describe())?;
        let backend = self.with_driver(Arc::clone(&driver));
        let has_volumes = spec.get_mounts().iter().any(|mount| mount.get_volume().is_some());
        let spec = prepare_volumes_boxed(&backend, spec).await?;
        let secrets = spec.get_secrets().to_vec();
        let mut request = SpawnRequest::new(spec);
        request.progress = self.progress.clone();

        let started = Instant::now();
        tracing::debug!("spawning a sandbox");
        let opened = driver.spawn(request).await.inspect_err(|error| {
            tracing::debug!(kind = ?error.kind(), elapsed = ?started.elapsed(), "the spawn failed");
        })?;
        let sandbox = Sandbox::new(opened, backend);
        *sandbox.supplied_secrets() = secrets;
        tracing::debug!(sandbox = %sandbox.id(), elapsed = ?started.elapsed(), "the sandbox is ready");
        if has_volumes {
            let guard = TeardownGuard::new(sandbox.clone());
            return guard.keep_after(Box::pin(open_up_shared_volumes(&sandbox))).await;
        }
        Ok(sandbox)
    }

    /// Connects to a running or stopped sandbox, from any process. The handle does not keep the sandbox alive.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(backend: Backend, saved_id: &str) -> Result<()> {
    /// let sandbox = backend.connect(&saved_id.parse()?).await?;
    /// println!("{}", sandbox.files().read_text("report.md").await?);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Gone`](crate::ErrorKind::Gone) if the sandbox has ended or is unknown, which [`Error::end_cause`] tells apart,
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for another backend's id, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Detach`].
    pub async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        let connected = async {
            let driver = self.driver_for_sandbox(id).await?;
            driver
                .describe()
                .capabilities
                .require(Capability::Detach, "`connect`")?;
            let started = Instant::now();
            let opened = driver.connect(ConnectRequest::new(id.clone())).await?;
            tracing::debug!(sandbox = %id, elapsed = ?started.elapsed(), "connected to the sandbox");
            Ok(Sandbox::new(opened, self.with_driver(driver)))
        };
        connected
            .await
            .map_err(|error: Error| error.during(id.backend(), "connect"))
    }

    /// Lists the running and the stopped sandboxes that match `filter`.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Labels`].
    pub async fn list(&self, filter: Filter) -> Result<Vec<SandboxInfo>> {
        self.list_stream(filter).try_collect().await
    }

    /// Like [`list`](Self::list), but fetches the sandboxes as the stream is read.
    pub fn list_stream(&self, filter: Filter) -> Streamed<SandboxInfo> {
        let backend = self.clone();
        let hint = filter.clone();
        let listings = async move {
            let list = |driver: SharedDriver| {
                let request = ListRequest::new(hint.clone());
                async move { Ok(driver.list(request).await?.items) }
            };
            Ok(stream::iter(backend.for_each_driver("list", Capability::Labels, list).await?).flatten())
        };
        listings
            .try_flatten_stream()
            .try_filter(move |info| future::ready(filter.matches(info)))
            .boxed()
    }

    /// Removes the remains of sandboxes whose owners have died, and nothing else.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Labels`].
    pub async fn gc(&self) -> Result<GcReport> {
        let collect = |driver: SharedDriver| async move { driver.gc(GcRequest::new()).await };
        let reports = self.for_each_driver("gc", Capability::Labels, collect).await?;
        Ok(GcReport::new(
            reports.into_iter().flat_map(|report| report.removed).collect(),
        ))
    }

    /// Lists the snapshots that this backend has taken, oldest first.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::FilesSnapshot`].
    pub async fn snapshots(&self) -> Result<Vec<SnapshotInfo>> {
        let list = |driver: SharedDriver| async move {
            driver
                .snapshots(SnapshotsRequest::new())
                .await?
                .items
                .try_collect::<Vec<_>>()
                .await
        };
        let mut snapshots = self
            .for_each_driver("snapshots", Capability::FilesSnapshot, list)
            .await?
            .concat();
        snapshots.sort_by_key(|snapshot| snapshot.created_at);
        Ok(snapshots)
    }

    /// Describes one snapshot.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such snapshot.
    pub async fn find_snapshot(&self, id: &SnapshotId) -> Result<SnapshotInfo> {
        self.call("find_snapshot", Capability::FilesSnapshot, async {
            let driver = self.driver_for_snapshot(id).await?;
            driver.find_snapshot(FindSnapshotRequest::new(id.clone())).await
        })
        .await
    }

    /// Deletes a snapshot. Sandboxes that started from the snapshot keep running.
    ///
    /// # Errors
    ///
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is no such snapshot.
    pub async fn delete_snapshot(&self, id: &SnapshotId) -> Result<()> {
        let deleted = async {
            let driver = self.driver_for_snapshot(id).await?;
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

    /// Runs `work` if the backend has `capability`, and adds the backend's and the operation's names to any error.
    pub(crate) async fn call<T>(
        &self,
        operation: &'static str,
        capability: Capability,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let checked = async {
            self.capabilities().require(capability, &format!("`{operation}`"))?;
            work.await
        };
        checked.await.map_err(|error| error.during(self.name(), operation))
    }

    /// Runs `attempt` on each driver that has `capability`, until one does not refuse.
    pub(crate) async fn on_first_capable<T, F>(
        &self,
        operation: &'static str,
        capability: Capability,
        attempt: impl Fn(SharedDriver) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let checked = |driver: SharedDriver| {
            let allowed = driver
                .describe()
                .capabilities
                .require(capability, &format!("`{operation}`"));
            future::ready(allowed).and_then(|()| attempt(driver))
        };
        self.candidates.try_in_order(operation, checked).await
    }

    /// Where the backend keeps its volumes and caches.
    pub(crate) fn home(&self) -> Result<Home> {
        self.description.home.clone().map_or_else(Home::from_env, Ok)
    }

    /// Runs `work` on each available driver that has `capability`. Fails if the preferred driver lacks the capability.
    pub(crate) async fn for_each_driver<T, F>(
        &self,
        operation: &'static str,
        capability: Capability,
        work: impl Fn(SharedDriver) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T>>,
    {
        self.capabilities()
            .require(capability, &format!("`{operation}`"))
            .map_err(|error| error.during(self.name(), operation))?;
        let mut results = Vec::new();
        for driver in self.candidates.available().await? {
            let Description { name, capabilities, .. } = driver.describe();
            if capabilities.supports(capability) {
                results.push(work(driver).await.map_err(|error| error.during(&name, operation))?);
            }
        }
        Ok(results)
    }
}

/// The future is boxed because it is recursive: filling a volume spawns a sandbox.
fn prepare_volumes_boxed(backend: &Backend, spec: Spec) -> future::BoxFuture<'_, Result<Spec>> {
    Box::pin(prepare_volumes(backend, spec))
}

/// Where `backend` keeps its state and its caches.
pub fn home_of(backend: &Backend) -> Result<Home> {
    backend.home()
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
    group: Option<String>,
}

impl Filter {
    /// Matches every sandbox.
    pub fn all() -> Self {
        Self::default()
    }

    /// Also requires a sandbox to have this label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.push((key.into(), value.into()));
        self
    }

    /// Also requires a sandbox to be a member of this group.
    #[must_use]
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = Some(name.into());
        self
    }

    /// The group of which a sandbox must be a member, if any.
    pub fn get_group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    /// The labels that a sandbox must have.
    pub fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    fn matches(&self, info: &SandboxInfo) -> bool {
        let has_label = |(key, value): &(String, String)| info.labels.get(key) == Some(value);
        self.labels.iter().all(has_label) && (self.group.is_none() || self.group == info.group)
    }
}

/// What [`Backend::gc`] did.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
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
