//! Takes and stores snapshots, which E2B keeps as templates.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{SnapshotRequest, async_trait};
use sandkit_core::{ErrorKind, Result, SnapshotInfo, SnapshotKind, Spec, Streamed};
use sandkit_e2b_protocol::control::{ActionRequest, Snapshot};
use sandkit_remote::descriptor::SandboxDescriptor;
use sandkit_remote::snapshots::{SnapshotCatalog, SnapshotStore, StoredSnapshot, stored_name};

use crate::api::Api;
use crate::create::create_sandbox;
use crate::envd::Envd;
use crate::handle::SandboxHandle;

pub(crate) struct TemplateStore {
    api: Arc<Api>,
}

impl TemplateStore {
    pub(crate) fn new(api: Arc<Api>) -> Self {
        Self { api }
    }
}

#[async_trait]
impl SnapshotStore for TemplateStore {
    fn list(&self, name_hint: Option<String>) -> Streamed<StoredSnapshot> {
        let one_per_name = |Snapshot { snapshot_id, names }| {
            stream::iter(names).map(move |full_name| {
                Ok(StoredSnapshot {
                    name: bare_name(&full_name).into(),
                    service_id: snapshot_id.clone(),
                })
            })
        };
        self.api
            .list_snapshots(name_hint)
            .map_ok(one_per_name)
            .try_flatten()
            .boxed()
    }

    async fn delete(&self, snapshot: &StoredSnapshot) -> Result<bool> {
        self.api.delete_snapshot(&snapshot.service_id).await
    }

    async fn read_descriptor(&self, service_id: &str) -> Result<Bytes> {
        let placeholder = SandboxDescriptor::new(&Spec::new(), service_id.into(), self.api.config.lease);
        let scratch_sandbox = create_sandbox(&self.api, service_id.into(), placeholder, BTreeMap::new()).await?;
        let descriptor = Envd::new(scratch_sandbox.handle).supervised().read_descriptor().await;
        scratch_sandbox.delete_on_drop.run().await;
        descriptor
    }
}

/// The `NAME` in `TEAM/NAME:TAG`.
fn bare_name(full_name: &str) -> &str {
    let without_team = full_name.rsplit_once('/').map_or(full_name, |(_, rest)| rest);
    without_team.split_once(':').map_or(without_team, |(name, _)| name)
}

pub(crate) async fn take_snapshot(
    catalog: &Arc<SnapshotCatalog>,
    handle: &Arc<SandboxHandle>,
    request: SnapshotRequest,
) -> Result<SnapshotInfo> {
    let source = handle.info().await?;
    let snapshot = catalog.describe_new(source, &request)?;
    let body = ActionRequest {
        name: Some(stored_name(&snapshot.id)),
        memory: Some(request.kind == SnapshotKind::Memory),
        ..ActionRequest::default()
    };
    catalog.save(snapshot, save_on_e2b(Arc::clone(handle), body)).await
}

/// E2B saves only a running sandbox, so a paused one is resumed for as long as the snapshot takes.
async fn save_on_e2b(handle: Arc<SandboxHandle>, body: ActionRequest) -> Result<()> {
    let saved = handle.api.create_snapshot(&handle.id, &body).await;
    match handle.explain_state_error(saved).await {
        Err(error) if error.kind() == ErrorKind::Paused => {}
        saved => return saved,
    }
    tracing::debug!(sandbox = %handle.id, "resuming the sandbox for its snapshot");
    handle.resume().await?;
    let saved = handle.api.create_snapshot(&handle.id, &body).await;
    handle.pause().await?;
    saved
}
