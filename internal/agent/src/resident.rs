//! The agent with no keeper, as under a container engine: it enforces its own end.
//!
//! The owner's channel is a socket of its own, or else stdin and stdout. Any other client has the
//! engine run `relay`, which joins its own stdin and stdout to the agent's socket.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener as StdListener, UnixStream as StdStream};
use std::rc::Rc;
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use super::{Agent, Lease, Surroundings, confine, saving};
use sandkit_linux as os;
use sandkit_protocol::boot::Resident;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::{Key, Raw};

/// Abstract, so that no workload can delete it and no snapshot holds it.
const SOCKET: &str = "sandkit-agent";
/// The sandbox's own cgroup, in v2 and in v1.
const OOM_COUNTERS: [&str; 2] = [
    "/sys/fs/cgroup/memory.events",
    "/sys/fs/cgroup/memory/memory.oom_control",
];

pub fn run() -> io::Result<()> {
    // A byte at a time: the channel follows the line.
    let mut line = Vec::new();
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    io::BufReader::with_capacity(1, &stdin).read_until(b'\n', &mut line)?;
    let Resident {
        boot,
        lifetime,
        memory_is_limited,
        restore,
        volumes,
        shortcut,
    } = serde_json::from_slice(&line)?;
    let lease = Lease::new(lifetime);
    let restored = restore.map_or(Ok(()), |restore| saving::apply_from(&stdin, &restore, &volumes));
    let (surroundings, listener) = (surroundings(&lease, memory_is_limited), listen()?);
    let owner = shortcut.map_or(Ok(None), |socket| call_owner(&socket, boot.key))?;
    os::block_on(async {
        let agent = Agent::start(boot, surroundings, restored)?;
        spawn_local(serve_relays(UnixListener::from_std(listener)?, Rc::clone(&agent)));
        let (reader, writer) = match owner {
            Some(socket) => os::streams(&socket, &socket),
            None => os::streams(io::stdin(), io::stdout()),
        }?;
        lease.exit_when_over(agent.serve(reader, writer)).await
    })
}

pub(super) fn surroundings(lease: &Rc<Lease>, memory_is_limited: bool) -> Surroundings {
    let oom_counter = OOM_COUNTERS
        .into_iter()
        .filter(|_| memory_is_limited)
        .find_map(|path| File::open(path).ok());
    Surroundings {
        oom_counter,
        lease: Some(Rc::clone(lease)),
        ..Surroundings::default()
    }
}

pub(super) fn listen() -> io::Result<StdListener> {
    let listener = StdListener::bind_addr(&SocketAddr::from_abstract_name(SOCKET)?)?;
    listener.set_nonblocking(true).map(|()| listener)
}

fn call_owner(socket: &Raw, key: Key) -> io::Result<Option<StdStream>> {
    let Ok(mut owner) = StdStream::connect(socket.as_path()) else {
        return io::stdout()
            .write_all(b"\n")
            .and_then(|()| io::stdout().flush())
            .map(|()| None);
    };
    os::widen(&owner);
    owner.write_all(&to_line(&key)?).map(|()| Some(owner))
}

async fn serve_relays(listener: UnixListener, agent: Rc<Agent>) {
    loop {
        let (reader, writer) = next_relay(&listener).await.into_split();
        spawn_local(Rc::clone(&agent).serve(reader, writer));
    }
}

/// A relay runs as the agent's own user. It must still show the key.
pub(super) async fn next_relay(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((client, _))
                if client
                    .peer_cred()
                    .is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) =>
            {
                return client;
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

pub fn relay() -> io::Result<()> {
    confine::hide_from_workload()?;
    os::block_signals();
    rustix::thread::set_name(c"sandkit-relay")?;
    let agent = StdStream::connect_addr(&SocketAddr::from_abstract_name(SOCKET)?)?;
    agent.set_nonblocking(true)?;
    os::block_on(async {
        let (from_agent, mut to_agent) = UnixStream::from_std(agent)?.into_split();
        let (from_client, mut to_client) = os::streams(io::stdin(), io::stdout())?;
        let size = sandkit_protocol::wire::MAX_DATA;
        let mut from_agent = tokio::io::BufReader::with_capacity(size, from_agent);
        let mut from_client = tokio::io::BufReader::with_capacity(size, from_client);
        tokio::select! {
            copied = tokio::io::copy_buf(&mut from_agent, &mut to_client) => copied.map(drop),
            copied = tokio::io::copy_buf(&mut from_client, &mut to_agent) => copied.map(drop),
        }
    })
}
