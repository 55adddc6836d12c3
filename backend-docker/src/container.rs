//! One sandbox's container.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use bollard::query_parameters::{EventsOptions, RemoveContainerOptions, RenameContainerOptions};
use futures_util::{Stream, StreamExt, TryStreamExt, future};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use sandkit_host::{AgentSandbox, Channel, Launched, Record, Saver, gone};
use sandkit_protocol::boot::{EXPIRED, OWNER_GONE};
use sandkit_protocol::plan::Ending;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufWriter};
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;
use tokio_util::task::AbortOnDropHandle;

use crate::engine::{Engine, QUICK, SLOW, with_any_state};
use crate::inventory::Name;
use crate::shortcut::Shortcut;
use crate::{Host, agent_volume};

const POLL: Duration = Duration::from_millis(50);
/// A rename has the old name and the new in one URL.
const MAX_NETWORK: usize = 16 * 1024;
/// How long after a channel breaks the engine may take to notice the container's end.
const ENDING_LIMIT: Duration = Duration::from_secs(10);

pub(crate) struct Container {
    pub(crate) host: Arc<Host>,
    /// The engine's own id for it.
    pub(crate) id: String,
    record: Record,
    /// Its closing tells the agent that the owner has gone.
    owners_channel: Mutex<Option<Channel>>,
    /// Reads the attached streams when they are not that channel.
    listening: Option<AbortOnDropHandle<()>>,
    /// The start of what the agent printed on stderr, which explains a failure.
    complaint: Arc<Mutex<Vec<u8>>>,
}

impl Container {
    pub(crate) fn new(host: Arc<Host>, id: String, record: Record) -> Self {
        Self {
            host,
            id,
            record,
            owners_channel: Mutex::default(),
            listening: None,
            complaint: Arc::default(),
        }
    }

    /// Takes the owner's channel: `shortcut` if the agent calls there, or else the streams attached before the start.
    pub(crate) async fn own(&mut self, output: impl Output, input: Input, shortcut: Option<Shortcut>) -> Result<()> {
        let (mut stdout, mut called) = (self.stdout_of(output), None);
        if let Some(shortcut) = shortcut {
            let failed = |cause| Error::io("cannot connect to the agent", cause).with_fix("set `channel=engine`");
            called = tokio::select! {
                channel = shortcut.accept(self.record.key()) => Some(channel.map_err(failed)?),
                // It cannot call, or it has ended and a call will say why.
                _ = stdout.read_u8() => None,
                () = sleep(SLOW) => return Err(Error::new(ErrorKind::Unreachable, "the sandbox's agent did not start")),
            };
        }
        self.owners_channel = Mutex::new(Some(match called {
            Some(channel) => {
                let listen = async move { drop(tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await) };
                self.listening = Some(AbortOnDropHandle::new(tokio::spawn(listen)));
                channel
            }
            None => through_engine(stdout, input),
        }));
        Ok(())
    }

    fn stdout_of<O: Output>(&self, output: O) -> impl AsyncRead + Send + Unpin + use<O> {
        let complaint = Arc::clone(&self.complaint);
        let stdout = output.map_err(std::io::Error::other).try_filter_map(move |chunk| {
            future::ok(match chunk {
                LogOutput::StdOut { message } => Some(message),
                other => {
                    let mut complaint = complaint.lock().unwrap_or_else(PoisonError::into_inner);
                    let room = 2048 - complaint.len();
                    complaint.extend(other.into_bytes().iter().take(room));
                    None
                }
            })
        });
        StreamReader::new(stdout)
    }

    /// Its name, while it runs.
    async fn running_name(&self) -> Result<Option<String>> {
        let found = self
            .host
            .engine
            .find(
                QUICK,
                with_any_state(self.host.engine.api.inspect_container(&self.id, None)),
            )
            .await?;
        Ok(found
            .filter(|found| found.state.as_ref().is_some_and(|state| state.running == Some(true)))
            .and_then(|found| found.name))
    }

    async fn name(&self) -> Result<(String, Name)> {
        let Some(name) = self.running_name().await? else {
            return Err(gone(self.cause().await.as_ref()));
        };
        let meaning = Name::parse(self.record.id(), &name).ok_or_else(|| {
            Error::new(
                ErrorKind::Other,
                format!("the container was renamed to {name}, which loses its lifetime"),
            )
        })?;
        Ok((name.trim_start_matches('/').to_owned(), meaning))
    }

    async fn rename(&self, change: impl Fn(Name) -> Name) -> Result<Name> {
        let engine = &self.host.engine;
        loop {
            let (name, old) = self.name().await?;
            let new = change(old.clone());
            // By its old name, so that this fails if another client got there first.
            let renamed = RenameContainerOptions {
                name: new.of(self.record.id()),
            };
            if new == old
                || engine
                    .find(SLOW, engine.api.rename_container(&name, renamed))
                    .await?
                    .is_some()
            {
                return Ok(new);
            }
        }
    }

