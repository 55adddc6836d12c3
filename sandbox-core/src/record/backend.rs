//! The wrapper around a backend's driver that gives each sandbox a record.

use std::sync::Arc;

use sandkit_support::CleanupGuard;

use super::connection_log::RecordTarget;
use super::sandbox::{Ownership, RecordedSandbox};
use super::truncate::truncate;
use super::writer::RecordWriter;
use super::writer_thread::WriterThread;
use super::{Activity, Records};
use crate::driver::{
    BackendDriver, ConnectRequest, Description, GcRequest, ObserveRequest, Opened, Origin, SpawnRequest, StartRequest,
    TeardownRequest, async_trait,
};
use crate::{Backend, Capability, Error, GcReport, Network, Result, SandboxInfo};

/// Pruning lists the whole folder, so only about one spawn in this many does it.
const SPAWNS_PER_PRUNE: u32 = 16;

/// The parts of a record that not every backend can supply.
const OPTIONAL_PARTS: [(&str, Capability); 3] = [
    ("connections", Capability::ProxiedEgress),
    ("diff", Capability::Diff),
    ("usage", Capability::Usage),
];

impl Backend {
    /// This backend, with what is done through it written to `records`: commands, file calls,
    /// connections, calls on the sandbox, and at the teardown its usage and its changed files.
    ///
    /// A call returns only after its entry has been written. A client that connects without this wrapper leaves no
    /// trace in the record.
    #[must_use]
    pub fn with_records(&self, records: &Records) -> Self {
        let records = records.clone();
        self.wrapped(move |inner| {
            Arc::new(RecordingBackend {
                inner,
                records: records.clone(),
            })
        })
    }
}

struct RecordingBackend {
    inner: Arc<dyn BackendDriver>,
    records: Records,
}

impl RecordingBackend {
    /// Wraps a sandbox's driver, and subscribes to the connections that its proxy carries.
    async fn wrap_sandbox(&self, opened: Opened, writer: RecordWriter, ownership: Ownership) -> Result<Opened> {
        let writer = Arc::new(writer);
        if self.describe().capabilities.supports(Capability::ProxiedEgress) {
            let writer = Arc::clone(&writer);
            let observer = Arc::new(move |activity| writer.queue_or_count(activity));
            let mut request = ObserveRequest::new(observer);
            request.record = Some(RecordTarget::new(&self.records, &opened.info.id)?);
            opened.driver.observe(request).await?;
        }
        let backend = Arc::clone(&self.inner);
        let recorded = RecordedSandbox::new(opened.driver, backend, writer, self.records.diff_timeout, ownership);
        Ok(Opened::new(Arc::new(recorded), opened.info))
    }

    /// The entries that start the record of a new sandbox.
    fn first_entries(&self, info: &SandboxInfo, restored_from: Option<String>) -> Vec<Activity> {
        let mut entries = vec![Activity::Spawned {
            image: truncate(&info.image),
            from: restored_from,
            network: info.network.clone(),
            secrets: info.secrets.clone(),
        }];
        entries.extend(self.missing_parts(info));
        entries
    }

    /// A `Missing` entry for each part of the record that this backend or this sandbox cannot supply.
    fn missing_parts(&self, info: &SandboxInfo) -> Vec<Activity> {
        let Description { name, capabilities, .. } = self.describe();
        let mut entries = Vec::new();
        for (part, capability) in OPTIONAL_PARTS {
            if !capabilities.supports(capability) {
                entries.push(Activity::missing(
                    part,
                    format!("{name} lacks the capability `{capability}`"),
                ));
            }
        }
        if info.network == Network::Direct {
            entries.push(Activity::missing(
                "connections",
                "the network `direct` goes around the proxy",
            ));
        }
        entries
    }
}

pub(super) fn writer_thread() -> Result<WriterThread> {
    WriterThread::shared().map_err(|cause| Error::io("cannot start the thread that writes records", cause))
}

#[async_trait]
impl BackendDriver for RecordingBackend {
    fn describe(&self) -> Description {
        self.inner.describe()
    }

    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.inner)
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        self.records.create_folder().await?;
        if getrandom::u32().is_ok_and(|number| number % SPAWNS_PER_PRUNE == 0) {
            self.records.prune().await?;
        }
        let thread = writer_thread()?;
        let restored_from = request.spec.get_origin().map(|origin| match origin {
            Origin::Snapshot { id, .. } => id.to_string(),
            Origin::Layer(_) => "an archive".into(),
        });
        let opened = self.inner.spawn(request).await?;
        let driver = Arc::clone(&opened.driver);
        let teardown = CleanupGuard::new("tear down a sandbox that has no record", async move {
            driver.teardown(TeardownRequest::new()).await.map(drop)
        });

        let writer = RecordWriter::new(thread, &self.records, &opened.info.id);
        if let Err(cause) = writer
            .try_write_all(self.first_entries(&opened.info, restored_from))
            .await
        {
            teardown.run().await;
            let path = self.records.path(&opened.info.id);
            return Err(Error::io(format_args!("cannot write {}", path.display()), cause));
        }
        let ownership = if opened.info.detached {
            Ownership::NotOwner
        } else {
            Ownership::Owner
        };
        let recorded = self.wrap_sandbox(opened, writer, ownership).await?;
        teardown.disarm();
        Ok(recorded)
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        self.records.create_folder().await?;
        let thread = writer_thread()?;
        let opened = self.inner.connect(request).await?;
        let writer = RecordWriter::new(thread, &self.records, &opened.info.id);
        let has_record = tokio::fs::try_exists(self.records.path(&opened.info.id)).await;
        if matches!(has_record, Ok(false)) {
            for activity in self.missing_parts(&opened.info) {
                writer.queue(activity);
            }
            writer.flush().await;
        }
        self.wrap_sandbox(opened, writer, Ownership::NotOwner).await
    }

    async fn start(&self, request: StartRequest) -> Result<Opened> {
        self.records.create_folder().await?;
        let thread = writer_thread()?;
        let opened = self.inner.start(request).await?;
        let writer = RecordWriter::new(thread, &self.records, &opened.info.id);
        writer.queue(Activity::Lifecycle {
            call: "start".into(),
            detail: String::new(),
            error: None,
        });
        writer.flush().await;
        self.wrap_sandbox(opened, writer, Ownership::NotOwner).await
    }

    async fn gc(&self, request: GcRequest) -> Result<GcReport> {
        self.records.create_folder().await?;
        self.records.prune().await?;
        self.inner.gc(request).await
    }
}
