//! The agent in a Docker container. There is no keeper, so the agent itself exits when the sandbox is to end.
//!
//! The owner's channel is a Unix socket on which the owner listens, or else stdin and stdout. Any other client comes
//! through a [`relay()`].

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdStream;
use std::rc::Rc;

use sandkit_linux::{async_streams, block_on, enlarge_send_buffer};
use sandkit_protocol::config::ContainerAgentConfig;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::{ByteString, Key};
use tokio::net::UnixListener;
use tokio::task::spawn_local;

use crate::agent::{Agent, RuntimeOptions};
use crate::exit_conditions::ExitConditions;
pub use crate::relay::relay;
use crate::volumes::Volumes;
use crate::{confine, relay, snapshot};

/// The files that count a container's OOM kills, in cgroup v2 and in v1.
const OOM_COUNTERS: [&str; 2] = [
    "/sys/fs/cgroup/memory.events",
    "/sys/fs/cgroup/memory/memory.oom_control",
];

/// Serves clients until the owner leaves or the lifetime ends, and then exits.
pub fn run() -> io::Result<()> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let ContainerAgentConfig {
        agent: config,
        lifetime,
        memory_is_limited,
        restore,
        volumes,
        user_mounts,
        is_persistent,
        channel_socket,
    } = read_config(&stdin)?;
    let exit_conditions = ExitConditions::new(lifetime);
    let mut volumes = Volumes::new(&volumes, &user_mounts)?;
    if is_persistent {
        volumes.keep_first_listing()?;
    }
    let restored = match restore {
        Some(restore) => snapshot::apply_layer(&stdin, &restore, &volumes),
        None => Ok(()),
    };
    let options = RuntimeOptions {
        oom_counter: if memory_is_limited { open_oom_counter() } else { None },
        exit_conditions: Some(Rc::clone(&exit_conditions)),
        volumes,
        ..RuntimeOptions::default()
    };
    confine::hide_audit_log()?;
    let listener = relay::listen()?;
    let owner = match channel_socket {
        Some(path) => connect_to_owner(&path, config.key)?,
        None => None,
    };
    block_on(async {
        let agent = Agent::start(config, options, restored)?;
        spawn_local(serve_relays(UnixListener::from_std(listener)?, Rc::clone(&agent)));
        let (reader, writer) = match owner {
            Some(socket) => async_streams(&socket, &socket)?,
            None => async_streams(io::stdin(), io::stdout())?,
        };
        exit_conditions.exit_when_met(agent.serve(reader, writer)).await
    })
}

/// Reads one byte at a time, because a layer or the owner's channel follows the line.
fn read_config(stdin: &File) -> io::Result<ContainerAgentConfig> {
    let mut line = Vec::new();
    io::BufReader::with_capacity(1, stdin).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Opens the file that counts this container's OOM kills.
pub(crate) fn open_oom_counter() -> Option<File> {
    OOM_COUNTERS.into_iter().find_map(|path| File::open(path).ok())
}

/// Connects and sends the key. If it cannot connect, prints the byte that tells the owner to use stdin and stdout.
fn connect_to_owner(path: &ByteString, key: Key) -> io::Result<Option<StdStream>> {
    let Ok(mut owner) = StdStream::connect(path.as_path()) else {
        io::stdout().write_all(b"\n")?;
        io::stdout().flush()?;
        return Ok(None);
    };
    enlarge_send_buffer(&owner);
    owner.write_all(&to_line(&key)?)?;
    Ok(Some(owner))
}

async fn serve_relays(listener: UnixListener, agent: Rc<Agent>) {
    loop {
        let (reader, writer) = relay::accept(&listener).await.into_split();
        spawn_local(Rc::clone(&agent).serve(reader, writer));
    }
}
