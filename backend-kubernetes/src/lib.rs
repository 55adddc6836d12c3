//! The Kubernetes backend: a pod for each sandbox, of the user's unchanged image.
//!
//! It needs only a kubeconfig or an in-cluster account. Calls travel to a resident agent over one
//! stream of the API server. Most programs reach it as `sandkit::open("kubernetes")`.

mod api;
mod channel;
mod client;
mod fate;
mod inventory;
mod manifest;
mod pod;
mod probe;
mod settings;
mod spawn;
mod streams;
mod template;
mod view;
mod watch;

use std::sync::Arc;

use api::Api;
use sandkit_core::driver::{
    BackendDriver, BackendFactory, ConnectRequest, Description, Done, GcRequest, ListRequest, Listing, Opened,
    ProbeRequest, Settings, SpawnRequest, async_trait,
};
use sandkit_core::{Capabilities, Capability, Error, ErrorKind, GcReport, Isolation, Result, SandboxInfo};
use sandkit_host::{PortableAgent, agent_capabilities};
use settings::{Config, Seal};

const NAME: &str = "kubernetes";

/// Opens the backend named `kubernetes`. Its settings are in the manual's page on Kubernetes.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Kubernetes;

impl Kubernetes {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Kubernetes {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        settings::KEYS
    }

    fn best_case(&self) -> Option<Description> {
        Some(Description::new(NAME, Isolation::SharedKernel, capabilities(false)))
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let config = Config::read(&settings).await?;
        let agent = PortableAgent::load(settings.get("agent")).await?;
        let (api, server, context) = client::connect(&settings).await?;
        let version = api.version().await.map_err(|error| {
            if error.kind() == ErrorKind::Unauthorized {
                return error;
            }
            Error::new(ErrorKind::Unavailable, format!("{server}: {}", error.message()))
                .with_fix("check that `kubectl version` reaches the cluster")
        })?;
        let mut description = Description::new(
            NAME,
            Isolation::SharedKernel,
            capabilities(config.seal == Seal::Cluster),
        );
        description.lease = Some(config.lease);
        let facts = [
            ("cluster", Some(format!("Kubernetes {version} at {server}"))),
            ("namespace", Some(api.namespace.clone())),
            ("network", Some(config.seal.name().into())),
            ("kubeconfig", settings.get("kubeconfig").map(Into::into)),
            ("context", context),
            ("runtime_class", config.runtime_class.clone()),
        ];
        description.details = facts
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)))
            .collect();
        Ok(Arc::new(Cluster {
            api,
            config,
            agent,
            description,
        }))
    }
}

fn capabilities(is_network_open: bool) -> Capabilities {
    use Capability::*;
    let own = [SeveralUsers, PrivilegeEscalation, MemoryLimit, CpuLimit, DirectNetwork];
    let no_layers = "a cluster shows no container's changes: export chosen folders instead";
    let absent = [FilesSnapshot, LayerArchives, Diff]
        .map(|capability| (capability, no_layers))
        .into_iter()
        .chain([
            (Images, "each node pulls images for itself"),
            (ProcessLimit, "the kubelet's `podPidsLimit` sets it for a whole node"),
            (
                DiskLimit,
                "a pod past its `ephemeral-storage` is evicted, not stopped: set that in `pod_template`",
            ),
        ]);
    let proxied = [AllowList, PublicNetwork, ProxiedEgress, Secrets]
        .into_iter()
        .filter(|_| is_network_open);
    let absent = absent.chain(proxied.map(|capability| (capability, "`network=cluster` leaves the network open")));
    absent.fold(agent_capabilities(own), |all, (capability, fix)| {
        all.without(capability, fix)
    })
}

/// A namespace, and what this client brings to it.
struct Cluster {
    api: Api,
    config: Config,
    agent: PortableAgent,
    description: Description,
}

#[async_trait]
impl BackendDriver for Cluster {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        probe::probe(self).await.map(|()| Done::new())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn::spawn(self, request.spec).await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        inventory::connect(&self.api, &request.id).await
    }

    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        Ok(Listing::new(inventory::list(&self.api, &request.filter)))
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        inventory::gc(&self.api).await.map(GcReport::new)
    }
}
