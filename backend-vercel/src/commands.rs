//! The processes in one session, which Vercel calls commands. Their output comes as text, in lines of JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::{Method, Response, StatusCode};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::http::{
    ErrorResponse, HttpClient, RetryPolicy, as_outcome_unknown, body_lines, path_segment, poll_until,
};
use sandkit_remote::supervised::{ProgramEvent, ProgramRequest};
use sandkit_remote::vendor::{ProcessApi, StartedProcess};
use sandkit_remote::weak_map::WeakMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Api;

/// Kills each process that has `$TAG` as an argument. `grep` reads the tag from its stdin, so as not to find itself.
const KILL_SCRIPT: &str = r#"for file in $(echo "$TAG" | grep -lsxzF -f - /proc/[0-9]*/cmdline); do
    folder=${file%/cmdline}; kill -9 "${folder#/proc/}"
done"#;
/// Vercel reports death by a signal as this exit code plus the signal's number. No script of sandkit's exits so high.
const SIGNAL_EXIT_BASE: i32 = 128;

pub(crate) struct Commands {
    api: Api,
    session_id: String,
    /// A lock for each command that is being written to. Of two writes at the same offset, one would be lost.
    stdin_locks: WeakMap<tokio::sync::Mutex<()>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Command {
    id: String,
    args: Vec<String>,
    exit_code: Option<i32>,
}

/// One line of a command's stream. The first and last lines have `command`, and the others `stream` and `data`.
#[derive(Deserialize)]
struct StreamLine {
    command: Option<Command>,
    stream: Option<String>,
    #[serde(default)]
    data: Value,
}

impl StreamLine {
    fn into_event(self, http: &HttpClient) -> Result<ProgramEvent> {
        match self.command.and_then(|command| command.exit_code) {
            Some(code @ 0..SIGNAL_EXIT_BASE) => return Ok(ProgramEvent::Exit(Some(code))),
            Some(_) => return Ok(ProgramEvent::Exit(None)),
            None => {}
        }
        match (self.stream.as_deref(), self.data) {
            (Some("stdout"), Value::String(text)) => Ok(ProgramEvent::Stdout(text.into())),
            (Some("stderr"), Value::String(text)) => Ok(ProgramEvent::Stderr(text.into())),
            (Some("error"), error) => {
                let message = error["message"].as_str().unwrap_or_default();
                Err(Error::new(ErrorKind::Unreachable, http.sanitize(message)))
            }
            _ => Err(http.malformed("a command's stream has a line of no known kind")),
        }
    }
}

impl Commands {
    pub(crate) fn new(api: Api, session_id: String) -> Self {
        Self {
            api,
            session_id,
            stdin_locks: WeakMap::default(),
        }
    }

    fn parse_stream(&self, response: Response) -> Streamed<StreamLine> {
        let http = self.api.http.clone();
        let idle_timeout = self.api.timeout * 2;
        body_lines(response, idle_timeout)
            .try_filter(|line| future::ready(!line.is_empty()))
            .map(move |line| serde_json::from_slice(&line?).map_err(|cause| http.malformed(cause)))
            .boxed()
    }

    /// Reads the first line of a stream. The command may have started by now, so no failure is safe to retry.
    async fn read_command_id(&self, lines: &mut Streamed<StreamLine>) -> Result<String> {
        let Some(line) = lines.try_next().await.map_err(as_outcome_unknown)? else {
            return Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "the service's stream ended early",
            ));
        };
        if let Some(command) = line.command {
            return Ok(command.id);
        }
        match line.into_event(&self.api.http) {
            Ok(_) => Err(self.api.http.malformed("output before its command")),
            Err(error) => Err(as_outcome_unknown(error)),
        }
    }

    /// Posts an idempotent action on the command `id`.
    async fn post(&self, id: &str, action: &str, body: &Value) -> Result<Value> {
        let api = &self.api;
        let path = format!("cmd/{}/{action}", path_segment(id)?);
        let request = api.session_request(Method::POST, &self.session_id, &path).json(body);
        let response = api.send(request, api.long_timeout(), RetryPolicy::Idempotent).await?;
        api.http.read_json(response, api.timeout).await
    }

    /// How many bytes the command's stdin has had. This is asked before each write, since another client may write too.
    async fn stdin_offset(&self, id: &str) -> Result<u64> {
        let status = self.post(id, "stdin", &json!({})).await?;
        let offset = status["bytesWritten"].as_u64();
        offset.ok_or_else(|| self.api.http.malformed("it does not say how much input was written"))
    }
}

