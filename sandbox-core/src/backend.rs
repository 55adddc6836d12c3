//! A handle on one kind of sandbox.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, future, stream};
use tracing::Instrument;

use crate::driver::{BackendDriver, ConnectRequest, Description, GcRequest, ListRequest, ProbeRequest, SpawnRequest};
use crate::{
    Capabilities, Capability, Error, ErrorKind, Isolation, Result, Sandbox, SandboxId, SandboxInfo, Spec, Streamed,
};

pub(crate) const AUTO: &str = "auto";

/// Spawns, finds and collects sandboxes. Clones share the backend.
#[derive(Clone)]
pub struct Backend(Arc<Inner>);

struct Inner {
    description: Description,
    /// One driver, or for `auto` the usable local ones in order of preference. Never empty.
    drivers: Vec<Arc<dyn BackendDriver>>,
}

impl Backend {
    /// A handle on your own backend.
    pub fn new(driver: Arc<dyn BackendDriver>) -> Self {
        Self(Arc::new(Inner { description: driver.describe(), drivers: vec![driver] }))
    }

    /// Offers whatever any of `backends` can do, and promises only the weakest isolation.
    pub(crate) fn auto(backends: &[Self]) -> Option<Self> {
        let isolation = backends.iter().map(Self::isolation).min()?;
        let capabilities = backends.iter().flat_map(|backend| backend.capabilities().iter()).collect();
        let drivers = backends.iter().flat_map(|backend| backend.0.drivers.clone()).collect();
        Some(Self(Arc::new(Inner { description: Description::new(AUTO, isolation, capabilities), drivers })))
    }

    /// The driver behind this handle, for a wrapper to forward to. For `auto`, the one it prefers.
    pub fn driver(&self) -> Arc<dyn BackendDriver> {
        Arc::clone(&self.0.drivers[0])
    }

    /// Its name, as [`Registry::open`](crate::Registry::open) takes it.
    pub fn name(&self) -> &str {
        &self.0.description.name
    }

    /// What stands between its workloads and the host.
    pub fn isolation(&self) -> Isolation {
        self.0.description.isolation
    }

    /// What it can do on this host, for this user.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.description.capabilities
    }

    /// Facts for people, such as the runtime's version.
    pub fn details(&self) -> &BTreeMap<String, String> {
        &self.0.description.details
    }

    /// Proves that the runtime really works on this host, or says why not and how to fix it.
    pub async fn probe(&self) -> Result<()> {
        self.first_able("probe", |driver| async move { driver.probe(ProbeRequest::new()).await.map(drop) }).await
    }

    /// Starts a sandbox. An option that cannot be enforced is [`Unsupported`](ErrorKind::Unsupported).
    /// Dropping the future leaves nothing behind.
    pub async fn spawn(&self, spec: Spec) -> Result<Sandbox> {
        spec.validate().map_err(|error| error.during(self.name(), "spawn"))?;
        self.first_able("spawn", |driver| {
            let spec = spec.clone();
            async move {
                let description = driver.describe();
                spec.check_against(&description)?;
                Ok(Sandbox::new(driver.spawn(SpawnRequest::new(spec)).await?, description.capabilities))
            }
        })
        .await
    }

    /// Tries each driver until one does more than refuse.
    async fn first_able<T, F: Future<Output = Result<T>>>(
        &self,
        operation: &'static str,
        attempt: impl Fn(Arc<dyn BackendDriver>) -> F,
    ) -> Result<T> {
        let mut refusals = Vec::new();
        for driver in &self.0.drivers {
            let name = driver.describe().name;
            let span = tracing::debug_span!("backend", name, operation);
            match attempt(Arc::clone(driver)).instrument(span).await.map_err(|error| error.during(&name, operation)) {
                Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Unavailable) => {
                    refusals.push(error)
                }
                settled => return settled,
            }
        }
        Err(all_refused(refusals))
    }

    /// A handle on a running sandbox, from any process. It does not keep the sandbox alive.
    pub async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        let connected = async {
            let mut drivers = self.0.drivers.iter().map(|driver| (driver, driver.describe()));
            let (driver, description) = drivers.find(|(_, found)| found.name == id.backend()).ok_or_else(|| {
                Error::invalid(format!("{id} belongs to another backend")).with_fix(format!("open `{}`", id.backend()))
            })?;
            description.capabilities.require(Capability::Detach, "`connect`")?;
            Ok(Sandbox::new(driver.connect(ConnectRequest::new(id.clone())).await?, description.capabilities))
        };
        connected.await.map_err(|error: Error| error.during(self.name(), "connect"))
    }

    /// The running sandboxes that match `filter`.
    pub async fn list(&self, filter: Filter) -> Result<Vec<SandboxInfo>> {
        self.list_stream(filter).try_collect().await
    }

    /// Like [`list`](Self::list), fetched as the stream is read.
    pub fn list_stream(&self, filter: Filter) -> Streamed<SandboxInfo> {
        let (name, wanted) = (self.name().to_owned(), filter.clone());
        stream::iter(self.0.drivers.clone())
            .then(move |driver| {
                let request = ListRequest::new(filter.clone());
                async move {
                    driver.describe().capabilities.require(Capability::Labels, "`list`")?;
                    Ok(driver.list(request).await?.items)
                }
            })
            .try_flatten()
            .try_filter(move |info| future::ready(wanted.matches(info)))
            .map_err(move |error: Error| error.during(&name, "list"))
            .boxed()
    }

    /// Removes what dead owners left behind, and nothing else.
    pub async fn gc(&self) -> Result<GcReport> {
        let collected = async {
            let mut report = GcReport::default();
            for driver in &self.0.drivers {
                driver.describe().capabilities.require(Capability::Labels, "`gc`")?;
                report.removed.extend(driver.gc(GcRequest::new()).await?.removed);
            }
            Ok(report)
        };
        collected.await.map_err(|error: Error| error.during(self.name(), "gc"))
    }
}

/// One refusal as it is, or several as one error that lists them.
pub(crate) fn all_refused(refusals: Vec<Error>) -> Error {
    match <[Error; 1]>::try_from(refusals) {
        Ok([only]) => only,
        Err(refusals) => {
            let unsupported = refusals.iter().any(|error| error.kind() == ErrorKind::Unsupported);
            let kind = if unsupported { ErrorKind::Unsupported } else { ErrorKind::Unavailable };
            let reasons: String = refusals.iter().map(|error| format!("\n- {error}")).collect();
            Error::new(kind, format!("no local backend can do this{reasons}"))
        }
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
        self.labels.iter().all(|(key, value)| info.labels.get(key) == Some(value))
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
