//! An HTTP client whose requests have timeouts, and are retried only where that is safe.

mod body;
mod clock;
mod errors;
mod poll;
mod retry;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use body::{body_chunks, body_lines, read_body};
use bytes::Bytes;
pub use clock::ServerClock;
pub use errors::{ErrorResponse, as_outcome_unknown, as_unreachable, summary_for_log};
use errors::{describe_failure, request_error};
use futures_util::{TryStreamExt, stream};
pub use poll::poll_until;
use reqwest::header::HeaderValue;
use reqwest::{Client, Method, Request, RequestBuilder, Response, StatusCode, Url};
pub use retry::{RetryPolicy, retry_after};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_support::lock;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

const MAX_ATTEMPTS: u32 = 4;
/// How much of a service's text an error quotes.
const MAX_QUOTED_CHARS: usize = 500;

/// Sends requests to the paths under one base URL. Clones share a connection pool.
#[derive(Clone)]
pub struct HttpClient {
    client: Client,
    base_url: String,
    /// The API keys, kept only in order to remove them from the text that errors quote.
    secrets: Arc<Mutex<Vec<String>>>,
    retries_rate_limits: bool,
}

impl HttpClient {
    /// A client for the service at `base_url`, which has no trailing slash. No error will show `api_key`.
    pub fn new(base_url: String, api_key: &str, connect_timeout: Duration) -> Result<Self> {
        let client = Client::builder()
            .user_agent(concat!("sandkit/", env!("CARGO_PKG_VERSION")))
            // A redirect would carry the key to another host.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(connect_timeout)
            .build()
            .map_err(|cause| {
                let message = format!("cannot set up HTTPS: {}", describe_failure(&cause));
                Error::new(ErrorKind::Unavailable, message).with_fix("install the system's CA certificates")
            })?;
        Ok(Self {
            client,
            base_url,
            secrets: Arc::new(Mutex::new(vec![api_key.to_owned()])),
            retries_rate_limits: true,
        })
    }

    /// A client for another base URL of the same service, with the same connection pool.
    pub fn with_base_url(&self, base_url: String) -> Self {
        Self {
            base_url,
            ..self.clone()
        }
    }

    /// A client that returns status 429 at once. The request that creates a VM needs one, since each of its attempts
    /// must say anew when the sandbox's lifetime starts.
    pub fn without_rate_limit_retries(&self) -> Self {
        Self {
            retries_rate_limits: false,
            ..self.clone()
        }
    }

    /// Keeps one more key out of errors, such as one that has replaced the first.
    pub fn hide(&self, api_key: &str) {
        let mut secrets = lock(&self.secrets);
        if !secrets.iter().any(|secret| secret == api_key) {
            secrets.push(api_key.to_owned());
        }
    }

    /// The URL to which [`request`](Self::request) appends a path.
    pub fn base_url(&self) -> &str {
        &self.base_url
    }

