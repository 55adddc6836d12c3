//! Starting a sandbox: from a template, from a snapshot, or as a clone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sandkit_core::{Capability, ErrorKind, Limits, Network, Result, Sandbox, SandboxInfo, SnapshotKind, Spec};
use sandkit_support::lock;

use super::descriptor::seconds_from_now;
use super::sandbox::LIFETIME_MARGIN;
use super::{BackendSandbox, Backing, GatewaySandbox, Lifecycle, QuotaSlot, SandboxDescriptor, SandboxManager, now};
use crate::envd::CommandDescriptor;
use crate::failure::{ApiResult, Failure};
use crate::keys::{self, ID_BYTES, TOKEN_BYTES, Tenant};

/// The user as whom commands run in E2B's templates.
const DEFAULT_USER: &str = "user";
/// The label that holds the id that clients know, for `sandkit ls`.
const ID_LABEL: &str = "sandkit-gateway";

/// What a client asked for.
#[derive(Clone)]
pub(crate) struct CreateOptions {
    pub(crate) tenant: Tenant,
    pub(crate) template: String,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) limits: Limits,
    pub(crate) network: Network,
    pub(crate) has_private_ports: bool,
    pub(crate) masked_host: Option<String>,
    pub(crate) lifecycle: Lifecycle,
}

impl SandboxManager {
    pub(crate) async fn create(self: &Arc<Self>, options: CreateOptions) -> ApiResult<Arc<GatewaySandbox>> {
        let quota_slot = self.reserve_quota_slot(&options.tenant, self.settings.max_sandboxes)?;
        let templates = &self.settings.templates;
        let image_spec = match templates.get(&options.template) {
            None if templates.is_empty() && options.template == "base" => Some(Spec::new()),
            image => image.map(Spec::image),
        };
        if let Some(spec) = image_spec {
            return self
                .spawn_and_register(options, quota_slot, Vec::new(), Source::Image(spec))
                .await;
        }
        let Some(descriptor) = self.find_snapshot(&options.tenant, &options.template).await else {
            return Err(self.unknown_template_error(&options.template));
        };
        let source = Source::Snapshot(Spec::snapshot(descriptor.snapshot));
        self.spawn_and_register(options, quota_slot, descriptor.commands, source)
            .await
    }

    fn unknown_template_error(&self, template: &str) -> Failure {
        let mut names: Vec<_> = self.settings.templates.keys().map(String::as_str).collect();
        if names.is_empty() {
            names.push("base");
        }
        Failure::not_found(format!(
            "template {template:?} not found: this server has {}",
            names.join(", ")
        ))
    }

    /// Starts each template once, so that a bad template fails the gateway's start and no client waits for a download.
    pub(super) async fn check_templates(&self) -> Result<()> {
        let mut specs: Vec<_> = self.settings.templates.values().map(Spec::image).collect();
        if specs.is_empty() {
            specs.push(Spec::new());
        }
        for spec in specs {
            let sandbox = self
                .settings
                .backend
                .spawn(with_limits(spec, &self.settings.limits))
                .await?;
            sandbox.teardown().await?;
        }
        Ok(())
    }

