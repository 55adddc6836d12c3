//! The Docker backend: one container for each sandbox, made from the user's unchanged image.
//!
//! Calls travel over one channel to the agent, the container's first process. Commands and files do not go through the
//! engine's exec and archive calls. Most programs open this backend with `sandkit::open("docker")`.
//! The *engine* is the Docker or Podman daemon. The *static program* is sandkit's static binary, which runs in a
//! container as the agent, as a *relay* between its own stdio and the agent, or as a helper that reads files.
//! The *owner* is the client that spawned the sandbox.
//!
//! # How a spawn works
//!
//! `spawn` gets the image into the engine, creates the container, attaches to it and starts it. It then
//! writes the agent's configuration to the container's stdin, and waits for the agent to answer.
//! The agent exits when the lifetime ends, or when its owner's channel closes and the sandbox is not detached.
//! The engine then removes the container. Other clients reach the agent by having the engine exec a relay.
//!
//! On an engine on this machine, a container that is detached or in a group also gets a *keeper*: a host process that
//! takes over the owner's channel, and through which every client reaches the agent.
//!
//! # How an exec works
//!
//! This crate has no code for `exec`. The sandbox's driver is `AgentDriver` in `sandkit-host`, which calls back into
//! `container` for a channel, and sends the command to the agent over that channel.
//!
//! | Module | Job |
//! |---|---|
//! | `backend`, `state` | Open the backend, and route each call to the modules below |
//! | `endpoint`, `engine`, `engine_facts`, `capabilities` | Find the engine, call it, and work out what it can enforce |
//! | `caveats`, `local_vm` | What differs by the engine's storage and SELinux; mounts on an engine in a virtual machine |
//! | `phrases` | The engine's wording, where only its text tells what happened |
//! | `images`, `agent_volume` | Get the image and the static program into the engine |
//! | `spawn`, `container_config`, `start` | Turn a spec into a running container |
//! | `container`, `channel_socket` | One running container, and the channels to its agent |
//! | `link_helper` | Creates the link when a running container's network is first turned on |
//! | `container_name` | The state that is stored in a container's name |
//! | `inventory`, `owner` | Find, list and garbage-collect containers |
//! | `changes` | Reads a container's file changes, for snapshots and diffs |

#![forbid(unsafe_code)]

mod agent_volume;
mod backend;
mod builder;
mod capabilities;
mod caveats;
mod changes;
mod channel_socket;
mod container;
mod container_config;
mod container_name;
mod end_reason;
mod endpoint;
mod engine;
mod engine_facts;
mod helper;
mod image_export;
mod images;
mod inventory;
mod layers;
mod link_helper;
mod local_vm;
mod owner;
mod phrases;
mod restart;
mod spawn;
mod start;
mod state;
mod storage;

use std::sync::Arc;

pub use builder::{DockerBuilder, DockerChannel};
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Error, ErrorKind, Result, SpecReport};

const NAME: &str = "docker";

/// Opens the backend named `docker`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `host` | The engine, as `unix://…` or `tcp://…` | As the docker CLI finds it |
/// | `context` | A Docker context to take the engine from | The current one |
/// | `runtime` | The OCI runtime that the engine should use | The engine's default |
/// | `channel` | `engine` keeps every call on the engine's attached streams | `auto`: a socket where one can be mounted |
/// | `agent` | A static build of the agent for the engine's architecture | `SANDKIT_AGENT`, or the embedded one |
/// | `home` | The folder for snapshots and caches | `SANDKIT_HOME`, or the XDG folders |
///
/// # Errors
///
/// Opening fails with [`InvalidInput`](sandkit_core::ErrorKind::InvalidInput) for a bad setting, and with
/// [`Unavailable`](sandkit_core::ErrorKind::Unavailable) if no engine answers, or if the engine's API version,
/// operating system, architecture or runtimes do not fit.
///
/// # Examples
///
/// ```no_run
/// # async fn example() -> sandkit_core::Result<()> {
/// let mut registry = sandkit_core::Registry::new();
/// registry.register(sandkit_docker::Docker::new())?;
/// let backend = registry.open("docker?runtime=runc").await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Docker;

impl Docker {
    /// Creates the factory, to be added to a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Docker {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        &["host", "context", "runtime", "channel", "agent", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    fn best_case(&self) -> Option<Description> {
        Some(capabilities::best_case())
    }

    async fn check(&self, request: CheckRequest) -> Result<SpecReport> {
        let mut report = SpecReport::new();
        // Saved files bring their own image's name.
        if request.spec.get_origin().is_none() && request.spec.get_image().is_none_or(|image| image == "host") {
            let refusal = Error::new(
                ErrorKind::Unsupported,
                "Docker has no default image, and cannot run `host`",
            );
            report
                .refusals
                .push(refusal.with_fix("name an image, such as python:3.12"));
        }
        Ok(report)
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(backend::DockerBackend::open(settings).await?))
    }
}
