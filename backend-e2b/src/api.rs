//! Requests to E2B's control plane.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sandkit_core::internal::{none_if_not_found, pages};
use sandkit_core::{Error, ErrorKind, Result, SandboxId, Streamed};
use sandkit_e2b_protocol::control::{
    ActionRequest, NewSandbox, SandboxAccess, SandboxDetail, Snapshot, encode_filter, escape,
};
use sandkit_e2b_protocol::header;
use sandkit_remote::http::{HttpClient, RetryPolicy, ServerClock, read_body, retry_after, sensitive_header};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::phrases;
use crate::settings::Config;

pub(crate) struct Api {
    pub(crate) config: Config,
    pub(crate) http: HttpClient,
    key: HeaderValue,
}

/// A failed attempt to create a sandbox.
pub(crate) struct CreateFailure {
    pub(crate) error: Error,
    /// Present if E2B said that it is busy (status 503): how long it asked the client to wait, or zero.
    pub(crate) busy_delay: Option<Duration>,
}

impl From<Error> for CreateFailure {
    fn from(error: Error) -> Self {
        Self {
            error,
            busy_delay: None,
        }
    }
}

impl Api {
    pub(crate) fn new(config: Config) -> Result<Arc<Self>> {
        let key = sensitive_header(&config.key).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "E2B_API_KEY holds a character that no key has")
                .with_fix("copy the key again")
        })?;
        let connect_timeout = config.timeout / 2;
        let http = HttpClient::new(config.api_url.clone(), &config.key, connect_timeout)?;
        Ok(Arc::new(Self { config, http, key }))
    }

    /// One attempt to create a sandbox. The request is retried only if it is known to have had no effect.
    pub(crate) async fn create_sandbox(&self, body: &NewSandbox, nonce: &str) -> Result<SandboxAccess, CreateFailure> {
        let retry = RetryPolicy::NonIdempotent;
        let request = self
            .request(Method::POST, "/v2/sandboxes")
            .header(header::IDEMPOTENCY_KEY, nonce)
            .json(body);
        let response = self.http.send(request, self.config.long_timeout(), retry).await?;
        if response.status().is_success() {
            return Ok(self.read_json(response).await?);
        }
        let busy_delay = match response.status() {
            StatusCode::SERVICE_UNAVAILABLE => Some(retry_after(&response).unwrap_or_default()),
            _ => None,
        };
        let error = self.read_error(response, retry).await;
        Err(CreateFailure { error, busy_delay })
    }

    /// A sandbox's state, with its times by the local clock.
    pub(crate) async fn get_sandbox(&self, id: &SandboxId) -> Result<SandboxDetail> {
        let request = self.request(Method::GET, &format!("/sandboxes/{}", id.local()));
        let response = self.send(request, self.config.timeout, RetryPolicy::Idempotent).await?;
        let clock = ServerClock::of(&response);
        Ok(with_local_times(self.read_json(response).await?, clock))
    }

    /// The team's sandboxes whose metadata has all of `labels`, with their times by the local clock.
    pub(crate) fn list_sandboxes<'a>(
        self: &Arc<Self>,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Streamed<SandboxDetail> {
        let filter = Some(encode_filter(labels)).filter(|filter| !filter.is_empty());
        self.list("/v2/sandboxes", ("metadata", filter), with_local_times)
    }

    /// Sends an idempotent request that changes a sandbox, and whose response holds nothing of use.
    pub(crate) async fn update(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<()> {
        let request = self.request(method, path).json(body);
        let response = self.send(request, timeout, RetryPolicy::Idempotent).await?;
        read_body(response, timeout).await?;
        Ok(())
    }

    /// Ends and deletes a sandbox. Succeeds if the sandbox does not exist.
    pub(crate) async fn delete_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.delete(&format!("/sandboxes/{}", id.local())).await?;
        tracing::debug!(sandbox = %id, "deleted the sandbox");
        Ok(())
    }

    pub(crate) async fn create_snapshot(&self, id: &SandboxId, body: &ActionRequest) -> Result<()> {
        let request = self
            .request(Method::POST, &format!("/sandboxes/{}/snapshots", id.local()))
            .json(body);
        let response = self
            .send(request, self.config.long_timeout(), RetryPolicy::IfUnavailable)
            .await?;
        self.read_json::<Snapshot>(response).await?;
        Ok(())
    }

    pub(crate) fn list_snapshots(self: &Arc<Self>, name: Option<String>) -> Streamed<Snapshot> {
        self.list("/snapshots", ("name", name), |snapshot, _| snapshot)
    }

    /// Returns whether the snapshot existed. Fails as `Unsupported` while a sandbox uses the snapshot.
    pub(crate) async fn delete_snapshot(&self, snapshot_id: &str) -> Result<bool> {
        match self.delete(&format!("/templates/{}", escape(snapshot_id))).await {
            Err(error)
                if error.kind() == ErrorKind::InvalidInput && phrases::error_has(&error, phrases::SNAPSHOT_IN_USE) =>
            {
                let message = "E2B deletes no snapshot while a sandbox that started from it lasts";
                Err(Error::new(ErrorKind::Unsupported, message).with_fix("tear those down first"))
            }
            deleted => deleted,
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, path).header(header::API_KEY, &self.key)
    }

    /// Sends a request, for which any status other than a success is an error.
    async fn send(&self, request: RequestBuilder, timeout: Duration, retry: RetryPolicy) -> Result<Response> {
        let response = self.http.send(request, timeout, retry).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(self.read_error(response, retry).await)
    }

    async fn read_error(&self, response: Response, retry: RetryPolicy) -> Error {
        let error = self
            .http
            .read_error(response, self.config.timeout)
            .await
            .into_error(retry);
        match error.kind() {
            ErrorKind::Unauthorized => error.with_fix("check E2B_API_KEY"),
            _ => error,
        }
    }

    async fn read_json<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        self.http.read_json(response, self.config.timeout).await
    }

    /// Returns whether there was anything at `path`.
    async fn delete(&self, path: &str) -> Result<bool> {
        let request = self.request(Method::DELETE, path);
        let sent = self
            .send(request, self.config.long_timeout(), RetryPolicy::Idempotent)
            .await;
        Ok(none_if_not_found(sent)?.is_some())
    }

    /// Reads every page of a list. `filter` is a query parameter, and `adjust` corrects an item for the server's clock.
    fn list<T: DeserializeOwned + Send + 'static>(
        self: &Arc<Self>,
        path: &'static str,
        filter: (&'static str, Option<String>),
        adjust: fn(T, ServerClock) -> T,
    ) -> Streamed<T> {
        let api = Arc::clone(self);
        pages(move |page_token| {
            let request = api
                .request(Method::GET, path)
                .query(&[filter.clone(), ("nextToken", page_token)]);
            let api = Arc::clone(&api);
            async move {
                let response = api.send(request, api.config.timeout, RetryPolicy::Idempotent).await?;
                let next_token = response.headers().get(header::NEXT_TOKEN);
                let next_token = next_token.and_then(|token| token.to_str().ok()).map(String::from);
                let clock = ServerClock::of(&response);
                let items: Vec<T> = api.read_json(response).await?;
                let items = items.into_iter().map(|item| adjust(item, clock)).collect();
                Ok((items, next_token))
            }
        })
    }
}

fn with_local_times(mut detail: SandboxDetail, clock: ServerClock) -> SandboxDetail {
    detail.started_at = clock.to_local(detail.started_at.into()).into();
    detail.end_at = clock.to_local(detail.end_at.into()).into();
    detail.expires_at = detail.expires_at.map(|time| clock.to_local(time.into()).into());
    detail
}