#[async_trait]
impl ProcessApi for Commands {
    async fn start(&self, request: ProgramRequest) -> Result<StartedProcess> {
        let api = &self.api;
        // Vercel cannot label a command. So the program's tag, which is unrelated to a Vercel sandbox's tags, goes in
        // as the last argument, where `find_by_tag` looks for it.
        let mut args = request.args;
        args.push(request.tag);
        let body = json!({
            "command": request.program,
            "args": args,
            "cwd": "/",
            "env": request.env,
            "sudo": true,
            "attachStdin": request.has_stdin,
            "wait": true,
            "logs": true,
        });
        let post = api
            .session_request(Method::POST, &self.session_id, "cmd")
            .query(&[("wait", "true"), ("logs", "true")])
            .json(&body);
        let response = api.send(post, api.timeout, RetryPolicy::IfUnavailable).await?;
        let mut lines = self.parse_stream(response);
        let id = self.read_command_id(&mut lines).await?;
        let http = api.http.clone();
        let events = lines.map(move |line| line?.into_event(&http)).boxed();
        Ok(StartedProcess { id, events })
    }

    async fn find_by_tag(&self, tag: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct CommandList {
            commands: Vec<Command>,
        }
        let request = self.api.session_request(Method::GET, &self.session_id, "cmd");
        let CommandList { commands } = self.api.fetch(request, RetryPolicy::Idempotent).await?;
        let mut running = commands.into_iter().filter(|command| command.exit_code.is_none());
        let tagged = running.find(|command| command.args.last().is_some_and(|last| last == tag));
        Ok(tagged.map(|command| command.id))
    }

    /// Each write names its offset, so that Vercel skips the bytes that it already has when the write is retried.
    async fn write_stdin(&self, id: &str, data: Bytes) -> Result<()> {
        let stdin_lock = self.stdin_locks.get_or_create(id, Default::default);
        let _stdin_guard = stdin_lock.lock().await;
        if data.is_empty() {
            self.post(id, "stdin", &json!({"close": true})).await?;
            return Ok(());
        }
        let offset = self.stdin_offset(id).await?;
        let body = json!({"data": BASE64_STANDARD.encode(data), "offset": offset});
        let try_write = || async {
            match self.post(id, "stdin", &body).await {
                Ok(_) => Ok(Some(())),
                Err(error) if is_reader_slow(&error) => Ok(None),
                Err(error) => Err(error),
            }
        };
        let written = poll_until("the command to read its input", self.api.long_timeout(), try_write).await;
        written.map_err(as_outcome_unknown)
    }

    /// Vercel's own route would signal only the `sudo` that started the program. So a second command does the killing.
    async fn kill(&self, _: &str, tag: &str) -> Result<()> {
        let body = json!({
            "command": "sh",
            "args": ["-c", KILL_SCRIPT],
            "cwd": "/",
            "env": {"TAG": tag},
            "sudo": true,
        });
        let request = self
            .api
            .session_request(Method::POST, &self.session_id, "cmd")
            .json(&body);
        self.api.fetch::<Value>(request, RetryPolicy::Idempotent).await?;
        Ok(())
    }
}

/// Vercel answers a write with the status 504 when the command is slow to read its stdin.
fn is_reader_slow(error: &Error) -> bool {
    ErrorResponse::has_status(error, StatusCode::GATEWAY_TIMEOUT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reader_is_recognised_by_the_status_and_not_by_the_message() {
        let error = |status, message: &str| {
            let response = ErrorResponse {
                status,
                message: message.into(),
                ..ErrorResponse::default()
            };
            response.into_error(RetryPolicy::Idempotent)
        };
        assert!(is_reader_slow(&error(StatusCode::GATEWAY_TIMEOUT, "")));
        assert!(!is_reader_slow(&error(
            StatusCode::BAD_GATEWAY,
            "upstream answered 504"
        )));
    }
}
