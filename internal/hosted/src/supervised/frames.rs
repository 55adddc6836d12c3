//! The binary format that sandkit's scripts read and print.
//!
//! A *frame* is one letter for its [`kind`], a big-endian `u32` length, and that many bytes of data. Some frames hold
//! *fields*: a sequence of values, each with such a length in front.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, future, stream};
use sandkit_core::{Error, ErrorKind, Exit, NotStarted, Outcome, Result, Signal, Streamed};
use sandkit_support::CleanupGuard;

use super::transport::ProgramEvent;

/// The letter that starts a frame, as the scripts spell it. A letter's meaning depends on the script.
pub(super) mod kind {
    // Read by every script that runs as root.

    /// The script's parameters, as fields that alternate between a key and a value.
    pub(crate) const PARAMS: u8 = b'j';

    // Printed by any script.

    /// The request is done, or the watch or connection is ready. The data is the result, if there is one.
    pub(crate) const REPLY: u8 = b'r';
    /// The request failed. The fields are a word for the kind of error, and a message.
    pub(crate) const FAILURE: u8 = b'f';

    // Printed by `supervise.pl` and `control.pl`.

    /// The first frame of a stream of output: the main process's pid, or nothing if the command did not start.
    pub(crate) const PID: u8 = b'p';
    /// A chunk of stdout, or of the terminal's output.
    pub(crate) const STDOUT: u8 = b'o';
    /// A chunk of stderr.
    pub(crate) const STDERR: u8 = b'e';
    /// How many bytes of output, in decimal, left the log before this reader got them.
    pub(crate) const SKIPPED: u8 = b's';
    /// No data. Keeps the stream of a silent command from looking stalled.
    pub(crate) const KEEPALIVE: u8 = b'k';
    /// The stream has carried the window of output that the reader asked for, and ends.
    pub(crate) const WINDOW_END: u8 = b'w';
    /// How the command ended: see [`parse_exit`](super::parse_exit).
    pub(crate) const EXIT: u8 = b'x';
    /// One command in a list. The fields are its id, pid, title and exit; the exit is empty while it runs.
    pub(crate) const LISTED_COMMAND: u8 = b'l';

    // Read by `write.pl` and `upload.pl`.

    /// The start of a file, folder or symlink. The fields are its path and metadata.
    pub(crate) const TREE_ENTRY: u8 = b'e';
    /// A chunk of the current file's content.
    pub(crate) const FILE_DATA: u8 = b'd';
    /// The input is complete. Without this frame, the script takes the input to be cut short.
    pub(crate) const END_OF_INPUT: u8 = b'z';

    // Printed by `scan.pl`, besides `FILE_DATA`, and a `REPLY` with the cursor.

    /// A path: its mode, size and mtime as big-endian numbers, and then fields for what is known of its content, the
    /// path and any link's target.
    pub(crate) const SCANNED_ENTRY: u8 = b'e';
    /// The data is the path of a file or folder that cannot be read.
    pub(crate) const UNREADABLE: u8 = b'u';

    // Printed by `watch.pl`. The data is a path.

    pub(crate) const PATH_CREATED: u8 = b'c';
    pub(crate) const PATH_MODIFIED: u8 = b'm';
    pub(crate) const PATH_REMOVED: u8 = b'd';
    /// The inotify queue overflowed, so some changes were missed.
    pub(crate) const WATCH_OVERFLOWED: u8 = b'v';
}

const HEADER_BYTES: usize = 5;
const MAX_FRAME_BYTES: usize = 8 << 20;
const MAX_STDERR_BYTES: usize = 2000;
/// How long a stream is drained after its last frame. A connection can be reused only if it was read to the end.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// The exit code with which a shell says that a program does not exist.
const COMMAND_NOT_FOUND: i32 = 127;

pub(super) struct Frame {
    pub(super) kind: u8,
    pub(super) data: Bytes,
}

pub(super) fn encode_frame(kind: u8, data: &[u8]) -> Bytes {
    let mut frame = Vec::with_capacity(HEADER_BYTES + data.len());
    frame.push(kind);
    put_with_length(&mut frame, data);
    frame.into()
}

pub(super) fn encode_fields(values: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut fields = Vec::new();
    for value in values {
        put_with_length(&mut fields, value.as_ref());
    }
    fields
}

fn put_with_length(buffer: &mut Vec<u8>, value: &[u8]) {
    buffer.put_u32(value.len().try_into().unwrap_or(u32::MAX));
    buffer.put_slice(value);
}

/// Decodes exactly `N` fields, as text.
pub(super) fn decode_fields<const N: usize>(data: Bytes) -> Result<[String; N]> {
    decode_all_fields(data).try_into().map_err(|_| malformed())
}

/// Decodes the fields as text, up to the first that is incomplete.
pub(super) fn decode_all_fields(data: Bytes) -> Vec<String> {
    let fields = split_fields(data).into_iter();
    fields
        .map(|field| String::from_utf8_lossy(&field).into_owned())
        .collect()
}

