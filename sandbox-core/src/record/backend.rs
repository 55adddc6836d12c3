//! The wrapper around a backend's driver that gives each sandbox a record.

use std::sync::Arc;

use sandkit_support::CleanupGuard;

use super::connection_log::RecordTarget;
use super::entry::millis;
use super::sandbox::{Ownership, RecordedSandbox};
use super::truncate::{truncate, truncate_labels};
use super::writer::RecordWriter;
use super::writer_thread::WriterThread;
use super::{Activity, Records, ends, owner};
use crate::driver::{
    BackendDriver, ConnectRequest, Description, GcRequest, ObserveRequest, Opened, Origin, SpawnRequest, StartRequest,
    TeardownRequest, async_trait,
};
use crate::internal::blocking;
use crate::{Backend, ByteSize, Capability, Error, GcReport, Network, Result, SandboxId, SandboxInfo, Secret};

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
    async fn wrap_sandbox(
        &self,
        opened: Opened,
        writer: RecordWriter,
        ownership: Ownership,
        secrets: &[Secret],
    ) -> Result<Opened> {
        let writer = Arc::new(writer);
        if self.describe().capabilities.supports(Capability::ProxiedEgress) {
            let writer = Arc::clone(&writer);
            let observer = Arc::new(move |activity| writer.queue_or_count(activity));
            let mut request = ObserveRequest::new(observer);
            request.record = Some(RecordTarget::new(&self.records, &opened.info.id)?);
            opened.driver.observe(request).await?;
        }
        let backend = Arc::clone(&self.inner);
        let records = self.settings_for(&opened.info.id).await?;
        let recorded = RecordedSandbox::new(&opened, backend, writer, records, ownership);
        for secret in secrets.iter().chain(&opened.info.secrets) {
            recorded.mask(secret);
        }
        Ok(Opened::new(Arc::new(recorded), opened.info))
    }

    /// This client's settings, with whatever more the sandbox's first client asked to keep.
    async fn settings_for(&self, id: &SandboxId) -> Result<Records> {
        let mut records = self.records.clone();
        let path = records.path(id);
        let first_entry = blocking(move || Ok(ends::open(&path).ok().and_then(|file| ends::first_entry(&file).ok())));
        if let Some(Activity::Spawned {
            output_cap,
            diff_after_commands,
            ..
        }) = first_entry.await?.map(|entry| entry.activity)
        {
            records.output_cap = records.output_cap.or(output_cap.map(ByteSize::bytes));
            records.diffs_after_commands |= diff_after_commands;
        }
        Ok(records)
    }

    /// The entries that start the record of a new sandbox.
    fn first_entries(&self, info: &SandboxInfo, restored_from: Option<String>) -> Vec<Activity> {
        let mut entries = vec![Activity::Spawned {
            image: truncate(&info.image),
            from: restored_from,
            network: info.network.clone(),
            secrets: info.secrets.clone(),
            labels: truncate_labels(&info.labels),
            lifetime_ms: info.expires_at.duration_since(info.created_at).ok().map(millis),
            owner: if info.detached { None } else { owner::this_process() },
            output_cap: self.records.output_cap.map(ByteSize::as_u64),
            diff_after_commands: self.records.diffs_after_commands,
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
        let secrets = request.spec.get_secrets().to_vec();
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
        let recorded = self.wrap_sandbox(opened, writer, ownership, &secrets).await?;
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
        self.wrap_sandbox(opened, writer, Ownership::NotOwner, &[]).await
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
        self.wrap_sandbox(opened, writer, Ownership::NotOwner, &[]).await
    }

    async fn gc(&self, request: GcRequest) -> Result<GcReport> {
        self.records.create_folder().await?;
        self.records.prune().await?;
        self.inner.gc(request).await
    }
}
