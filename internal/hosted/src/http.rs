//! Requests with deadlines, repeated only where that is safe.

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::{DATE, HeaderValue, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
pub use sandkit_core::internal::unless_missing;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_support::Backoff;
use serde::de::DeserializeOwned;

const TRIES: u32 = 4;
const MAX_REPLY: usize = 32 << 20;
const MAX_MESSAGE: usize = 500;

/// When a request may be sent again. It always may if it could not connect, or got a 429.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Repeat {
    /// Only then.
    Never,
    /// After a 503 too.
    IfRefused,
    /// After any failure of the network or of a proxy, since doing it twice does no harm.
    Always,
}

/// A service's pool of connections. Clones share it.
#[derive(Clone)]
pub struct Http {
    /// Builds requests for [`send`](Self::send).
    pub client: Client,
    key: String,
}

impl Http {
    /// No error will show `key`.
    pub fn new(key: &str, connect_within: Duration) -> Result<Self> {
        let builder = Client::builder().user_agent(concat!("sandkit/", env!("CARGO_PKG_VERSION")));
        // A redirect would carry the key to another host.
        let client = builder
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(connect_within)
            .build();
        let client = client.map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot set up HTTPS: {}", explain(&cause)),
            )
            .with_fix("install the system's CA certificates")
        })?;
        Ok(Self {
            client,
            key: key.to_owned(),
        })
    }

    /// Returns the last reply, whatever its status. Each try has `deadline` to get its reply's head,
    /// and a `Retry-After` that is longer is not waited for.
    pub async fn send(&self, request: RequestBuilder, deadline: Duration, repeat: Repeat) -> Result<Response> {
        let mut next = Some(request);
        for tried in 1..=TRIES {
            let Some(request) = next.take() else { break };
            next = request.try_clone().filter(|_| tried < TRIES);
            let backoff = Backoff::REMOTE_CALL.delay_after(tried);
            let Ok(sent) = tokio::time::timeout(deadline, request.send()).await else {
                return Err(lost(format!("the service did not answer in {deadline:?}"), repeat));
            };
            let pause = match &sent {
                Ok(reply) if may_repeat(reply, repeat) => Some(retry_after(reply).unwrap_or(backoff)),
                Err(cause) if cause.is_connect() || repeat == Repeat::Always => Some(backoff),
                _ => None,
            };
            match (pause.filter(|pause| next.is_some() && *pause <= deadline), sent) {
                (Some(pause), _) => tokio::time::sleep(pause).await,
                (None, Ok(reply)) => return Ok(reply),
                (None, Err(cause)) if cause.is_builder() => {
                    return Err(Error::new(ErrorKind::InvalidInput, explain(&cause)));
                }
                (None, Err(cause)) if cause.is_connect() => return Err(lost(explain(&cause), Repeat::Always)),
                (None, Err(cause)) => return Err(lost(explain(&cause), repeat)),
            }
        }
        Err(lost("the service did not answer".into(), repeat))
    }

    /// Sends `content` as the body. `deadline` holds for each step, and not while `content` itself is slow.
    pub async fn upload(
        &self,
        request: RequestBuilder,
        mut content: Streamed<Bytes>,
        deadline: Duration,
    ) -> Result<Response> {
        let (chunks, mut queue) = tokio::sync::mpsc::channel::<Option<Bytes>>(1);
        // A body that merely ended would pass for a whole one.
        let body = stream::poll_fn(move |cx| {
            queue.poll_recv(cx).map(|next| {
                next.map_or(Some(Err(std::io::Error::other("it was cancelled"))), |chunk| {
                    chunk.map(Ok)
                })
            })
        });
        let feed = async {
            loop {
                let chunk = content.try_next().await?;
                let is_last = chunk.is_none();
                let Ok(taken) = tokio::time::timeout(deadline, chunks.send(chunk)).await else {
                    break;
                };
                if is_last || taken.is_err() {
                    tokio::time::sleep(deadline).await;
                    break;
                }
            }
            Err(lost(format!("the upload stalled for {deadline:?}"), Repeat::Always))
        };
        tokio::select! {
            sent = self.send(request.body(reqwest::Body::wrap_stream(body)), Duration::MAX, Repeat::Always) => sent,
            failed = feed => failed,
        }
    }

    /// Reads a reply that is not a success.
    pub async fn refusal(&self, reply: Response, deadline: Duration) -> Refusal {
        let (status, retry_after) = (reply.status(), retry_after(&reply));
        let body = whole(reply, deadline).await.unwrap_or_default();
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let field = |name: &str| json[name].as_str().or(json["error"][name].as_str());
        let message = self.printable(field("message").unwrap_or(&String::from_utf8_lossy(&body)));
        Refusal {
            status,
            retry_after,
            message,
            code: field("code").unwrap_or_default().into(),
        }
    }

    /// Sends a request for which anything but a success is an error. `special` may type a refusal by its code.
    pub async fn call(
        &self,
        request: RequestBuilder,
        deadline: Duration,
        repeat: Repeat,
        special: fn(&Refusal) -> Option<Error>,
    ) -> Result<Response> {
        let reply = self.send(request, deadline, repeat).await?;
        if reply.status().is_success() {
            return Ok(reply);
        }
        let refusal = self.refusal(reply, deadline).await;
        Err(special(&refusal).unwrap_or_else(|| refusal.into_error(repeat)))
    }

    /// Reads a reply of JSON.
    pub async fn json<T: DeserializeOwned>(&self, reply: Response, deadline: Duration) -> Result<T> {
        serde_json::from_slice(&whole(reply, deadline).await?).map_err(|cause| self.malformed(cause))
    }

    /// The error for a reply that makes no sense.
    pub fn malformed(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(
            ErrorKind::Protocol,
            format!(
                "the service's reply is malformed: {}",
                self.printable(&cause.to_string())
            ),
        )
    }

    /// The service's words, made short and without the key.
    pub fn printable(&self, said: &str) -> String {
        said.replace(&self.key, "[the key]")
            .trim()
            .replace(char::is_control, " ")
            .chars()
            .take(MAX_MESSAGE)
            .collect()
    }
}