/// The fields, up to the first that is incomplete.
pub(super) fn split_fields(mut data: Bytes) -> Vec<Bytes> {
    let mut fields = Vec::new();
    while let Ok(length) = data.try_get_u32()
        && length as usize <= data.len()
    {
        fields.push(data.split_to(length as usize));
    }
    fields
}

/// The error for output that breaks the scripts' protocol.
pub(super) fn malformed() -> Error {
    Error::new(
        ErrorKind::Protocol,
        "sandkit's script in the sandbox printed something unexpected",
    )
}

/// Parses a command's exit: two words for the outcome, and the duration in microseconds, as in `exited 0 1500`.
pub(super) fn parse_exit(text: &str) -> Result<Exit> {
    let words: Vec<_> = text.split(' ').collect();
    let [verb, detail, micros] = words[..] else {
        return Err(malformed());
    };
    let outcome = parse_outcome(verb, detail).ok_or_else(malformed)?;
    let micros = micros.parse().map_err(|_| malformed())?;
    Ok(Exit::new(outcome, Duration::from_micros(micros)))
}

fn parse_outcome(verb: &str, detail: &str) -> Option<Outcome> {
    Some(match (verb, detail) {
        ("exited", code) => Outcome::Exited(code.parse().ok()?),
        ("signalled", number) => Outcome::Signalled(Signal::from_number(number.parse().ok()?)),
        ("timed", "out") => Outcome::TimedOut,
        ("unstarted", "program") => Outcome::NotStarted(NotStarted::NoSuchProgram),
        ("unstarted", "executable") => Outcome::NotStarted(NotStarted::NotExecutable),
        ("unstarted", "cwd") => Outcome::NotStarted(NotStarted::NoSuchCwd),
        ("unstarted", "user") => Outcome::NotStarted(NotStarted::NoSuchUser),
        ("unstarted", "resources") => Outcome::NotStarted(NotStarted::NoResources),
        _ => return None,
    })
}

/// The error in a `FAILURE` frame.
fn parse_failure(data: Bytes) -> Error {
    let Ok([kind, message]) = decode_fields(data) else {
        return malformed();
    };
    let kind = match kind.as_str() {
        "invalid" => ErrorKind::InvalidInput,
        "missing" => ErrorKind::NotFound,
        "full" => ErrorKind::StorageFull,
        "closed" => ErrorKind::PortClosed,
        // A retry reached the sandbox after the first attempt had started the script, whose response was lost.
        "repeated" => ErrorKind::OutcomeUnknown,
        _ => return malformed(),
    };
    Error::new(kind, message.replace(char::is_control, " "))
}

/// Splits a script's stdout into frames.
pub(super) struct FrameReader {
    events: Streamed<ProgramEvent>,
    /// Stdout that does not yet make a whole frame.
    buffer: BytesMut,
    /// The start of stderr, for the error if the script fails.
    stderr: Vec<u8>,
    /// Whether a signal ended the script.
    pub(super) was_killed: bool,
    cleanup: Option<CleanupGuard>,
}

impl FrameReader {
    pub(super) fn new(events: Streamed<ProgramEvent>) -> Self {
        Self {
            events,
            buffer: BytesMut::new(),
            stderr: Vec::new(),
            was_killed: false,
            cleanup: None,
        }
    }

    /// Runs `cleanup` if the reader is dropped before [`finish`](Self::finish).
    pub(super) fn with_cleanup(mut self, cleanup: CleanupGuard) -> Self {
        self.cleanup = Some(cleanup);
        self
    }

    /// The next frame, or `None` if the script exited with code 0 or was killed. A `FAILURE` frame becomes an error.
    pub(super) async fn next(&mut self) -> Result<Option<Frame>> {
        loop {
            if let Some(frame) = self.take_buffered_frame()? {
                if frame.kind == kind::FAILURE {
                    self.finish();
                    return Err(parse_failure(frame.data));
                }
                return Ok(Some(frame));
            }
            match self.events.try_next().await? {
                Some(ProgramEvent::Stdout(data)) => self.buffer.extend_from_slice(&data),
                Some(ProgramEvent::Stderr(data)) => {
                    let room = MAX_STDERR_BYTES - self.stderr.len();
                    self.stderr.extend(data.iter().take(room));
                }
                Some(ProgramEvent::Exit(code)) => {
                    self.finish();
                    self.was_killed = code.is_none();
                    return match code {
                        None | Some(0) => Ok(None),
                        Some(code) => Err(self.exit_code_error(code)),
                    };
                }
                None => return Err(Error::new(ErrorKind::Unreachable, "the service's stream ended early")),
            }
        }
    }

