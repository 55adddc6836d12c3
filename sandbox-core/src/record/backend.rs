//! The wrapper that gives each sandbox of a backend a record.

use std::sync::Arc;

use super::sandbox::Recorded;
use super::writer::{Writer, cut, missing};
use super::{Activity, Records};
use crate::choice::Driver;
use crate::driver::{
    BackendDriver, ConnectRequest, Description, GcRequest, ObserveRequest, Opened, Origin, SpawnRequest,
    TeardownRequest, async_trait,
};
use crate::restore::Unclaimed;
use crate::{Backend, Capability, Error, GcReport, Result, Sandbox, SandboxInfo};

/// The parts of a record that not every backend can supply.
const OPTIONAL: [(&str, Capability); 3] = [
    ("connections", Capability::ProxiedEgress),
    ("diff", Capability::Diff),
    ("usage", Capability::Usage),
];

impl Backend {
    /// This backend, with what is done through it written to `records`: commands, file calls,
    /// connections, calls on the sandbox, and at the teardown its usage and its changed files.
    ///
    /// A client that connects without this leaves no trace there.
    #[must_use]
    pub fn with_records(&self, records: &Records) -> Self {
        let records = records.clone();
        self.wrapped(move |inner| {
            Arc::new(Recording {
                inner,
                records: records.clone(),
            })
        })
    }
}

struct Recording {
    inner: Driver,
    records: Records,
}

impl Recording {
    async fn record(&self, Opened { driver, info }: Opened, writer: Writer, is_owner: bool) -> Result<Opened> {
        let (writer, capabilities) = (Arc::new(writer), self.describe().capabilities);
        if capabilities.supports(Capability::ProxiedEgress) {
            let writer = Arc::clone(&writer);
            driver
                .observe(ObserveRequest::new(Arc::new(move |activity| writer.write(activity))))
                .await?;
        }
        Ok(Opened::new(
            Arc::new(Recorded::new(
                driver,
                writer,
                capabilities,
                self.records.diff_timeout,
                is_owner,
            )),
            info,
        ))
    }

    /// The entries that start a record.
    fn opening(&self, info: &SandboxInfo, from: Option<String>) -> impl Iterator<Item = Activity> + use<> {
        let (image, network, secrets) = (cut(&info.image), info.network.clone(), info.secrets.clone());
        let Description { name, capabilities, .. } = self.describe();
        let absent = OPTIONAL
            .into_iter()
            .filter(move |(_, needed)| !capabilities.supports(*needed));
        let absent = absent.map(move |(part, needed)| missing(part, format!("{name} lacks the capability `{needed}`")));
        let is_direct = network == crate::Network::Direct;
        [Activity::Spawned {
            image,
            from,
            network,
            secrets,
        }]
        .into_iter()
        .chain(absent)
        .chain(is_direct.then(|| missing("connections", "the network `direct` goes around the proxy")))
    }
}

#[async_trait]
impl BackendDriver for Recording {
    fn describe(&self) -> Description {
        self.inner.describe()
    }

    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.inner)
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        self.records
            .prepare(getrandom::u32().is_ok_and(|number| number % 16 == 0))
            .await?;
        let from = request.spec.get_origin().map(|origin| match origin {
            Origin::Snapshot { id, .. } => id.to_string(),
            Origin::Layer(_) => "an archive".into(),
        });
        let opened = self.inner.spawn(request).await?;
        let same = Opened::new(Arc::clone(&opened.driver), opened.info.clone());
        let unclaimed = Unclaimed::new(Sandbox::new(same, Backend::new(Arc::clone(&self.inner))));
        let writer = Writer::new(&self.records, &opened.info.id);
        if let Err(cause) = self
            .opening(&opened.info, from)
            .try_for_each(|activity| writer.try_write(activity))
        {
            opened.driver.teardown(TeardownRequest::new()).await.ok();
            return Err(Error::io(
                format_args!("cannot write {}", self.records.path(&opened.info.id).display()),
                cause,
            ));
        }
        let is_owner = !opened.info.detached;
        let recorded = self.record(opened, writer, is_owner).await?;
        unclaimed.claim();
        Ok(recorded)
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        self.records.prepare(false).await?;
        let opened = self.inner.connect(request).await?;
        let writer = Writer::new(&self.records, &opened.info.id);
        if tokio::fs::try_exists(self.records.path(&opened.info.id))
            .await
            .is_ok_and(|exists| !exists)
        {
            self.opening(&opened.info, None)
                .skip(1)
                .for_each(|activity| writer.write(activity));
        }
        self.record(opened, writer, false).await
    }

    async fn gc(&self, request: GcRequest) -> Result<GcReport> {
        self.records.prepare(true).await?;
        self.inner.gc(request).await
    }
}
