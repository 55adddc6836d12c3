//! The keeper of a Docker container that is detached or in a group.
//!
//! The engine runs the container. The keeper only holds the owner's socket to the agent, through which other clients,
//! the router and the group's members then reach the agent without the engine.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use sandkit_core::driver::LayerItem;
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Result, SandboxId, Streamed};
use sandkit_keeper::client::{GroupRegistry, KeeperFolder, KeeperHandle, Keepers};
use sandkit_protocol::config::AgentConfig;
use sandkit_protocol::layer::LayerJob;
use sandkit_protocol::plan::{KeeperRequest, LaunchPlan, PlannedEntry, Transport};
use sandkit_protocol::wire::{ByteString, Key};
use tokio::net::UnixStream;

use crate::local::{LayerJobRunner, find_member_beside, to_error};
use crate::{Channel, KeeperLocation, SandboxDescriptor, StaticProgram};

/// In the keeper's folder: what the backend has learnt of the engine. The name carries the format's version.
const ENGINE_FILE: &str = "engine.v1.json";

/// A client's handle on a container's keeper. Dropping the owner's handle ends the keeper, unless it is detached.
#[derive(Debug)]
pub struct ContainerKeeper {
    home: Home,
    handle: KeeperHandle,
}

impl ContainerKeeper {
    /// Starts a keeper that takes over `agent_socket`, and gives the sandbox its name in any group.
    ///
    /// The keeper stores `engine_facts` for [`engine_facts`](Self::engine_facts).
    pub async fn start(
        home: &Home,
        descriptor: &SandboxDescriptor,
        config: AgentConfig,
        expires_at: SystemTime,
        agent_socket: UnixStream,
        engine_facts: String,
    ) -> Result<Self> {
        let id = descriptor.id();
        let keepers = keepers(home, id.backend()).await?;
        let plan = LaunchPlan {
            folder: ByteString::from_os_str(keepers.folder_of(id)),
            contents: vec![PlannedEntry::File(ByteString::from_os_str(ENGINE_FILE), engine_facts)],
            image: None,
            layer_locks: Vec::new(),
            persistence: None,
            cgroups: Vec::new(),
            oom_counter: None,
            memory_watch: None,
            argv: Vec::new(),
            id_map: None,
            transport: Transport::AgentSocket,
            checkpoint_commands: None,
            vm: None,
            config,
            lifetime: expires_at.duration_since(SystemTime::now()).unwrap_or_default(),
        };
        let handle = keepers.assign(keepers.start().await?, id);
        handle
            .send_plan(&plan, Some(agent_socket.as_fd()))
            .await
            .map_err(to_error)?;
        if let Some((group, hostname)) = descriptor.member_name() {
            GroupRegistry::join(home, group, hostname, handle.folder()).await?;
        }
        let home = home.clone();
        Ok(Self { home, handle })
    }

    /// Lets other members find the sandbox, which is ready, and lets a detached sandbox's keeper outlive this handle.
    pub async fn publish(&self, descriptor: &SandboxDescriptor) -> Result<()> {
        self.handle.publish(descriptor.encode()?).await.map_err(to_error)?;
        if descriptor.is_detached() {
            self.handle.detach().await?;
        }
        Ok(())
    }

    /// Connects to the sandbox's keeper, if one runs under `home`.
    pub async fn connect(home: &Home, descriptor: &SandboxDescriptor) -> Result<Option<Self>> {
        if descriptor.keeper_folder.is_none() {
            return Ok(None);
        }
        let keepers = keepers(home, descriptor.id().backend()).await?;
        let connected = keepers.connect(descriptor.id()).await?;
        let home = home.clone();
        Ok(connected.map(|(handle, _)| Self { home, handle }))
    }

    /// What the keepers of `backend` have stored of their engines, for each keeper that still runs, until `parse`
    /// accepts one. A keeper exits when its engine stops, so the facts are current.
    pub async fn engine_facts<T>(home: &Home, backend: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
        let folders = Keepers::new(Path::new("").into(), home.state_path(backend))
            .sandbox_folders()
            .await
            .ok()?;
        for folder in folders {
            if let Some(facts) = tokio::fs::read(folder.join(ENGINE_FILE))
                .await
                .ok()
                .and_then(|json| parse(&json))
                && matches!(
                    KeeperFolder::new(folder).request(&KeeperRequest::Status).await,
                    Ok(Some(_))
                )
            {
                return Some(facts);
            }
        }
        None
    }

    /// Removes what the dead keepers of `backend` left.
    pub async fn sweep(home: &Home, backend: &str) -> Result<Vec<SandboxId>> {
        if !tokio::fs::try_exists(home.state_path(backend)).await.unwrap_or(true) {
            return Ok(Vec::new());
        }
        keepers(home, backend).await?.sweep().await
    }

    /// Where the keeper is.
    pub fn location(&self) -> KeeperLocation {
        KeeperLocation {
            home: self.home.clone(),
            folder: self.handle.folder().to_owned(),
        }
    }

    /// Opens a channel to the agent. Returns `None` if the keeper has exited.
    pub async fn channel(&self) -> Result<Option<Channel>> {
        Ok(self.folder().connect_to_agent().await?.map(Channel::from))
    }

    /// See [`SandboxInstance::find_member`](crate::SandboxInstance::find_member).
    pub async fn find_member(&self, group: &str, hostname: &str) -> Result<Option<(Channel, Key)>> {
        find_member_beside(&self.folder(), group, hostname).await
    }

    /// Gives the keeper that `descriptor` names, under any home, a new network policy for the router.
    pub async fn store_network_policy(descriptor: &SandboxDescriptor, policy: String) -> Result<()> {
        if let Some(folder) = &descriptor.keeper_folder {
            KeeperFolder::new(folder.as_path())
                .request(&KeeperRequest::SetNetwork(policy))
                .await?;
        }
        Ok(())
    }

    /// Tells the keeper of a longer lifetime, by which it tells the container's expiry from a crash.
    pub async fn note_extension(&self, remaining: Duration) -> Result<()> {
        self.folder().request(&KeeperRequest::Extend(remaining)).await.map(drop)
    }

    /// Ends any keeper that the sandbox `id` has under `home`, and waits until that keeper's folder is removed.
    pub async fn remove(home: &Home, id: &SandboxId) -> Result<()> {
        keepers(home, id.backend())
            .await?
            .handle_while_stopped(id)?
            .teardown()
            .await
    }

    /// Runs a job that reads a container's files, where this user may read the engine's folders.
    pub async fn read_layer(home: &Home, backend: &str, job: &LayerJob) -> Result<Streamed<LayerItem>> {
        let runner = LayerJobRunner::new(keepers(home, backend).await?.program().into(), Vec::new());
        runner.read(job).await
    }

    fn folder(&self) -> KeeperFolder {
        KeeperFolder::new(self.handle.folder())
    }
}

async fn keepers(home: &Home, backend: &str) -> Result<Keepers> {
    let home = home.clone();
    let backend = backend.to_owned();
    blocking(move || {
        Ok(Keepers::new(
            StaticProgram::GUEST.install(&home)?,
            home.state_folder(&backend)?,
        ))
    })
    .await
}
