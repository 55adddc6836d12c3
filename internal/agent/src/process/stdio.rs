//! Creates a command's pipes or terminal, writes its stdin, and reads its output.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use sandkit_protocol::wire::{Exec, Failure, FailureKind, Item, MAX_DATA, Receiver, WindowSize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;

use super::output_log::{OutputLog, Source};
use crate::users::User;

/// The agent's end of a pipe or terminal.
type AgentEnd = Rc<AsyncFd<OwnedFd>>;

/// How many bytes a pipe holds until it is enlarged.
const DEFAULT_PIPE_SIZE: usize = 64 * 1024;
const CTRL_D: u8 = 4;
const CTRL_D_INTERVAL: std::time::Duration = std::time::Duration::from_millis(200);

/// The file descriptors of one command.
pub(super) struct Stdio {
    /// The command's stdin, stdout and stderr.
    pub(super) child_ends: [OwnedFd; 3],
    pub(super) outputs: Vec<Output>,
}

/// Creates each command's [`Stdio`]. It keeps a set for the commonest case ready, since under gVisor creating one
/// takes half a millisecond.
#[derive(Default)]
pub(super) struct StdioFactory {
    /// Pipes for the agent's own user, with `/dev/null` as stdin.
    prepared: RefCell<Option<Stdio>>,
}

impl StdioFactory {
    /// Creates the file descriptors that `exec` asks for, and connects `stdin` to them.
    pub(super) fn create(&self, exec: &Exec, stdin: &Stdin, user: &User) -> io::Result<Stdio> {
        let can_use_prepared = !exec.open_stdin && exec.terminal.is_none() && !user.differs_from_agent;
        if can_use_prepared && let Some(prepared) = self.prepared.take() {
            return Ok(prepared);
        }
        // A command must own its pipes to reopen them as `/dev/stdout`, and gVisor cannot `chown` a pipe.
        user.impersonate(|| match exec.terminal {
            Some(size) => open_terminal(size, stdin, exec.open_stdin),
            None if exec.open_stdin => open_output_pipes(open_stdin_pipe(stdin)?),
            None => open_output_pipes(open_dev_null()?),
        })
    }

    /// Gets a set of file descriptors ready for the next command.
    pub(super) fn prepare_next(&self) {
        let mut prepared = self.prepared.borrow_mut();
        if prepared.is_none() {
            *prepared = open_dev_null().and_then(open_output_pipes).ok();
        }
    }
}

fn open_terminal(size: WindowSize, stdin: &Stdin, open_stdin: bool) -> io::Result<Stdio> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let child_end = rustix::fs::open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    set_size(&master, size)?;
    let master = register(master, Interest::READABLE | Interest::WRITABLE)?;
    stdin.terminal.replace(Some(Rc::downgrade(&master)));
    if open_stdin {
        stdin.end.replace(Some(Rc::clone(&master)));
    } else {
        stdin.close();
    }
    Ok(Stdio {
        child_ends: [child_end.try_clone()?, child_end.try_clone()?, child_end],
        outputs: vec![Output::new(master, Source::Stdout)],
    })
}

fn open_dev_null() -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(
        "/dev/null",
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?)
}

/// Connects `stdin` to a new pipe, and returns the command's end.
fn open_stdin_pipe(stdin: &Stdin) -> io::Result<OwnedFd> {
    let (child_end, agent_end) = pipe_with(PipeFlags::CLOEXEC)?;
    stdin.end.replace(Some(register(agent_end, Interest::WRITABLE)?));
    Ok(child_end)
}

