//! The router process, from its start to its exit.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit};
use sandkit_egress::Proxy;
use sandkit_keeper::client::{KeeperFolder, connect_in_folder};
use sandkit_protocol::plan::{read_line, to_line};
use sandkit_protocol::wire::{Connection, EgressListener, Key, Receiver, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Notify;
use tokio::sync::broadcast::error::RecvError;

use crate::environment::KeeperEnvironment;
use crate::messages::{Answer, ROUTER_SOCKET, RouterRequest, RouterSetup};
use crate::reports::Reports;

/// In the keeper's folder. A router holds a `flock` on this file for as long as it lives.
const LOCK_FILE: &str = "router.lock";
const RETRY_DELAY: Duration = Duration::from_millis(20);

struct Router {
    keeper: KeeperFolder,
    key: Key,
    proxy: Proxy,
    reports: Arc<Reports>,
    stop_requested: Notify,
}

/// Runs the router until its sandbox has ended. Stdin is a socket to the client that starts it.
pub fn main() -> ExitCode {
    let run = || {
        // The parent exits at once. The client reaps the parent, and so never has a zombie router.
        if sandkit_linux::fork()?.is_some() {
            return Ok(());
        }
        become_daemon()?;
        let starter = StdUnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        starter.set_nonblocking(true)?;
        // The exit does not wait for the runtime to shut down, which would wait for any DNS lookup.
        sandkit_linux::block_on(async {
            std::process::exit(serve(UnixStream::from_std(starter)?).await.is_err().into())
        })
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err::<_, io::Error>(_) => ExitCode::FAILURE,
    }
}

fn become_daemon() -> io::Result<()> {
    // SAFETY: nothing has been opened yet. A pipe that the client leaked would otherwise stay open.
    unsafe { sandkit_linux::close_inherited() }?;
    rustix::process::setsid()?;
    // A core dump would put secrets' values on the disk.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_name(c"sandkit-router")?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?;
    use_built_in_resolvers();
    std::env::set_current_dir("/")
}

/// A static program cannot safely load the host's other NSS modules, which were built for another C library.
fn use_built_in_resolvers() {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const std::ffi::c_char, services: *const std::ffi::c_char) -> i32;
        }
        // SAFETY: both arguments are C strings, and no other thread runs yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

async fn serve(mut starter: UnixStream) -> io::Result<()> {
    let setup: RouterSetup = read_line(&mut starter, &mut Vec::new())
        .await?
        .ok_or(io::ErrorKind::UnexpectedEof)?;
    let start = async {
        let Some((lock, listener)) = listen(setup.keeper_folder.as_path()).await? else {
            return Ok(None);
        };
        let router = Router::new(setup)?;
        let subscription = router.subscribe().await?;
        Ok::<_, io::Error>(Some((lock, listener, router, subscription)))
    };
    let started = start.await;
    // The client may have exited, and the sandbox still needs its router.
    send_answer(&mut starter, started.as_ref().map(drop).map_err(ToString::to_string))
        .await
        .ok();
    let Some((_lock, listener, router, subscription)) = started? else {
        return Ok(());
    };
    tokio::select! {
        () = router.carry(subscription) => {}
        () = router.keeper.wait_for_end() => {}
        () = router.stop_requested.notified() => {}
        never = Arc::clone(&router).accept_clients(listener) => never,
    }
    router.finish().await;
    Ok(())
}

/// Takes the lock and binds the socket. Returns `None` if another router serves the sandbox.
async fn listen(folder: &Path) -> io::Result<Option<(File, UnixListener)>> {
    let lock = File::create(folder.join(LOCK_FILE))?;
    loop {
        match lock.try_lock() {
            Ok(()) => break,
            Err(TryLockError::WouldBlock) if connect_in_folder(folder, ROUTER_SOCKET).await.is_ok() => return Ok(None),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(RETRY_DELAY).await,
            Err(TryLockError::Error(cause)) => return Err(cause),
        }
    }
    // A router that was killed leaves its socket.
    fs::remove_file(folder.join(ROUTER_SOCKET)).ok();
    // The folder is named by file descriptor, because a socket's path may have only 107 bytes.
    let folder = File::open(folder)?;
    let listener = UnixListener::bind(format!("/proc/self/fd/{}/{ROUTER_SOCKET}", folder.as_raw_fd()))?;
    Ok(Some((lock, listener)))
}

