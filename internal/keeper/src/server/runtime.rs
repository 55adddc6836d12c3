//! A process under the keeper: the runtime, or a command that controls it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{WaitOptions, getpid, wait};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{Signal, SignalKind, signal};

use sandkit_linux::{context, descendants};
use sandkit_protocol::plan::Plan;
use sandkit_protocol::wire::Raw;

/// How much of the start and of the end of stderr explains a failure.
const REPORT_SIZE: usize = 8192;
/// Where the role `root` finds the layer to apply.
pub(super) const LAYER_DESCRIPTOR: RawFd = 3;

pub(super) struct Running {
    child: Child,
    child_changed: Signal,
    stderr: Option<pipe::Receiver>,
    said: Vec<u8>,
}

impl Running {
    /// Starts a runtime inside the plan's cgroups, on this stdin and stdout.
    pub(super) fn runtime(plan: &Plan, argv: &[Raw], streams: [Stdio; 2], layer: Option<OwnedFd>) -> io::Result<Self> {
        let (mut command, [stdin, stdout]) = (command(plan, argv)?, streams);
        command.stdin(stdin).stdout(stdout);
        for cgroup in &plan.cgroups {
            let mut members = File::options()
                .write(true)
                .open(cgroup.path.as_path().join(&cgroup.join_file))?;
            // SAFETY: the closure makes one system call, and this program has a single thread.
            unsafe { command.pre_exec(move || members.write_all(b"0")) };
        }
        if let Some(layer) = layer {
            // Duplicating a descriptor onto itself would leave it marked to close.
            let layer = rustix::io::fcntl_dupfd_cloexec(layer, LAYER_DESCRIPTOR + 1)?;
            // SAFETY: as above. What it replaces is the keeper's lifeline, of no use to the child.
            unsafe {
                command.pre_exec(move || match libc::dup2(layer.as_raw_fd(), LAYER_DESCRIPTOR) {
                    -1 => Err(io::Error::last_os_error()),
                    _ => Ok(()),
                })
            };
        }
        Self::start(command)
    }

    /// Starts a machine's monitor in `folder`. Its console counts as what it says.
    pub(super) fn monitor(plan: &Plan, folder: &Path) -> io::Result<Self> {
        let mut command = command(plan, &plan.argv)?;
        command.current_dir(folder).stdin(Stdio::null());
        // SAFETY: the closure makes one system call, and this program has a single thread.
        unsafe { command.pre_exec(|| Ok(rustix::stdio::dup2_stdout(rustix::stdio::stderr())?)) };
        Self::start(command)
    }

    pub(super) fn control(plan: &Plan, argv: &[Raw]) -> io::Result<Self> {
        let mut command = command(plan, argv)?;
        command.stdin(Stdio::null()).stdout(Stdio::null());
        Self::start(command)
    }

    fn start(mut command: Command) -> io::Result<Self> {
        let ((stderr, their_stderr), child_changed) = (io::pipe()?, signal(SignalKind::child())?);
        let failed = context(format!("cannot start {}", command.get_program().display()));
        let child = command.stderr(their_stderr).spawn().map_err(failed)?;
        Ok(Self {
            child,
            child_changed,
            stderr: Some(pipe::Receiver::from_owned_fd(stderr.into())?),
            said: Vec::new(),
        })
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for it to end, and returns what it said. Safe to cancel.
    pub(super) async fn ended(&mut self) -> (ExitStatus, String) {
        let status = loop {
            if let Ok(Some(status)) = self.child.try_wait() {
                break status;
            }
            let read = async {
                match &mut self.stderr {
                    Some(stderr) => stderr.read_buf(&mut self.said).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                read = read => drop(self.stderr.take_if(|_| !matches!(read, Ok(1..)))),
                _ = self.child_changed.recv() => {}
            }
            if self.said.len() > 2 * REPORT_SIZE {
                self.said.drain(REPORT_SIZE..self.said.len() - REPORT_SIZE);
            }
        };
        (status, self.said())
    }

    /// What it has said so far.
    pub(super) fn said(&mut self) -> String {
        let mut rest = [0; REPORT_SIZE];
        let length = self
            .stderr
            .as_ref()
            .map_or(0, |stderr| rustix::io::read(stderr, &mut rest).unwrap_or(0));
        self.said.extend_from_slice(&rest[..length]);
        String::from_utf8_lossy(self.said.trim_ascii()).into_owned()
    }
}

/// Words an end for people. Of a Go program's panic, only the first lines say anything.
pub(super) fn report(what: &str, (status, said): &(ExitStatus, String)) -> String {
    let cause: String = said
        .split("\ngoroutine ")
        .next()
        .unwrap_or_default()
        .trim()
        .chars()
        .take(2048)
        .collect();
    format!(
        "{what} ended ({status}){}{cause}",
        if cause.is_empty() { "" } else { ": " }
    )
}

fn command(plan: &Plan, argv: &[Raw]) -> io::Result<Command> {
    let (program, args) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program.as_path());
    command
        .args(args.iter().map(Raw::as_path))
        .env_clear()
        .current_dir(plan.folder.as_path());
    Ok(command)
}

/// Kills and reaps all that the keeper started, at whatever stage of starting it is.
pub(super) fn kill_all() {
    loop {
        descendants::kill(getpid(), |_| false);
        // Ends at "no children". Every orphan comes here, since the keeper is a subreaper.
        if wait(WaitOptions::empty()).is_err_and(|cause| cause != rustix::io::Errno::INTR) {
            return;
        }
    }
}
