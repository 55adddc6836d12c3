//! One sandbox's container: channels to its agent, its changing state, and its end.

use std::path::Path;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use bollard::container::{AttachContainerResults, LogOutput};
use bollard::exec::StartExecResults;
use bollard::models::{ContainerState, ExecConfig};
use bollard::query_parameters::RenameContainerOptions;
use futures_util::stream::BoxStream;
use futures_util::{TryStreamExt, future};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use sandkit_host::{
    AgentDriver, Channel, ContainerKeeper, KeeperLocation, SandboxDescriptor, SandboxInstance, SnapshotSource,
    gone_error, stopped_error,
};
use sandkit_image::Config;
use sandkit_protocol::Role;
use sandkit_protocol::plan::EndReason;
use sandkit_protocol::wire::Key;
use sandkit_support::{CleanupGuard, LogFailure, lock};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufWriter};
use tokio::net::UnixStream;
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use crate::agent_volume::PROGRAM_PATH;
use crate::channel_socket::ChannelSocket;
use crate::container_name::{NameState, truncate_to_millis};
use crate::end_reason::Ending;
use crate::engine::{OPERATION_TIMEOUT, POLL_INTERVAL};
use crate::state::BackendState;
use crate::storage::Storage;
use crate::{end_reason, inventory, layers, link_helper};

/// The network policy goes in the container's name, and a rename has both the old and the new name in one URL.
const MAX_NETWORK_JSON_BYTES: usize = 16 * 1024;
const MAX_STDERR_BYTES: usize = 2048;
const STDIN_BUFFER_BYTES: usize = 16 * 1024;
/// How long after a channel breaks the engine may take to notice that the container has ended.
const END_NOTICE_TIMEOUT: Duration = Duration::from_secs(10);

/// The stdin of a container or an exec.
pub(crate) type AttachedStdin = Pin<Box<dyn AsyncWrite + Send>>;
/// The interleaved stdout and stderr of a container or an exec.
type AttachedOutput = BoxStream<'static, Result<LogOutput, bollard::errors::Error>>;

pub(crate) struct Container {
    pub(crate) backend: Arc<BackendState>,
    /// The engine's id for the container, which is not the sandbox's id.
    pub(crate) container_id: String,
    pub(crate) descriptor: SandboxDescriptor,
    pub(crate) storage: OnceCell<Storage>,
    /// Whether dropping this value ends the sandbox.
    pub(crate) is_owner: bool,
    /// Frees the sandbox's layers when its owner drops it.
    layer_release: OnceLock<CleanupGuard>,
    /// The channel that the spawn opened, kept until the owner's first call takes it. When this channel closes, the
    /// agent knows that the owner has gone.
    owner_channel: Mutex<Option<Channel>>,
    /// Where there is a keeper, it has the channel that the spawn opened.
    pub(crate) keeper: Option<ContainerKeeper>,
    /// Drains the attached output while the owner's channel is a mounted socket, so that stderr is still collected.
    _drain_task: Option<AbortOnDropHandle<()>>,
    /// The start of the agent's stderr, which explains a failure.
    stderr: Arc<Mutex<Vec<u8>>>,
}

impl Container {
    pub(crate) fn new(backend: Arc<BackendState>, container_id: String, descriptor: SandboxDescriptor) -> Self {
        Self {
            backend,
            container_id,
            descriptor,
            storage: OnceCell::new(),
            is_owner: false,
            layer_release: OnceLock::new(),
            owner_channel: Mutex::default(),
            keeper: None,
            _drain_task: None,
            stderr: Arc::default(),
        }
    }

    pub(crate) fn release_layers_on_drop(&self) {
        if !self.is_owner {
            return;
        }
        self.layer_release.get_or_init(|| {
            let (backend, container_id, id) = (
                Arc::clone(&self.backend),
                self.container_id.clone(),
                self.descriptor.id().clone(),
            );
            CleanupGuard::new("remove unused layers", async move {
                // The engine keeps an image until its containers are gone.
                while backend.engine.inspect_container(&container_id).await?.is_some() {
                    sleep(POLL_INTERVAL).await;
                }
                layers::release(&backend, &id).await
            })
        });
    }

