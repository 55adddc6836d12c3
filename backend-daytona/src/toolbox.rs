//! Programs, through the toolbox: the daemon in each sandbox, which takes a token that expires.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future, stream};
use reqwest::header::ACCEPT;
use reqwest::{Method, RequestBuilder, Response};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::hosted::{Machine, Programs, long};
use sandkit_remote::http::{self, Repeat, segment};
use sandkit_remote::{Launch, Printed};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use crate::api::{Api, special};

#[derive(Clone)]
pub(crate) struct Toolbox {
    api: Api,
    id: String,
    url: String,
    token: Arc<Mutex<Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Process {
    id: String,
    state: String,
    tag: Option<String>,
    exit_code: Option<i32>,
    signal: Option<String>,
}

impl Toolbox {
    pub(crate) fn new(api: Api, machine: &Machine) -> Self {
        let base = machine.door.trim_end_matches('/');
        let filled = base
            .replace("{sandbox_id}", &machine.id)
            .replace("{sandboxId}", &machine.id);
        let url = if filled == base {
            format!("{base}/{}", machine.id)
        } else {
            filled
        };
        Self {
            api,
            id: machine.id.clone(),
            url,
            token: Arc::default(),
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.api.http.client.request(method, format!("{}{path}", self.url))
    }

    async fn token(&self, refused: Option<&String>) -> Result<String> {
        #[derive(Deserialize)]
        struct Minted {
            access_token: String,
        }
        let mut token = self.token.lock().await;
        if let Some(token) = token.as_ref().filter(|token| Some(*token) != refused) {
            return Ok(token.clone());
        }
        let request = self
            .api
            .request(Method::POST, &format!("/sandboxes/{}/access-token", self.id));
        let minted: Minted = self
            .api
            .ask(request.json(&json!({"operations": ["toolbox"], "ports": []})))
            .await?;
        Ok(token.insert(minted.access_token).clone())
    }

    async fn send(&self, request: impl Fn() -> RequestBuilder, deadline: Duration, repeat: Repeat) -> Result<Response> {
        // A token travels in the clear only where the key does.
        if !self.url.starts_with("https://")
            && (!self.url.starts_with("http://") || self.api.url.starts_with("https://"))
        {
            return Err(self.api.http.malformed("the toolbox has no secure URL"));
        }
        let token = self.token(None).await?;
        match self
            .api
            .http
            .call(request().bearer_auth(&token), deadline, repeat, special)
            .await
        {
            Err(error) if error.kind() == ErrorKind::Unauthorized => {
                self.api
                    .http
                    .call(
                        request().bearer_auth(self.token(Some(&token)).await?),
                        deadline,
                        repeat,
                        special,
                    )
                    .await
            }
            sent => sent,
        }
    }

    async fn post(&self, path: &str, body: serde_json::Value, deadline: Duration, repeat: Repeat) -> Result<()> {
        let reply = self
            .send(|| self.request(Method::POST, path).json(&body), deadline, repeat)
            .await?;
        // It has been done, whatever becomes of the body.
        http::whole(reply, self.api.deadline).await.ok();
        Ok(())
    }

    /// Its log from the start, as server-sent events.
    async fn follow(self, id: String) -> Result<Streamed<Printed>> {
        let path = format!("/processes/{id}/logs?follow=true&encoding=base64");
        let request = || self.request(Method::GET, &path).header(ACCEPT, "text/event-stream");
        // The program has started, so whatever keeps its log away is like a cut.
        let cut = |error: Error| Error::new(ErrorKind::Unreachable, error.message()).with_retry_safe(false);
        let reply = self
            .send(request, self.api.deadline, Repeat::Always)
            .await
            .map_err(cut)?;
        let (mut event, mut end) = (Bytes::new(), None);
        let lines = http::lines(reply, self.api.deadline * 2);
        let printed = lines.try_filter_map(move |line| {
            let field = |name: &[u8]| line.strip_prefix(name).map(|value| line.slice_ref(value.trim_ascii()));
            event = field(b"event:").unwrap_or_else(|| event.clone());
            future::ready(field(b"data:").map_or(Ok(None), |data| self.read(&event, &data, &mut end)))
        });
        Ok(printed.boxed())
    }

    /// Its last state may come before its last output.
    fn read(&self, event: &[u8], data: &[u8], end: &mut Option<Printed>) -> Result<Option<Printed>> {
        #[derive(Deserialize)]
        struct Frame {
            channel: String,
            data: String,
        }
        let http = &self.api.http;
        match event {
            b"log" => {
                let frame: Frame = serde_json::from_slice(data).map_err(|cause| http.malformed(cause))?;
                let data = BASE64_STANDARD
                    .decode(frame.data)
                    .map_err(|cause| http.malformed(cause))?
                    .into();
                Ok(Some(if frame.channel == "stdout" {
                    Printed::Stdout(data)
                } else {
                    Printed::Stderr(data)
                }))
            }
            b"state" => {
                let process: Process = serde_json::from_slice(data).map_err(|cause| http.malformed(cause))?;
                let code = process.exit_code.filter(|_| process.signal.is_none());
                *end = (process.state == "terminal").then_some(Printed::End(code));
                Ok(None)
            }
            b"eof" => Ok(end.take()),
            b"warning" => Err(Error::new(
                ErrorKind::Unreachable,
                "Daytona dropped output before it was read",
            )),
            b"error" => Err(Error::new(
                ErrorKind::Unreachable,
                http.printable(&String::from_utf8_lossy(data)),
            )),
            _ => Ok(None),
        }
    }
}

#[async_trait]
impl Programs for Toolbox {
    async fn start(
        &self,
        Launch {
            program,
            args,
            env,
            tag,
            has_stdin,
            ..
        }: Launch,
    ) -> Result<(String, Streamed<Printed>)> {
        let body = json!({
            "kind": "exec",
            "argv": ([vec![program.to_owned()], args].concat()),
            "cwd": "/",
            "env": env,
            "user": "root",
            "tag": tag,
            "stdin": if has_stdin { "open" } else { "closed" },
            "keepLogs": "on_exit_ttl",
        });
        let request = || self.request(Method::POST, "/processes").json(&body);
        let reply = self.send(request, self.api.deadline, Repeat::IfRefused).await?;
        let process: Process = self
            .api
            .http
            .json(reply, self.api.deadline)
            .await
            .map_err(http::after_start)?;
        let id = segment(&process.id)?.to_owned();
        Ok((id.clone(), stream::once(self.clone().follow(id)).try_flatten().boxed()))
    }

