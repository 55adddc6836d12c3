//! Starts a sandbox's router, and makes requests of it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use sandkit_core::record::Activity;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_keeper::client::{connect_in_folder, means_no_keeper, spawn_when_not_busy};
use sandkit_protocol::plan::{read_line, to_line};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::process::Command;

use crate::messages::{Answer, ROUTER_SOCKET, RouterRequest, RouterSetup};

/// A router answers at once, unless its process is stopped. A new one first waits for the agent.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// The router gets only these of the client's variables, since the others may hold credentials.
const PROXY_VARIABLES: [&str; 4] = ["ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"];
const CA_VARIABLES: [&str; 2] = ["SSL_CERT_FILE", "SSL_CERT_DIR"];

/// A client's handle on the router of one sandbox, whether or not that router runs.
#[derive(Debug)]
pub struct RouterHandle {
    setup: RouterSetup,
}

/// The activity of a router's proxy.
#[derive(Debug)]
pub struct ActivityStream {
    socket: UnixStream,
    unread: Vec<u8>,
}

/// Tells whether one router process still runs.
#[derive(Debug)]
pub struct RouterWatch(UnixStream);

impl RouterHandle {
    /// A handle that would start a router with `setup`.
    pub fn new(setup: RouterSetup) -> Self {
        Self { setup }
    }

    /// Starts the router's `program`, and waits until a router takes the agent's connections.
    pub async fn start(&self, program: &Path) -> Result<()> {
        let start = async {
            let (socket, router_end) = StdUnixStream::pair()?;
            // The first process forks the router, and exits at once.
            spawn_when_not_busy(&mut command(program, router_end))
                .await?
                .wait()
                .await?;
            socket.set_nonblocking(true)?;
            ask(UnixStream::from_std(socket)?, &self.setup).await
        };
        match start.await.map_err(unreachable_error)? {
            Some((answer, _)) => answer.map_err(refused),
            None => Err(unreachable_error(io::Error::other("it exited as it started"))),
        }
    }

    /// Makes a request. Returns false if no router runs.
    pub async fn request(&self, request: &RouterRequest) -> Result<bool> {
        Ok(self.open(request).await?.is_some())
    }

    /// Returns `None` if no router runs.
    pub async fn watch(&self) -> Result<Option<RouterWatch>> {
        let stream = self.open(&RouterRequest::Watch).await?;
        Ok(stream.map(|stream| RouterWatch(stream.socket)))
    }

    /// Subscribes to the router's activity. Returns `None` if no router runs.
    pub async fn observe(&self) -> Result<Option<ActivityStream>> {
        self.open(&RouterRequest::Observe).await
    }

    async fn open(&self, request: &RouterRequest) -> Result<Option<ActivityStream>> {
        let folder = self.setup.keeper_folder.as_path();
        match async { ask(connect_in_folder(folder, ROUTER_SOCKET).await?, request).await }.await {
            Ok(Some((answer, rest))) => answer.map(|()| Some(rest)).map_err(refused),
            Err(cause) if !means_no_keeper(&cause) => Err(unreachable_error(cause)),
            _ => Ok(None),
        }
    }
}

impl RouterWatch {
    /// Whether the router has not exited.
    pub fn is_running(&self) -> bool {
        rustix::io::read(&self.0, &mut [0]) == Err(rustix::io::Errno::AGAIN)
    }
}

impl ActivityStream {
    /// The next activity, or `None` once the router has exited.
    pub async fn next(&mut self) -> Option<Activity> {
        read_line(&mut self.socket, &mut self.unread).await.ok()?
    }
}

fn command(program: &Path, stdin: StdUnixStream) -> Command {
    let mut command = Command::new(program);
    command
        .stdin(OwnedFd::from(stdin))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.env_clear();
    for name in PROXY_VARIABLES
        .into_iter()
        .flat_map(|name| [name.to_owned(), name.to_lowercase()])
    {
        command.envs(std::env::var_os(&name).map(|value| (name, value)));
    }
    for name in CA_VARIABLES {
        let Some(paths) = std::env::var_os(name) else { continue };
        // The router has another working directory.
        let absolute: Vec<PathBuf> = std::env::split_paths(&paths).flat_map(std::path::absolute).collect();
        command.env(name, std::env::join_paths(absolute).unwrap_or(paths));
    }
    command
}

/// Returns the answer and what follows it, or `None` if the router exits without an answer.
async fn ask(mut socket: UnixStream, message: &impl Serialize) -> io::Result<Option<(Answer, ActivityStream)>> {
    let mut unread = Vec::new();
    let line = to_line(message)?;
    let exchange = async {
        socket.write_all(&line).await?;
        read_line(&mut socket, &mut unread).await
    };
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, exchange).await??;
    Ok(answer.map(|answer| (answer, ActivityStream { socket, unread })))
}

fn refused(reason: String) -> Error {
    Error::new(ErrorKind::Other, format!("the sandbox's router failed: {reason}"))
}

fn unreachable_error(cause: io::Error) -> Error {
    Error::new(
        ErrorKind::Unreachable,
        format!("cannot reach the sandbox's router: {cause}"),
    )
    .with_source(cause)
}
