//! Opens the backend, and describes what it can do.

use sandkit_core::driver::{Description, Settings};
use sandkit_core::{Capability, CaveatScope, Error, ErrorKind, Isolation, Result};
use sandkit_host::{PortableAgent, capabilities_with_agent};

use crate::api::Api;
use crate::client::{self, ClusterConnection};
use crate::image_defaults::NonRootImages;
use crate::settings::{Config, NetworkMode};
use crate::{NAME, caveats};

/// The opened backend: one namespace of a cluster, with this client's settings and build of the agent.
pub(crate) struct Cluster {
    pub(crate) api: Api,
    pub(crate) config: Config,
    pub(crate) agent: PortableAgent,
    pub(crate) description: Description,
    pub(crate) non_root_images: NonRootImages,
}

impl Cluster {
    pub(crate) async fn open(settings: &Settings) -> Result<Self> {
        let config = Config::read(settings).await?;
        let agent = PortableAgent::load(settings.get("agent")).await?;
        let ClusterConnection { api, server, context } = client::connect(settings).await?;
        let version = api.version().await.map_err(|error| match error.kind() {
            ErrorKind::Unauthorized => error,
            _ => Error::new(ErrorKind::Unavailable, format!("{server}: {}", error.message()))
                .with_fix("check that `kubectl version` reaches the cluster"),
        })?;
        tracing::debug!(%server, ?version, namespace = %api.namespace, "connected to the cluster");

        let mut description = describe(config.network_mode);
        description.lease = Some(config.lease);
        let details = [
            ("cluster", Some(format!("Kubernetes {version} at {server}"))),
            ("namespace", Some(api.namespace.clone())),
            ("network", Some(config.network_mode.name().into())),
            ("kubeconfig", settings.get("kubeconfig").map(Into::into)),
            ("context", context),
            ("runtime_class", config.runtime_class.clone()),
        ];
        description.details = details
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)))
            .collect();
        Ok(Self {
            api,
            config,
            agent,
            description,
            non_root_images: NonRootImages::default(),
        })
    }
}

/// Describes what the backend can do in `network_mode`, on any cluster.
pub(crate) fn describe(network_mode: NetworkMode) -> Description {
    use Capability::*;
    let no_layers = "a cluster shows no container's changes: export chosen folders instead";
    let no_disk_limit = "a pod past its `ephemeral-storage` is evicted, not stopped: set that in `pod_template`";
    let mut capabilities = capabilities_with_agent([
        SeveralUsers,
        PrivilegeEscalation,
        MemoryLimit,
        CpuLimit,
        DirectNetwork,
        Tmpfs,
    ])
    .without(FilesSnapshot, no_layers)
    .without(LayerArchives, no_layers)
    .without(Diff, no_layers)
    .without(Images, "each node pulls images for itself")
    .without(ProcessLimit, "the kubelet's `podPidsLimit` sets it for a whole node")
    .without(
        DetachedEgress,
        "a pod has no keeper: keep a client connected, as `sandkit expose` does",
    )
    .without(DiskLimit, no_disk_limit);
    if network_mode == NetworkMode::Open {
        for capability in [AllowList, PublicNetwork, ProxiedEgress, Secrets] {
            capabilities = capabilities.without(capability, "`network=cluster` leaves the network open");
        }
    }
    if network_mode != NetworkMode::InterfacesDown {
        for capability in [TransparentEgress, Groups] {
            capabilities =
                capabilities.without(capability, "use `network=down`, which lets a pod get its own interface");
        }
    }
    let mut description = Description::new(NAME, Isolation::SharedKernel, capabilities);
    description.caveats.push(sandkit_host::caveats::no_raw_sockets());
    description.caveats.push(caveats::oom_ends_sandbox(CaveatScope::Rare));
    description
}