impl std::fmt::Debug for Http {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}

/// A reply that is not a success.
#[derive(Debug)]
pub struct Refusal {
    /// Its status.
    pub status: StatusCode,
    /// How long it asks the client to wait.
    pub retry_after: Option<Duration>,
    /// What it says, fit to print.
    pub message: String,
    /// The service's name for it, if any.
    pub code: String,
}

impl Refusal {
    /// The status and the service's own words, as an error's message.
    pub fn describe(&self) -> String {
        format!("the service answered {}: {}", self.status, self.message)
    }

    /// What its status means on any service.
    pub fn into_error(self, repeat: Repeat) -> Error {
        let message = self.describe();
        match self.status.as_u16() {
            400 | 422 => Error::new(ErrorKind::InvalidInput, message),
            401 | 403 => Error::new(ErrorKind::Unauthorized, message),
            404 => Error::new(ErrorKind::NotFound, message),
            409 => Error::new(ErrorKind::AlreadyExists, message),
            413 => Error::new(ErrorKind::LimitExceeded, message),
            429 => Error::new(ErrorKind::RateLimited, message)
                .with_retry_safe(true)
                .with_fix(match self.retry_after {
                    Some(pause) => format!("try again in {pause:?}"),
                    None => "try again later, or end some sandboxes".into(),
                }),
            501 => Error::new(ErrorKind::Unsupported, message),
            503 => Error::new(ErrorKind::Unreachable, message).with_retry_safe(repeat != Repeat::Never),
            502 | 504 => lost(message, repeat),
            507 => Error::new(ErrorKind::StorageFull, message),
            _ => Error::new(ErrorKind::Other, message),
        }
    }
}

/// A reply's body. It fails after a `silence`.
pub fn chunks(reply: Response, silence: Duration) -> Streamed<Bytes> {
    let chunks = stream::try_unfold(reply, move |mut reply| async move {
        match tokio::time::timeout(silence, reply.chunk()).await {
            Ok(Ok(chunk)) => Ok(chunk.map(|chunk| (chunk, reply))),
            Ok(Err(cause)) => Err(lost(format!("the reply was cut: {}", explain(&cause)), Repeat::Always)),
            Err(_) => Err(lost(format!("the reply stalled for {silence:?}"), Repeat::Always)),
        }
    });
    chunks.fuse().boxed()
}

/// A reply's lines, without their ends. A last one that has none was cut short, and is left out.
pub fn lines(reply: Response, silence: Duration) -> Streamed<Bytes> {
    let lines = stream::try_unfold(
        (chunks(reply, silence), BytesMut::new()),
        async |(mut chunks, mut unread)| {
            let mut searched = 0;
            loop {
                if let Some(end) = memchr::memchr(b'\n', &unread[searched..]) {
                    let line = unread.split_to(searched + end + 1).freeze();
                    return Ok(Some((line.slice_ref(line.trim_ascii_end()), (chunks, unread))));
                }
                searched = unread.len();
                match chunks.try_next().await? {
                    Some(_) if searched > MAX_REPLY => return Err(too_long()),
                    Some(chunk) => unread.extend_from_slice(&chunk),
                    None => return Ok(None),
                }
            }
        },
    );
    lines.fuse().boxed()
}

