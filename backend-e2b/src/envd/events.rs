//! Parses the Connect stream in which envd reports a program's start, output and exit.

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_e2b_protocol::connect::{EndOfStream, Frame, RpcError, take_frame};
use sandkit_e2b_protocol::process::{Event, Output, Reply};
use sandkit_remote::http::HttpClient;
use sandkit_remote::supervised::ProgramEvent;
use serde::de::DeserializeOwned;

use super::pids::PidEntry;

/// The events in `body`. While the program runs and the stream lasts, `pid` holds the program's pid.
pub(super) fn program_events(body: Streamed<Bytes>, pid: PidEntry, http: HttpClient) -> Streamed<ProgramEvent> {
    let parser = EventParser {
        body,
        buffer: BytesMut::new(),
        pid,
        http,
    };
    let events = stream::try_unfold(parser, async |mut parser| {
        let event = parser.next_event().await?;
        Ok(event.map(|event| (event, parser)))
    });
    events.fuse().boxed()
}

struct EventParser {
    body: Streamed<Bytes>,
    /// Bytes that do not yet make a whole frame.
    buffer: BytesMut,
    pid: PidEntry,
    /// Keeps the API key out of errors.
    http: HttpClient,
}

impl EventParser {
    /// `None` at the end of the stream.
    async fn next_event(&mut self) -> Result<Option<ProgramEvent>> {
        loop {
            match take_frame(&mut self.buffer).map_err(|cause| self.http.malformed(cause))? {
                Some(Frame::Message(json)) => {
                    let reply: Reply = self.parse_json(&json)?;
                    if let Some(event) = self.convert(reply.event) {
                        return Ok(Some(event));
                    }
                }
                Some(Frame::End(json)) => {
                    let end: EndOfStream = self.parse_json(&json)?;
                    if let Some(error) = end.error {
                        return Err(self.convert_error(error));
                    }
                }
                None => match self.body.try_next().await? {
                    Some(chunk) => self.buffer.extend_from_slice(&chunk),
                    None => return Ok(None),
                },
            }
        }
    }

    fn parse_json<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|cause| self.http.malformed(cause))
    }

    fn convert(&self, event: Event) -> Option<ProgramEvent> {
        match event {
            Event::Start { pid } => {
                self.pid.set(pid);
                None
            }
            Event::Keepalive(_) => None,
            Event::Data(Output::Stdout(data) | Output::Pty(data)) => Some(ProgramEvent::Stdout(data.0)),
            Event::Data(Output::Stderr(data)) => Some(ProgramEvent::Stderr(data.0)),
            Event::End(end) => {
                self.pid.clear();
                let code = if end.exited { Some(end.exit_code) } else { None };
                Some(ProgramEvent::Exit(code))
            }
        }
    }

    fn convert_error(&self, RpcError { code, message }: RpcError) -> Error {
        let kind = match code.as_str() {
            "invalid_argument" | "unimplemented" => ErrorKind::Unsupported,
            "unauthenticated" | "permission_denied" => ErrorKind::Unauthorized,
            "out_of_range" | "resource_exhausted" => ErrorKind::LimitExceeded,
            _ => ErrorKind::OutcomeUnknown,
        };
        let message = self.http.sanitize(&message);
        Error::new(kind, format!("envd could not run sandkit's script: {message}"))
    }
}
