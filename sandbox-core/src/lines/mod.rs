//! A command's output, line by line.

mod splitter;

use std::borrow::Cow;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt};
use splitter::Splitter;

use crate::{ByteSize, Event, Events, Exit, Output, Process, Result};

const DEFAULT_MAX_LINE_BYTES: usize = 1 << 20;

/// One line of a command's output, without its LF or CRLF. `Display` gives its [`text`](Self::text).
#[derive(Clone, PartialEq, Eq)]
pub struct Line {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Line {
    pub(crate) fn whole(bytes: Vec<u8>) -> Self {
        Self { bytes, is_cut: false }
    }

    pub(crate) fn cut(bytes: Vec<u8>) -> Self {
        Self { bytes, is_cut: true }
    }

    /// The line as text, with U+FFFD for bytes that are not UTF-8. Control characters stay as the command wrote them.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }

    /// The line, byte for byte.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether this is only a piece of a line. Either the line is over [the limit](Lines::max_line_length) and its
    /// rest follows, or its rest was lost.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text())
    }
}

impl fmt::Debug for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{}", self.text(), if self.is_cut { " (cut)" } else { "" })
    }
}

/// One step in a command's output, when that is read by [`Lines`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum LineEvent {
    /// A line on standard output, or on the terminal.
    Stdout(Line),
    /// A line on standard error.
    Stderr(Line),
    /// This many bytes were dropped from the process's log. The next line of each stream may lack its start.
    Skipped(u64),
    /// The main process ended. Always the last event.
    Exit(Exit),
}

/// A stream of [`LineEvent`]s that ends with [`LineEvent::Exit`] or with an error.
///
/// A line ends at LF or CRLF. A last line with neither comes just before the exit.
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let (_process, events) = sandbox.stream(Command::shell("make test")).await?;
/// let mut lines = events.lines();
/// while let Some(event) = lines.next().await {
///     match event? {
///         LineEvent::Stdout(line) => println!("out: {line}"),
///         LineEvent::Stderr(line) => println!("err: {line}"),
///         LineEvent::Exit(exit) => println!("make {}", exit.outcome),
///         _ => {}
///     }
/// }
/// # Ok(()) }
/// ```
pub struct Lines {
    events: Events,
    stdout: Splitter,
    stderr: Splitter,
    max_line_bytes: usize,
    /// An exit, a gap or an error, which waits until the unfinished lines before it have been given out.
    interruption: Option<Result<LineEvent>>,
    exit: Option<Exit>,
}

impl Lines {
    /// Sets the longest line that is held in memory. The default is 1 MiB, and the least is four bytes. A longer line
    /// comes in pieces that end between characters, each but the last marked as [cut](Line::is_cut).
    #[must_use]
    pub fn max_line_length(mut self, limit: ByteSize) -> Self {
        self.max_line_bytes = usize::try_from(limit.as_u64()).unwrap_or(usize::MAX);
        self
    }

    /// Waits for the next event. Returns `None` after the last. Dropping the future loses nothing.
    ///
    /// # Errors
    ///
    /// Those of [`Events::next`].
    pub async fn next(&mut self) -> Option<Result<LineEvent>> {
        StreamExt::next(self).await
    }

    /// How the command ended, once the stream has reached its end.
    pub fn exit(&self) -> Option<&Exit> {
        self.exit.as_ref()
    }

    fn next_buffered(&mut self) -> Option<Result<LineEvent>> {
        let max_bytes = self.max_line_bytes;
        let remainder_kind = match &self.interruption {
            None => None,
            Some(Ok(LineEvent::Exit(_))) => Some(Line::whole as fn(_) -> _),
            Some(_) => Some(Line::cut as fn(_) -> _),
        };
        let take_line = |splitter: &mut Splitter| match remainder_kind {
            Some(make_line) => splitter.next_remainder(max_bytes, make_line),
            None => splitter.next_line(max_bytes),
        };
        if let Some(line) = take_line(&mut self.stdout) {
            return Some(Ok(LineEvent::Stdout(line)));
        }
        if let Some(line) = take_line(&mut self.stderr) {
            return Some(Ok(LineEvent::Stderr(line)));
        }
        self.interruption.take()
    }

    fn buffer(&mut self, event: Result<Event>) {
        match event {
            Ok(Event::Stdout(data)) => self.stdout.push(&data),
            Ok(Event::Stderr(data)) => self.stderr.push(&data),
            Ok(Event::Skipped(bytes)) => self.interruption = Some(Ok(LineEvent::Skipped(bytes))),
            Ok(Event::Exit(exit)) => {
                self.exit = Some(exit.clone());
                self.interruption = Some(Ok(LineEvent::Exit(exit)));
            }
            Err(error) => self.interruption = Some(Err(error)),
        }
    }
}

impl Stream for Lines {
    type Item = Result<LineEvent>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            if let Some(event) = self.next_buffered() {
                return Poll::Ready(Some(event));
            }
            match ready!(self.events.poll_next_unpin(cx)) {
                Some(event) => self.buffer(event),
                None => return Poll::Ready(None),
            }
        }
    }
}

impl fmt::Debug for Lines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lines")
            .field("exit", &self.exit)
            .finish_non_exhaustive()
    }
}

impl Events {
    /// Reads the rest of the output line by line: see [`Lines`].
    pub fn lines(self) -> Lines {
        Lines {
            events: self,
            stdout: Splitter::default(),
            stderr: Splitter::default(),
            max_line_bytes: DEFAULT_MAX_LINE_BYTES,
            interruption: None,
            exit: None,
        }
    }
}

impl Process {
    /// Like [`output`](Self::output), line by line: see [`Lines`].
    pub fn lines(&self) -> Lines {
        self.output().lines()
    }
}

impl Output {
    /// The lines of standard output as text, without their LF or CRLF.
    ///
    /// Where the middle of the output was dropped, a line ends, so no line joins the output's start to its end.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// let output = Output::new(Outcome::Exited(0)).with_stdout("one\r\ntwo");
    /// assert!(output.stdout_lines().eq(["one", "two"]));
    /// ```
    pub fn stdout_lines(&self) -> impl DoubleEndedIterator<Item = Cow<'_, str>> {
        collected_lines(&self.stdout, self.stdout_dropped)
    }

    /// Like [`stdout_lines`](Self::stdout_lines), for standard error.
    pub fn stderr_lines(&self) -> impl DoubleEndedIterator<Item = Cow<'_, str>> {
        collected_lines(&self.stderr, self.stderr_dropped)
    }
}

fn collected_lines(bytes: &[u8], dropped: u64) -> impl DoubleEndedIterator<Item = Cow<'_, str>> {
    let parts: [&[u8]; 2] = crate::capture::split_at_gap(bytes, dropped).into();
    let lines = parts
        .into_iter()
        .flat_map(|part| part.split_inclusive(|byte| *byte == b'\n'));
    lines.map(|line| {
        let content = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n"));
        String::from_utf8_lossy(content.unwrap_or(line))
    })
}
