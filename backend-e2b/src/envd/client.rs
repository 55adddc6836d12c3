//! Sends requests to one sandbox's envd, and interprets the failures of E2B's proxy in front of it.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_e2b_protocol::control::State;
use sandkit_e2b_protocol::{ENVD_PORT, header};
use sandkit_remote::http::{HttpClient, RetryPolicy, read_body, sensitive_header};
use sandkit_remote::vendor::Vm;
use sandkit_support::Backoff;

use crate::api::Api;
use crate::phrases;

/// How many times a request is sent while the proxy cannot find a sandbox that does run, as happens during a snapshot.
const MAX_ROUTING_ATTEMPTS: u32 = 5;

pub(super) struct EnvdClient {
    /// Has envd's URL as its base.
    pub(super) http: HttpClient,
    /// The timeout of an ordinary request.
    pub(super) timeout: Duration,
    api: Arc<Api>,
    sandbox_id: String,
    access_token: Option<HeaderValue>,
}

/// The error for a response that is not a success.
pub(super) struct Rejection {
    pub(super) error: Error,
    /// Whether the proxy did not pass the request on, although the sandbox runs. The request can then be retried.
    was_not_routed: bool,
}

impl EnvdClient {
    pub(super) fn new(api: Arc<Api>, vm: &Vm) -> Self {
        Self {
            http: api.http.with_base_url(vm.endpoint.clone()),
            timeout: api.timeout,
            api,
            sandbox_id: vm.id.clone(),
            access_token: vm.access_token.as_deref().and_then(sensitive_header),
        }
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self
            .http
            .request(method, path)
            .header(header::SANDBOX_ID, &self.sandbox_id)
            .header(header::SANDBOX_PORT, ENVD_PORT);
        match &self.access_token {
            Some(token) => request.header(header::ACCESS_TOKEN, token),
            None => request,
        }
    }

    /// A request in the Connect protocol.
    pub(super) fn rpc(&self, procedure: &str) -> RequestBuilder {
        self.request(Method::POST, procedure)
            .header("connect-protocol-version", "1")
    }

    /// Sends a request, for which any status other than a success is an error.
    pub(super) async fn send(
        &self,
        request: RequestBuilder,
        timeout: Duration,
        retry: RetryPolicy,
    ) -> Result<Response> {
        for attempts in 1..MAX_ROUTING_ATTEMPTS {
            let Some(copy) = request.try_clone() else { break };
            let response = self.http.send(copy, timeout, retry).await?;
            match self.check_status(response, retry).await {
                Err(rejection) if rejection.was_not_routed => {
                    let delay = Backoff::REMOTE_CALL.delay_after(attempts);
                    let cause = "the proxy did not find the sandbox";
                    tracing::debug!(sandbox = self.sandbox_id, cause, attempts, ?delay, "retrying a request");
                    tokio::time::sleep(delay).await;
                }
                checked => return checked.map_err(|rejection| rejection.error),
            }
        }
        let response = self.http.send(request, timeout, retry).await?;
        self.check_status(response, retry)
            .await
            .map_err(|rejection| rejection.error)
    }

    /// Sends a request whose response holds nothing of use.
    pub(super) async fn send_action(
        &self,
        request: RequestBuilder,
        timeout: Duration,
        retry: RetryPolicy,
    ) -> Result<()> {
        let response = self.send(request, timeout, retry).await?;
        // The action has succeeded. The body is read only to free the connection.
        read_body(response, self.timeout).await.ok();
        Ok(())
    }

    /// Passes on a successful response, and interprets any other.
    pub(super) async fn check_status(&self, response: Response, retry: RetryPolicy) -> Result<Response, Rejection> {
        if response.status().is_success() {
            return Ok(response);
        }
        let response = self.http.read_error(response, self.timeout).await;
        if response.status != StatusCode::BAD_GATEWAY {
            return Err(Rejection {
                error: response.into_error(retry),
                was_not_routed: false,
            });
        }
        let never_arrived = phrases::response_has(&response, phrases::SANDBOX_NOT_ROUTED);
        let may_have_taken_effect = !never_arrived && retry != RetryPolicy::Idempotent;
        let kind = if may_have_taken_effect {
            ErrorKind::OutcomeUnknown
        } else {
            ErrorKind::Unreachable
        };
        Err(Rejection {
            error: response.to_error(kind),
            was_not_routed: never_arrived && !self.has_stopped_running().await,
        })
    }

    async fn has_stopped_running(&self) -> bool {
        let detail = self.api.get_sandbox(&self.sandbox_id).await;
        detail.is_ok_and(|detail| detail.is_none_or(|detail| detail.state != State::Running))
    }
}
