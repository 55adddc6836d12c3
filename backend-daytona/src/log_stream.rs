//! Parses a process's log, which the toolbox sends as server-sent events.
//!
//! | Event | Data |
//! |---|---|
//! | `log` | A chunk of stdout or stderr, in base64 |
//! | `state` | The process's state, with its exit code once that state is `terminal` |
//! | `eof` | The log is complete |
//! | `warning` | Daytona has dropped some output |
//! | `error` | The stream has failed |

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::http::HttpClient;
use sandkit_remote::supervised::ProgramEvent;
use serde::Deserialize;

/// A process as the toolbox describes it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Process {
    pub(crate) id: String,
    pub(crate) tag: Option<String>,
    state: String,
    exit_code: Option<i32>,
    signal: Option<String>,
}

impl Process {
    fn exit(&self) -> Option<ProgramEvent> {
        if self.state != "terminal" {
            return None;
        }
        let code = if self.signal.is_some() { None } else { self.exit_code };
        Some(ProgramEvent::Exit(code))
    }
}

#[derive(Deserialize)]
struct LogChunk {
    channel: String,
    data: String,
}

pub(crate) struct LogParser {
    /// Keeps the API key out of errors.
    http: HttpClient,
    /// The value of the latest `event:` line, which says what the following `data:` line holds.
    event_name: Bytes,
    /// The exit is held back until `eof`, since the final state may come before the last output.
    pending_exit: Option<ProgramEvent>,
}

impl LogParser {
    pub(crate) fn new(http: HttpClient) -> Self {
        Self {
            http,
            event_name: Bytes::new(),
            pending_exit: None,
        }
    }

    /// Takes the stream's next line, and returns the event that it completes, if any.
    pub(crate) fn parse_line(&mut self, line: &Bytes) -> Result<Option<ProgramEvent>> {
        if let Some(name) = line.strip_prefix(b"event:") {
            self.event_name = line.slice_ref(name.trim_ascii());
        }
        match line.strip_prefix(b"data:") {
            Some(data) => self.parse_data(data.trim_ascii()),
            None => Ok(None),
        }
    }

    fn parse_data(&mut self, data: &[u8]) -> Result<Option<ProgramEvent>> {
        let http = &self.http;
        match &*self.event_name {
            b"log" => {
                let chunk: LogChunk = serde_json::from_slice(data).map_err(|cause| http.malformed(cause))?;
                let output = BASE64_STANDARD
                    .decode(chunk.data)
                    .map_err(|cause| http.malformed(cause))?;
                Ok(Some(match chunk.channel.as_str() {
                    "stdout" => ProgramEvent::Stdout(output.into()),
                    _ => ProgramEvent::Stderr(output.into()),
                }))
            }
            b"state" => {
                let process: Process = serde_json::from_slice(data).map_err(|cause| http.malformed(cause))?;
                self.pending_exit = process.exit();
                Ok(None)
            }
            b"eof" => Ok(self.pending_exit.take()),
            // `Unreachable` makes the reader resume from the supervisor's own log.
            b"warning" => Err(Error::new(
                ErrorKind::Unreachable,
                "Daytona dropped output before it was read",
            )),
            b"error" => Err(Error::new(
                ErrorKind::Unreachable,
                http.sanitize(&String::from_utf8_lossy(data)),
            )),
            _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Parses server-sent events, each given as its name and its data.
    fn parse(events: &[(&str, &str)]) -> Result<Vec<ProgramEvent>> {
        let http = HttpClient::new("http://127.0.0.1".into(), "secret-key", Duration::ZERO)?;
        let mut parser = LogParser::new(http);
        let mut parsed = Vec::new();
        for (name, data) in events {
            for line in [
                ": keepalive".into(),
                format!("event: {name}"),
                format!("data: {data}"),
                String::new(),
            ] {
                parsed.extend(parser.parse_line(&line.into())?);
            }
        }
        Ok(parsed)
    }

    #[test]
    fn the_exit_comes_after_output_that_follows_the_final_state() {
        let events = parse(&[
            ("log", r#"{"channel": "stdout", "data": "YQ=="}"#),
            ("state", r#"{"id": "one", "state": "terminal", "exitCode": 3}"#),
            ("log", r#"{"channel": "stderr", "data": "Yg=="}"#),
            ("eof", "{}"),
        ]);
        let [
            ProgramEvent::Stdout(stdout),
            ProgramEvent::Stderr(stderr),
            ProgramEvent::Exit(Some(3)),
        ] = &events.as_ref().unwrap()[..]
        else {
            panic!("{events:?}");
        };
        assert_eq!(stdout, "a");
        assert_eq!(stderr, "b");
    }

    #[test]
    fn a_signal_hides_the_exit_code_and_a_running_process_has_no_exit() {
        let killed = r#"{"id": "one", "state": "terminal", "exitCode": 137, "signal": "SIGKILL"}"#;
        let events = parse(&[("state", killed), ("eof", "{}")]).unwrap();
        assert!(matches!(events[..], [ProgramEvent::Exit(None)]));
        let running = r#"{"id": "one", "state": "running"}"#;
        assert!(parse(&[("state", running), ("eof", "{}")]).unwrap().is_empty());
    }

    #[test]
    fn dropped_output_is_a_cut_and_an_error_hides_the_key() {
        assert_eq!(parse(&[("warning", "{}")]).unwrap_err().kind(), ErrorKind::Unreachable);
        assert_eq!(
            parse(&[("error", "bad secret-key")]).unwrap_err().message(),
            "bad [the key]"
        );
        assert_eq!(parse(&[("log", "not json")]).unwrap_err().kind(), ErrorKind::Protocol);
    }
}
