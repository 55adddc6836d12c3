//! The agent in a runtime that saves memory, where no descriptor from the host may be left open.
//!
//! Its keeper carries every client over one socket, on stdin or on stdout. A clone finds that
//! socket hung up, perhaps in mid-frame, and its own keeper waiting on the other with new settings.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Agent, Surroundings, restorable};
use sandkit_linux::{self as os};
use sandkit_protocol::boot::{Boot, TMP_HOLDER};
use sandkit_protocol::parcel;

struct Sockets {
    both: [UnixStream; 2],
    is_on_stdout: AtomicBool,
}

impl Sockets {
    fn live(&self) -> &UnixStream {
        &self.both[usize::from(self.is_on_stdout.load(Ordering::Relaxed))]
    }
}

pub fn run() -> io::Result<()> {
    // Such a runtime may not shield its first process from signals, as Linux does.
    os::block_signals_except(libc::SIGCHLD);
    std::fs::remove_file(TMP_HOLDER).ok();
    restorable::expect_restores();
    let both = [
        io::stdin().as_fd().try_clone_to_owned()?,
        io::stdout().as_fd().try_clone_to_owned()?,
    ]
    .map(UnixStream::from);
    let sockets = Arc::new(Sockets {
        both,
        is_on_stdout: false.into(),
    });
    let watched = Arc::clone(&sockets);
    os::block_on_with(move || restorable::rearm(watched.live()), serve_each_keeper(&sockets))
}

async fn serve_each_keeper(sockets: &Sockets) -> io::Result<()> {
    let mut source: Option<Rc<Agent>> = None;
    loop {
        let socket = sockets.live();
        socket.set_nonblocking(false)?;
        // Without a keeper nothing enforces the lifetime. The sandbox ends with its first process.
        let Some(greeting) = parcel::receive(socket)? else {
            std::process::exit(0)
        };
        let boot: Boot = serde_json::from_slice(&greeting.body)?;
        let agent = match source {
            Some(source) => source.cloned(boot).await,
            None => Agent::start(boot, Surroundings::default(), Ok(()))?,
        };
        let (reader, writer) = os::streams(socket, socket)?;
        Rc::clone(&agent).serve(reader, writer).await;
        source = Some(agent);
        sockets.is_on_stdout.fetch_not(Ordering::Relaxed);
    }
}
