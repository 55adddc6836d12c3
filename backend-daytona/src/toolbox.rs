//! The processes in one sandbox, reached through the *toolbox*: Daytona's daemon in each sandbox.
//!
//! The toolbox does not take the API key. It takes an access token from the control plane, which expires.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future, stream};
use reqwest::header::ACCEPT;
use reqwest::{Method, RequestBuilder, Response};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::http::{HttpClient, RetryPolicy, as_outcome_unknown, body_lines, path_segment, read_body};
use sandkit_remote::supervised::{ProgramEvent, ProgramRequest};
use sandkit_remote::vendor::{ProcessApi, StartedProcess, Vm};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::api::{Api, vendor_error};
use crate::log_stream::{LogParser, Process};

#[derive(Clone)]
pub(crate) struct Toolbox {
    api: Api,
    /// Has the toolbox's URL as its base.
    http: HttpClient,
    sandbox_id: String,
    /// The lock is held while a token is fetched, so that concurrent requests share one token.
    cached_token: Arc<Mutex<Option<String>>>,
}

impl Toolbox {
    pub(crate) fn new(api: Api, vm: &Vm) -> Self {
        Self {
            http: api.http.with_base_url(toolbox_url(&vm.endpoint, &vm.id)),
            api,
            sandbox_id: vm.id.clone(),
            cached_token: Arc::default(),
        }
    }

    /// The cached access token, or a new one if there is none or the toolbox has `rejected` the cached one.
    async fn access_token(&self, rejected: Option<&str>) -> Result<String> {
        #[derive(Deserialize)]
        struct TokenResponse {
            access_token: String,
        }
        let mut cached_token = self.cached_token.lock().await;
        if let Some(token) = cached_token.as_deref()
            && Some(token) != rejected
        {
            return Ok(token.into());
        }
        let request = self
            .api
            .request(Method::POST, &format!("/sandboxes/{}/access-token", self.sandbox_id))
            .json(&json!({"operations": ["toolbox"], "ports": []}));
        let TokenResponse { access_token } = self.api.fetch(request).await?;
        *cached_token = Some(access_token.clone());
        Ok(access_token)
    }

    /// Sends a request with the access token, and once more with a new token if the first has expired.
    async fn send(
        &self,
        build: impl Fn() -> RequestBuilder,
        timeout: Duration,
        retry: RetryPolicy,
    ) -> Result<Response> {
        if !may_send_token(self.http.base_url(), self.api.http.base_url()) {
            return Err(self.http.malformed("the toolbox has no secure URL"));
        }
        let token = self.access_token(None).await?;
        let request = build().bearer_auth(&token);
        match self.http.send_checked(request, timeout, retry, vendor_error).await {
            Err(error) if error.kind() == ErrorKind::Unauthorized => {}
            sent => return sent,
        }
        tracing::debug!(cause = "the toolbox rejected its access token", "retrying a request");
        let new_token = self.access_token(Some(&token)).await?;
        let request = build().bearer_auth(new_token);
        self.http.send_checked(request, timeout, retry, vendor_error).await
    }

    /// Posts an action whose response holds nothing of use.
    async fn post(&self, path: &str, body: Value, timeout: Duration, retry: RetryPolicy) -> Result<()> {
        let build = || self.http.request(Method::POST, path).json(&body);
        let response = self.send(build, timeout, retry).await?;
        // The action has succeeded. The body is read only to free the connection.
        read_body(response, self.api.timeout).await.ok();
        Ok(())
    }

    /// Streams the log of the process `id` from its start.
    async fn follow_log(self, id: String) -> Result<Streamed<ProgramEvent>> {
        let path = format!("/processes/{id}/logs?follow=true&encoding=base64");
        let build = || {
            self.http
                .request(Method::GET, &path)
                .header(ACCEPT, "text/event-stream")
        };
        let sent = self.send(build, self.api.timeout, RetryPolicy::Idempotent).await;
        // The program has started, so any failure to get its log is reported as a cut stream, which can be resumed.
        let response =
            sent.map_err(|error| Error::new(ErrorKind::Unreachable, error.message()).with_retry_safe(false))?;
        let idle_timeout = self.api.timeout * 2;
        let mut parser = LogParser::new(self.http);
        let lines = body_lines(response, idle_timeout);
        Ok(lines
            .try_filter_map(move |line| future::ready(parser.parse_line(&line)))
            .boxed())
    }
}

