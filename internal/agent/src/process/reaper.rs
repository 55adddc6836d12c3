//! The code that runs in a reaper's own process: it starts a command, and reaps until no descendant is left.

use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, WaitStatus, wait};
use sandkit_linux::{become_subreaper, block_signals, close_inherited};
use sandkit_protocol::fd_message;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::Outcome;
use serde::{Deserialize, Serialize};

use super::launch;

/// The signals whose disposition the agent changes, through Rust's runtime and Tokio.
const CHANGED_BY_AGENT: [libc::c_int; 4] = [libc::SIGBUS, libc::SIGCHLD, libc::SIGPIPE, libc::SIGSEGV];

/// What a reaper tells the agent, as one line of JSON each.
#[derive(Serialize, Deserialize)]
pub(super) enum ReaperEvent {
    /// The main process has started, with this pid.
    Started(i32),
    /// The main process ended, or never started.
    Ended(Outcome),
    /// The reaper has no child left, and can take another command.
    Idle,
}

/// Which process adopts a command's orphans.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Adopter {
    Reaper,
    /// The kernel has no subreapers, so orphans go to pid 1.
    Agent,
}

/// Takes over a process that was just forked from the agent.
pub(super) fn run(agent: &UnixStream, adopter: Adopter) -> ! {
    let failed = drop_agent_state(agent, adopter)
        .and_then(|agent| serve(&agent))
        .is_err();
    // SAFETY: ends the process without running the destructors of the agent's state.
    unsafe { libc::_exit(failed.into()) }
}

/// Drops the agent's signal handlers and file descriptors. Returns the socket to the agent, which is now stdin.
fn drop_agent_state(agent: &UnixStream, adopter: Adopter) -> io::Result<UnixStream> {
    block_signals();
    // Any other adopter means old gVisor, where a system call for every signal is slow. The agent starts there with no
    // signal ignored, so it is enough to reset the signals that the agent changed.
    let only_changed_by_agent = adopter != Adopter::Reaper;
    reset_signal_dispositions(only_changed_by_agent);
    if adopter == Adopter::Reaper {
        become_subreaper()?;
    }
    rustix::thread::set_name(c"sandkit-reaper")?;
    rustix::stdio::dup2_stdin(agent)?;
    rustix::stdio::dup2_stdout(agent)?;
    // SAFETY: `run` never returns, so the agent's values are never used or dropped, and nothing
    // else uses file descriptor 0.
    unsafe {
        close_inherited()?;
        Ok(UnixStream::from_raw_fd(0))
    }
}

/// Restores the default dispositions, which commands then inherit in place of the agent's.
fn reset_signal_dispositions(only_changed_by_agent: bool) {
    const MASK_SIZE: usize = size_of::<u64>();
    // The kernel's `sigaction`, in which all zeros mean `SIG_DFL`.
    let default_action = [0_u64; 4];
    for signal in 1..=libc::SIGRTMAX() {
        if !only_changed_by_agent || CHANGED_BY_AGENT.contains(&signal) {
            // A raw system call, because glibc refuses to change its reserved signals 32 and 33, which a process
            // started by `posix_spawn` can inherit as ignored.
            // SAFETY: the action installs no handler, and outlives the call.
            unsafe {
                libc::syscall(
                    libc::SYS_rt_sigaction,
                    signal,
                    default_action.as_ptr(),
                    0_usize,
                    MASK_SIZE,
                )
            };
        }
    }
}

/// Runs one command after another, until the agent closes the socket.
fn serve(mut agent: &UnixStream) -> io::Result<()> {
    while let Some(message) = fd_message::receive(agent)? {
        let launched = launch::start(&serde_json::from_slice(&message.body)?, message.fds);
        match launched {
            Ok(main_pid) => {
                agent.write_all(&to_line(&ReaperEvent::Started(main_pid.as_raw_pid()))?)?;
                reap_all(agent, Some(main_pid), Vec::new())?;
            }
            Err(outcome) => reap_all(agent, None, to_line(&ReaperEvent::Ended(outcome))?)?,
        }
    }
    Ok(())
}

/// Reaps until no child is left, and sends `Ended` and `Idle`.
///
/// `Ended` waits in `unsent` until the reaper would block. Usually nothing outlives the main process, and both
/// events then go in one write.
fn reap_all(mut agent: &UnixStream, mut main_pid: Option<Pid>, mut unsent: Vec<u8>) -> io::Result<()> {
    loop {
        let options = if unsent.is_empty() {
            WaitOptions::empty()
        } else {
            WaitOptions::NOHANG
        };
        match wait(options) {
            Ok(Some((pid, status))) if main_pid == Some(pid) => {
                main_pid = None;
                unsent = to_line(&ReaperEvent::Ended(outcome_of(status)))?;
            }
            Ok(Some(_)) | Err(Errno::INTR) => {}
            // Other descendants are still running.
            Ok(None) => agent.write_all(&std::mem::take(&mut unsent))?,
            // ECHILD: no child is left.
            Err(_) => return agent.write_all(&[unsent, to_line(&ReaperEvent::Idle)?].concat()),
        }
    }
}

fn outcome_of(status: WaitStatus) -> Outcome {
    match status.terminating_signal() {
        Some(signal) => Outcome::Signalled(signal),
        None => Outcome::Exited(status.exit_status().unwrap_or_default()),
    }
}
