//! A gRPC client with Modal's rules for retries and throttling.
//!
//! Every request that this crate sends can be sent twice: it only reads, or it carries an id, a name or an offset.

mod codec;
mod connector;
mod failure;

use std::collections::BTreeSet;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use codec::BytesCodec;
use connector::{Http2Client, http2_client};
use failure::Failure;
use hyper::http::uri::PathAndQuery;
use hyper::{StatusCode, Uri};
use percent_encoding::percent_decode;
use prost::Message;
use sandkit_core::driver::async_trait;
use sandkit_core::internal::random;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_modal_protocol::Rpc;
use sandkit_remote::http::ErrorResponse;
use sandkit_remote::settings::Variables;
use sandkit_support::{Backoff, lock};
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Request, Status, Streaming};

use crate::profile::Profile;

const MAX_ATTEMPTS: u32 = 4;
const MAX_REPLY_BYTES: usize = 100 << 20;
/// How much of the server's text an error quotes.
const MAX_QUOTED_CHARS: usize = 500;
const MAX_LOGGED_WARNINGS: usize = 32;
/// Modal has no client type for third parties, and picks its behaviour by the client's version. So the first two name
/// the client whose requests this crate follows, and the user agent names sandkit.
const CLIENT_HEADERS: [(&str, &str); 3] = [
    ("x-modal-client-type", "1"),
    ("x-modal-client-version", "1.7.1"),
    ("user-agent", concat!("sandkit/", env!("CARGO_PKG_VERSION"))),
];

/// Where one attempt goes, and the credentials that it carries.
#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) server: Uri,
    /// Headers, by name. No error or log shows their values.
    pub(crate) credentials: Vec<(&'static str, String)>,
}

impl Target {
    /// Makes the server's text fit for an error message: short, on one line, and without the credentials.
    pub(crate) fn sanitize(&self, text: &str) -> String {
        let mut text = text.trim().to_owned();
        for (_, value) in &self.credentials {
            text = text.replace(value.trim_start_matches("Bearer "), "[a token]");
        }
        text.replace(char::is_control, " ")
            .chars()
            .take(MAX_QUOTED_CHARS)
            .collect()
    }
}

/// One of Modal's services: the control plane, or a sandbox's command router.
#[async_trait]
pub(crate) trait Endpoint: Sync {
    /// The target for the next attempt.
    async fn target(&self) -> Result<Target>;

    /// Forgets the token that the server has rejected. Returns whether the next target will have another.
    async fn discard_token(&self, rejected: &Target) -> bool;

    /// Notes that the connection to `server` failed.
    fn note_connection_failure(&self, _server: &Uri) {}
}

/// How a call is made.
#[derive(Clone, Copy)]
pub(crate) struct CallOptions {
    /// Limits each attempt.
    pub(crate) timeout: Duration,
    /// Limits the total wait for throttling. Modal's setting of the same name may lower this.
    pub(crate) max_throttle_wait: Duration,
    /// Whether the caller must be told if a failed request may have taken effect, through `OutcomeUnknown`.
    pub(crate) is_action: bool,
}

impl CallOptions {
    pub(crate) fn repeatable(timeout: Duration) -> Self {
        Self {
            timeout,
            max_throttle_wait: timeout,
            is_action: false,
        }
    }

    pub(crate) fn action(timeout: Duration) -> Self {
        Self {
            is_action: true,
            ..Self::repeatable(timeout)
        }
    }
}

/// Clones share their connections.
#[derive(Clone)]
pub(crate) struct GrpcClient {
    http: Http2Client,
    max_throttle_wait: Option<Duration>,
    logged_warnings: Arc<Mutex<BTreeSet<String>>>,
}

/// An encoded request.
struct Call {
    path: &'static str,
    message: Bytes,
    is_streamed: bool,
    options: CallOptions,
}

impl Call {
    fn new<R: Rpc>(request: &R, is_streamed: bool, options: CallOptions) -> Self {
        Self {
            path: R::PATH,
            message: request.encode_to_vec().into(),
            is_streamed,
            options,
        }
    }

