//! The shepherd's own process: it starts a command, and reaps until nothing of it is left.

use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, wait};
use serde::{Deserialize, Serialize};

use super::launch;
use sandkit_linux::{self as os};
use sandkit_protocol::parcel;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::Outcome;

/// What a shepherd tells the agent, a line each.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Started(i32),
    /// The main process ended, or never started.
    Ended(Outcome),
    /// No descendant is left.
    Idle,
}

/// Takes over a process just forked from the agent.
pub(super) fn run(agent: &UnixStream, adopts: bool) -> ! {
    let failed = detach(agent, adopts).and_then(|agent| serve(&agent)).is_err();
    // SAFETY: ends the process without running the destructors of the agent's state.
    unsafe { libc::_exit(failed.into()) }
}

fn detach(agent: &UnixStream, adopts: bool) -> io::Result<UnixStream> {
    os::block_signals();
    // The kernel that cannot adopt is also slow at calls, and there only the agent has changed any action.
    let is_changed =
        |number: &i32| adopts || [libc::SIGBUS, libc::SIGCHLD, libc::SIGPIPE, libc::SIGSEGV].contains(number);
    for number in (1..=libc::SIGRTMAX()).filter(is_changed) {
        // SAFETY: installs no handler. Commands inherit the default actions in place of the agent's.
        unsafe { libc::signal(number, libc::SIG_DFL) };
    }
    if adopts {
        os::adopt_orphans()?;
    }
    rustix::thread::set_name(c"sandkit-reaper")?;
    rustix::stdio::dup2_stdin(agent)?;
    rustix::stdio::dup2_stdout(agent)?;
    // SAFETY: `run` never returns, so the agent's values are never used or dropped, and nothing
    // else uses descriptor 0.
    unsafe {
        os::close_inherited()?;
        Ok(UnixStream::from_raw_fd(0))
    }
}

fn serve(mut agent: &UnixStream) -> io::Result<()> {
    while let Some(parcel) = parcel::receive(agent)? {
        let mut unsent = Vec::new();
        let main = match launch::start(&serde_json::from_slice(&parcel.body)?, parcel.descriptors) {
            Ok(main) => {
                agent.write_all(&to_line(&Report::Started(main.as_raw_pid()))?)?;
                Some(main)
            }
            Err(outcome) => {
                unsent = to_line(&Report::Ended(outcome))?;
                None
            }
        };
        reap(agent, main, unsent)?;
    }
    Ok(())
}

/// Usually nothing outlives the main process, and both reports then go in one write.
fn reap(mut agent: &UnixStream, mut main: Option<Pid>, mut unsent: Vec<u8>) -> io::Result<()> {
    loop {
        match wait(if unsent.is_empty() {
            WaitOptions::empty()
        } else {
            WaitOptions::NOHANG
        }) {
            Ok(Some((pid, status))) if main.take_if(|main| *main == pid).is_some() => {
                let exited = || Outcome::Exited(status.exit_status().unwrap_or_default());
                unsent = to_line(&Report::Ended(
                    status.terminating_signal().map_or_else(exited, Outcome::Signalled),
                ))?;
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => agent.write_all(&std::mem::take(&mut unsent))?,
            Err(_) => return agent.write_all(&[unsent, to_line(&Report::Idle)?].concat()),
        }
    }
}