    /// Waits for the agent, and returns its connection to `socket`. If the agent cannot connect, the attached streams
    /// become the owner's channel.
    pub(crate) async fn await_agent(
        &mut self,
        streams: AttachContainerResults,
        socket: Option<ChannelSocket>,
    ) -> Result<Option<UnixStream>> {
        let mut stdout = self.split_off_stderr(streams.output);
        let agent_socket = match socket {
            Some(socket) => self.accept_agent(socket, &mut stdout).await?,
            None => None,
        };
        if agent_socket.is_some() {
            tracing::debug!(sandbox = %self.descriptor.id(), "the channel is a mounted socket");
            let drain = async move {
                // An error only means that the container has ended.
                tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await.ok();
            };
            self._drain_task = Some(AbortOnDropHandle::new(tokio::spawn(drain)));
        } else {
            tracing::debug!(sandbox = %self.descriptor.id(), "the channel is the attached stdin and stdout");
            self.set_owner_channel(channel_through_engine(stdout, streams.input));
        }
        Ok(agent_socket)
    }

    pub(crate) fn set_owner_channel(&mut self, channel: Channel) {
        self.owner_channel = Mutex::new(Some(channel));
    }

    /// Waits for the agent to connect to `socket`. Returns `None` if the agent cannot connect, or has ended.
    async fn accept_agent(
        &self,
        socket: ChannelSocket,
        stdout: &mut (impl AsyncRead + Unpin),
    ) -> Result<Option<UnixStream>> {
        tokio::select! {
            accepted = socket.accept(self.descriptor.key()) => match accepted {
                Ok(socket) => Ok(Some(socket)),
                Err(cause) => Err(Error::io("cannot connect to the agent", cause).with_fix("set `channel=engine`")),
            },
            // The agent writes a byte to stdout if it cannot connect to the socket. The end of stdout means that the
            // agent has ended, and the first call will report why.
            _ = stdout.read_u8() => Ok(None),
            () = sleep(OPERATION_TIMEOUT) => {
                Err(Error::new(ErrorKind::Unreachable, "the sandbox's agent did not start"))
            }
        }
    }

    /// Returns a reader of stdout. Reading from it also collects the start of stderr in `self.stderr`.
    fn split_off_stderr(&self, output: AttachedOutput) -> impl AsyncRead + Send + Unpin + use<> {
        let stderr = Arc::clone(&self.stderr);
        let stdout = output.map_err(std::io::Error::other).try_filter_map(move |chunk| {
            future::ok(match chunk {
                LogOutput::StdOut { message } => Some(message),
                other => {
                    let mut stderr = lock(&stderr);
                    let free_bytes = MAX_STDERR_BYTES - stderr.len();
                    stderr.extend(other.into_bytes().iter().take(free_bytes));
                    None
                }
            })
        });
        StreamReader::new(stdout)
    }