    fn method(&self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// The start of a reply. A server may send its headers before it refuses a request, so this includes one message.
struct Reply {
    first: Option<Bytes>,
    rest: Streaming<Bytes>,
}

impl GrpcClient {
    pub(crate) fn new(profile: &Profile, variables: &Variables, timeout: Duration) -> Result<Self> {
        Ok(Self {
            http: http2_client(profile, variables, timeout)?,
            max_throttle_wait: profile.max_throttle_wait,
            logged_warnings: Arc::default(),
        })
    }

    /// Makes a call whose reply is one message.
    pub(crate) async fn call<R: Rpc>(
        &self,
        endpoint: &dyn Endpoint,
        request: &R,
        options: CallOptions,
    ) -> Result<R::Response> {
        let (reply, _) = self.send(endpoint, &Call::new(request, false, options)).await?;
        decode(reply.first.ok_or_else(|| malformed("it has no message"))?)
    }

    /// Makes a call whose reply is a stream, which may be silent for `idle_timeout` at a time.
    pub(crate) async fn stream<R: Rpc>(
        &self,
        endpoint: &dyn Endpoint,
        request: &R,
        idle_timeout: Duration,
    ) -> Result<MessageStream<R::Response>> {
        let call = Call::new(request, true, CallOptions::repeatable(idle_timeout));
        let (reply, target) = self.send(endpoint, &call).await?;
        Ok(MessageStream {
            call,
            target,
            reply,
            message_type: PhantomData,
        })
    }

    /// Sends `call` until it succeeds, or until no rule allows another attempt. A timeout is never retried.
    async fn send(&self, endpoint: &dyn Endpoint, call: &Call) -> Result<(Reply, Target)> {
        let method = call.method();
        let timeout = call.options.timeout;
        let idempotency_key = random_uuid()?;
        let mut failed_attempts = 0;
        let users_limit = self.max_throttle_wait.unwrap_or(Duration::MAX);
        let mut throttle_budget = call.options.max_throttle_wait.min(users_limit);
        let mut has_renewed_token = false;
        let mut may_have_taken_effect = false;
        let error = loop {
            let target = match endpoint.target().await {
                Ok(target) => target,
                Err(error) => break error,
            };
            let request = build_request(call, &target, &idempotency_key, failed_attempts)?;
            let started = Instant::now();
            let Ok(outcome) = tokio::time::timeout(timeout, self.attempt(call, &target, request)).await else {
                may_have_taken_effect = true;
                break no_answer(method, timeout);
            };
            // The status's message is left out, since it may quote a command or its variables.
            let code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
            tracing::debug!(method, ?code, elapsed = ?started.elapsed(), "sent a request");
            let failure = match outcome {
                Ok(reply) => return Ok((reply, target)),
                Err(status) => Failure(status),
            };
            may_have_taken_effect |= failure.may_have_taken_effect();
            if failure.is_of_connection() {
                endpoint.note_connection_failure(&target.server);
            }

            let delay = if let Some(delay) = failure.throttle_delay() {
                let is_affordable = delay <= throttle_budget;
                throttle_budget = throttle_budget.saturating_sub(delay);
                is_affordable.then_some(delay)
            } else if code == Code::Unauthenticated && !has_renewed_token {
                has_renewed_token = true;
                endpoint.discard_token(&target).await.then_some(Duration::ZERO)
            } else {
                failed_attempts += 1;
                let may_retry = failure.is_transient() && failed_attempts < MAX_ATTEMPTS;
                may_retry.then(|| Backoff::REMOTE_CALL.delay_after(failed_attempts))
            };
            let Some(delay) = delay else {
                break self.final_error(&failure, method, &target);
            };
            tracing::debug!(method, ?code, ?delay, "retrying a request");
            tokio::time::sleep(delay).await;
        };
        if call.options.is_action && may_have_taken_effect {
            return Err(Error::new(ErrorKind::OutcomeUnknown, error.message()));
        }
        Err(error)
    }

    /// Gives throttling the form of an HTTP 429, from which the framework learns when to ask for a sandbox again.
    fn final_error(&self, failure: &Failure, method: &str, target: &Target) -> Error {
        let error = failure.to_error(method, target);
        let Some(delay) = failure.throttle_delay() else {
            return error;
        };
        error.with_source(ErrorResponse {
            status: StatusCode::TOO_MANY_REQUESTS,
            retry_after: Some(delay),
            // The user's own limit has been reached.
            forbids_retry: self.max_throttle_wait.is_some(),
            ..ErrorResponse::default()
        })
    }

    async fn attempt(&self, call: &Call, target: &Target, request: Request<Bytes>) -> Result<Reply, Status> {
        let mut grpc = tonic::client::Grpc::with_origin(self.http.clone(), target.server.clone())
            .max_decoding_message_size(MAX_REPLY_BYTES);
        grpc.ready().await.map_err(|cause| Status::from_error(cause.into()))?;
        let path = PathAndQuery::from_static(call.path);
        let mut rest = grpc.server_streaming(request, path, BytesCodec).await?.into_inner();
        let first = rest.message().await?;
        if !call.is_streamed
            && let Some(trailers) = rest.trailers().await?
        {
            self.log_warnings(&trailers, target);
        }
        Ok(Reply { first, rest })
    }

    /// Logs each of the server's notices once. They may be the only sign that a call is about to be removed.
    fn log_warnings(&self, trailers: &MetadataMap, target: &Target) {
        for encoded in trailers.get_all("x-modal-warning") {
            let warning = target.sanitize(&percent_decode(encoded.as_encoded_bytes()).decode_utf8_lossy());
            let mut logged = lock(&self.logged_warnings);
            if logged.len() < MAX_LOGGED_WARNINGS && logged.insert(warning.clone()) {
                tracing::warn!("Modal says: {warning}");
            }
        }
    }
}

/// The messages of a streamed reply.
pub(crate) struct MessageStream<M> {
    call: Call,
    target: Target,
    reply: Reply,
    message_type: PhantomData<fn() -> M>,
}

impl<M: Message + Default> MessageStream<M> {
    /// The next message, or `None` at the end. A stream that is cut or stalls fails as `Unreachable`.
    pub(crate) async fn next(&mut self) -> Result<Option<M>> {
        if let Some(first) = self.reply.first.take() {
            return decode(first).map(Some);
        }
        let method = self.call.method();
        let timeout = self.call.options.timeout;
        match tokio::time::timeout(timeout, self.reply.rest.message()).await {
            Ok(Ok(message)) => message.map(decode).transpose(),
            Ok(Err(status)) => Err(Failure(status).to_error(method, &self.target)),
            Err(_) => Err(no_answer(method, timeout)),
        }
    }
}

fn build_request(call: &Call, target: &Target, idempotency_key: &str, failed_attempts: u32) -> Result<Request<Bytes>> {
    let mut request = Request::new(call.message.clone());
    let attempt = failed_attempts.to_string();
    let retry_headers = [("x-idempotency-key", idempotency_key), ("x-retry-attempt", &attempt)];
    let public = CLIENT_HEADERS.into_iter().chain(retry_headers);
    let public = public.map(|(name, text)| (name, text, false));
    let secret = target.credentials.iter().map(|(name, text)| (*name, &**text, true));
    for (name, text, is_secret) in public.chain(secret) {
        let mut value: MetadataValue<_> = text.parse().map_err(|_| malformed("a token is not fit for a header"))?;
        value.set_sensitive(is_secret);
        request.metadata_mut().insert(name, value);
    }
    Ok(request)
}

fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|cause| malformed(&cause.to_string()))
}

fn no_answer(method: &str, timeout: Duration) -> Error {
    Error::new(
        ErrorKind::Unreachable,
        format!("Modal did not answer {method} in {timeout:?}"),
    )
}

/// The error for a reply that breaks Modal's protocol.
pub(crate) fn malformed(cause: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("Modal's reply is malformed: {cause}"))
}

/// `value`, unless the reply lacks it. Protobuf has no required fields, so an absent string is an empty one.
pub(crate) fn required(value: String, what: &str) -> Result<String> {
    if value.is_empty() {
        return Err(malformed(&format!("it has no {what}")));
    }
    Ok(value)
}

/// A version 4 UUID, which is the form that Modal's clients give to the ids that they choose.
pub(crate) fn random_uuid() -> Result<String> {
    let digits = uuid_digits(random::<16>()?);
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32];
    Ok(groups.map(|group| &digits[group]).join("-"))
}

/// The 32 digits of the version 4 UUID that is made from `bytes`.
pub(crate) fn uuid_digits(mut bytes: [u8; 16]) -> String {
    bytes[6] = bytes[6] & 0x0f | 0x40;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    hex::encode(bytes)
}
