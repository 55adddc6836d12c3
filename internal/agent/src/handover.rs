//! The agent on bubblewrap. Over stdin, the keeper sends the settings and then hands over each client's socket.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::rc::Rc;

use sandkit_linux::{block_on, register_nonblocking};
use sandkit_protocol::fd_message;
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::agent::{Agent, RuntimeOptions};

/// Serves clients until the keeper hangs up, and then exits.
pub fn run() -> io::Result<()> {
    let keeper = StdStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut first_message = fd_message::receive(&keeper)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    block_on(async {
        let config = serde_json::from_slice(&first_message.body)?;
        let options = RuntimeOptions {
            oom_counter: first_message.fds.pop().map(File::from),
            ..RuntimeOptions::default()
        };
        // This entry module has no setup of its own: `Role::PrepareRoot` applies any layer before the agent starts.
        let earlier_setup = Ok(());
        let agent = Agent::start(config, options, earlier_setup)?;
        let readiness = register_nonblocking(keeper.try_clone()?.into(), Interest::READABLE)?;
        while let Some(message) = readiness
            .async_io(Interest::READABLE, |_| fd_message::receive(&keeper))
            .await?
        {
            for fd in message.fds {
                if let Ok(client) = into_async_socket(fd) {
                    let (reader, writer) = client.into_split();
                    tokio::task::spawn_local(Rc::clone(&agent).serve(reader, writer));
                }
            }
        }
        // The keeper is gone, so nothing enforces the lifetime. The agent is pid 1, so its exit ends the sandbox.
        std::process::exit(0)
    })
}

fn into_async_socket(fd: OwnedFd) -> io::Result<UnixStream> {
    let socket = StdStream::from(fd);
    socket.set_nonblocking(true)?;
    UnixStream::from_std(socket)
}