    /// Has the engine exec a relay, which connects its stdin and stdout to the agent.
    async fn open_relay_channel(&self) -> Result<Channel> {
        tracing::debug!(sandbox = %self.descriptor.id(), "connecting to the agent through a relay");
        let engine = &self.backend.engine;
        let relay = ExecConfig {
            cmd: Some(vec![PROGRAM_PATH.into(), Role::Relay.argument().into()]),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let start_relay = async {
            let exec = engine.api.create_exec(&self.container_id, relay).await?;
            engine.api.start_exec(&exec.id, None).await
        };
        match engine.call(OPERATION_TIMEOUT, start_relay).await {
            Ok(StartExecResults::Attached { output, input }) => {
                Ok(channel_through_engine(self.split_off_stderr(output), input))
            }
            Ok(StartExecResults::Detached) => Err(Error::new(
                ErrorKind::Protocol,
                "the engine gave no stream to the relay",
            )),
            Err(error) if error.kind() == ErrorKind::Unreachable => Err(error),
            Err(error) => {
                // If the container has ended, that is the better error.
                self.require_running().await?;
                Err(error)
            }
        }
    }

    /// Returns the container's name, the state in it, and whether the container is stopped. Fails with `Gone` if the
    /// sandbox has ended.
    async fn inspect(&self) -> Result<(String, NameState, bool)> {
        let container = self.backend.engine.inspect_container(&self.container_id).await?;
        let is_running = |state: &ContainerState| state.running == Some(true);
        let is_stopped = !container
            .as_ref()
            .is_some_and(|container| container.state.as_ref().is_some_and(is_running));
        let id = self.descriptor.id();
        let Some(name) = container
            .and_then(|container| container.name)
            .filter(|_| !is_stopped || self.descriptor.is_persistent())
        else {
            let stderr = lock(&self.stderr).clone();
            return Err(gone_error(
                end_reason::find(&self.backend, id, Ending::JustNow, stderr)
                    .await
                    .as_ref(),
            ));
        };
        let state = NameState::decode(id, &name).ok_or_else(|| {
            Error::new(
                ErrorKind::Other,
                format!("the container was renamed to {name}, which loses its lifetime"),
            )
        })?;
        if is_stopped && state.expires_at <= SystemTime::now() {
            return Err(gone_error(Some(&EndReason::Expired)));
        }
        Ok((name.trim_start_matches('/').to_owned(), state, is_stopped))
    }

    /// Fails with `Gone` or `Stopped` unless the container runs.
    async fn require_running(&self) -> Result<NameState> {
        match self.inspect().await? {
            (_, _, true) => Err(stopped_error()),
            (_, state, false) => Ok(state),
        }
    }

    /// Applies `change` to the state in the container's name, as a compare-and-swap, and returns the new state.
    pub(crate) async fn update_name_state(&self, change: impl Fn(&mut NameState)) -> Result<NameState> {
        let engine = &self.backend.engine;
        loop {
            let (old_name, old_state, _) = self.inspect().await?;
            let mut new_state = old_state.clone();
            change(&mut new_state);
            if new_state == old_state {
                return Ok(new_state);
            }
            let options = RenameContainerOptions {
                name: new_state.encode(self.descriptor.id()),
            };
            // The call addresses the container by its old name, so it finds nothing if another client renamed it first.
            let rename = engine.api.rename_container(&old_name, options);
            if engine.call_optional(OPERATION_TIMEOUT, rename).await?.is_some() {
                return Ok(new_state);
            }
            tracing::debug!(sandbox = %self.descriptor.id(), "another client renamed the container, so retrying");
        }
    }

    /// Waits until the container does not run, and returns the error that says why.
    async fn wait_until_ended(&self) -> Error {
        loop {
            match self.require_running().await {
                Ok(_) => sleep(POLL_INTERVAL).await,
                Err(error) => return error,
            }
        }
    }

    /// Kills the container's processes, and leaves its files.
    pub(crate) async fn kill(&self) -> Result<()> {
        let engine = &self.backend.engine;
        match engine
            .call_optional(OPERATION_TIMEOUT, engine.api.kill_container(&self.container_id, None))
            .await
        {
            // A 409: the container does not run.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        match self.wait_until_ended().await {
            stopped if stopped.kind() == ErrorKind::Stopped => Ok(()),
            error => Err(error),
        }
    }
}

fn channel_through_engine(stdout: impl AsyncRead + Send + Unpin + 'static, stdin: AttachedStdin) -> Channel {
    // Each write passes through the engine's processes, which is slow, so a buffer sends the frames of one call as one
    // write.
    Channel::new(stdout, BufWriter::with_capacity(STDIN_BUFFER_BYTES, stdin))
}

#[async_trait]
impl SandboxInstance for Container {
    async fn image_config(&self) -> Result<Option<Config>> {
        Ok(Some(self.base_image().await?.config))
    }

    async fn channel(&self) -> Result<Channel> {
        let direct_channel = match &self.keeper {
            Some(keeper) => keeper.channel().await?,
            None => lock(&self.owner_channel).take(),
        };
        match direct_channel {
            Some(channel) => Ok(channel),
            None => self.open_relay_channel().await,
        }
    }

    async fn end_error(&self) -> Option<Error> {
        // The call that was interrupted may have taken effect.
        Some(
            timeout(END_NOTICE_TIMEOUT, self.wait_until_ended())
                .await
                .ok()?
                .with_retry_safe(false),
        )
    }

