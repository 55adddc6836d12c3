//! What the scripts read and print: a letter, a length of four bytes, and that much data.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use sandkit_core::{Error, ErrorKind, Exit, NotStarted, Outcome, Result, Signal, Streamed};

use super::Printed;
use crate::CleanupGuard;

const HEADER: usize = 5;
const MAX_FRAME: usize = 8 << 20;
const MAX_STDERR: usize = 2000;
/// How long a stream's end is waited for after its last frame, so that its connection can be used again.
const LINGER: Duration = Duration::from_millis(500);

pub(super) fn frame(kind: u8, data: &[u8]) -> Bytes {
    [&[kind], &*fields(&[data])].concat().into()
}

pub(super) fn fields(values: &[impl AsRef<[u8]>]) -> Vec<u8> {
    values.iter().map(AsRef::as_ref).fold(Vec::new(), |mut packed, value| {
        packed.put_u32(value.len().try_into().unwrap_or(u32::MAX));
        packed.put_slice(value);
        packed
    })
}

pub(super) fn split<const N: usize>(mut packed: Bytes) -> Result<[String; N]> {
    let mut next = || {
        let length = packed
            .try_get_u32()
            .ok()
            .map(|length| length as usize)
            .filter(|length| *length <= packed.len())?;
        Some(String::from_utf8_lossy(&packed.split_to(length)).into_owned())
    };
    std::iter::from_fn(&mut next)
        .collect::<Vec<_>>()
        .try_into()
        .map_err(|_| malformed())
}

pub(super) fn malformed() -> Error {
    Error::new(
        ErrorKind::Protocol,
        "sandkit's script in the sandbox printed something unexpected",
    )
}

pub(super) fn parse_exit(text: &str) -> Result<Exit> {
    let parse = || {
        let [how, detail, micros] = text.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let outcome = match (how, detail) {
            ("exited", code) => Outcome::Exited(code.parse().ok()?),
            ("signalled", number) => Outcome::Signalled(Signal::from_number(number.parse().ok()?)),
            ("timed", "out") => Outcome::TimedOut,
            ("unstarted", "program") => Outcome::NotStarted(NotStarted::NoSuchProgram),
            ("unstarted", "executable") => Outcome::NotStarted(NotStarted::NotExecutable),
            ("unstarted", "cwd") => Outcome::NotStarted(NotStarted::NoSuchCwd),
            ("unstarted", "user") => Outcome::NotStarted(NotStarted::NoSuchUser),
            ("unstarted", "resources") => Outcome::NotStarted(NotStarted::NoResources),
            _ => return None,
        };
        Some(Exit::new(outcome, Duration::from_micros(micros.parse().ok()?)))
    };
    parse().ok_or_else(malformed)
}

pub(super) struct Frames {
    printed: Streamed<Printed>,
    received: BytesMut,
    stderr: Vec<u8>,
    /// Whether a signal ended the script.
    pub(super) was_killed: bool,
    unless_finished: Option<CleanupGuard>,
}

impl Frames {
    pub(super) fn printed(printed: Streamed<Printed>) -> Self {
        Self {
            printed,
            received: BytesMut::new(),
            stderr: Vec::new(),
            was_killed: false,
            unless_finished: None,
        }
    }

    pub(super) fn or_else(mut self, undo: CleanupGuard) -> Self {
        self.unless_finished = Some(undo);
        self
    }

    /// The next frame, or `None` if the script has ended well or was killed. A frame `f` is an error.
    pub(super) async fn next(&mut self) -> Result<Option<(u8, Bytes)>> {
        loop {
            if let Some(&[kind, a, b, c, d]) = self.received.first_chunk() {
                let length = Some(u32::from_be_bytes([a, b, c, d]) as usize).filter(|length| *length <= MAX_FRAME);
                let length = HEADER + length.ok_or_else(malformed)?;
                if self.received.len() >= length {
                    let data = self.received.split_to(length).freeze().slice(HEADER..);
                    return if kind == b'f' {
                        Err(self.refusal(data))
                    } else {
                        Ok(Some((kind, data)))
                    };
                }
            }
            match self.printed.try_next().await? {
                Some(Printed::Stdout(data)) => self.received.extend_from_slice(&data),
                Some(Printed::Stderr(data)) => self.stderr.extend(data.iter().take(MAX_STDERR - self.stderr.len())),
                Some(Printed::End(code)) => {
                    self.finish();
                    self.was_killed = code.is_none();
                    return code
                        .filter(|code| *code != 0)
                        .map_or(Ok(None), |code| Err(self.failure(code)));
                }
                None => return Err(Error::new(ErrorKind::Unreachable, "the service's stream ended early")),
            }
        }
    }

    /// The data of the one frame that says "done".
    pub(super) async fn reply(mut self) -> Result<Bytes> {
        let reply = self.expect(b'r').await?;
        self.finish();
        Ok(reply)
    }

    pub(super) async fn expect(&mut self, wanted: u8) -> Result<Bytes> {
        match self.next().await? {
            Some((kind, data)) if kind == wanted => Ok(data),
            Some(_) => Err(malformed()),
            None => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "sandkit's script in the sandbox was killed",
            )),
        }
    }

    /// Says that the last frame has been read.
    pub(super) fn finish(&mut self) {
        self.unless_finished.take().into_iter().for_each(CleanupGuard::disarm);
        let rest = std::mem::replace(&mut self.printed, stream::empty().boxed());
        tokio::spawn(tokio::time::timeout(LINGER, rest.try_for_each(|_| future::ok(()))));
    }

    fn refusal(&mut self, data: Bytes) -> Error {
        self.finish();
        let Ok([kind, message]) = split(data) else {
            return malformed();
        };
        let kind = match kind.as_str() {
            "invalid" => ErrorKind::InvalidInput,
            "missing" => ErrorKind::NotFound,
            "full" => ErrorKind::StorageFull,
            "closed" => ErrorKind::PortClosed,
            // The first request did arrive, so this is like a reply that was lost.
            "repeated" => ErrorKind::OutcomeUnknown,
            _ => return malformed(),
        };
        Error::new(kind, message.replace(char::is_control, " "))
    }

    fn failure(&self, code: i32) -> Error {
        let said = String::from_utf8_lossy(&self.stderr);
        if code == 127 {
            return Error::new(
                ErrorKind::Unsupported,
                format!("sandkit needs `perl` in the sandbox: {:?}", said.trim()),
            )
            .with_fix("install it in the template; Debian and Ubuntu always have it");
        }
        Error::new(
            ErrorKind::Other,
            format!(
                "sandkit's script in the sandbox exited with code {code}: {:?}",
                said.trim()
            ),
        )
    }
}
