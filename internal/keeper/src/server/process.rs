//! The keeper's child processes: the runtime, and the commands that control the runtime.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{WaitOptions, getpid, wait};
use sandkit_linux::{UserNamespace, context, descendants};
use sandkit_protocol::plan::{Cgroup, LaunchPlan};
use sandkit_protocol::wire::ByteString;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::log::{OutputLogger, log};

/// How much of the start of stderr, and how much of its end, is kept to explain a failure.
const KEPT_STDERR_BYTES: usize = 8192;
/// How much of stderr a failure report quotes.
const MAX_REPORTED_CHARS: usize = 2048;
/// The file descriptor on which [`prepare_root_and_exec`](super::prepare_root_and_exec) finds the layer to apply.
pub(super) const LAYER_FD: RawFd = 3;

/// The stdin and stdout of a runtime, which passes them on to the agent.
pub(super) struct RuntimeStdio {
    pub(super) stdin: Stdio,
    pub(super) stdout: Stdio,
}

/// A child process whose stderr is captured and logged.
pub(super) struct ChildProcess {
    /// What the log calls the process.
    name: &'static str,
    child: Child,
    sigchld: Signal,
    /// `None` once the pipe has closed.
    stderr_pipe: Option<pipe::Receiver>,
    stderr: Vec<u8>,
    stderr_logger: OutputLogger,
    is_exit_logged: bool,
}

/// How a child process ended.
pub(super) struct ProcessExit {
    pub(super) status: ExitStatus,
    pub(super) stderr: String,
}

impl ChildProcess {
    /// Starts bwrap or runsc inside the plan's cgroups, and as root of `namespace` if there is one.
    pub(super) fn start_runtime(
        plan: &LaunchPlan,
        argv: &[ByteString],
        stdio: RuntimeStdio,
        namespace: Option<UserNamespace>,
        layer: Option<OwnedFd>,
    ) -> io::Result<Self> {
        let mut command = command_in_sandbox_folder(plan, argv)?;
        command.stdin(stdio.stdin).stdout(stdio.stdout);
        for cgroup in &plan.cgroups {
            // Linux allows no process in a v2 cgroup that hands controllers down.
            let is_parent_of = |child: &Cgroup| child.path.as_path().parent() == Some(cgroup.path.as_path());
            if plan.cgroups.iter().any(is_parent_of) {
                continue;
            }
            let join_path = cgroup.path.as_path().join(&cgroup.join_file);
            let mut join_file = File::options().write(true).open(join_path)?;
            // The pid 0 stands for the process that writes.
            // SAFETY: the closure makes one system call, and this program has a single thread.
            unsafe { command.pre_exec(move || join_file.write_all(b"0")) };
        }
        if let Some(namespace) = namespace {
            // SAFETY: as above.
            unsafe { command.pre_exec(move || namespace.enter()) };
        }
        if let Some(layer) = layer {
            // `dup2` onto the same number would leave FD_CLOEXEC set, so the layer first moves to a higher one.
            let layer = rustix::io::fcntl_dupfd_cloexec(layer, LAYER_FD + 1)?;
            // SAFETY: as above. In the keeper, that file descriptor is a duplicate of the owner socket. The child does not
            // use it, so `dup2` may replace it.
            unsafe {
                command.pre_exec(move || match libc::dup2(layer.as_raw_fd(), LAYER_FD) {
                    -1 => Err(io::Error::last_os_error()),
                    _ => Ok(()),
                })
            };
        }
        Self::start("the runtime", command)
    }

    /// Starts the VMM in `folder`. Its stdout, which is the guest's console, is captured with its stderr.
    pub(super) fn start_vmm(plan: &LaunchPlan, folder: &Path) -> io::Result<Self> {
        let mut command = command_in_sandbox_folder(plan, &plan.argv)?;
        command.current_dir(folder).stdin(Stdio::null());
        // SAFETY: the closure makes one system call, and this program has a single thread.
        unsafe { command.pre_exec(|| Ok(rustix::stdio::dup2_stdout(rustix::stdio::stderr())?)) };
        Self::start("the VMM", command)
    }