    /// The container is removed as it ends, so the cause comes from the engine's recent events.
    async fn cause(&self) -> Option<Ending> {
        let filters = HashMap::from([("container".to_owned(), vec![self.id.clone()])]);
        let mut events = self.host.engine.api.events(Some(EventsOptions {
            since: Some("1".into()),
            filters: Some(filters),
            ..Default::default()
        }));
        let (mut killed, mut out_of_memory) = (false, false);
        loop {
            let event = timeout(Duration::from_secs(2), events.next()).await.ok()??.ok()?;
            match event.action.as_deref() {
                Some("kill") => killed = true,
                Some("oom") => out_of_memory = true,
                Some("die" | "died") => {
                    let code: i32 = event.actor?.attributes?.get("exitCode")?.parse().ok()?;
                    let said = self.complaint.lock().unwrap_or_else(PoisonError::into_inner);
                    return Some(match code {
                        EXPIRED => Ending::Expired,
                        _ if killed => Ending::TornDown,
                        OWNER_GONE => Ending::OwnerGone,
                        137 if out_of_memory => Ending::OutOfMemory,
                        _ => Ending::Failed {
                            report: format!(
                                "the agent ended with code {code} {}",
                                String::from_utf8_lossy(said.trim_ascii())
                            ),
                        },
                    });
                }
                _ => {}
            }
        }
    }
}

fn through_engine(stdout: impl AsyncRead + Send + Unpin + 'static, input: Input) -> Channel {
    // Each write crosses three processes, so the frames of a call go as one.
    Channel::new(stdout, BufWriter::with_capacity(16 * 1024, input))
}

pub(crate) trait Output:
    Stream<Item = Result<LogOutput, bollard::errors::Error>> + Send + Unpin + 'static
{
}
impl<T: Stream<Item = Result<LogOutput, bollard::errors::Error>> + Send + Unpin + 'static> Output for T {}
pub(crate) type Input = Pin<Box<dyn AsyncWrite + Send>>;

#[async_trait]
impl Launched for Container {
    async fn channel(&self) -> Result<Channel> {
        if let Some(channel) = self
            .owners_channel
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        {
            return Ok(channel);
        }
        let Engine { api, .. } = &self.host.engine;
        let relay = ExecConfig {
            cmd: Some(vec![agent_volume::PROGRAM.into(), "relay".into()]),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let started = async { api.start_exec(&api.create_exec(&self.id, relay).await?.id, None).await };
        match self.host.engine.call(SLOW, started).await {
            Ok(StartExecResults::Attached { output, input }) => Ok(through_engine(self.stdout_of(output), input)),
            Ok(StartExecResults::Detached) => Err(Error::new(
                ErrorKind::Protocol,
                "the engine gave no stream to the relay",
            )),
            Err(error) if error.kind() == ErrorKind::Unreachable => Err(error),
            Err(error) => Err(self.name().await.err().unwrap_or(error)),
        }
    }

    async fn ending(&self) -> Option<Error> {
        let ended = async {
            loop {
                match self.running_name().await {
                    Ok(Some(_)) => sleep(POLL).await,
                    Ok(None) => return None,
                    // The call that was cut may have taken effect.
                    Err(error) => return Some(error.with_retry_safe(false)),
                }
            }
        };
        match timeout(ENDING_LIMIT, ended).await.ok()? {
            Some(unreachable) => Some(unreachable),
            None => Some(gone(self.cause().await.as_ref())),
        }
    }

    async fn info(&self) -> Result<SandboxInfo> {
        self.name().await.map(|(_, name)| name.info(&self.record))
    }

    async fn extend(&self, agent: &AgentSandbox, remaining: Duration) -> Result<SystemTime> {
        let wanted = whole_millis(SystemTime::now() + remaining);
        agent.extend_lease(remaining).await?;
        Ok(self
            .rename(|name| Name {
                expires_at: name.expires_at.max(wanted),
                ..name
            })
            .await?
            .expires_at)
    }

    async fn mark_paused(&self, paused: bool) -> Result<()> {
        self.rename(|name| Name { paused, ..name }).await.map(drop)
    }

    async fn keep_network(&self, network: String) -> Result<()> {
        if network.len() > MAX_NETWORK {
            let message = format!("on a running container, an allow-list can have at most {MAX_NETWORK} bytes");
            return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("use wildcards, or set it at the spawn"));
        }
        self.rename(|name| Name {
            network: Some(network.clone()),
            ..name
        })
        .await
        .map(drop)
    }

    fn saver(&self) -> Option<&dyn Saver> {
        Some(self)
    }

    async fn teardown(&self, _: &AgentSandbox) -> Result<()> {
        remove(&self.host.engine, &self.id).await
    }
}

/// As a container's name keeps it.
pub(crate) fn whole_millis(time: SystemTime) -> SystemTime {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    UNIX_EPOCH + Duration::new(since.as_secs(), since.subsec_millis() * 1_000_000)
}

/// Removes a container with its anonymous volumes, and returns once it is gone.
pub(crate) async fn remove(engine: &Engine, id: &str) -> Result<()> {
    let removed = async {
        loop {
            match engine
                .api
                .remove_container(
                    id,
                    Some(RemoveContainerOptions {
                        force: true,
                        v: true,
                        link: false,
                    }),
                )
                .await
            {
                // The engine is removing it already.
                Err(bollard::errors::Error::DockerResponseServerError { status_code: 409, .. }) => sleep(POLL).await,
                settled => return settled,
            }
        }
    };
    engine.find(SLOW, removed).await.map(drop)
}