    /// The data of the next frame, which must be a `REPLY`. More frames may follow.
    pub(super) async fn next_reply(&mut self) -> Result<Bytes> {
        match self.next().await? {
            Some(Frame {
                kind: kind::REPLY,
                data,
            }) => Ok(data),
            Some(_) => Err(malformed()),
            None => Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "sandkit's script in the sandbox was killed",
            )),
        }
    }

    /// The data of the `REPLY` from a script that prints nothing else.
    pub(super) async fn reply(mut self) -> Result<Bytes> {
        let reply = self.next_reply().await?;
        self.finish();
        Ok(reply)
    }

    /// Call after the last frame: disarms the clean-up, and drains the stream in the background.
    pub(super) fn finish(&mut self) {
        if let Some(cleanup) = self.cleanup.take() {
            cleanup.disarm();
        }
        let rest = std::mem::replace(&mut self.events, stream::empty().boxed());
        let drain = rest.try_for_each(|_| future::ok(()));
        tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, drain));
    }

    fn take_buffered_frame(&mut self) -> Result<Option<Frame>> {
        let Some(&[kind, ref length @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(*length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(malformed());
        }
        if self.buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        let data = self.buffer.split_to(length).freeze();
        Ok(Some(Frame { kind, data }))
    }

    fn exit_code_error(&self, code: i32) -> Error {
        let stderr = String::from_utf8_lossy(&self.stderr);
        let stderr = stderr.trim();
        if code == COMMAND_NOT_FOUND {
            return Error::new(
                ErrorKind::Unsupported,
                format!("sandkit needs `perl` in the sandbox: {stderr:?}"),
            )
            .with_fix("install it in the template; Debian and Ubuntu always have it");
        }
        let message = format!("sandkit's script in the sandbox exited with code {code}: {stderr:?}");
        Error::new(ErrorKind::Other, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A reader of `stdout` in chunks of `chunk_size`, followed by `last_events`.
    fn reader(stdout: &[u8], chunk_size: usize, last_events: Vec<ProgramEvent>) -> FrameReader {
        let chunks = stdout.chunks(chunk_size).map(Bytes::copy_from_slice);
        let events: Vec<_> = chunks.map(ProgramEvent::Stdout).chain(last_events).map(Ok).collect();
        FrameReader::new(stream::iter(events).boxed())
    }

    async fn first_error(mut frames: FrameReader) -> Error {
        frames.next().await.err().unwrap()
    }

    #[tokio::test]
    async fn frames_are_the_same_for_any_chunk_size() {
        let sent: [(u8, &[u8]); 3] = [(kind::PID, b"42"), (kind::KEEPALIVE, b""), (kind::STDOUT, b"\0\xff\nf")];
        let stdout = sent.map(|(kind, data)| encode_frame(kind, data)).concat();
        assert!(stdout.starts_with(b"p\0\0\0\x0242k\0\0\0\0"));
        for chunk_size in 1..=stdout.len() {
            let mut frames = reader(&stdout, chunk_size, vec![ProgramEvent::Exit(Some(0))]);
            for expected in sent {
                let frame = frames.next().await.unwrap().unwrap();
                assert_eq!((frame.kind, &*frame.data), expected, "chunks of {chunk_size}");
            }
            assert!(frames.next().await.unwrap().is_none());
            assert!(!frames.was_killed);
        }
    }

    #[tokio::test]
    async fn a_partial_frame_is_a_cut_and_a_huge_frame_is_malformed() {
        assert_eq!(
            first_error(reader(b"o\0\0\0\x09abc", 1, vec![])).await.kind(),
            ErrorKind::Unreachable
        );
        assert_eq!(
            first_error(reader(b"o\xff\0\0\0", 1, vec![])).await.kind(),
            ErrorKind::Protocol
        );
    }

    #[tokio::test]
    async fn a_failure_frame_is_a_typed_error_on_one_line() {
        let stdout = encode_frame(kind::FAILURE, &encode_fields(&["full", "no\nroom"]));
        let error = first_error(reader(&stdout, 3, vec![])).await;
        assert_eq!((error.kind(), error.message()), (ErrorKind::StorageFull, "no room"));
    }

    #[tokio::test]
    async fn a_failed_script_is_an_error_that_quotes_its_stderr() {
        let events = vec![
            ProgramEvent::Stderr("not found\n".into()),
            ProgramEvent::Exit(Some(127)),
        ];
        let error = first_error(reader(b"", 1, events)).await;
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.message().ends_with(r#""not found""#), "{error}");
    }

    #[test]
    fn fields_must_be_complete_and_of_the_expected_number() {
        let fields = Bytes::from(encode_fields(&["a", "", "bc"]));
        assert_eq!(decode_fields(fields.clone()).unwrap(), ["a", "", "bc"]);
        assert!(decode_fields::<2>(fields.clone()).is_err());
        assert!(decode_fields::<3>(fields.slice(..fields.len() - 1)).is_err());
    }

    #[test]
    fn an_exit_has_an_outcome_and_a_duration() {
        let outcome = |text| parse_exit(text).map(|exit| exit.outcome).ok();
        assert_eq!(
            parse_exit("exited 3 1500").unwrap().duration,
            Duration::from_micros(1500)
        );
        assert_eq!(outcome("exited 3 0"), Some(Outcome::Exited(3)));
        assert_eq!(outcome("signalled 9 0"), Some(Outcome::Signalled(Signal::KILL)));
        assert_eq!(outcome("timed out 0"), Some(Outcome::TimedOut));
        assert_eq!(
            outcome("unstarted cwd 0"),
            Some(Outcome::NotStarted(NotStarted::NoSuchCwd))
        );
        assert_eq!(outcome("exited 3"), None);
        assert_eq!(outcome("unstarted why 0"), None);
    }
}