fn open_output_pipes(child_stdin: OwnedFd) -> io::Result<Stdio> {
    let (stdout, child_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
    let (stderr, child_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok(Stdio {
        child_ends: [child_stdin, child_stdout, child_stderr],
        outputs: vec![
            Output::new(register(stdout, Interest::READABLE)?, Source::Stdout),
            Output::new(register(stderr, Interest::READABLE)?, Source::Stderr),
        ],
    })
}

fn register(fd: OwnedFd, interest: Interest) -> io::Result<AgentEnd> {
    sandkit_linux::register_nonblocking(fd, interest).map(Rc::new)
}

fn set_size(terminal: impl std::os::fd::AsFd, size: WindowSize) -> io::Result<()> {
    Ok(tcsetwinsize(
        terminal,
        Winsize {
            ws_row: size.rows,
            ws_col: size.columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )?)
}

/// The agent's end of a command's stdin.
#[derive(Default)]
pub(super) struct Stdin {
    /// `None` if stdin was never open, or has been closed.
    end: RefCell<Option<AgentEnd>>,
    /// The terminal's master, if the command has a terminal. The reference is weak so that the master closes when its
    /// [`Output`] does.
    terminal: RefCell<Option<Weak<AsyncFd<OwnedFd>>>>,
    /// Keeps writes, and the close after them, in order.
    write_lock: Mutex<()>,
    is_sending_ctrl_d: Cell<bool>,
}

impl Stdin {
    /// Writes the data that arrives on a stream, up to its end. With `close`, then closes stdin.
    pub(super) async fn write_from(&self, receiver: &mut Receiver, close: bool) -> Result<(), Failure> {
        let _write_lock = self.write_lock.lock().await;
        while let Item::Data(data) = receiver.next().await? {
            self.write(&data).await.map_err(|_| {
                Failure::new(
                    FailureKind::StdinClosed,
                    "its input is closed: it has ended, closed it, or was not started with `open_stdin`",
                )
            })?;
        }
        if close {
            self.close();
        }
        Ok(())
    }

    async fn write(&self, mut data: &[u8]) -> io::Result<()> {
        let end = self.end.borrow().clone().ok_or(io::ErrorKind::BrokenPipe)?;
        while !data.is_empty() {
            let mut ready = end.writable().await?;
            // A terminal that no process has open would otherwise report "writable" and stay full for ever.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|end| Ok(rustix::io::write(end, data)?)) {
                data = &data[written?..];
            }
        }
        Ok(())
    }

    /// Gives the command an end of file.
    ///
    /// A terminal has no lasting end of file: each reader, and each change of mode, uses up one Ctrl-D. So Ctrl-D is
    /// sent repeatedly for as long as the terminal is open.
    fn close(&self) {
        self.disconnect();
        let Some(terminal) = self.terminal.borrow().clone() else {
            return;
        };
        if self.is_sending_ctrl_d.replace(true) {
            return;
        }
        tokio::task::spawn_local(async move {
            while let Some(master) = terminal.upgrade() {
                rustix::io::write(&master, &[CTRL_D]).ok();
                // Holding the master across the sleep would keep the terminal open.
                drop(master);
                tokio::time::sleep(CTRL_D_INTERVAL).await;
            }
        });
    }

    /// Drops the agent's end, so that later writes fail.
    pub(super) fn disconnect(&self) {
        self.end.take();
    }

    pub(super) fn resize(&self, size: WindowSize) -> Result<(), Failure> {
        let terminal = self.terminal.borrow().clone();
        let terminal =
            terminal.ok_or_else(|| Failure::new(FailureKind::InvalidInput, "the command has no terminal"))?;
        Ok(terminal.upgrade().map_or(Ok(()), |terminal| set_size(terminal, size))?)
    }
}

/// The agent's end of a command's stdout, stderr or terminal.
pub(super) struct Output {
    /// Closed at the end of file, so that the cost of `close` overlaps the wait for the reaper's `Ended`.
    end: RefCell<Option<AgentEnd>>,
    source: Source,
    /// How many bytes to ask for. It grows, with the pipe, for a command that fills the pipe.
    read_size: Cell<usize>,
}

impl Output {
    fn new(end: AgentEnd, source: Source) -> Self {
        Self {
            end: Some(end).into(),
            source,
            read_size: Cell::new(DEFAULT_PIPE_SIZE),
        }
    }

    /// Moves output to `log` for as long as there is a writer, and then waits for ever.
    pub(super) async fn pump(&self, log: &OutputLog) -> ! {
        let end = self.end.borrow().clone();
        while let Some(end) = &end {
            log.wait_for_room().await;
            let Ok(mut ready) = end.readable().await else { break };
            match ready.try_io(|_| self.read_once(end, log)) {
                Ok(Ok(0)) => {
                    self.end.take();
                    break;
                }
                Ok(Err(_)) => break,
                // A command that writes without end, and has no reader, must not starve the agent's other tasks.
                _ => tokio::task::coop::consume_budget().await,
            }
        }
        drop(end);
        std::future::pending().await
    }

    /// Moves what was written before now to `log`. It reads at most one pipe's worth, since a background process may
    /// still be writing.
    pub(super) fn drain(&self, log: &OutputLog) {
        let Some(end) = &*self.end.borrow() else { return };
        let mut remaining = fcntl_getpipe_size(end).unwrap_or(MAX_DATA);
        while remaining > 0 {
            let Ok(length @ 1..) = self.read_once(end, log) else {
                return;
            };
            remaining = remaining.saturating_sub(length);
        }
    }

    fn read_once(&self, end: &AgentEnd, log: &OutputLog) -> io::Result<usize> {
        let mut data = Vec::with_capacity(self.read_size.get());
        let length = rustix::io::read(end, rustix::buffer::spare_capacity(&mut data))?;
        if length == DEFAULT_PIPE_SIZE && self.read_size.replace(MAX_DATA) == DEFAULT_PIPE_SIZE {
            fcntl_setpipe_size(end, MAX_DATA).ok();
        }
        if length > 0 {
            data.shrink_to_fit();
            log.push(self.source, data.into());
        }
        Ok(length)
    }
}
