//! Builds and sends requests to Daytona's control plane, and maps Daytona's error codes.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sandkit_core::internal::{none_if_not_found, pages};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::http::{ErrorResponse, HttpClient, RetryPolicy};
use sandkit_remote::settings::long_timeout;
use sandkit_support::Backoff;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// How many times a request is retried while a sandbox changes state. The delays add up to about half a minute.
const MAX_TRANSITION_RETRIES: u32 = 12;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) http: HttpClient,
    /// The timeout of an ordinary request.
    pub(crate) timeout: Duration,
    key: String,
}

impl Api {
    pub(crate) fn new(url: String, key: String, timeout: Duration) -> Result<Self> {
        let connect_timeout = timeout / 2;
        Ok(Self {
            http: HttpClient::new(url, &key, connect_timeout)?,
            timeout,
            key,
        })
    }

    pub(crate) fn long_timeout(&self) -> Duration {
        long_timeout(self.timeout)
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, path).bearer_auth(&self.key)
    }

    /// Sends a request, and retries it while Daytona refuses because the sandbox is changing state.
    pub(crate) async fn send(&self, request: RequestBuilder, retry: RetryPolicy) -> Result<Response> {
        for attempts in 1..=MAX_TRANSITION_RETRIES {
            let Some(copy) = request.try_clone() else { break };
            match self.http.send_checked(copy, self.timeout, retry, vendor_error).await {
                Err(error) if error.kind() == ErrorKind::NotReady => {
                    let delay = Backoff::REMOTE_CALL.delay_after(attempts);
                    tracing::debug!(
                        cause = "a change of state is in progress",
                        attempts,
                        ?delay,
                        "retrying a request"
                    );
                    tokio::time::sleep(delay).await;
                }
                sent => return sent,
            }
        }
        self.http.send_checked(request, self.timeout, retry, vendor_error).await
    }

    /// Sends an idempotent request, and parses the JSON in the response.
    pub(crate) async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let response = self.send(request, RetryPolicy::Idempotent).await?;
        self.read_json(response).await
    }

    pub(crate) async fn read_json<T: DeserializeOwned>(&self, response: Response) -> Result<T> {
        self.http.read_json(response, self.timeout).await
    }

    /// Lists the sandboxes or snapshots at `path`, each once.
    ///
    /// Only the search is documented to cover every region, and only the plain list to have the newest items, so this
    /// reads both. A server without the search is accepted.
    pub(crate) fn list_all<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
        name: Option<String>,
        id_of: fn(&T) -> &str,
    ) -> Streamed<T> {
        let searched = self
            .list_pages(format!("{path}/search"), name.clone())
            .filter_map(|item| future::ready(none_if_not_found(item).transpose()));
        let mut seen_ids = HashSet::new();
        self.list_pages(path.into(), name)
            .chain(searched)
            .try_filter(move |item| future::ready(seen_ids.insert(id_of(item).to_owned())))
            .boxed()
    }

    fn list_pages<T: DeserializeOwned + Send + 'static>(&self, path: String, name: Option<String>) -> Streamed<T> {
        #[derive(Deserialize)]
        struct Page<T> {
            #[serde(rename = "sandboxes", alias = "snapshots")]
            items: Vec<T>,
            next_cursor: Option<String>,
        }
        let api = self.clone();
        pages(move |cursor| {
            let query = [("name", name.clone()), ("cursor", cursor)];
            let request = api.request(Method::GET, &path).query(&query);
            let api = api.clone();
            async move {
                let page: Page<T> = api.fetch(request).await?;
                Ok((page.items, page.next_cursor))
            }
        })
    }
}

/// The error for a code that has a meaning of its own on Daytona's control plane or toolbox.
pub(crate) fn vendor_error(response: &ErrorResponse) -> Option<Error> {
    let error = |kind| response.to_error(kind);
    Some(match response.code.as_str() {
        "IMAGE_NOT_FOUND" | "DEFAULT_IMAGE_NOT_CONFIGURED" => error(ErrorKind::ImageNotFound)
            .with_fix("import the image into Daytona, and name it in `image` or `images`"),
        code if code.ends_with("TRANSITION_IN_PROGRESS") => error(ErrorKind::NotReady).with_retry_safe(true),
        "LIMIT_EXCEEDED" => error(ErrorKind::QuotaExceeded).with_fix("end some sandboxes, or raise the limit"),
        "STDIN_CLOSED" | "STDIN_UNAVAILABLE" | "PROCESS_TERMINAL" => error(ErrorKind::StdinClosed),
        "PROCESS_START_FAILED" => error(ErrorKind::Unsupported).with_fix("sandkit needs `perl` and root in the image"),
        _ if response.status == StatusCode::UNAUTHORIZED => {
            error(ErrorKind::Unauthorized).with_fix("check DAYTONA_API_KEY")
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_decides_the_kind_before_the_status_does() {
        let kind = |status, code: &str| {
            let response = ErrorResponse {
                status,
                code: code.into(),
                ..ErrorResponse::default()
            };
            vendor_error(&response).map(|error| error.kind())
        };
        assert_eq!(
            kind(StatusCode::NOT_FOUND, "IMAGE_NOT_FOUND"),
            Some(ErrorKind::ImageNotFound)
        );
        assert_eq!(
            kind(StatusCode::CONFLICT, "SANDBOX_TRANSITION_IN_PROGRESS"),
            Some(ErrorKind::NotReady)
        );
        assert_eq!(
            kind(StatusCode::CONFLICT, "PROCESS_TERMINAL"),
            Some(ErrorKind::StdinClosed)
        );
        assert_eq!(
            kind(StatusCode::UNAUTHORIZED, "LIMIT_EXCEEDED"),
            Some(ErrorKind::QuotaExceeded)
        );
        assert_eq!(kind(StatusCode::UNAUTHORIZED, ""), Some(ErrorKind::Unauthorized));
        assert_eq!(kind(StatusCode::NOT_FOUND, "OTHER"), None);
    }
}