fn too_long() -> Error {
    Error::new(ErrorKind::Protocol, "the service's reply is over 32MiB")
}

/// A whole body, which also frees its connection for the next request.
pub async fn whole(reply: Response, deadline: Duration) -> Result<Bytes> {
    let collected = chunks(reply, deadline).try_fold(BytesMut::new(), async |mut body, chunk| {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_REPLY {
            Err(too_long())
        } else {
            Ok(body)
        }
    });
    let overdue = |_| lost(format!("the reply took over {deadline:?}"), Repeat::Always);
    Ok(tokio::time::timeout(deadline, collected)
        .await
        .map_err(overdue)??
        .freeze())
}

/// A header that no log shows.
pub fn secret(value: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(value).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// Turns the times in `reply` into this machine's, if the two clocks are seconds apart.
pub fn local_clock(reply: &Response) -> impl Fn(SystemTime) -> SystemTime + use<> {
    // The header has whole seconds, and is a little old.
    const BLUR: Duration = Duration::from_secs(2);
    let (ours, header) = (
        SystemTime::now(),
        reply.headers().get(DATE).and_then(|date| date.to_str().ok()),
    );
    let theirs = header
        .and_then(|date| httpdate::parse_http_date(date).ok())
        .unwrap_or(ours);
    move |time| match theirs.duration_since(ours) {
        Ok(ahead) if ahead > BLUR / 2 => time.checked_sub(ahead).unwrap_or(time),
        Err(behind) if behind.duration() > BLUR => time.checked_add(behind.duration() - BLUR / 2).unwrap_or(time),
        _ => time,
    }
}

fn may_repeat(reply: &Response, repeat: Repeat) -> bool {
    let is_forbidden = reply
        .headers()
        .get("should-retry")
        .is_some_and(|value| value == "false");
    !is_forbidden
        && match reply.status().as_u16() {
            429 => true,
            503 => repeat != Repeat::Never,
            502 | 504 => repeat == Repeat::Always,
            _ => false,
        }
}

/// How long a reply asks the client to wait.
pub fn retry_after(reply: &Response) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until = || {
        Some(
            httpdate::parse_http_date(text)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        )
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

/// A request that may or may not have arrived.
fn lost(message: String, repeat: Repeat) -> Error {
    Error::new(
        if repeat == Repeat::Always {
            ErrorKind::Unreachable
        } else {
            ErrorKind::OutcomeUnknown
        },
        message,
    )
}

/// The host and the innermost cause. The whole URL may hold a path or a label.
fn explain(failure: &reqwest::Error) -> String {
    let cause = std::iter::successors(failure.source(), |cause| (*cause).source()).last();
    let cause = cause.map_or_else(|| "the request failed".into(), ToString::to_string);
    failure.url().map_or_else(
        || cause.clone(),
        |url| format!("{}: {cause}", url.origin().ascii_serialization()),
    )
}

/// An id from a service, as one part of a URL's path.
pub fn segment(id: &str) -> Result<&str> {
    let is_plain = !id.is_empty()
        && id
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_plain {
        Ok(id)
    } else {
        Err(Error::new(ErrorKind::Protocol, "the service gave a malformed id"))
    }
}

/// Asks until there is an answer. `what` reads like "the sandbox to start".
pub async fn poll<T, F: Future<Output = Result<Option<T>>>>(
    what: &str,
    limit: Duration,
    ask: impl Fn() -> F,
) -> Result<T> {
    let asking = async {
        let mut pause = Duration::from_millis(50);
        loop {
            if let Some(answer) = ask().await? {
                return Ok(answer);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    };
    let overdue = |_| {
        Error::new(ErrorKind::Unreachable, format!("waited {limit:?} for {what}")).with_fix("raise `request_timeout`")
    };
    tokio::time::timeout(limit, asking).await.map_err(overdue)?
}

/// For a failure to read the reply to a request that has had its effect.
pub fn after_start(error: Error) -> Error {
    if error.kind() == ErrorKind::Unreachable {
        Error::new(ErrorKind::OutcomeUnknown, error.message())
    } else {
        error
    }
}