#[async_trait]
impl ProcessApi for Toolbox {
    async fn start(&self, request: ProgramRequest) -> Result<StartedProcess> {
        let mut argv = request.args;
        argv.insert(0, request.program.into());
        let body = json!({
            "kind": "exec",
            "argv": argv,
            "cwd": "/",
            "env": request.env,
            "user": "root",
            "tag": request.tag,
            "stdin": if request.has_stdin { "open" } else { "closed" },
            "keepLogs": "on_exit_ttl",
        });
        let build = || self.http.request(Method::POST, "/processes").json(&body);
        let response = self.send(build, self.api.timeout, RetryPolicy::IfUnavailable).await?;
        let process: Process = self.api.read_json(response).await.map_err(as_outcome_unknown)?;
        let id = path_segment(&process.id)?.to_owned();
        let events = stream::once(self.clone().follow_log(id.clone())).try_flatten().boxed();
        Ok(StartedProcess { id, events })
    }

    async fn find_by_tag(&self, tag: &str) -> Result<Option<String>> {
        #[derive(Deserialize)]
        struct ProcessList {
            items: Vec<Process>,
        }
        let query = [("tag", tag), ("state", "running")];
        let build = || self.http.request(Method::GET, "/processes").query(&query);
        let response = self.send(build, self.api.timeout, RetryPolicy::Idempotent).await?;
        let ProcessList { items } = self.api.read_json(response).await?;
        let tagged = items.into_iter().find(|process| process.tag.as_deref() == Some(tag));
        Ok(tagged.map(|process| process.id))
    }

    async fn write_stdin(&self, id: &str, data: Bytes) -> Result<()> {
        let is_closing = data.is_empty();
        let path = format!("/processes/{}/stdin", path_segment(id)?);
        let body = json!({"data": BASE64_STANDARD.encode(&data), "encoding": "base64", "eof": is_closing});
        let retry = if is_closing {
            RetryPolicy::Idempotent
        } else {
            RetryPolicy::NonIdempotent
        };
        self.post(&path, body, self.api.long_timeout(), retry).await
    }

    async fn kill(&self, id: &str, _: &str) -> Result<()> {
        let path = format!("/processes/{}/signals", path_segment(id)?);
        let body = json!({"signal": "SIGKILL"});
        match self.post(&path, body, self.api.timeout, RetryPolicy::Idempotent).await {
            // The code `PROCESS_TERMINAL` has this kind, and means that the process has already ended.
            Err(error) if error.kind() == ErrorKind::StdinClosed => Ok(()),
            killed => killed,
        }
    }
}

/// The URL of one sandbox's toolbox. Daytona's `proxy_url` either has a placeholder for the id, or needs it appended.
fn toolbox_url(proxy_url: &str, sandbox_id: &str) -> String {
    let template = proxy_url.trim_end_matches('/');
    let url = template
        .replace("{sandbox_id}", sandbox_id)
        .replace("{sandboxId}", sandbox_id);
    if url == template {
        format!("{template}/{sandbox_id}")
    } else {
        url
    }
}

/// The access token may travel unencrypted only if the user already lets the API key do so.
fn may_send_token(toolbox_url: &str, api_url: &str) -> bool {
    let is_https = |url: &str| url.starts_with("https://");
    is_https(toolbox_url) || (toolbox_url.starts_with("http://") && !is_https(api_url))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sandbox_id_fills_a_placeholder_or_is_appended() {
        assert_eq!(
            toolbox_url("https://proxy.test/toolbox/", "one"),
            "https://proxy.test/toolbox/one"
        );
        assert_eq!(
            toolbox_url("https://{sandbox_id}.proxy.test", "one"),
            "https://one.proxy.test"
        );
        assert_eq!(
            toolbox_url("https://proxy.test/{sandboxId}/v2", "one"),
            "https://proxy.test/one/v2"
        );
    }

    #[test]
    fn a_token_goes_unencrypted_only_where_the_key_does() {
        assert!(may_send_token("https://proxy.test", "https://api.test"));
        assert!(may_send_token("http://proxy.test", "http://api.test"));
        assert!(!may_send_token("http://proxy.test", "https://api.test"));
        assert!(!may_send_token("/one", "http://api.test"));
    }
}
