//! Snapshots, which clients use as templates.

use chrono::{DateTime, Utc};
use sandkit_core::{Capability, ErrorKind, Result, SnapshotId, SnapshotKind};
use sandkit_support::LogFailure;
use serde::{Deserialize, Serialize};

use super::{GatewaySandbox, SandboxManager, now};
use crate::envd::CommandDescriptor;
use crate::failure::{ApiResult, Failure};
use crate::keys::{self, ID_BYTES, Tenant};
use crate::store::Stored;
use crate::templates::{TemplateName, TemplateTraits};

const MAX_SNAPSHOTS_PER_TENANT: usize = 1000;

/// A snapshot's stored description.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SnapshotDescriptor {
    file_name: String,
    /// `NAME:TAG`, which is the id that clients know.
    pub(crate) id: String,
    pub(crate) is_named: bool,
    #[serde(rename = "owner")]
    tenant: Tenant,
    /// The id of the sandbox that the snapshot was taken of.
    pub(crate) source: String,
    pub(crate) created_at: DateTime<Utc>,
    pub(super) snapshot: SnapshotId,
    pub(super) commands: Vec<CommandDescriptor>,
    #[serde(default)]
    pub(super) traits: TemplateTraits,
    /// Whether the template's start command still runs in a sandbox that starts from the snapshot.
    #[serde(default)]
    pub(super) has_memory: bool,
}

impl SnapshotDescriptor {
    pub(crate) fn has_name(&self, name: &str) -> bool {
        self.id == normalize_name(name)
    }
}

impl Stored for SnapshotDescriptor {
    const FOLDER: &str = "snapshots";

    fn file_name(&self) -> &str {
        &self.file_name
    }
}

fn normalize_name(name: &str) -> String {
    let name = name.trim().to_lowercase();
    if name.contains(':') {
        name
    } else {
        format!("{name}:default")
    }
}

impl GatewaySandbox {
    /// Takes a snapshot on the backend. Returns its id, and the commands that are running in it.
    pub(super) async fn snapshot(
        &self,
        manager: &SandboxManager,
        kind: SnapshotKind,
    ) -> ApiResult<(SnapshotId, Vec<CommandDescriptor>)> {
        let taken = self.lock_and_update(manager, async {
            let Some(backend_sandbox) = self.backend_sandbox() else {
                return Ok(None);
            };
            let id = backend_sandbox.sandbox.snapshot(kind).await?.id;
            let commands = if kind == SnapshotKind::Memory {
                backend_sandbox.commands.to_store()
            } else {
                Vec::new()
            };
            Ok(Some((id, commands)))
        });
        taken
            .await?
            .ok_or_else(|| Failure::conflict("the sandbox is paused without its memory: connect to it first"))
    }
}

impl SandboxManager {
    /// The kind of snapshot to take for a client that asks for `kind`.
    pub(super) fn served_kind(&self, kind: SnapshotKind) -> ApiResult<SnapshotKind> {
        if kind != SnapshotKind::Memory || self.settings.supports(Capability::MemorySnapshot) {
            return Ok(kind);
        }
        if self.settings.serves_memory_as_files {
            return Ok(SnapshotKind::Files);
        }
        Err(Failure::unsupported(format!(
            "this server's backend, {}, lacks the capability `memory_snapshot`: take a snapshot without memory, \
             and create sandboxes from that, or start the server with --memory-snapshots-as-files",
            self.settings.backend.name()
        )))
    }

    pub(crate) async fn snapshots_of(&self, tenant: &Tenant) -> Vec<SnapshotDescriptor> {
        self.snapshots
            .lock()
            .await
            .iter()
            .filter(|descriptor| descriptor.tenant == *tenant)
            .cloned()
            .collect()
    }

    pub(super) async fn find_snapshot(&self, tenant: &Tenant, name: &str) -> Option<SnapshotDescriptor> {
        self.snapshots
            .lock()
            .await
            .iter()
            .find(|descriptor| descriptor.tenant == *tenant && descriptor.has_name(name))
            .cloned()
    }

