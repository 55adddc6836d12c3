//! The runtime's process, under the keeper.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{WaitOptions, getpid, wait};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::os::{self, context, descendants, parcel};
use crate::plan::{Ending, Plan};

/// How much of the end of the runtime's stderr explains a failure.
const REPORT_SIZE: usize = 2048;

pub(super) struct Runtime {
    child: Child,
    child_changed: Signal,
    stderr: pipe::Receiver,
    oom_counter: Option<File>,
}

impl Runtime {
    /// Starts the runtime inside the plan's cgroups, and returns the socket to its agent.
    pub(super) async fn launch(plan: &Plan) -> io::Result<(Self, UnixStream)> {
        let (program, args) = plan.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let (stderr, their_stderr) = io::pipe()?;
        let child_changed = signal(SignalKind::child())?;
        let oom_counter = plan.oom_counter.as_ref().map(|path| File::open(path.as_path())).transpose()?;

        let mut command = Command::new(program.as_path());
        command.args(args.iter().map(|arg| arg.as_path())).env_clear();
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(their_stderr);
        for cgroup in &plan.cgroups {
            let mut members = File::options().write(true).open(cgroup.path.as_path().join(&cgroup.join_file))?;
            // SAFETY: the closure makes one system call, and this program has a single thread.
            unsafe { command.pre_exec(move || members.write_all(b"0")) };
        }
        let child = command.spawn().map_err(context(format!("cannot start {}", program.as_path().display())))?;
        drop(command);

        ours.set_nonblocking(true)?;
        let mut agent = UnixStream::from_std(ours)?;
        let counter = oom_counter.as_ref().map(AsFd::as_fd);
        let boot = serde_json::to_vec(&plan.boot)?;
        // If this fails the agent never starts, and the runtime's own report says more.
        tokio::time::timeout(Duration::from_secs(60), parcel::send(&mut agent, &boot, counter.as_slice())).await?.ok();
        let stderr = pipe::Receiver::from_owned_fd(stderr.into())?;
        Ok((Self { child, child_changed, stderr, oom_counter }, agent))
    }

    /// Waits for the runtime to end by itself.
    pub(super) async fn ended(mut self) -> Ending {
        let (mut tail, mut stderr_open) = (Vec::new(), true);
        let status = loop {
            tokio::select! {
                read = self.stderr.read_buf(&mut tail), if stderr_open => stderr_open = matches!(read, Ok(1..)),
                _ = self.child_changed.recv() => if let Ok(Some(status)) = self.child.try_wait() { break status },
            }
            tail.drain(..tail.len().saturating_sub(REPORT_SIZE));
        };
        let mut rest = [0; REPORT_SIZE];
        let length = rustix::io::read(&self.stderr, &mut rest).unwrap_or(0);
        tail.extend_from_slice(&rest[..length]);

        let killed = status.code().is_none_or(|code| code == 128 + libc::SIGKILL);
        if killed && self.oom_counter.as_ref().and_then(os::oom_kills).is_some_and(|kills| kills > 0) {
            return Ending::OutOfMemory;
        }
        let said = String::from_utf8_lossy(tail.trim_ascii());
        let separator = if said.is_empty() { "" } else { ": " };
        Ending::Failed { report: format!("the runtime ended ({status}){separator}{said}") }
    }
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
