//! Programs in one session. Their output comes as text, in lines of JSON.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::hosted::{Programs, long};
use sandkit_remote::http::{self, Repeat, segment};
use sandkit_remote::{Launch, Printed};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::Api;

pub(crate) struct Commands {
    api: Api,
    session: String,
    /// For each command that is being written to. Two writes at one offset would lose one.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Command {
    id: String,
    args: Vec<String>,
    exit_code: Option<i32>,
}

#[derive(Deserialize)]
struct Line {
    command: Option<Command>,
    stream: Option<String>,
    #[serde(default)]
    data: Value,
}

impl Line {
    fn printed(self, api: &Api) -> Result<Printed> {
        match (
            self.command.and_then(|command| command.exit_code),
            self.stream.as_deref(),
            self.data,
        ) {
            // A signal has no field of its own, and no script of sandkit's exits with such a code.
            (Some(code), ..) => Ok(Printed::End((0..128).contains(&code).then_some(code))),
            (_, Some("stdout"), Value::String(text)) => Ok(Printed::Stdout(text.into())),
            (_, Some("stderr"), Value::String(text)) => Ok(Printed::Stderr(text.into())),
            (_, Some("error"), said) => Err(Error::new(
                ErrorKind::Unreachable,
                api.http.printable(said["message"].as_str().unwrap_or_default()),
            )),
            _ => Err(api.http.malformed("a command's stream has a line of no known kind")),
        }
    }
}

impl Commands {
    pub(crate) fn new(api: Api, session: String) -> Self {
        Self {
            api,
            session,
            turns: Mutex::default(),
        }
    }

    /// Each of these can be sent twice.
    async fn post(&self, id: &str, action: &str, body: &Value) -> Result<Value> {
        let request = self
            .api
            .on_session(Method::POST, &self.session, &format!("cmd/{}/{action}", segment(id)?));
        let reply = self
            .api
            .send(request.json(body), long(self.api.deadline), Repeat::Always)
            .await?;
        self.api.http.json(reply, self.api.deadline).await
    }

    fn turn(&self, id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(id).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(id.into(), Arc::downgrade(&turn));
        turn
    }
}

#[async_trait]
impl Programs for Commands {
    async fn start(
        &self,
        Launch {
            program,
            mut args,
            env,
            tag,
            has_stdin,
            ..
        }: Launch,
    ) -> Result<(String, Streamed<Printed>)> {
        // A list shows nothing else by which to find it.
        args.push(tag);
        let body = json!({
            "command": program,
            "args": args,
            "cwd": "/",
            "env": env,
            "sudo": true,
            "attachStdin": has_stdin,
            "wait": true,
            "logs": true,
        });
        let request = self
            .api
            .on_session(Method::POST, &self.session, "cmd")
            .query(&[("wait", "true"), ("logs", "true")]);
        let reply = self
            .api
            .send(request.json(&body), self.api.deadline, Repeat::IfRefused)
            .await?;
        let (api, parser) = (self.api.clone(), self.api.clone());
        let mut lines = http::lines(reply, self.api.deadline * 2)
            .try_filter(|line| future::ready(!line.is_empty()))
            .and_then(move |line| {
                future::ready(serde_json::from_slice::<Line>(&line).map_err(|cause| parser.http.malformed(cause)))
            });
        let id = match lines.try_next().await.map_err(http::after_start)? {
            Some(Line {
                command: Some(command), ..
            }) => command.id,
            Some(other) => {
                return Err(other
                    .printed(&api)
                    .map_or_else(http::after_start, |_| api.http.malformed("output before its command")));
            }
            None => {
                return Err(Error::new(
                    ErrorKind::OutcomeUnknown,
                    "the service's stream ended early",
                ));
            }
        };
        Ok((
            id,
            lines.and_then(move |line| future::ready(line.printed(&api))).boxed(),
        ))
    }

    async fn find(&self, tag: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Listed {
            commands: Vec<Command>,
        }
        let listed: Listed = self
            .api
            .ask(self.api.on_session(Method::GET, &self.session, "cmd"), Repeat::Always)
            .await?;
        let is_it =
            |command: &Command| command.exit_code.is_none() && command.args.last().is_some_and(|last| last == tag);
        Ok(listed.commands.into_iter().find(is_it).map(|command| command.id))
    }

    /// At an offset, so that the service skips what it has had. That is asked each time, since another client may write too.
    async fn write(&self, id: &str, data: Bytes) -> Result<()> {
        let turn = self.turn(id);
        let _turn = turn.lock().await;
        if data.is_empty() {
            return self.post(id, "stdin", &json!({"close": true})).await.map(drop);
        }
        let offset = self.post(id, "stdin", &json!({})).await?["bytesWritten"].as_u64();
        let offset = offset.ok_or_else(|| self.api.http.malformed("it does not say how much input was written"))?;
        let body = json!({"data": BASE64_STANDARD.encode(data), "offset": offset});
        let attempt = || async {
            match self.post(id, "stdin", &body).await {
                // The service's words for a command that is slow to read.
                Err(error) if error.message().contains("answered 504") => Ok(None),
                written => written.map(|_| Some(())),
            }
        };
        http::poll("the command to read its input", long(self.api.deadline), attempt)
            .await
            .map_err(http::after_start)
    }

    async fn kill(&self, id: &str) -> Result<()> {
        self.post(id, "kill", &json!({"signal": 9})).await.map(drop)
    }
}
