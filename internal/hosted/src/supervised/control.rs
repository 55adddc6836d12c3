//! Requests about a command that has started, and writes to its stdin.
//!
//! Each request starts `control.pl`, which relays it to the command's supervisor over a Unix socket. Once the
//! supervisor has exited, `control.pl` answers from the state file that the supervisor left.

use std::ops::RangeInclusive;

use bytes::Bytes;
use futures_util::stream;
use sandkit_core::driver::{Control, Listing};
use sandkit_core::{Error, ErrorKind, ProcessId, ProcessInfo, Result, Signal, TerminalSize};

use super::frames::{Frame, FrameReader, decode_fields, kind, malformed, parse_exit};
use super::payload::ScriptParams;
use super::source::Script;
use super::{SupervisedDriver, unsupported};

const PROCESS_ID_LENGTHS: RangeInclusive<usize> = 1..=64;

/// A request to a command's supervisor. The script reads it as a list of words.
pub(super) enum SupervisorRequest {
    /// Streams the output and then the exit.
    Attach(OutputRange),
    /// Streams only the exit.
    Wait(OutputRange),
    /// Does nothing, and so checks that the command is known.
    Describe,
    /// Kills the command's process tree.
    Kill,
    /// Signals the command's process group.
    Signal(Signal),
    Resize(TerminalSize),
    /// Lets the command run on without waiting for the client to ask for the next window of output.
    Release,
}

/// Which output a reader asks for.
pub(super) struct OutputRange {
    /// How many bytes of stdout and stderr together the reader has already had.
    pub(super) offset: u64,
    /// Whether the supervisor slows the command down so that this reader misses nothing.
    pub(super) is_lossless: bool,
    /// How many bytes to send before the stream ends with `kind::WINDOW_END`, or 0 for no limit.
    pub(super) window: u64,
}

impl SupervisorRequest {
    fn words(self) -> Vec<String> {
        let with_range = |verb: &str, range: OutputRange| {
            let is_lossless = u8::from(range.is_lossless);
            vec![
                verb.into(),
                range.offset.to_string(),
                is_lossless.to_string(),
                range.window.to_string(),
            ]
        };
        match self {
            Self::Attach(range) => with_range("attach", range),
            Self::Wait(range) => with_range("wait", range),
            Self::Describe => vec!["describe".into()],
            Self::Kill => vec!["kill".into()],
            Self::Signal(signal) => vec!["signal".into(), signal.number().to_string()],
            Self::Resize(size) => vec!["resize".into(), size.columns.to_string(), size.rows.to_string()],
            Self::Release => vec!["release".into()],
        }
    }
}

/// The tag of the program that supervises the command `id`.
pub(super) fn supervisor_tag(id: &ProcessId) -> String {
    format!("sandkit-{id}")
}

impl SupervisedDriver {
    /// Carries out one of sandkit-core's actions on a command.
    pub(super) async fn control_command(&self, id: &ProcessId, action: Control) -> Result<()> {
        let request = match action {
            // Passing on an empty write would close the stdin.
            Control::Write(data) if data.is_empty() => SupervisorRequest::Describe,
            Control::Write(data) => return self.write_stdin(id, data).await,
            Control::CloseStdin => return self.write_stdin(id, Bytes::new()).await,
            Control::Resize(size) => SupervisorRequest::Resize(size),
            Control::Signal(signal) if (1..=31).contains(&signal.number()) => SupervisorRequest::Signal(signal),
            Control::Signal(signal) => {
                let message = format!("{} is not a signal from 1 to 31", signal.number());
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            Control::Kill => SupervisorRequest::Kill,
            _ => return Err(unsupported("this action")),
        };
        self.call_supervisor(id, request).await
    }

    /// Sends a request, and waits until the supervisor has carried it out.
    pub(super) async fn call_supervisor(&self, id: &ProcessId, request: SupervisorRequest) -> Result<()> {
        self.send_to_supervisor(id, request).await?.reply().await?;
        Ok(())
    }

    /// Sends a request, and returns the frames of the answer.
    pub(super) async fn send_to_supervisor(&self, id: &ProcessId, request: SupervisorRequest) -> Result<FrameReader> {
        // The script uses the id in a path.
        let is_hex = id.as_str().bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_hex || !PROCESS_ID_LENGTHS.contains(&id.as_str().len()) {
            return Err(Error::new(ErrorKind::NotFound, format!("no such process: {id}")));
        }
        let params = ScriptParams::new()
            .with("id", id.as_str())
            .with_all("request", request.words());
        self.start_script(Script::Control, params).await
    }

    /// Writes to a command's stdin, in as many requests as the service needs. Empty `data` closes the stdin.
    pub(super) async fn write_stdin(&self, id: &ProcessId, mut data: Bytes) -> Result<()> {
        let tag = supervisor_tag(id);
        let max_chunk = self.transport.limits().max_stdin_chunk;
        let is_closing = data.is_empty();
        loop {
            let chunk = data.split_to(data.len().min(max_chunk));
            match self.transport.write_stdin(&tag, chunk).await {
                Ok(()) if data.is_empty() => return Ok(()),
                Ok(()) => {}
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StdinClosed) => break,
                Err(error) => return Err(error),
            }
        }
        // The service forgets a program when it exits. `Describe` fails as `NotFound` only if the command is really
        // unknown.
        self.call_supervisor(id, SupervisorRequest::Describe).await?;
        if is_closing {
            return Ok(());
        }
        let message = "its input is closed: it has ended, closed it, or was not started with `open_stdin`";
        Err(Error::new(ErrorKind::StdinClosed, message))
    }

    /// Lists the commands that run or ran, except the hidden ones.
    pub(super) async fn list_commands(&self) -> Result<Listing<ProcessInfo>> {
        let params = ScriptParams::new().with("request", "list");
        let frames = self.start_script(Script::Control, params).await?;
        let commands = stream::try_unfold(frames, async |mut frames| match frames.next().await? {
            Some(Frame {
                kind: kind::LISTED_COMMAND,
                data,
            }) => Ok(Some((parse_listed_command(data)?, frames))),
            Some(Frame { kind: kind::REPLY, .. }) => {
                frames.finish();
                Ok(None)
            }
            _ => Err(malformed()),
        });
        Ok(Listing::new(commands))
    }
}

fn parse_listed_command(data: Bytes) -> Result<ProcessInfo> {
    let [id, pid, title, exit] = decode_fields(data)?;
    let exit = if exit.is_empty() {
        None
    } else {
        Some(parse_exit(&exit)?)
    };
    let mut info = ProcessInfo::new(ProcessId::new(id), title, exit);
    info.pid = pid.parse().ok();
    Ok(info)
}