async fn send_answer(client: &mut UnixStream, answer: Answer) -> io::Result<()> {
    client.write_all(&to_line(&answer)?).await
}

impl Router {
    fn new(setup: RouterSetup) -> io::Result<Arc<Self>> {
        let keeper = KeeperFolder::new(setup.keeper_folder.as_path());
        let environment = KeeperEnvironment {
            keeper: keeper.clone(),
            initial_network: setup.network,
            group: setup.group,
            peers: setup.peers,
        };
        let proxy = Proxy::new(environment, setup.authority);
        for secret in setup.secrets {
            proxy.add_secret(secret).map_err(io::Error::other)?;
        }
        Ok(Arc::new(Self {
            keeper,
            key: setup.key,
            proxy,
            reports: Reports::new(),
            stop_requested: Notify::new(),
        }))
    }

    /// Connects to the agent, and returns once the agent announces its connections to this router.
    async fn subscribe(&self) -> io::Result<(Connection, Receiver)> {
        let stream = self.keeper.connect_to_agent().await.map_err(io::Error::other)?;
        let (reader, writer) = stream.ok_or(io::ErrorKind::NotConnected)?.into_split();
        // The keeper decides when the sandbox has ended.
        let is_silence_expected = || async { true };
        let connected = Connection::connect(reader, writer, self.key, is_silence_expected).await;
        let (agent, io_task) = connected.map_err(io::Error::other)?;
        tokio::spawn(io_task);
        let mut announcements = agent
            .subscribe(&Request::Listen(EgressListener::Proxy))
            .map_err(io::Error::other)?;
        announcements.next().await.map_err(io::Error::other)?;
        Ok((agent, announcements))
    }

    /// Carries connections for ever. A failed memory snapshot breaks the channel, and starts another agent.
    async fn carry(&self, first: (Connection, Receiver)) {
        let mut subscription = Ok(first);
        loop {
            if let Ok((agent, announcements)) = subscription {
                self.proxy.carry(&agent, announcements).await;
            }
            tokio::time::sleep(RETRY_DELAY).await;
            subscription = self.subscribe().await;
        }
    }

    async fn accept_clients(self: Arc<Self>, listener: UnixListener) -> ! {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(Arc::clone(&self).serve_client(client))),
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }

    async fn serve_client(self: Arc<Self>, mut client: UnixStream) -> io::Result<()> {
        let request = match read_line(&mut client, &mut Vec::new()).await {
            Ok(Some(request)) => request,
            Ok(None) => return Ok(()),
            // serde's own message could quote a secret's value.
            Err(_) => return send_answer(&mut client, Err("it does not know the request".into())).await,
        };
        let outcome = match request {
            RouterRequest::Watch => {
                send_answer(&mut client, Ok(())).await?;
                return client.read(&mut [0]).await.map(drop);
            }
            RouterRequest::Supply(secret) => self.proxy.add_secret(secret.into_secret()),
            RouterRequest::Record(target) => self.reports.add_record(&self.proxy, target),
            RouterRequest::Enforce(network) => self.proxy.enforce(&network).await,
            RouterRequest::Observe => return self.send_activity(client).await,
            RouterRequest::Stop => {
                self.finish().await;
                self.stop_requested.notify_one();
                Ok(())
            }
        };
        send_answer(&mut client, outcome.map_err(|error| error.message().to_owned())).await
    }

    async fn send_activity(&self, mut client: UnixStream) -> io::Result<()> {
        let mut activities = self.reports.add_observer(&self.proxy);
        send_answer(&mut client, Ok(())).await?;
        loop {
            match activities.recv().await {
                Ok(activity) => client.write_all(&to_line(&activity)?).await?,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return Ok(()),
            }
        }
    }

    /// Closes every connection, so that each is in the records with its size.
    async fn finish(&self) {
        self.proxy.close_all().await;
        self.reports.finish().await;
    }
}
