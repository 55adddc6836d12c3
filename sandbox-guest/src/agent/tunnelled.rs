//! The agent in a runtime that saves memory, where no descriptor from the host may be left open.
//!
//! Its keeper carries every client over one socket, on stdin or on stdout. A clone finds that
//! socket hung up, perhaps in mid-frame, and its own keeper waiting on the other with new settings.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use super::Agent;
use crate::boot::{Boot, TMP_HOLDER};
use crate::os::{self, parcel};

pub(crate) fn run() -> io::Result<()> {
    // Such a runtime may not shield its first process from signals, as Linux does.
    os::block_signals_except(libc::SIGCHLD);
    std::fs::remove_file(TMP_HOLDER).ok();
    let sockets =
        [io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?].map(UnixStream::from);
    os::block_on(async {
        let mut agent: Option<Rc<Agent>> = None;
        for socket in sockets.iter().cycle() {
            socket.set_nonblocking(false)?;
            let Some(greeting) = parcel::receive(socket)? else { break };
            let boot: Boot = serde_json::from_slice(&greeting.body)?;
            let next = agent.map_or_else(
                || Agent::start(boot.clone(), None, None, Ok(())),
                |source| Ok(source.cloned(boot.clone())),
            )?;
            let (reader, writer) = os::streams(socket, socket)?;
            Rc::clone(&next).serve(reader, writer).await;
            agent = Some(next);
        }
        // Without a keeper nothing enforces the lifetime. The sandbox ends with its first process.
        std::process::exit(0)
    })
}
