//! The agent's ends of a command's pipes or terminal.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;

use super::log::{Log, Source};
use crate::users::User;
use sandkit_protocol::wire::{Failure, FailureKind, Item, MAX_DATA, Receiver, WindowSize};

type End = Rc<AsyncFd<OwnedFd>>;

/// What a pipe holds until it is enlarged.
const SMALL_PIPE: usize = 64 * 1024;
const END_OF_FILE: u8 = 4;

/// A command's three descriptors, and the outputs to read.
type Ends = ([OwnedFd; 3], Vec<Output>);

/// Keeps the usual ends ready for the next command, since under gVisor they take half a millisecond.
#[derive(Default)]
pub(super) struct Plumber(RefCell<Option<Ends>>);

impl Plumber {
    pub(super) fn connect(
        &self,
        stdin: &Stdin,
        open_stdin: bool,
        terminal: Option<WindowSize>,
        user: &User,
    ) -> io::Result<Ends> {
        let is_usual = !open_stdin && terminal.is_none() && !user.is_other;
        match self.0.borrow_mut().take_if(|_| is_usual) {
            Some(ready) => Ok(ready),
            // A command must own them to open them again as `/dev/stdout`, and gVisor cannot give a pipe away.
            None => user.switched(|| make(stdin, open_stdin, terminal)),
        }
    }

    pub(super) fn prepare(&self) {
        let ready = self.0.take().or_else(|| make(&Stdin::default(), false, None).ok());
        self.0.replace(ready);
    }
}

fn make(stdin: &Stdin, open_stdin: bool, terminal: Option<WindowSize>) -> io::Result<Ends> {
    if let Some(size) = terminal {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        unlockpt(&master)?;
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let theirs = rustix::fs::open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
        set_size(&master, size)?;
        let master = watched(master, Interest::READABLE | Interest::WRITABLE)?;
        stdin.end.replace(open_stdin.then(|| Rc::clone(&master)));
        stdin.terminal.replace(Some(Rc::downgrade(&master)));
        if !open_stdin {
            stdin.close();
        }
        return Ok((
            [theirs.try_clone()?, theirs.try_clone()?, theirs],
            vec![Output::new(master, Source::Stdout)],
        ));
    }
    let their_stdin = if !open_stdin {
        rustix::fs::open("/dev/null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?
    } else {
        let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
        stdin.end.replace(Some(watched(ours, Interest::WRITABLE)?));
        theirs
    };
    let ((stdout, their_stdout), (stderr, their_stderr)) =
        (pipe_with(PipeFlags::CLOEXEC)?, pipe_with(PipeFlags::CLOEXEC)?);
    let outputs = vec![
        Output::new(watched(stdout, Interest::READABLE)?, Source::Stdout),
        Output::new(watched(stderr, Interest::READABLE)?, Source::Stderr),
    ];
    Ok(([their_stdin, their_stdout, their_stderr], outputs))
}

fn watched(descriptor: OwnedFd, interest: Interest) -> io::Result<End> {
    sandkit_linux::watched(descriptor, interest).map(Rc::new)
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

#[derive(Default)]
pub(super) struct Stdin {
    end: RefCell<Option<End>>,
    terminal: RefCell<Option<std::rc::Weak<AsyncFd<OwnedFd>>>>,
    /// Keeps writes, and the close after them, in order.
    turn: Mutex<()>,
    closed: Cell<bool>,
}

impl Stdin {
    /// Writes what arrives on a stream, up to its end, and then perhaps ends the input.
    pub(super) async fn write_from(&self, receiver: &mut Receiver, close: bool) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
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
            // A terminal that nobody holds would otherwise be "ready" and full for ever.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|end| Ok(rustix::io::write(end, data)?)) {
                data = &data[written?..];
            }
        }
        Ok(())
    }

    /// A terminal has no lasting end of input: each reader, and each change of mode, uses up one
    /// press of Ctrl-D. So it is pressed for as long as the terminal lives.
    fn close(&self) {
        self.disconnect();
        let Some(terminal) = self.terminal.borrow().clone().filter(|_| !self.closed.replace(true)) else {
            return;
        };
        tokio::task::spawn_local(async move {
            while terminal
                .upgrade()
                .map(|terminal| rustix::io::write(&terminal, &[END_OF_FILE]))
                .is_some()
            {
                tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            }
        });
    }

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

pub(super) struct Output {
    /// Closed at its end of file, while the shepherd is still reaping.
    end: RefCell<Option<End>>,
    source: Source,
    /// How much to ask for. It grows, with the pipe, for a command that fills it.
    appetite: Cell<usize>,
}

impl Output {
    fn new(end: End, source: Source) -> Self {
        Self {
            end: Some(end).into(),
            source,
            appetite: Cell::new(SMALL_PIPE),
        }
    }

    /// Moves output to `log` for as long as there is a writer, and then waits for ever.
    pub(super) async fn pump(&self, log: &Log) -> ! {
        let end = self.end.borrow().clone();
        while let Some(end) = &end {
            log.has_room().await;
            let Ok(mut ready) = end.readable().await else { break };
            match ready.try_io(|_| self.transfer(end, log)) {
                Ok(Ok(0)) => {
                    self.end.take();
                    break;
                }
                Ok(Err(_)) => break,
                // An endless writer with no reader must not keep the agent from other calls.
                _ => tokio::task::coop::consume_budget().await,
            }
        }
        drop(end);
        std::future::pending().await
    }

    /// Takes what was written before now. A background writer cannot make that endless.
    pub(super) fn drain(&self, log: &Log) {
        let Some(end) = &*self.end.borrow() else { return };
        let mut allowed = fcntl_getpipe_size(end).unwrap_or(MAX_DATA);
        while allowed > 0 {
            let Ok(length @ 1..) = self.transfer(end, log) else {
                return;
            };
            allowed = allowed.saturating_sub(length);
        }
    }

    fn transfer(&self, end: &End, log: &Log) -> io::Result<usize> {
        let mut data = Vec::with_capacity(self.appetite.get());
        let length = rustix::io::read(end, rustix::buffer::spare_capacity(&mut data))?;
        if length == SMALL_PIPE && self.appetite.replace(MAX_DATA) == SMALL_PIPE {
            fcntl_setpipe_size(end, MAX_DATA).ok();
        }
        if length > 0 {
            data.shrink_to_fit();
            log.push(self.source, data.into());
        }
        Ok(length)
    }
}