    /// Starts a command that runs outside the sandbox's cgroups, such as `runsc checkpoint` or `mke2fs`.
    pub(super) fn start_tool(name: &'static str, plan: &LaunchPlan, argv: &[ByteString]) -> io::Result<Self> {
        let mut command = command_in_sandbox_folder(plan, argv)?;
        command.stdin(Stdio::null()).stdout(Stdio::null());
        Self::start(name, command)
    }

    fn start(name: &'static str, mut command: Command) -> io::Result<Self> {
        let (stderr_reader, stderr_writer) = io::pipe()?;
        let sigchld = signal(SignalKind::child())?;
        let cannot_start = context(format!("cannot start {}", command.get_program().display()));
        let child = command.stderr(stderr_writer).spawn().map_err(cannot_start)?;
        log!("started {name} with pid {}", child.id());
        Ok(Self {
            name,
            child,
            sigchld,
            stderr_pipe: Some(pipe::Receiver::from_owned_fd(stderr_reader.into())?),
            stderr: Vec::new(),
            stderr_logger: OutputLogger::new(name),
            is_exit_logged: false,
        })
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the process to exit, and reads its stderr meanwhile. Safe to cancel, and to call again.
    pub(super) async fn wait(&mut self) -> ProcessExit {
        let status = loop {
            if let Ok(Some(status)) = self.child.try_wait() {
                break status;
            }
            self.read_stderr_or_sigchld().await;
        };
        let stderr = self.stderr_so_far();
        if !self.is_exit_logged {
            self.is_exit_logged = true;
            log!("{} exited ({status})", self.name);
        }
        ProcessExit { status, stderr }
    }

    async fn read_stderr_or_sigchld(&mut self) {
        let Some(pipe) = &mut self.stderr_pipe else {
            self.sigchld.recv().await;
            return;
        };
        let old_length = self.stderr.len();
        tokio::select! {
            read = pipe.read_buf(&mut self.stderr) => match read {
                Ok(1..) => self.stderr_logger.push(&self.stderr[old_length..]),
                Ok(0) | Err(_) => self.stderr_pipe = None,
            },
            _ = self.sigchld.recv() => {}
        }
        if self.stderr.len() > 2 * KEPT_STDERR_BYTES {
            let middle = KEPT_STDERR_BYTES..self.stderr.len() - KEPT_STDERR_BYTES;
            self.stderr.drain(middle);
        }
        // A guest can keep the pipe full, and the keeper's clients and deadlines share this task.
        tokio::task::yield_now().await;
    }

    /// The captured stderr, with whatever waits in the pipe. Does not block.
    pub(super) fn stderr_so_far(&mut self) -> String {
        if let Some(pipe) = &self.stderr_pipe {
            let mut buffer = [0; KEPT_STDERR_BYTES];
            let length = rustix::io::read(pipe, &mut buffer).unwrap_or(0);
            self.stderr.extend_from_slice(&buffer[..length]);
            self.stderr_logger.push(&buffer[..length]);
        }
        self.stderr_logger.finish_line();
        String::from_utf8_lossy(self.stderr.trim_ascii()).into_owned()
    }
}

impl ProcessExit {
    /// Describes the exit for an error message, as "`subject` ended (status): stderr".
    pub(super) fn report(&self, subject: &str) -> String {
        // runsc is a Go program, whose panic message is followed by the stack of every goroutine.
        let before_stacks = self.stderr.split("\ngoroutine ").next().unwrap_or_default();
        let cause: String = before_stacks.trim().chars().take(MAX_REPORTED_CHARS).collect();
        let separator = if cause.is_empty() { "" } else { ": " };
        format!("{subject} ended ({}){separator}{cause}", self.status)
    }
}

fn command_in_sandbox_folder(plan: &LaunchPlan, argv: &[ByteString]) -> io::Result<Command> {
    let (program, args) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program.as_path());
    command
        .args(args.iter().map(ByteString::as_path))
        .env_clear()
        .current_dir(plan.folder.as_path());
    Ok(command)
}

/// Kills and reaps every descendant of the keeper, including any that is forked meanwhile.
pub(super) fn kill_descendants() {
    loop {
        descendants::kill(getpid(), |_| false);
        // The keeper is a subreaper, so every orphan becomes its child, and ECHILD means that none is left.
        if wait(WaitOptions::empty()).is_err_and(|cause| cause != rustix::io::Errno::INTR) {
            return;
        }
    }
}
