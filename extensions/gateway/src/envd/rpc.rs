//! The server's side of the Connect protocol.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use axum::http::{HeaderMap, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::BytesMut;
use futures_util::{Stream, StreamExt, stream};
use sandkit_e2b_protocol::connect::{self, Frame, MAX_MESSAGE, STREAM_TYPE};
use sandkit_e2b_protocol::header;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::failure::{ApiResult, Failure};
use crate::manager::SandboxManager;

const DEFAULT_KEEPALIVE_SECONDS: u64 = 90;

/// One Connect request, whose body is read on demand.
pub(super) struct RpcCall {
    pub(super) headers: HeaderMap,
    body: BodyDataStream,
    received: BytesMut,
    shutdown_token: CancellationToken,
}

impl RpcCall {
    pub(super) fn new(manager: &SandboxManager, request: Request) -> Self {
        let (parts, body) = request.into_parts();
        Self {
            headers: parts.headers,
            body: body.into_data_stream(),
            received: BytesMut::new(),
            shutdown_token: manager.shutdown_token.clone(),
        }
    }

    fn content_type(&self) -> &str {
        self.headers
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    }

    pub(super) fn is_stream(&self) -> bool {
        self.content_type().starts_with("application/connect+")
    }

    /// A header's number, unless it is absent or 0.
    fn numeric_header(&self, name: &str) -> ApiResult<Option<u64>> {
        let Some(value) = self.headers.get(name) else {
            return Ok(None);
        };
        let number = value.to_str().ok().and_then(|text| text.parse::<u32>().ok());
        let number = number.ok_or_else(|| Failure::invalid(format!("the header {name} is not a number")))?;
        Ok((number > 0).then_some(number.into()))
    }

    pub(super) fn timeout(&self) -> ApiResult<Option<Duration>> {
        Ok(self.numeric_header(header::TIMEOUT)?.map(Duration::from_millis))
    }

    /// The request's one message.
    pub(super) async fn request<T: DeserializeOwned>(&mut self) -> ApiResult<T> {
        let message = if self.is_stream() { self.next().await? } else { None };
        // Read the body to its end, so that the connection can be used again.
        while self.receive().await? {
            if self.received.len() > MAX_MESSAGE {
                return Err(Failure::too_large("the message is over the limit of 8MiB"));
            }
        }
        match message {
            Some(message) => Ok(message),
            None => self.parse(&self.received),
        }
    }

    /// The next message of a stream.
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> ApiResult<Option<T>> {
        loop {
            match connect::take_frame(&mut self.received).map_err(Failure::invalid)? {
                Some(Frame::Message(json)) => return self.parse(&json).map(Some),
                Some(Frame::End(_)) => return Ok(None),
                None if self.receive().await? => {}
                None if self.received.is_empty() => return Ok(None),
                None => return Err(Failure::invalid("the request ends inside a message")),
            }
        }
    }

    /// Appends the body's next chunk to `received`. Returns `false` at the body's end.
    async fn receive(&mut self) -> ApiResult<bool> {
        let chunk = self
            .body
            .next()
            .await
            .transpose()
            .map_err(|_| Failure::invalid("the request is cut short"))?;
        Ok(chunk.map(|chunk| self.received.extend_from_slice(&chunk)).is_some())
    }

    fn parse<T: DeserializeOwned>(&self, json: &[u8]) -> ApiResult<T> {
        if !self.content_type().contains("json") {
            return Err(Failure::unsupported("this server speaks Connect in JSON only"));
        }
        serde_json::from_slice(json).map_err(|cause| Failure::invalid(format!("the request is malformed: {cause}")))
    }

    /// Replies with `messages`, and with `keepalive` in each silence. A failure or a shutdown ends the reply.
    pub(super) fn stream<T: Serialize + 'static>(
        self,
        messages: impl Stream<Item = ApiResult<T>> + Send + 'static,
        keepalive: T,
    ) -> Response {
        let keepalive_interval = Duration::from_secs(
            self.numeric_header(header::KEEPALIVE)
                .ok()
                .flatten()
                .unwrap_or(DEFAULT_KEEPALIVE_SECONDS),
        );
        let start = Some((messages.boxed(), connect::message(&keepalive), self.shutdown_token));
        let frames = stream::unfold(start, move |state| async move {
            let (mut messages, keepalive, shutdown_token) = state?;
            let end = |failure: Option<Failure>| Some((connect::end(failure.map(Failure::into_rpc_error)), None));
            let frame = match shutdown_token
                .run_until_cancelled(tokio::time::timeout(keepalive_interval, messages.next()))
                .await
            {
                None => {
                    return end(Some(Failure::unavailable(
                        "the server is shutting down; the sandbox goes on",
                    )));
                }
                Some(Err(_)) => keepalive.clone(),
                Some(Ok(Some(Ok(message)))) => connect::message(&message),
                Some(Ok(last)) => return end(last.and_then(Result::err)),
            };
            Some((frame, Some((messages, keepalive, shutdown_token))))
        });
        framed(Body::from_stream(frames.map(Ok::<_, Infallible>)))
    }
}

pub(super) fn reply(message: impl Serialize) -> ApiResult<Response> {
    Ok(Json(message).into_response())
}

/// A stream reports its failure in its last frame, under the status 200. A unary call uses the HTTP status.
pub(super) fn error_response(failure: Failure, is_stream: bool) -> Response {
    if is_stream {
        return framed(connect::end(Some(failure.into_rpc_error())).into());
    }
    (failure.status, Json(failure.into_rpc_error())).into_response()
}

fn framed(body: Body) -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], body).into_response()
}
