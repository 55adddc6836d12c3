//! The gateway's sandboxes, snapshots and templates, with each tenant's quota.

mod descriptor;
mod launch;
mod pools;
mod sandbox;
mod snapshots;
mod spawn;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub(crate) use descriptor::{Backing, Lifecycle, OnTimeout, SandboxDescriptor, now};
pub(crate) use sandbox::{BackendSandbox, GatewaySandbox, Memory};
use sandkit_core::internal::blocking;
use sandkit_core::{Backend, ErrorKind, Result};
use sandkit_support::{LogFailure, lock};
pub(crate) use snapshots::SnapshotDescriptor;
pub(crate) use spawn::CreateOptions;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Gateway;
use crate::failure::{ApiResult, Failure};
use crate::keys::Tenant;
use crate::store::Store;
use crate::templates::{Builds, Catalogue, Uploads};

/// What each `Idempotency-Key` has made, or is making.
type IdempotentCreates = HashMap<(Tenant, String), Arc<OnceCell<Arc<GatewaySandbox>>>>;

pub(crate) struct SandboxManager {
    pub(crate) settings: Gateway,
    pub(crate) shutdown_token: CancellationToken,
    /// The control plane's request handlers, the automatic resumes and the sandboxes' timers. A shutdown waits for
    /// them, and they finish even if their client leaves.
    pub(crate) tasks: TaskTracker,
    pub(crate) store: Store,
    pub(crate) catalogue: Catalogue,
    pub(crate) builds: Builds,
    pub(crate) uploads: Uploads,
    /// The backend for clients' sandboxes, which keeps their records. Builds and trials use the one in the settings.
    recorded_backend: Backend,
    pools: pools::Pools,
    sandboxes: Mutex<HashMap<String, Arc<GatewaySandbox>>>,
    /// How many sandboxes each tenant has, or is starting.
    sandbox_counts: Arc<Mutex<HashMap<Tenant, usize>>>,
    idempotent_creates: Mutex<IdempotentCreates>,
    snapshots: tokio::sync::Mutex<Vec<SnapshotDescriptor>>,
}

/// Counts one sandbox against its tenant's limit, until dropped.
pub(crate) struct QuotaSlot {
    sandbox_counts: Arc<Mutex<HashMap<Tenant, usize>>>,
    tenant: Tenant,
}

impl Drop for QuotaSlot {
    fn drop(&mut self) {
        lock(&self.sandbox_counts)
            .entry(self.tenant.clone())
            .and_modify(|count| *count -= 1);
    }
}

impl SandboxManager {
    /// Checks the templates, and reconnects to the sandboxes of an earlier run.
    pub(crate) async fn open(settings: Gateway, store: Store) -> Result<Arc<Self>> {
        let (descriptors, snapshots, catalogue, uploads, store) = blocking(|| {
            Ok((
                store.load::<SandboxDescriptor>()?,
                store.load()?,
                Catalogue::load(&store)?,
                Uploads::open(&store)?,
                store,
            ))
        })
        .await?;
        let manager = Self {
            recorded_backend: match &settings.records {
                Some(records) => settings.backend.with_records(records),
                None => settings.backend.clone(),
            },
            catalogue,
            builds: Builds::default(),
            uploads,
            pools: pools::Pools::default(),
            settings,
            shutdown_token: CancellationToken::new(),
            tasks: TaskTracker::new(),
            store,
            sandboxes: Mutex::default(),
            sandbox_counts: Arc::default(),
            idempotent_creates: Mutex::default(),
            snapshots: snapshots.into(),
        };
        manager.check_templates().await?;
        for descriptor in descriptors {
            if let Some(gateway_sandbox) = GatewaySandbox::reconnect(&manager, descriptor).await? {
                gateway_sandbox.narrow_network(&manager.settings).await?;
                lock(&manager.sandboxes).insert(
                    gateway_sandbox.with_descriptor(|descriptor| descriptor.id.clone()),
                    gateway_sandbox,
                );
            }
        }
        manager.start_pools().await?;
        Ok(Arc::new(manager))
    }

    pub(crate) fn start_timers(self: &Arc<Self>) {
        for gateway_sandbox in self.all() {
            gateway_sandbox.start_timer(self);
        }
    }

    /// Stores which commands are running, for the next gateway, ends the pools, and unlocks the state folder.
    pub(crate) async fn close(&self) -> Result<()> {
        let saved = self
            .all()
            .into_iter()
            .map(async |gateway_sandbox| gateway_sandbox.save_commands(self).await);
        let outcome = futures_util::future::join_all(saved).await.into_iter().collect();
        self.pools.shut_down().await;
        self.store.release();
        outcome
    }

    /// Removes the images of builds that no tag holds. Their sandboxes and snapshots keep working.
    pub(crate) async fn remove_images(&self, images: Vec<String>) {
        for image in images {
            self.pools.remove(&image).await;
            match self.settings.backend.remove_image_and_copies(&image).await {
                Err(error) if error.kind() == ErrorKind::ImageNotFound => {}
                removed => removed.log_failure("remove the image of a template"),
            }
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<GatewaySandbox>> {
        lock(&self.sandboxes).values().cloned().collect()
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<GatewaySandbox>> {
        lock(&self.sandboxes).get(id).cloned()
    }

    /// The tenant's sandbox `id`. Another tenant's sandbox gives the same error as a missing one.
    pub(crate) fn find_for_tenant(&self, tenant: &Tenant, id: &str) -> ApiResult<Arc<GatewaySandbox>> {
        self.find(id)
            .filter(|gateway_sandbox| gateway_sandbox.with_descriptor(|descriptor| descriptor.tenant == *tenant))
            .ok_or_else(|| not_found_error(id))
    }

    /// Runs `create` once for each idempotency key, and gives its sandbox again for as long as that sandbox lasts.
    pub(crate) async fn create_once(
        &self,
        tenant: Tenant,
        key: String,
        create: impl Future<Output = ApiResult<Arc<GatewaySandbox>>>,
    ) -> ApiResult<Arc<GatewaySandbox>> {
        let attempt = {
            let mut idempotent_creates = lock(&self.idempotent_creates);
            // Keep the entries that a request is waiting on, and those whose sandbox is alive.
            idempotent_creates.retain(|_, cell| {
                Arc::strong_count(cell) > 1 || cell.get().is_some_and(|gateway_sandbox| !gateway_sandbox.has_ended())
            });
            Arc::clone(idempotent_creates.entry((tenant, key)).or_default())
        };
        attempt.get_or_try_init(|| create).await.cloned()
    }

    fn reserve_quota_slot(&self, tenant: &Tenant, limit: usize) -> ApiResult<QuotaSlot> {
        let mut sandbox_counts = lock(&self.sandbox_counts);
        let count = sandbox_counts.entry(tenant.clone()).or_default();
        if *count >= limit {
            return Err(Failure::too_many(format!(
                "this key has reached its limit of {limit} sandboxes: kill one"
            )));
        }
        *count += 1;
        Ok(QuotaSlot {
            sandbox_counts: Arc::clone(&self.sandbox_counts),
            tenant: tenant.clone(),
        })
    }
}

pub(crate) fn not_found_error(id: &str) -> Failure {
    Failure::not_found(format!("sandbox {id:?} was not found"))
}