    async fn info(&self) -> Result<SandboxInfo> {
        let (_, state, is_stopped) = self.inspect().await?;
        Ok(state.sandbox_info(&self.descriptor, is_stopped))
    }

    async fn stop(&self, _: &AgentDriver, _keep_memory: bool) -> Result<()> {
        self.kill().await?;
        ContainerKeeper::remove(&self.backend.home, self.descriptor.id()).await
    }

    async fn extend(&self, agent: &AgentDriver, remaining: Duration) -> Result<SystemTime> {
        let new_expiry = truncate_to_millis(SystemTime::now() + remaining);
        // A start gives the agent the lifetime that the name holds.
        let _turn = if self.descriptor.is_persistent() {
            Some(self.backend.lock_against_start(self.descriptor.id()).await?)
        } else {
            None
        };
        match agent.extend_lifetime(remaining).await {
            Err(error) if error.kind() == ErrorKind::Stopped => {}
            extended => extended?,
        }
        if let Some(keeper) = &self.keeper {
            keeper.note_extension(remaining).await?;
        }
        let state = self
            .update_name_state(|state| state.expires_at = state.expires_at.max(new_expiry))
            .await?;
        Ok(state.expires_at)
    }

    async fn mark_paused(&self, is_paused: bool) -> Result<()> {
        self.update_name_state(|state| state.is_paused = is_paused).await?;
        Ok(())
    }

    async fn store_network_policy(&self, network_json: String) -> Result<()> {
        if network_json.len() > MAX_NETWORK_JSON_BYTES {
            let message =
                format!("on a running container, an allow-list can have at most {MAX_NETWORK_JSON_BYTES} bytes");
            return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("use wildcards, or set it at the spawn"));
        }
        self.require_running().await?;
        let is_keepers_home_visible = || {
            let folder = self.descriptor.keeper_folder.as_ref();
            folder
                .and_then(|folder| folder.as_path().parent())
                .is_some_and(Path::exists)
        };
        if self.descriptor.has_router && !(self.backend.is_on_this_machine && is_keepers_home_visible()) {
            let message = "this sandbox's connections are carried by a router that this client cannot reach";
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("change its network where it was spawned"));
        }
        self.update_name_state(|state| state.network_json = Some(network_json.clone()))
            .await?;
        // The router goes by the keeper's copy. After a race with another client, that copy is stored again, until it
        // is the policy that the name holds.
        let mut stored = None;
        while self.descriptor.has_router
            && let Some(current) = self.require_running().await?.network_json
            && stored.as_ref() != Some(&current)
        {
            ContainerKeeper::store_network_policy(&self.descriptor, current.clone()).await?;
            stored = Some(current);
        }
        Ok(())
    }

    fn keeper(&self) -> Option<KeeperLocation> {
        self.keeper.as_ref().map(ContainerKeeper::location)
    }

    async fn find_member(&self, group: &str, hostname: &str) -> Result<Option<(Channel, Key)>> {
        if let Some(keeper) = &self.keeper {
            return keeper.find_member(group, hostname).await;
        }
        let Some(member) = inventory::find_member(&self.backend, group, hostname).await? else {
            return Ok(None);
        };
        Ok(Some((member.open_relay_channel().await?, member.descriptor.key())))
    }

    async fn create_link(&self) -> Result<bool> {
        link_helper::create_link(&self.backend, &self.container_id).await?;
        Ok(true)
    }

    fn snapshot_source(&self) -> Option<&dyn SnapshotSource> {
        Some(self)
    }

    async fn teardown(&self, _: &AgentDriver) -> Result<()> {
        let started = std::time::Instant::now();
        let id = self.descriptor.id();
        if self.backend.engine.remove_container(&self.container_id).await? {
            end_reason::note(&self.backend, id, EndReason::TornDown).await;
        }
        if self.descriptor.keeper_folder.is_some() && self.backend.is_on_this_machine {
            ContainerKeeper::remove(&self.backend.home, id).await?;
        }
        layers::release(&self.backend, id)
            .await
            .log_failure("remove unused layers");
        tracing::debug!(sandbox = %self.descriptor.id(), elapsed = ?started.elapsed(), "removed the container");
        Ok(())
    }
}
