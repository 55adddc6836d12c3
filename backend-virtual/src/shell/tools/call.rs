//! One call of a tool: its options, its output, its exit code, and the ways in which it can fail.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use bashkit::CommandContext;
use futures_util::FutureExt;
use sandkit_support::lock;

use super::options::Options;
use crate::shell::charset::{Charset, encode};
use crate::shell::context::{ShellContext, yield_turn};

pub(super) enum Failure {
    /// An error that GNU's tool also reports.
    Error(String),
    /// GNU's tool would do something that this one cannot. Holds the words that name what is not supported.
    Unsupported(String),
    /// The command was stopped, or its output cannot be written.
    Interpreter(bashkit::Error),
}

pub(super) type Result<T = ()> = std::result::Result<T, Failure>;

impl From<bashkit::Error> for Failure {
    fn from(error: bashkit::Error) -> Self {
        Self::Interpreter(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Error(error.to_string())
    }
}

pub(super) fn error<T>(message: impl Display) -> Result<T> {
    Err(Failure::Error(message.to_string()))
}

pub(super) fn unsupported<T>(what: impl Display) -> Result<T> {
    Err(Failure::Unsupported(what.to_string()))
}

pub(super) trait Context<T> {
    /// Puts `subject` in front of an error's message.
    fn about(self, subject: impl Display) -> Result<T>;
}

impl<T> Context<T> for Result<T> {
    fn about(self, subject: impl Display) -> Result<T> {
        match self {
            Err(Failure::Error(cause)) => error(format!("{subject}: {cause}")),
            other => other,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

pub(super) struct Call<'a> {
    pub(super) shell: &'a Arc<ShellContext>,
    pub(super) context: CommandContext<'a>,
    pub(super) options: Options,
    pub(super) charset: Charset,
    pub(super) umask: u32,
    pub(super) exit_code: i32,
    /// The exit code that an error gives.
    pub(super) error_code: i32,
    /// The length of the file that stdin is redirected from, if it is.
    pub(super) redirected_length: Option<usize>,
    /// Output that has been charged to the memory budget, and not yet written.
    pending: Vec<(Stream, Vec<u8>)>,
    /// The part of the memory budget that the call's input takes, until the call ends.
    held: u64,
}

impl Deref for Call<'_> {
    type Target = Options;

    fn deref(&self) -> &Options {
        &self.options
    }
}

impl<'a> Call<'a> {
    pub(super) fn new(shell: &'a Arc<ShellContext>, context: CommandContext<'a>) -> Self {
        Self {
            shell,
            charset: Charset::of(context.env),
            context,
            options: Options::default(),
            umask: shell.umask(),
            exit_code: 0,
            error_code: 1,
            redirected_length: lock(&shell.last_read_length).take(),
            pending: Vec::new(),
            held: 0,
        }
    }

    /// The operands, of which there must be one or more.
    pub(super) fn required_operands(&self) -> Result<Vec<String>> {
        if self.operands.is_empty() {
            error("missing operand")
        } else {
            Ok(self.operands.clone())
        }
    }

    /// The operands, or `default` if there are none.
    pub(super) fn operands_or(&self, default: &str) -> Vec<String> {
        if self.operands.is_empty() {
            vec![default.into()]
        } else {
            self.operands.clone()
        }
    }

    pub(super) fn number<T: std::str::FromStr>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value: String| {
            value
                .parse()
                .or_else(|_| unsupported(format!("the value '{value}' for -{key}")))
        };
        self.value(key).map(parse).transpose()
    }

    /// The byte that ends a line, which `-z` changes.
    pub(super) fn line_end(&self) -> u8 {
        if self.has("z") { 0 } else { b'\n' }
    }

    pub(super) fn emit(&mut self, stream: Stream, data: &[u8]) -> Result {
        self.shell.charge_memory(data)?;
        match self.pending.last_mut() {
            Some((last, buffer)) if *last == stream => buffer.extend_from_slice(data),
            _ => self.pending.push((stream, data.to_vec())),
        }
        Ok(())
    }

    pub(super) fn write(&mut self, data: &[u8]) -> Result {
        self.emit(Stream::Stdout, data)
    }

    /// Writes text, in which each escape stands for its byte.
    pub(super) fn print(&mut self, text: impl AsRef<str>) -> Result {
        self.write(&encode(text.as_ref().as_bytes()))
    }

    /// Writes a message to stderr, and leaves the exit code as it is.
    pub(super) fn warn(&mut self, message: impl Display) -> Result {
        let line = format!("{}: {message}\n", self.context.name);
        self.emit(Stream::Stderr, &encode(line.as_bytes()))
    }

    /// Reports an error and sets the exit code, so that the tool can go on to its next operand.
    pub(super) fn recover<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(Failure::Error(message)) => {
                self.exit_code = self.error_code;
                self.warn(message).map(|()| None)
            }
            other => other.map(Some),
        }
    }

    /// Runs `work` for each name. An error does not stop the later names.
    pub(super) fn for_each(&mut self, names: Vec<String>, mut work: impl FnMut(&mut Self, &str) -> Result) -> Result {
        for name in names {
            let result = work(self, &name);
            self.recover(result)?;
        }
        Ok(())
    }

    pub(super) async fn flush(&mut self) -> Result {
        for (stream, data) in std::mem::take(&mut self.pending) {
            match stream {
                Stream::Stdout => self.context.stdout.write_all(&data).await?,
                Stream::Stderr => self.context.stderr.write_all(&data).await?,
            }
        }
        Ok(())
    }

    /// Writes one block of an output that may be endless. A write that blocks is going into a pipe, whose reader may
    /// keep all of it, so only such a write stays charged to the memory budget.
    pub(super) async fn stream(&mut self, block: &[u8]) -> Result {
        self.flush().await?;
        self.shell.charge_memory(block)?;
        let mut writing = std::pin::pin!(self.context.stdout.write_all(block));
        match writing.as_mut().now_or_never() {
            Some(written) => {
                self.shell.release_memory(block);
                yield_turn().await;
                Ok(written?)
            }
            None => Ok(writing.await?),
        }
    }

    /// Charges `data` to the memory budget until the call ends.
    pub(super) fn hold(&mut self, data: &[u8]) -> Result {
        self.held += crate::shell::context::memory_cost(data);
        Ok(self.shell.charge_memory(data)?)
    }

    pub(super) fn release_input(&mut self) {
        self.shell.release_cost(std::mem::take(&mut self.held));
    }

    /// Fails if the command has been stopped, or if a buffer of `length` bytes is more than the command may hold.
    pub(super) fn require_room(&self, length: usize) -> Result {
        Ok(self.shell.require_room(length as u64)?)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.release_input();
    }
}