    /// Checks that the tenant may have a snapshot with the normalized name `id`.
    async fn check_new_snapshot(&self, tenant: &Tenant, id: &str) -> ApiResult<()> {
        let TemplateName { name, .. } = TemplateName::parse(id)?;
        self.forget_empty_templates(tenant).await?;
        if self.catalogue.id_of(tenant, &name).await.is_ok() {
            return Err(Failure::conflict(format!("{name} names one of this key's templates")));
        }
        let collides_with = |template: &str| normalize_name(template) == id;
        if collides_with("base") || self.settings.templates.keys().any(|template| collides_with(template)) {
            return Err(Failure::conflict(format!("{id} names one of this server's templates")));
        }
        let existing = self.snapshots_of(tenant).await;
        if existing.iter().filter(|other| other.id != id).count() >= MAX_SNAPSHOTS_PER_TENANT {
            return Err(Failure::too_many(format!(
                "this key has reached its limit of {MAX_SNAPSHOTS_PER_TENANT} snapshots"
            )));
        }
        Ok(())
    }

    /// Takes and stores a snapshot of `source`. A snapshot that has the same name is replaced.
    pub(crate) async fn create_snapshot(
        &self,
        source: &GatewaySandbox,
        kind: SnapshotKind,
        name: Option<String>,
    ) -> ApiResult<SnapshotDescriptor> {
        let (tenant, source_id) =
            source.with_descriptor(|descriptor| (descriptor.tenant.clone(), descriptor.id.clone()));
        let file_name = keys::random::<ID_BYTES>()?;
        let id = normalize_name(name.as_deref().unwrap_or(&file_name));
        self.check_new_snapshot(&tenant, &id).await?;
        let kind = self.served_kind(kind)?;
        let (snapshot, commands) = source.snapshot(self, kind).await?;
        let is_named = name.is_some();
        let descriptor = SnapshotDescriptor {
            file_name,
            id,
            is_named,
            tenant,
            source: source_id,
            created_at: now(),
            snapshot,
            commands,
            traits: source.with_descriptor(|descriptor| descriptor.traits.clone()),
            has_memory: kind == SnapshotKind::Memory,
        };
        if let Err(error) = self.store.save(&descriptor).await {
            self.delete_backend_snapshot(&descriptor.snapshot)
                .await
                .log_failure("delete a snapshot whose descriptor was not stored");
            return Err(error.into());
        }
        let mut snapshots = self.snapshots.lock().await;
        let replaced = snapshots
            .iter()
            .position(|other| other.tenant == descriptor.tenant && other.id == descriptor.id);
        snapshots.push(descriptor.clone());
        if let Some(index) = replaced {
            self.delete_snapshot_at(&mut snapshots, index).await?;
        }
        tracing::debug!(sandbox = %descriptor.source, snapshot = ?descriptor.id, ?kind, "took a snapshot");
        Ok(descriptor)
    }

    pub(crate) async fn delete_snapshot(&self, tenant: &Tenant, name: &str) -> ApiResult<()> {
        let mut snapshots = self.snapshots.lock().await;
        let index = snapshots
            .iter()
            .position(|descriptor| descriptor.tenant == *tenant && descriptor.has_name(name));
        let index = index.ok_or_else(|| Failure::not_found(format!("snapshot {name:?} not found")))?;
        Ok(self.delete_snapshot_at(&mut snapshots, index).await?)
    }

    async fn delete_snapshot_at(&self, snapshots: &mut Vec<SnapshotDescriptor>, index: usize) -> Result<()> {
        self.delete_backend_snapshot(&snapshots[index].snapshot).await?;
        tracing::debug!(snapshot = ?snapshots[index].id, "deleted a snapshot");
        self.store.remove(&snapshots.remove(index)).await
    }

    pub(super) async fn delete_backend_snapshot(&self, snapshot: &SnapshotId) -> Result<()> {
        match self.settings.backend.delete_snapshot(snapshot).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}
