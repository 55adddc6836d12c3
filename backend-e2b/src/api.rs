//! Builds and sends requests to E2B's control plane.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sandkit_core::internal::{none_if_not_found, pages};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_e2b_protocol::control::{SandboxDetail, Snapshot, encode_filter};
use sandkit_e2b_protocol::header;
use sandkit_remote::http::{
    ErrorResponse, HttpClient, RetryPolicy, ServerClock, path_segment, read_body, sensitive_header,
};
use sandkit_remote::settings::{Variables, long_timeout};
use serde::de::DeserializeOwned;

use crate::phrases;
use crate::server::Server;

pub(crate) struct Api {
    pub(crate) server: Server,
    pub(crate) http: HttpClient,
    /// The timeout of an ordinary request.
    pub(crate) timeout: Duration,
    /// Set once the server has turned out to lack the routes under `/v2`, as a self-hosted one may.
    pub(crate) is_older_server: AtomicBool,
    key: HeaderValue,
}

impl Api {
    pub(crate) fn new(server: Server, variables: &Variables, timeout: Duration) -> Result<Arc<Self>> {
        let fix = "set it to your team's key, or set the variables that `sandkit serve` prints";
        let key_text = variables.require("E2B_API_KEY", fix)?;
        let key = sensitive_header(&key_text).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "E2B_API_KEY holds a character that no key has")
                .with_fix("copy the key again")
        })?;
        let connect_timeout = timeout / 2;
        Ok(Arc::new(Self {
            http: HttpClient::new(server.api_url.clone(), &key_text, connect_timeout)?,
            server,
            timeout,
            is_older_server: AtomicBool::new(false),
            key,
        }))
    }

    /// The timeout of a request that starts, stops or saves a VM.
    pub(crate) fn long_timeout(&self) -> Duration {
        long_timeout(self.timeout)
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, path).header(header::API_KEY, &self.key)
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

    /// Sends an idempotent request whose response holds nothing of use.
    pub(crate) async fn send_action(&self, request: RequestBuilder, timeout: Duration) -> Result<()> {
        let response = self.send(request, timeout, RetryPolicy::Idempotent).await?;
        read_body(response, timeout).await?;
        Ok(())
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let request = self.request(Method::GET, path);
        let response = self.send(request, self.timeout, RetryPolicy::Idempotent).await?;
        self.http.read_json(response, self.timeout).await
    }

    /// Returns whether there was anything at `path`.
    pub(crate) async fn delete(&self, path: &str) -> Result<bool> {
        let request = self.request(Method::DELETE, path);
        let sent = self.send(request, self.long_timeout(), RetryPolicy::Idempotent).await;
        Ok(none_if_not_found(sent)?.is_some())
    }

    /// A sandbox's state, with its times by the local clock.
    pub(crate) async fn get_sandbox(&self, id: &str) -> Result<Option<SandboxDetail>> {
        let request = self.request(Method::GET, &format!("/sandboxes/{}", path_segment(id)?));
        let response = match self.send(request, self.timeout, RetryPolicy::Idempotent).await {
            // E2B refuses an id that does not have the form of its own.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => return Ok(None),
            response => response?,
        };
        let clock = ServerClock::of(&response);
        let detail = self.http.read_json(response, self.timeout).await?;
        Ok(Some(with_local_times(detail, clock)))
    }

    /// The team's sandboxes whose metadata has all of `labels`, with their times by the local clock.
    pub(crate) fn list_sandboxes<'a>(
        self: &Arc<Self>,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Streamed<SandboxDetail> {
        let filter = Some(encode_filter(labels)).filter(|filter| !filter.is_empty());
        self.list("/v2/sandboxes", ("metadata", filter), with_local_times)
    }

    pub(crate) fn list_snapshots(self: &Arc<Self>, name: Option<String>) -> Streamed<Snapshot> {
        self.list("/snapshots", ("name", name), |snapshot, _| snapshot)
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
                let response = api.send(request, api.timeout, RetryPolicy::Idempotent).await?;
                let next_token = response.headers().get(header::NEXT_TOKEN);
                let next_token = next_token.and_then(|token| token.to_str().ok()).map(String::from);
                let clock = ServerClock::of(&response);
                let items: Vec<T> = api.http.read_json(response, api.timeout).await?;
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

/// The error for a response that has a meaning of its own on E2B.
pub(crate) fn vendor_error(response: &ErrorResponse) -> Option<Error> {
    if response.status == StatusCode::METHOD_NOT_ALLOWED || phrases::response_has(response, phrases::NO_SUCH_ROUTE) {
        return Some(response.to_error(ErrorKind::Unsupported).with_fix("upgrade the server"));
    }
    let is_refused = matches!(response.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    is_refused.then(|| response.to_error(ErrorKind::Unauthorized).with_fix("check E2B_API_KEY"))
}

/// Whether `error` says that the server is too old to have the request's route.
pub(crate) fn is_missing_route(error: &Error) -> bool {
    // Status 501 is the gateway's refusal of an option.
    let response = ErrorResponse::source_of(error);
    error.kind() == ErrorKind::Unsupported && response.is_some_and(|response| response.status.is_client_error())
}
