//! The Kubernetes backend: one pod for each sandbox, made from the user's unchanged image.
//!
//! The backend needs only a kubeconfig or an in-cluster service account. Calls travel to the agent over
//! one exec stream of the API server. Most programs open it with `sandkit::open("kubernetes")`.
//! The *static program* is sandkit's static binary, which runs in the pod as the agent, or as a *relay* between its
//! own stdio and the agent. The *owner* is the client that spawned the sandbox.
//!
//! # How a spawn works
//!
//! `spawn` creates a pod, and uploads the static program through the stdin of an init container. When the
//! sandbox's container runs, the client execs a relay in it and sends the agent its configuration. The pod's
//! annotations then get the sandbox's descriptor, from which other clients connect. The cluster may cut
//! any stream, so the channel is resumable, and the owner renews a lease to keep the sandbox alive.
//!
//! # How an exec works
//!
//! A sandbox's `exec` is not a Kubernetes exec. The sandbox's driver is `AgentDriver` in `sandkit-host`, which calls
//! back into `sandbox_pod` for a channel, and sends the command to the agent over that channel.
//!
//! | Module | Job |
//! |---|---|
//! | `backend` | Routes each call to the modules below |
//! | `cluster`, `settings`, `probe` | Open the backend, read its settings, and check the account's rights |
//! | `client`, `api`, `api_error` | Find the cluster, call its API server, and translate its errors |
//! | `watch`, `streams` | Follow a pod's changes; exec in or attach to a container |
//! | `phrases` | The cluster's wording, where only its text tells what happened |
//! | `spawn`, `startup`, `autoscaler` | Create a pod, and wait until it has a node and its agent runs |
//! | `caveats` | The limits at which a cluster ends a whole sandbox |
//! | `manifest`, `template`, `names` | Build the pod from a spec and the operator's template |
//! | `pod_view`, `pod_status` | Read a pod, and classify why it ended or cannot start |
//! | `pod_handle`, `sandbox_pod`, `channel` | One pod, the sandbox in it, and the channel to its agent |
//! | `inventory`, `members` | Find, list and garbage-collect pods; find a group's member |

#![forbid(unsafe_code)]

mod api;
mod api_error;
mod autoscaler;
mod backend;
mod builder;
mod caveats;
mod channel;
mod client;
mod cluster;
mod image_defaults;
mod inventory;
mod manifest;
mod members;
mod names;
mod phrases;
mod pod_handle;
mod pod_status;
mod pod_view;
mod probe;
mod sandbox_pod;
mod settings;
mod spawn;
mod startup;
mod streams;
mod template;
mod watch;

use std::sync::Arc;

pub use builder::{KubernetesBuilder, KubernetesNetwork};
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Result, SpecReport};

const NAME: &str = "kubernetes";

/// Opens the backend named `kubernetes`. The manual's page on Kubernetes lists the settings.
///
/// # Errors
///
/// Opening fails with [`InvalidInput`](sandkit_core::ErrorKind::InvalidInput) for a bad setting or pod template,
/// with [`Unauthorized`](sandkit_core::ErrorKind::Unauthorized) if the cluster refuses the credentials, and with
/// [`Unavailable`](sandkit_core::ErrorKind::Unavailable) if no cluster is configured or none answers.
///
/// # Examples
///
/// ```no_run
/// # async fn example() -> sandkit_core::Result<()> {
/// let mut registry = sandkit_core::Registry::new();
/// registry.register(sandkit_kubernetes::Kubernetes::new())?;
/// let backend = registry.open("kubernetes?namespace=sandboxes").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Kubernetes;

impl Kubernetes {
    /// Creates the factory, to be added to a [`Registry`](sandkit_core::Registry).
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
        Some(cluster::describe(settings::NetworkMode::InterfacesDown))
    }

    async fn check(&self, request: CheckRequest) -> Result<SpecReport> {
        let config = settings::Config::read(&request.settings).await?;
        spawn::check(&config, &request.spec).await
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(cluster::Cluster::open(&settings).await?))
    }
}
