//! Requests, and what their refusals mean.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::http::{Http, Refusal, Repeat};
use serde::de::DeserializeOwned;

use crate::credentials::Credentials;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) http: Http,
    pub(crate) deadline: Duration,
    pub(crate) credentials: Credentials,
    pub(crate) region: Option<String>,
    url: String,
}

impl Api {
    pub(crate) fn new(
        url: String,
        credentials: Credentials,
        region: Option<String>,
        deadline: Duration,
    ) -> Result<Self> {
        Ok(Self {
            http: Http::new(&credentials.token, deadline / 2)?,
            deadline,
            credentials,
            region,
            url,
        })
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let Credentials { token, team, .. } = &self.credentials;
        self.http
            .client
            .request(method, format!("{}{path}", self.url))
            .bearer_auth(token)
            .query(&[("teamId", team)])
    }

    /// About a sandbox, which outlasts its sessions.
    pub(crate) fn on_sandbox(&self, method: Method, name: &str) -> RequestBuilder {
        self.request(method, &format!("/v2/sandboxes/{name}"))
            .query(&[("projectId", &self.credentials.project)])
    }

    pub(crate) fn on_session(&self, method: Method, session: &str, rest: &str) -> RequestBuilder {
        self.request(method, &format!("/v2/sandboxes/sessions/{session}/{rest}"))
    }

    pub(crate) async fn send(&self, request: RequestBuilder, deadline: Duration, repeat: Repeat) -> Result<Response> {
        self.http.call(request, deadline, repeat, special).await
    }

    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder, repeat: Repeat) -> Result<T> {
        self.http
            .json(self.send(request, self.deadline, repeat).await?, self.deadline)
            .await
    }
}

fn special(refusal: &Refusal) -> Option<Error> {
    let error = |kind| Error::new(kind, refusal.describe());
    Some(match (refusal.status.as_u16(), refusal.code.as_str()) {
        (_, "command_stdin_unavailable") => error(ErrorKind::StdinClosed),
        (_, "snapshot_not_found") => error(ErrorKind::NotFound),
        // Whether the sandbox has stopped is asked apart, since this may be only a stream that closed.
        (410, _) => error(ErrorKind::OutcomeUnknown),
        (402, _) => error(ErrorKind::QuotaExceeded),
        (401 | 403, _) => error(ErrorKind::Unauthorized).with_fix("check the token, the team and the project"),
        _ => return None,
    })
}
