//! The agent on gVisor. gVisor cannot save a checkpoint while a client's socket from the host is open.
//!
//! The keeper therefore tunnels every client through one socket, on stdin or on stdout. A clone finds that
//! socket hung up, perhaps in mid-frame, and its own keeper waiting on the other one with new settings.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::thread::CapabilitySet;
use sandkit_linux::{async_streams, block_on_with, block_signals_except};
use sandkit_protocol::config::AgentConfig;
use sandkit_protocol::fd_message;

use crate::agent::{Agent, RuntimeOptions};
use crate::compat::epoll;

/// The two sockets, which successive keepers use in turn.
struct KeeperSockets {
    stdin: UnixStream,
    stdout: UnixStream,
    is_on_stdout: AtomicBool,
}

impl KeeperSockets {
    fn current(&self) -> &UnixStream {
        if self.is_on_stdout.load(Ordering::Relaxed) {
            &self.stdout
        } else {
            &self.stdin
        }
    }

    fn switch(&self) {
        self.is_on_stdout.fetch_not(Ordering::Relaxed);
    }
}

/// Serves one keeper after another, and exits when there is no next one.
pub fn run() -> io::Result<()> {
    // Linux protects a namespace's pid 1 from signals. gVisor may not.
    block_signals_except(libc::SIGCHLD);
    epoll::enable_token_clearing();
    let sockets = Arc::new(KeeperSockets {
        stdin: io::stdin().as_fd().try_clone_to_owned()?.into(),
        stdout: io::stdout().as_fd().try_clone_to_owned()?.into(),
        is_on_stdout: false.into(),
    });
    let before_sleep = {
        let sockets = Arc::clone(&sockets);
        move || epoll::rearm(sockets.current())
    };
    block_on_with(before_sleep, serve_each_keeper(&sockets))
}

async fn serve_each_keeper(sockets: &KeeperSockets) -> io::Result<()> {
    let mut previous_agent: Option<Rc<Agent>> = None;
    loop {
        let socket = sockets.current();
        socket.set_nonblocking(false)?;
        let Some(first_message) = fd_message::receive(socket)? else {
            // The keeper is gone, so nothing enforces the lifetime. The agent is pid 1, so its exit ends the sandbox.
            std::process::exit(0)
        };
        let config: AgentConfig = serde_json::from_slice(&first_message.body)?;
        let agent = match previous_agent {
            Some(previous) => previous.for_clone(config).await,
            None => {
                let options = RuntimeOptions {
                    // The agent needs this capability to set a clone's host name.
                    agent_capabilities: CapabilitySet::SYS_ADMIN,
                    ..RuntimeOptions::default()
                };
                Agent::start(config, options, Ok(()))?
            }
        };
        let (reader, writer) = async_streams(socket, socket)?;
        Rc::clone(&agent).serve(reader, writer).await;
        previous_agent = Some(agent);
        sockets.switch();
    }
}