    /// Starts to build a request. The log shows `path`, but never the base URL or the query.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.base_url))
    }

    /// Sends a request, retries it as `retry` allows, and returns the last response whatever its status.
    ///
    /// Each attempt has `timeout` to receive the response's headers. A `Retry-After` longer than that ends the retries.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed request. If no response came: `Unreachable` when the request can safely be sent
    /// again, and otherwise `OutcomeUnknown`.
    pub async fn send(&self, request: RequestBuilder, timeout: Duration, retry: RetryPolicy) -> Result<Response> {
        let mut request = request.build().map_err(|cause| request_error(&cause, retry))?;
        let mut attempts = 1;
        loop {
            // A request with a streamed body has no copy, and so is never retried.
            let copy = if attempts < MAX_ATTEMPTS {
                request.try_clone()
            } else {
                None
            };
            let Some(outcome) = self.send_once(request, timeout).await else {
                let message = format!("the service did not answer in {timeout:?}");
                return Err(Error::new(retry.kind_without_response(), message));
            };
            let is_rate_limit = |response: &Response| response.status() == StatusCode::TOO_MANY_REQUESTS;
            if !self.retries_rate_limits && outcome.as_ref().is_ok_and(is_rate_limit) {
                return outcome.map_err(|cause| request_error(&cause, retry));
            }
            let delay = retry.delay_after(&outcome, attempts).filter(|delay| *delay <= timeout);
            let (Some(copy), Some(delay)) = (copy, delay) else {
                return outcome.map_err(|cause| request_error(&cause, retry));
            };
            tracing::debug!(
                method = %copy.method(),
                path = ?self.path_for_log(copy.url()),
                cause = outcome_for_log(&outcome),
                attempts,
                ?delay,
                "retrying a request"
            );
            tokio::time::sleep(delay).await;
            request = copy;
            attempts += 1;
        }
    }

    /// Makes one attempt, and logs it. Returns `None` after a timeout.
    async fn send_once(&self, request: Request, timeout: Duration) -> Option<reqwest::Result<Response>> {
        let method = request.method().clone();
        let url = request.url().clone();
        let started = Instant::now();
        let outcome = tokio::time::timeout(timeout, self.client.execute(request)).await.ok();
        tracing::debug!(
            %method,
            path = ?self.path_for_log(&url),
            status = outcome.as_ref().map_or_else(|| "timed out".into(), outcome_for_log),
            elapsed = ?started.elapsed(),
            "sent a request"
        );
        outcome
    }

    /// The part of `url`'s path below the base URL. The base URL's own host and path may hold a token.
    fn path_for_log<'a>(&self, url: &'a Url) -> &'a str {
        let Ok(base_url) = Url::parse(&self.base_url) else {
            return "";
        };
        let base_path = base_url.path().trim_end_matches('/');
        url.path().strip_prefix(base_path).unwrap_or_default()
    }

    /// Like [`send`](Self::send), but any status other than a success is an error.
    ///
    /// `vendor_error` recognises the vendor's own error codes. The rest go to [`ErrorResponse::into_error`].
    pub async fn send_checked(
        &self,
        request: RequestBuilder,
        timeout: Duration,
        retry: RetryPolicy,
        vendor_error: fn(&ErrorResponse) -> Option<Error>,
    ) -> Result<Response> {
        let response = self.send(request, timeout, retry).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let error_response = self.read_error(response, timeout).await;
        Err(vendor_error(&error_response).unwrap_or_else(|| error_response.into_error(retry)))
    }

    /// Sends `content` as the body of an idempotent request.
    ///
    /// The service has `timeout` to take each chunk, and then to answer. Waiting for `content` does not count.
    pub async fn upload(
        &self,
        request: RequestBuilder,
        content: Streamed<Bytes>,
        timeout: Duration,
    ) -> Result<Response> {
        let (sender, mut receiver) = mpsc::channel::<Option<Bytes>>(1);
        let body = stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|message| match message {
                Some(Some(chunk)) => Some(Ok(chunk)),
                Some(None) => None,
                // The sender was dropped early. If the body just ended, the service would take it for a complete one.
                None => Some(Err(std::io::Error::other("it was cancelled"))),
            })
        });
        let request = request.body(reqwest::Body::wrap_stream(body));
        tokio::select! {
            response = self.send(request, Duration::MAX, RetryPolicy::Idempotent) => response,
            stalled = forward_until_stalled(content, &sender, timeout) => {
                stalled?;
                Err(Error::new(ErrorKind::Unreachable, format!("the upload stalled for {timeout:?}")))
            }
        }
    }

    /// Reads a response whose status is not a success.
    pub async fn read_error(&self, response: Response, timeout: Duration) -> ErrorResponse {
        let status = response.status();
        let retry_after = retry_after(&response);
        let forbids_retry = retry::forbids_retry(&response);
        let body = read_body(response, timeout).await.unwrap_or_default();
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let field = |name: &str| json[name].as_str().or(json["error"][name].as_str());
        ErrorResponse {
            status,
            retry_after,
            forbids_retry,
            message: self.sanitize(field("message").unwrap_or(&String::from_utf8_lossy(&body))),
            code: field("code").unwrap_or_default().into(),
        }
    }

    /// Reads and parses a JSON body.
    pub async fn read_json<T: DeserializeOwned>(&self, response: Response, timeout: Duration) -> Result<T> {
        let body = read_body(response, timeout).await?;
        serde_json::from_slice(&body).map_err(|cause| self.malformed(cause))
    }

    /// The error for a response that breaks the service's protocol.
    pub fn malformed(&self, cause: impl std::fmt::Display) -> Error {
        let cause = self.sanitize(&cause.to_string());
        Error::new(
            ErrorKind::Protocol,
            format!("the service's reply is malformed: {cause}"),
        )
    }

    /// Makes a service's text fit for an error message: short, on one line, and without the API key.
    pub fn sanitize(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for secret in lock(&self.secrets).iter() {
            text = text.replace(secret, "[the key]");
        }
        text.trim()
            .replace(char::is_control, " ")
            .chars()
            .take(MAX_QUOTED_CHARS)
            .collect()
    }
}

/// Hides the API key and the base URL.
impl std::fmt::Debug for HttpClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HttpClient").finish_non_exhaustive()
    }
}

/// Passes each chunk of `content` to an upload's body, and then `None` for the end.
///
/// Returns only when `content` fails, or when the service has made no progress for `timeout`.
async fn forward_until_stalled(
    mut content: Streamed<Bytes>,
    body: &mpsc::Sender<Option<Bytes>>,
    timeout: Duration,
) -> Result<()> {
    loop {
        let chunk = content.try_next().await?;
        let is_end = chunk.is_none();
        let Ok(sent) = tokio::time::timeout(timeout, body.send(chunk)).await else {
            return Ok(());
        };
        if is_end || sent.is_err() {
            // The request takes no more chunks, so only its response is still to come.
            tokio::time::sleep(timeout).await;
            return Ok(());
        }
    }
}

/// The status, or the kind of failure. The text of a failure is left out, because it may name the host.
fn outcome_for_log(outcome: &reqwest::Result<Response>) -> String {
    match outcome {
        Ok(response) => response.status().to_string(),
        Err(cause) if cause.is_connect() => "cannot connect".into(),
        Err(_) => "no response".into(),
    }
}

/// A header value that `Debug` hides. `None` if `value` has a character that no header can hold.
pub fn sensitive_header(value: &str) -> Option<HeaderValue> {
    let mut header = HeaderValue::from_str(value).ok()?;
    header.set_sensitive(true);
    Some(header)
}

/// Checks that an id from a service is safe to use as one segment of a URL's path.
pub fn path_segment(id: &str) -> Result<&str> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if id.is_empty() || !id.bytes().all(is_allowed) {
        return Err(Error::new(ErrorKind::Protocol, "the service gave a malformed id"));
    }
    Ok(id)
}
