//! Builds and sends requests to Vercel, and maps Vercel's error codes.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::http::{ErrorResponse, HttpClient, RetryPolicy};
use sandkit_remote::settings::long_timeout;
use serde::de::DeserializeOwned;

use crate::credentials::Credentials;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) http: HttpClient,
    /// The timeout of an ordinary request.
    pub(crate) timeout: Duration,
    pub(crate) credentials: Credentials,
    pub(crate) region: Option<String>,
}

impl Api {
    pub(crate) fn new(
        url: String,
        credentials: Credentials,
        region: Option<String>,
        timeout: Duration,
    ) -> Result<Self> {
        let connect_timeout = timeout / 2;
        Ok(Self {
            http: HttpClient::new(url, &credentials.token(), connect_timeout)?,
            timeout,
            credentials,
            region,
        })
    }

    pub(crate) fn long_timeout(&self) -> Duration {
        long_timeout(self.timeout)
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let token = self.credentials.token();
        self.http.hide(&token);
        self.http
            .request(method, path)
            .bearer_auth(token)
            .query(&[("teamId", &self.credentials.team)])
    }

    /// A request about a sandbox. On Vercel a sandbox is a named object that outlives its VM, and each run of its VM is
    /// a *session*.
    pub(crate) fn sandbox_request(&self, method: Method, name: &str) -> RequestBuilder {
        self.request(method, &format!("/v2/sandboxes/{name}"))
            .query(&[("projectId", &self.credentials.project)])
    }

    /// A request for `path` under a session.
    pub(crate) fn session_request(&self, method: Method, session_id: &str, path: &str) -> RequestBuilder {
        self.request(method, &format!("/v2/sandboxes/sessions/{session_id}/{path}"))
    }

    /// Sends a request, for which any status other than a success is an error.
    pub(crate) async fn send(
        &self,
        request: RequestBuilder,
        timeout: Duration,
        retry: RetryPolicy,
    ) -> Result<Response> {
        self.http.send_checked(request, timeout, retry, vendor_error).await
    }

    /// Sends an ordinary request, and parses the JSON in the response.
    pub(crate) async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder, retry: RetryPolicy) -> Result<T> {
        let response = self.send(request, self.timeout, retry).await?;
        self.http.read_json(response, self.timeout).await
    }
}

/// The error for a status or code that has a meaning of its own on Vercel.
pub(crate) fn vendor_error(response: &ErrorResponse) -> Option<Error> {
    Some(match (response.status.as_u16(), response.code.as_str()) {
        (_, "command_stdin_unavailable") => response.to_error(ErrorKind::StdinClosed),
        (_, "snapshot_not_found") => response.to_error(ErrorKind::NotFound),
        // This may mean only that a stream has closed. A separate request checks whether the sandbox has stopped.
        (410, _) => response.to_error(ErrorKind::OutcomeUnknown),
        (402, _) => response.to_error(ErrorKind::QuotaExceeded),
        (401 | 403, _) => response
            .to_error(ErrorKind::Unauthorized)
            .with_fix("check the team and the project, and that VERCEL_OIDC_TOKEN or VERCEL_TOKEN has not expired"),
        _ => return None,
    })
}
