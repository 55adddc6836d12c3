//! Creating a client's sandbox: from a template, from a snapshot, or as a clone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use sandkit_core::{Limits, Network, SandboxInfo, SnapshotId, SnapshotKind, Spec};
use sandkit_support::lock;

use super::descriptor::seconds_from_now;
use super::launch::{with_e2b_user, with_limits};
use super::{BackendSandbox, Backing, GatewaySandbox, Lifecycle, QuotaSlot, SandboxDescriptor, SandboxManager, now};
use crate::envd::CommandDescriptor;
use crate::failure::ApiResult;
use crate::keys::{self, ID_BYTES, TOKEN_BYTES, Tenant};
use crate::templates::{Size, Template, TemplateTraits};

/// What a client asked for.
#[derive(Clone)]
pub(crate) struct CreateOptions {
    pub(crate) tenant: Tenant,
    pub(crate) template: String,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) size: Size,
    pub(crate) network: Network,
    pub(crate) has_private_ports: bool,
    pub(crate) masked_host: Option<String>,
    pub(crate) lifecycle: Lifecycle,
}

/// What a sandbox starts from.
#[derive(Clone)]
enum Source {
    Template(Template),
    Snapshot {
        id: SnapshotId,
        has_memory: bool,
        /// The commands that run in the snapshot.
        commands: Vec<CommandDescriptor>,
        traits: TemplateTraits,
    },
}

impl SandboxManager {
    pub(crate) async fn create(self: &Arc<Self>, options: CreateOptions) -> ApiResult<Arc<GatewaySandbox>> {
        let quota_slot = self.reserve_quota_slot(&options.tenant, self.settings.max_sandboxes)?;
        let source = if let Some(template) = self.find_template(&options.tenant, &options.template).await {
            Source::Template(template)
        } else if let Some(descriptor) = self.find_snapshot(&options.tenant, &options.template).await {
            Source::Snapshot {
                id: descriptor.snapshot,
                has_memory: descriptor.has_memory,
                commands: descriptor.commands,
                traits: descriptor.traits,
            }
        } else {
            return Err(self.unknown_template_error(&options.tenant, &options.template).await);
        };
        self.spawn_and_register(options, quota_slot, source).await
    }

    /// Each clone succeeds or fails alone.
    pub(crate) async fn fork(
        self: &Arc<Self>,
        source: &GatewaySandbox,
        count: usize,
        timeout: u32,
    ) -> ApiResult<Vec<ApiResult<Arc<GatewaySandbox>>>> {
        let kind = self.served_kind(SnapshotKind::Memory)?;
        let (snapshot, commands) = source.snapshot(self, kind).await?;
        let clone_source = Source::Snapshot {
            id: snapshot.clone(),
            has_memory: kind == SnapshotKind::Memory,
            commands,
            traits: source.with_descriptor(|descriptor| descriptor.traits.clone()),
        };
        let options = source.with_descriptor(|descriptor| CreateOptions {
            tenant: descriptor.tenant.clone(),
            template: descriptor.template.clone(),
            env: BTreeMap::new(),
            metadata: descriptor.metadata.clone(),
            size: Size::default(),
            network: descriptor.network.clone(),
            has_private_ports: descriptor.traffic_token.is_some(),
            masked_host: descriptor.masked_host.clone(),
            lifecycle: Lifecycle {
                timeout,
                ..descriptor.lifecycle
            },
        });
        let clones = join_all((0..count).map(async |_| {
            let quota_slot = self.reserve_quota_slot(&options.tenant, self.settings.max_sandboxes)?;
            self.spawn_and_register(options.clone(), quota_slot, clone_source.clone())
                .await
        }))
        .await;
        if let Err(error) = self.delete_backend_snapshot(&snapshot).await {
            tracing::warn!(%error, "a fork's snapshot is left behind");
        }
        Ok(clones)
    }