    async fn find(&self, tag: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct Listed {
            items: Vec<Process>,
        }
        let request = || {
            self.request(Method::GET, "/processes")
                .query(&[("tag", tag), ("state", "running")])
        };
        let reply = self.send(request, self.api.deadline, Repeat::Always).await?;
        let listed: Listed = self.api.http.json(reply, self.api.deadline).await?;
        Ok(listed
            .items
            .into_iter()
            .find(|process| process.tag.as_deref() == Some(tag))
            .map(|process| process.id))
    }

    async fn write(&self, id: &str, data: Bytes) -> Result<()> {
        let body = json!({"data": BASE64_STANDARD.encode(&data), "encoding": "base64", "eof": data.is_empty()});
        let repeat = if data.is_empty() { Repeat::Always } else { Repeat::Never };
        self.post(
            &format!("/processes/{}/stdin", segment(id)?),
            body,
            long(self.api.deadline),
            repeat,
        )
        .await
    }

    async fn kill(&self, id: &str) -> Result<()> {
        let path = format!("/processes/{}/signals", segment(id)?);
        match self
            .post(&path, json!({"signal": "SIGKILL"}), self.api.deadline, Repeat::Always)
            .await
        {
            // It has ended already.
            Err(error) if error.kind() == ErrorKind::StdinClosed => Ok(()),
            killed => killed,
        }
    }
}
