//! Starting a sandbox: from a template, from a snapshot, or as a clone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sandkit_core::{Capability, ErrorKind, Limits, Network, Result, Sandbox, SnapshotKind, Spec};

use super::hosted::MARGIN;
use super::record::in_seconds;
use super::{Fleet, Hosted, ID_BYTES, Lifecycle, Live, Place, Record, Saved, Seat, now};
use crate::envd::Started;
use crate::failure::{Answer, Failure};
use crate::keys::{self, Owner};
use crate::lock;

/// Who runs commands in E2B's templates.
const USUAL_USER: &str = "user";
/// Holds the id that clients know, for `sandkit ls`.
const ID_LABEL: &str = "sandkit-gateway";

/// What a client asked for.
#[derive(Clone)]
pub(crate) struct Order {
    pub(crate) owner: Owner,
    pub(crate) template: String,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) limits: Limits,
    pub(crate) network: Network,
    pub(crate) has_private_ports: bool,
    pub(crate) masked_host: Option<String>,
    pub(crate) lifecycle: Lifecycle,
}

impl Fleet {
    pub(crate) async fn create(self: &Arc<Self>, order: Order) -> Answer<Arc<Hosted>> {
        let seat = self.take_seat(&order.owner, self.settings.max_sandboxes)?;
        let templates = &self.settings.templates;
        let fresh = match templates.get(&order.template) {
            None if templates.is_empty() && order.template == "base" => Some(Spec::new()),
            image => image.map(Spec::image),
        };
        if let Some(spec) = fresh {
            return self.launch(order, seat, Vec::new(), Source::Image(spec)).await;
        }
        let Saved { snapshot, commands, .. } = self.saved(&order.owner, &order.template).await.ok_or_else(|| {
            let known = if templates.is_empty() {
                "base".into()
            } else {
                Vec::from_iter(templates.keys().cloned()).join(", ")
            };
            Failure::not_found(format!(
                "template {:?} not found: this server has {known}",
                order.template
            ))
        })?;
        self.launch(order, seat, commands, Source::Snapshot(Spec::snapshot(snapshot)))
            .await
    }

    /// Starts each template once, so that a bad one is the operator's error and no client waits for a download.
    pub(super) async fn try_templates(&self) -> Result<()> {
        let mut specs: Vec<_> = self.settings.templates.values().map(Spec::image).collect();
        specs.extend(specs.is_empty().then(Spec::new));
        for spec in specs {
            self.settings
                .backend
                .spawn(limited(spec, &self.settings.limits))
                .await?
                .teardown()
                .await?;
        }
        Ok(())
    }

    /// Each clone succeeds or fails alone.
    pub(crate) async fn fork(
        self: &Arc<Self>,
        source: &Hosted,
        count: usize,
        timeout: u32,
    ) -> Answer<Vec<Answer<Arc<Hosted>>>> {
        let (snapshot, commands) = source.snapshot(self, SnapshotKind::Memory).await?;
        let order = source.read(|record| Order {
            owner: record.owner.clone(),
            template: record.template.clone(),
            env: BTreeMap::new(),
            metadata: record.metadata.clone(),
            limits: Limits::default(),
            network: record.network.clone(),
            has_private_ports: record.traffic_token.is_some(),
            masked_host: record.masked_host.clone(),
            lifecycle: Lifecycle {
                timeout,
                ..record.lifecycle
            },
        });
        let clones = join_all((0..count).map(async |_| {
            let seat = self.take_seat(&order.owner, self.settings.max_sandboxes)?;
            self.launch(
                order.clone(),
                seat,
                commands.clone(),
                Source::Snapshot(Spec::snapshot(snapshot.clone())),
            )
            .await
        }))
        .await;
        if let Err(error) = self.discard(&snapshot).await {
            tracing::warn!(%error, "a fork's snapshot is left behind");
        }
        Ok(clones)
    }

    async fn launch(
        self: &Arc<Self>,
        order: Order,
        seat: Seat,
        commands: Vec<Started>,
        source: Source,
    ) -> Answer<Arc<Hosted>> {
        let Order {
            owner,
            template,
            env,
            metadata,
            limits,
            network,
            has_private_ports,
            masked_host,
            lifecycle,
        } = order;
        let id = keys::random::<ID_BYTES>()?;
        let (access_token, traffic_token) = (
            keys::random::<32>()?,
            has_private_ports.then(keys::random::<32>).transpose()?,
        );
        let (Source::Image(spec) | Source::Snapshot(spec)) = &source;
        let mut spec = env
            .into_iter()
            .fold(spec.clone(), |spec, (name, value)| spec.env(name, value));
        spec = self.hosted_spec(limited(spec, &limits).network(network.clone()), &id, lifecycle.timeout);
        let sandbox = match source {
            Source::Image(_) => self.spawn_as_e2b_would(spec).await?,
            Source::Snapshot(_) => self.settings.backend.spawn(spec).await?,
        };
        let live = Live::started(sandbox, commands).await?;
        let (set, usual) = (&live.info.limits, &live.info.default_limits);
        let mut limits = set.clone();
        (limits.memory, limits.cpus, limits.disk) = (
            set.memory.or(usual.memory),
            set.cpus.or(usual.cpus),
            set.disk.or(usual.disk),
        );
        let record = Record {
            id: id.clone(),
            owner,
            place: Place::Sandbox(live.sandbox.id().clone()),
            access_token,
            traffic_token,
            started_at: now(),
            end_at: in_seconds(lifecycle.timeout),
            paused: false,
            limits,
            network,
            template,
            metadata,
            masked_host,
            lifecycle,
            commands: Vec::new(),
        };
        let hosted = Hosted::new(record, Some(live), seat);
        if let Err(failure) = hosted.change(self, async { Ok(()) }).await {
            hosted.kill(self).await.ok();
            return Err(failure);
        }
        lock(&self.sandboxes).insert(id, Arc::clone(&hosted));
        Arc::clone(&hosted).start_timer(self);
        Ok(hosted)
    }

    pub(super) fn hosted_spec(&self, spec: Spec, id: &str, timeout: u32) -> Spec {
        let spec = spec.detached().lifetime(Duration::from_secs(timeout.into()) + MARGIN);
        if self.settings.supports(Capability::Labels) {
            spec.label(ID_LABEL, id)
        } else {
            spec
        }
    }

    /// With `sudo` allowed and as `user`, as far as the backend and the image go.
    async fn spawn_as_e2b_would(&self, mut spec: Spec) -> Result<Sandbox> {
        if self.settings.supports(Capability::PrivilegeEscalation) {
            spec = spec.allow_privilege_escalation();
        }
        if self.settings.supports(Capability::User) {
            match self.settings.backend.spawn(spec.clone().user(USUAL_USER)).await {
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                spawned => return spawned,
            }
        }
        self.settings.backend.spawn(spec).await
    }
}

fn limited(mut spec: Spec, limits: &Limits) -> Spec {
    spec = limits.memory.into_iter().fold(spec, Spec::memory);
    spec = limits.cpus.into_iter().fold(spec, Spec::cpus);
    spec = limits.pids.into_iter().fold(spec, Spec::pids);
    limits.disk.into_iter().fold(spec, Spec::disk)
}

enum Source {
    Image(Spec),
    Snapshot(Spec),
}