    /// Starts the backend's sandbox, or takes one from the template's pool.
    async fn spawn(
        &self,
        id: &str,
        options: &CreateOptions,
        source: Source,
        size: Size,
    ) -> ApiResult<Arc<BackendSandbox>> {
        let with_options = |spec: Spec| {
            let spec = options
                .env
                .iter()
                .fold(spec, |spec, (name, value)| spec.env(name, value));
            let spec = with_limits(spec, &size.within(&self.settings.limits)).network(options.network.clone());
            self.with_gateway_options(spec, id, options.lifecycle.timeout)
        };
        let started = match source {
            Source::Template(template) => {
                let has_defaults = options.env.is_empty()
                    && size.within(&self.settings.limits) == template.traits.size.within(&self.settings.limits)
                    && options.network == self.settings.default_network();
                if has_defaults && let Some(sandbox) = self.take_from_pool(&template).await? {
                    return Ok(self.finish_start(sandbox, id, None, Vec::new()).await?);
                }
                let spec = with_options(self.template_spec(&template));
                let spawn = |spec| self.recorded_backend.spawn(spec);
                let sandbox = with_e2b_user(&self.settings, &template, spec, spawn).await?;
                self.finish_start(sandbox, id, template.traits.start.as_ref(), Vec::new())
                    .await
            }
            Source::Snapshot {
                id: snapshot,
                has_memory,
                commands,
                traits,
            } => {
                let sandbox = self
                    .recorded_backend
                    .spawn(with_options(Spec::snapshot(snapshot)))
                    .await?;
                let start = traits.start.filter(|_| !has_memory);
                self.finish_start(sandbox, id, start.as_ref(), commands).await
            }
        };
        Ok(started?)
    }

    async fn spawn_and_register(
        self: &Arc<Self>,
        options: CreateOptions,
        quota_slot: QuotaSlot,
        source: Source,
    ) -> ApiResult<Arc<GatewaySandbox>> {
        let started = Instant::now();
        let id = keys::random::<ID_BYTES>()?;
        let access_token = keys::random::<TOKEN_BYTES>()?;
        let traffic_token = if options.has_private_ports {
            Some(keys::random::<TOKEN_BYTES>()?)
        } else {
            None
        };
        let (Source::Template(Template { traits, .. }) | Source::Snapshot { traits, .. }) = &source;
        let traits = TemplateTraits {
            size: options.size.or(traits.size),
            ..traits.clone()
        };
        let backend_sandbox = self.spawn(&id, &options, source, traits.size).await?;
        let backend_id = backend_sandbox.sandbox.id().clone();
        let limits = effective_limits(&backend_sandbox.info);
        let descriptor = SandboxDescriptor {
            id: id.clone(),
            tenant: options.tenant,
            backing: Backing::Sandbox(backend_id.clone()),
            access_token,
            traffic_token,
            started_at: now(),
            end_at: seconds_from_now(options.lifecycle.timeout),
            paused: false,
            limits,
            network: options.network,
            template: options.template,
            metadata: options.metadata,
            masked_host: options.masked_host,
            lifecycle: options.lifecycle,
            commands: Vec::new(),
            traits,
        };
        let gateway_sandbox = GatewaySandbox::new(descriptor, Some(backend_sandbox), quota_slot);
        // Even an update that does nothing stores the descriptor and sets the backend's deadline.
        if let Err(failure) = gateway_sandbox.lock_and_update(self, async { Ok(()) }).await {
            if !gateway_sandbox.has_ended()
                && let Err(failure) = gateway_sandbox.kill(self).await
            {
                tracing::warn!(sandbox = %id, ?failure, "cannot end a sandbox that failed to start");
            }
            return Err(failure);
        }
        tracing::debug!(sandbox = %id, %backend_id, elapsed = ?started.elapsed(), "created a sandbox");
        lock(&self.sandboxes).insert(id, Arc::clone(&gateway_sandbox));
        Arc::clone(&gateway_sandbox).start_timer(self);
        Ok(gateway_sandbox)
    }
}

/// The sandbox's limits, with the backend's defaults for the sizes that E2B reports.
fn effective_limits(info: &SandboxInfo) -> Limits {
    let mut limits = info.limits.clone();
    limits.memory = limits.memory.or(info.default_limits.memory);
    limits.cpus = limits.cpus.or(info.default_limits.cpus);
    limits.disk = limits.disk.or(info.default_limits.disk);
    limits
}
