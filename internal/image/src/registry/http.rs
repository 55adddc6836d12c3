//! The HTTP that registries and token servers share: redirects that leak no login, and errors from responses.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use reqwest::header::{AUTHORIZATION, LOCATION, RETRY_AFTER};
use reqwest::{Client, Request, Response, StatusCode, Url};
use sandkit_core::{Error, ErrorKind, Result};
use serde_json::Value;

use crate::pull::RetryAfter;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// This limits silence and not the total time, so that a slow but healthy pull is never cut off.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: u64 = 64 << 10;
const MAX_QUOTED_CHARS: usize = 300;
pub(super) const REACH_FIX: &str = "check that that host is up and that no firewall or proxy blocks it, and try again";

pub(super) fn new_client() -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("sandkit/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        // reqwest would send a request's body, which may hold an identity token, to any host that a redirect names.
        .redirect(reqwest::redirect::Policy::none());
    builder.build().map_err(|cause| {
        let message = format!("cannot set up TLS: {}", describe(cause));
        Error::new(ErrorKind::Unavailable, message).with_fix("install the system's CA certificates")
    })
}

/// Like [`follow_redirects`], but refuses to send a login over plain HTTP beyond loopback.
pub(super) async fn send(client: &Client, request: Request, role: &str) -> Result<Response> {
    let url = request.url();
    let has_secret = request.headers().contains_key(AUTHORIZATION) || request.body().is_some();
    if has_secret && url.scheme() != "https" && !is_loopback(url.host_str().unwrap_or_default()) {
        let message = format!(
            "{role} {} speaks plain HTTP, over which sandkit sends no login",
            url.authority()
        );
        return Err(Error::new(ErrorKind::Unsupported, message).with_fix("serve it over HTTPS"));
    }
    follow_redirects(client, request, role).await
}

/// Sends `request` and follows redirects. Its `Authorization` header and its body go only to its own origin.
///
/// `role` says what the server is, such as `the registry`.
pub(super) async fn follow_redirects(client: &Client, mut request: Request, role: &str) -> Result<Response> {
    let first_url = request.url().clone();
    let server = format!("{role} {}", first_url.authority());
    for _ in 0..=MAX_REDIRECTS {
        let url = request.url().clone();
        let copy = request.try_clone();
        let response = client.execute(request).await.map_err(|cause| {
            let server = describe_server(role, &first_url, &url);
            no_answer_error(&server, cause)
        })?;
        let (Some(target), Some(copy)) = (redirect_target(&response), copy) else {
            return Ok(response);
        };
        request = copy;
        if target.origin() != first_url.origin() {
            if request.body().is_some() {
                let message = format!("{server} redirects the login to {}", target.authority());
                let fix = "have the registry name the token server's own address, or log in with a password";
                return Err(Error::new(ErrorKind::Unsupported, message).with_fix(fix));
            }
            request.headers_mut().remove(AUTHORIZATION);
        }
        *request.url_mut() = target;
    }
    let message = format!("{server} redirects more than {MAX_REDIRECTS} times");
    Err(Error::new(ErrorKind::Unreachable, message))
}

fn redirect_target(response: &Response) -> Option<Url> {
    if !response.status().is_redirection() {
        return None;
    }
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    response.url().join(location).ok()
}

/// Names the server at `url`, to which a request for `first_url` has led. A URL is never quoted, as it may be signed.
pub(super) fn describe_server(role: &str, first_url: &Url, url: &Url) -> String {
    if url.origin() == first_url.origin() {
        format!("{role} {}", url.authority())
    } else {
        format!("{}, to which {role} redirects,", url.authority())
    }
}

pub(super) fn no_answer_error(server: &str, cause: reqwest::Error) -> Error {
    let message = format!("{server} does not answer: {}", describe(cause));
    Error::new(ErrorKind::Unreachable, message).with_fix(REACH_FIX)
}

/// The error with its causes, and without its URL.
pub(super) fn describe(error: reqwest::Error) -> String {
    let error: &dyn std::error::Error = &error.without_url();
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut messages: Vec<_> = causes.map(ToString::to_string).collect();
    messages.dedup();
    messages.join(": ")
}

/// Reads the body, and stops once it is longer than `max_bytes`.
pub(super) async fn read_body(mut response: Response, max_bytes: u64) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() as u64 <= max_bytes
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// A response whose status is not a success.
pub(super) struct FailedResponse {
    pub(super) status: StatusCode,
    retry_after: Option<Duration>,
    /// Registries and token servers explain a refusal in JSON, and firewalls and proxies seldom do.
    pub(super) json: Option<Value>,
}

impl FailedResponse {
    pub(super) async fn read(response: Response) -> Self {
        let status = response.status();
        let retry_after = retry_after(&response);
        let body = read_body(response, MAX_ERROR_BYTES).await.unwrap_or_default();
        Self {
            status,
            retry_after,
            json: serde_json::from_slice(&body).ok(),
        }
    }

    /// What the response means, from a registry or from a token server.
    pub(super) fn kind(&self) -> ErrorKind {
        match (self.status.as_u16(), self.text_at("/errors/0/code")) {
            (429, _) | (_, Some("TOOMANYREQUESTS")) => ErrorKind::RateLimited,
            (408 | 500.., _) => ErrorKind::Unreachable,
            (401, _) | (_, Some("UNAUTHORIZED" | "DENIED")) => ErrorKind::Unauthorized,
            (403, _) if self.json.is_some() => ErrorKind::Unauthorized,
            (_, Some(_)) => ErrorKind::ImageNotFound,
            _ => ErrorKind::Unreachable,
        }
    }

    pub(super) fn into_error(self, kind: ErrorKind, server: &str) -> Error {
        let mut message = format!("{server} answered {}", self.status);
        // The forms of the OCI specification, of Docker's token server, and of OAuth.
        let places = ["/errors/0/message", "/details", "/error"];
        if let Some(reason) = places.into_iter().find_map(|place| self.text_at(place)) {
            message += ": ";
            message.extend(reason.chars().take(MAX_QUOTED_CHARS));
        }
        if let Some(wait) = self.retry_after {
            message += &format!(", and asks for a wait of {} s", wait.as_secs());
        }
        let mut error = Error::new(kind, message);
        if kind == ErrorKind::Unreachable {
            error = error.with_fix(REACH_FIX);
        }
        match self.retry_after {
            Some(wait) => error.with_source(RetryAfter(wait)),
            None => error,
        }
    }

    fn text_at(&self, pointer: &str) -> Option<&str> {
        self.json.as_ref()?.pointer(pointer)?.as_str()
    }
}

/// The header holds either seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = httpdate::parse_http_date(text).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// `host` is as in a URL, without the port.
pub(super) fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_loopback() {
        assert!(["localhost", "127.0.0.1", "[::1]"].into_iter().all(is_loopback));
        assert!(!["localhost.example.com", "10.0.0.1"].into_iter().any(is_loopback));
    }

    #[tokio::test]
    async fn no_login_is_sent_over_plain_http_beyond_loopback() {
        // Even if the check were missing, the request would stay on this machine.
        let builder = Client::builder().no_proxy();
        let client = builder.resolve("a.test", ([127, 0, 0, 1], 1).into()).build().unwrap();
        let url = "http://a.test:1/token";
        for request in [client.get(url).bearer_auth("secret"), client.post(url).body("secret")] {
            let error = send(&client, request.build().unwrap(), "the server").await.unwrap_err();
            assert!(error.message().contains("sends no login"), "{error}");
        }
    }
}
