//! Answers the owner on the owner socket, and any client on the socket in the sandbox's folder.

use std::cell::RefCell;
use std::io::{self, Read};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use sandkit_linux::{Deadline, context};
use sandkit_protocol::persistent::{KEPT_MEMORY_FOLDER, STAGED_MEMORY_FOLDER, write_status};
use sandkit_protocol::plan::{EndReason, KeeperRequest, KeeperResponse, LaunchPlan, Status, to_line};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_local;

use super::log::log;
use super::runtime_state::RuntimeState;

/// Fits a network policy with the longest allow-list.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// The pause after `accept` fails, as it does while the keeper is out of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// The connections that are told why the sandbox ended. They close when the keeper exits.
pub(super) type Watchers = Rc<RefCell<Vec<StdUnixStream>>>;

pub(super) struct Service {
    /// The end of the sandbox's lifetime.
    pub(super) deadline: Deadline,
    pub(super) teardown_requested: Notify,
    pub(super) stop_requested: Notify,
    /// The folder in which the status is stored, if the sandbox is persistent.
    persistent_folder: Option<PathBuf>,
    /// The sandbox's descriptor as JSON, once the owner has published it.
    descriptor: RefCell<Option<String>>,
    /// The network policy as JSON, once a client has changed it.
    network_policy: RefCell<Option<String>>,
    runtime_state: Rc<RuntimeState>,
    checkpoint_requests: mpsc::UnboundedSender<UnixStream>,
    watchers: Watchers,
}

impl Service {
    pub(super) fn new(
        plan: &LaunchPlan,
        runtime_state: Rc<RuntimeState>,
        checkpoint_requests: mpsc::UnboundedSender<UnixStream>,
        watchers: Watchers,
    ) -> Rc<Self> {
        Rc::new(Self {
            deadline: Deadline::new(SystemTime::now() + plan.lifetime),
            teardown_requested: Notify::new(),
            stop_requested: Notify::new(),
            persistent_folder: plan.persistence.map(|_| plan.folder.as_path().to_owned()),
            descriptor: RefCell::default(),
            network_policy: RefCell::default(),
            runtime_state,
            checkpoint_requests,
            watchers,
        })
    }

    /// Returns when the owner closes its socket. Never returns once the sandbox is detached.
    pub(super) async fn serve_owner(&self, socket: UnixStream) -> io::Result<EndReason> {
        let mut socket = BufReader::new(socket);
        loop {
            // The first status answers the launch plan, which `server::run` has read. A later one answers `Publish`.
            // An owner that has exited cannot receive the status, but its `Detach` may still be there to read.
            self.send_status(socket.get_mut()).await.ok();
            let mut line = Vec::new();
            socket.read_until(b'\n', &mut line).await.ok();
            match serde_json::from_slice(&line) {
                Ok(KeeperRequest::Publish(descriptor)) => {
                    log!("the sandbox is ready");
                    self.descriptor.replace(Some(descriptor));
                    self.store_status()?;
                }
                Ok(KeeperRequest::Detach) => {
                    log!("the sandbox is detached from its owner");
                    std::future::pending().await
                }
                _ => return Ok(EndReason::OwnerGone),
            }
        }
    }

    pub(super) async fn accept_clients(self: Rc<Self>, listener: UnixListener) -> ! {
        loop {
            match listener.accept().await {
                Ok((client, _)) => {
                    spawn_local(Rc::clone(&self).serve_client(client));
                }
                Err(cause) => {
                    log!("cannot accept a client: {cause}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    /// Serves the one request that a connection may make.
    async fn serve_client(self: Rc<Self>, mut client: UnixStream) -> io::Result<()> {
        match read_request(&mut client).await? {
            KeeperRequest::Channel => self.runtime_state.link().connect_client(client).await,
            KeeperRequest::Checkpoint => {
                let queued = self.checkpoint_requests.send(client);
                queued.map_err(|_| io::ErrorKind::BrokenPipe.into())
            }
            KeeperRequest::MarkPaused(is_paused) => {
                self.runtime_state.is_paused.set(is_paused);
                self.send_status(&mut client).await
            }
            KeeperRequest::SetNetwork(policy) => {
                self.network_policy.replace(Some(policy));
                self.store_status()?;
                self.send_status(&mut client).await
            }
            KeeperRequest::Status => self.send_status(&mut client).await,
            KeeperRequest::Extend(remaining) => {
                self.deadline.extend(remaining);
                self.store_status()?;
                self.send_status(&mut client).await
            }
            KeeperRequest::Watch => {
                self.send_status(&mut client).await?;
                self.add_watcher(client)
            }
            KeeperRequest::Teardown => {
                self.teardown_requested.notify_one();
                self.add_watcher(client)
            }
            KeeperRequest::Stop => {
                if let Some(folder) = &self.persistent_folder
                    && self.runtime_state.is_silence_expected.get()
                {
                    // Only a stop that keeps the memory has staged any.
                    std::fs::rename(folder.join(STAGED_MEMORY_FOLDER), folder.join(KEPT_MEMORY_FOLDER)).ok();
                }
                self.stop_requested.notify_one();
                self.add_watcher(client)
            }
            // Only the owner socket takes these.
            KeeperRequest::Publish(_) | KeeperRequest::Detach => Ok(()),
        }
    }

    /// Also drops the watchers that have hung up, so that their file descriptors do not pile up.
    fn add_watcher(&self, client: UnixStream) -> io::Result<()> {
        let mut watchers = self.watchers.borrow_mut();
        watchers.retain(is_still_open);
        watchers.push(client.into_std()?);
        Ok(())
    }

    /// Stores what a later start of a persistent sandbox needs.
    fn store_status(&self) -> io::Result<()> {
        match &self.persistent_folder {
            Some(folder) if self.descriptor.borrow().is_some() => write_status(folder, &self.status())
                .map_err(context("cannot store the sandbox's status"))
                .inspect_err(|cause| log!("{cause}")),
            _ => Ok(()),
        }
    }

    async fn send_status(&self, client: &mut UnixStream) -> io::Result<()> {
        client
            .write_all(&to_line(&KeeperResponse::Status(self.status()))?)
            .await
    }

    fn status(&self) -> Status {
        Status {
            descriptor: self.descriptor.borrow().clone(),
            expires_at: self.deadline.at(),
            paused: self.runtime_state.is_paused.get(),
            is_silence_expected: self.runtime_state.is_silence_expected.get(),
            network_policy: self.network_policy.borrow().clone(),
        }
    }
}

/// Reads a byte at a time, because what follows the request's line may be meant for the agent.
async fn read_request(client: &mut UnixStream) -> io::Result<KeeperRequest> {
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < MAX_REQUEST_BYTES {
        line.push(client.read_u8().await?);
    }
    Ok(serde_json::from_slice(&line)?)
}

/// A watcher sends nothing, so reading its non-blocking socket gives EAGAIN until the watcher hangs up.
fn is_still_open(mut watcher: &StdUnixStream) -> bool {
    let read = watcher.read(&mut [0]);
    read.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
}