    /// Each clone succeeds or fails alone.
    pub(crate) async fn fork(
        self: &Arc<Self>,
        source: &GatewaySandbox,
        count: usize,
        timeout: u32,
    ) -> ApiResult<Vec<ApiResult<Arc<GatewaySandbox>>>> {
        let (snapshot, commands) = source.snapshot(self, SnapshotKind::Memory).await?;
        let options = source.with_descriptor(|descriptor| CreateOptions {
            tenant: descriptor.tenant.clone(),
            template: descriptor.template.clone(),
            env: BTreeMap::new(),
            metadata: descriptor.metadata.clone(),
            limits: Limits::default(),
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
            self.spawn_and_register(
                options.clone(),
                quota_slot,
                commands.clone(),
                Source::Snapshot(Spec::snapshot(snapshot.clone())),
            )
            .await
        }))
        .await;
        if let Err(error) = self.delete_backend_snapshot(&snapshot).await {
            tracing::warn!(%error, "a fork's snapshot is left behind");
        }
        Ok(clones)
    }

    async fn spawn_and_register(
        self: &Arc<Self>,
        options: CreateOptions,
        quota_slot: QuotaSlot,
        commands: Vec<CommandDescriptor>,
        source: Source,
    ) -> ApiResult<Arc<GatewaySandbox>> {
        let CreateOptions {
            tenant,
            template,
            env,
            metadata,
            limits,
            network,
            has_private_ports,
            masked_host,
            lifecycle,
        } = options;
        let started = Instant::now();
        let id = keys::random::<ID_BYTES>()?;
        let access_token = keys::random::<TOKEN_BYTES>()?;
        let traffic_token = if has_private_ports {
            Some(keys::random::<TOKEN_BYTES>()?)
        } else {
            None
        };
        let (Source::Image(spec) | Source::Snapshot(spec)) = &source;
        let mut spec = spec.clone();
        for (name, value) in env {
            spec = spec.env(name, value);
        }
        spec = with_limits(spec, &limits).network(network.clone());
        spec = self.with_gateway_options(spec, &id, lifecycle.timeout);
        let sandbox = match source {
            Source::Image(_) => self.spawn_with_e2b_defaults(spec).await?,
            Source::Snapshot(_) => self.settings.backend.spawn(spec).await?,
        };
        let backend_sandbox = BackendSandbox::from_spawned(sandbox, commands).await?;
        let backend_id = backend_sandbox.sandbox.id().clone();
        let limits = effective_limits(&backend_sandbox.info);
        let descriptor = SandboxDescriptor {
            id: id.clone(),
            tenant,
            backing: Backing::Sandbox(backend_id.clone()),
            access_token,
            traffic_token,
            started_at: now(),
            end_at: seconds_from_now(lifecycle.timeout),
            paused: false,
            limits,
            network,
            template,
            metadata,
            masked_host,
            lifecycle,
            commands: Vec::new(),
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

    /// Makes the sandbox outlive this process, last a margin past `timeout` seconds, and carry `id` as a label.
    pub(super) fn with_gateway_options(&self, spec: Spec, id: &str, timeout: u32) -> Spec {
        let spec = spec
            .detached()
            .lifetime(Duration::from_secs(timeout.into()) + LIFETIME_MARGIN);
        if self.settings.supports(Capability::Labels) {
            spec.label(ID_LABEL, id)
        } else {
            spec
        }
    }

    /// Spawns as E2B does, with `sudo` allowed and as the user `user`, as far as the backend and the image allow.
    async fn spawn_with_e2b_defaults(&self, mut spec: Spec) -> Result<Sandbox> {
        if self.settings.supports(Capability::PrivilegeEscalation) {
            spec = spec.allow_privilege_escalation();
        }
        if self.settings.supports(Capability::User) {
            match self.settings.backend.spawn(spec.clone().user(DEFAULT_USER)).await {
                // The image has no such user.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                spawned => return spawned,
            }
        }
        self.settings.backend.spawn(spec).await
    }
}

fn with_limits(mut spec: Spec, limits: &Limits) -> Spec {
    if let Some(memory) = limits.memory {
        spec = spec.memory(memory);
    }
    if let Some(cpus) = limits.cpus {
        spec = spec.cpus(cpus);
    }
    if let Some(pids) = limits.pids {
        spec = spec.pids(pids);
    }
    if let Some(disk) = limits.disk {
        spec = spec.disk(disk);
    }
    spec
}

/// The sandbox's limits, with the backend's defaults for the sizes that E2B reports.
fn effective_limits(info: &SandboxInfo) -> Limits {
    let mut limits = info.limits.clone();
    limits.memory = limits.memory.or(info.default_limits.memory);
    limits.cpus = limits.cpus.or(info.default_limits.cpus);
    limits.disk = limits.disk.or(info.default_limits.disk);
    limits
}

/// What a sandbox starts from. Only a start from an image gets E2B's default user.
enum Source {
    Image(Spec),
    Snapshot(Spec),
}
