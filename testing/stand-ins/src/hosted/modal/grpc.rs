//! gRPC by hand, so that a fault can break its framing: routing, logins, replies and faults.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use bytes::{BufMut, Bytes, BytesMut};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, future, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use prost::Message;
use sandkit_modal_protocol::Rpc;
use sandkit_modal_protocol::status::{Any, Detail, RpcRetryPolicy, RpcStatus};

use super::{ModalMock, RecordedCall, TOKEN_ID, account, images, router, sandboxes};
use crate::KEY;

/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
/// gRPC's usual limit.
const MAX_REQUEST_BYTES: usize = 4 << 20;
const DETAILS_TRAILER: &str = "grpc-status-details-bin";
/// Lets the bytes that were sent before a cut reach the client.
const CUT_DELAY: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy)]
pub enum Code {
    Ok = 0,
    InvalidArgument = 3,
    NotFound = 5,
    AlreadyExists = 6,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Unimplemented = 12,
    Unavailable = 14,
    Unauthenticated = 16,
}

#[derive(Clone)]
pub enum Fault {
    /// Answers with this status, and does not carry out the request.
    Refuse(Code, String),
    /// Like `Refuse`, with an `RPCRetryPolicy` of this many seconds.
    Throttle(f32),
    /// Answers `UNAVAILABLE`, with the detail by which the router says that it did not start the request.
    NotStarted,
    /// Answers `UNAVAILABLE`, with details that are not base64.
    GarbledDetails,
    /// Carries out the request, and answers `UNAVAILABLE`.
    LoseReply,
    /// Answers with these bytes as one message, and does not carry out the request.
    Message(Bytes),
    /// Answers with these bytes as the whole HTTP body.
    Body(&'static str),
    /// Carries out the request, and resets the stream after this many messages.
    CutAfter(usize),
    /// Carries out the request, and sends nothing more after this many messages.
    StallAfter(usize),
    /// Neither carries out the request nor answers.
    Stall,
}

pub(super) struct Status {
    code: Code,
    message: String,
    /// In base64.
    details: Option<String>,
}

pub(super) type Outcome<T> = Result<T, Status>;
type Messages = BoxStream<'static, Bytes>;

impl Status {
    pub(super) fn new(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
            details: None,
        }
    }

    pub(super) fn throttled(retry_after_secs: f32) -> Self {
        Self::new(Code::ResourceExhausted, "slow down").with_detail(&RpcRetryPolicy { retry_after_secs })
    }

    fn with_detail<D: Detail>(mut self, detail: &D) -> Self {
        let details = vec![Any {
            type_url: format!("type.modal.com/{}", D::FULL_NAME),
            value: detail.encode_to_vec().into(),
        }];
        self.details = Some(BASE64_STANDARD_NO_PAD.encode(RpcStatus { details }.encode_to_vec()));
        self
    }

    fn into_trailers(self) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", (self.code as u16).into());
        trailers.insert("grpc-message", self.message.parse().unwrap());
        if let Some(details) = self.details {
            trailers.insert(DETAILS_TRAILER, details.parse().unwrap());
        }
        trailers
    }
}

/// Fails with `code` unless `condition` holds.
pub(super) fn require(condition: bool, code: Code, message: &str) -> Outcome<()> {
    if condition {
        Ok(())
    } else {
        Err(Status::new(code, message))
    }
}

pub(super) async fn serve(State(mock): State<Arc<ModalMock>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, MAX_REQUEST_BYTES).await else {
        return refusal(Status::new(Code::ResourceExhausted, "the message is too large"));
    };
    let fault = record_call(&mock, head.uri.path());
    // A request is carried out even if its client has gone.
    let carry_out = async || {
        let mock = Arc::clone(&mock);
        let handling = async move {
            check_login(&mock, head.uri.path(), &head.headers)?;
            route(&mock, head.uri.path(), body.slice(PREFIX_BYTES..)).await
        };
        tokio::spawn(handling).await.unwrap()
    };
    let unavailable = Status::new(Code::Unavailable, "try again");
    let outcome = match fault.clone() {
        None | Some(Fault::CutAfter(_) | Fault::StallAfter(_)) => carry_out().await,
        Some(Fault::Refuse(code, message)) => Err(Status::new(code, message)),
        Some(Fault::Throttle(seconds)) => Err(Status::throttled(seconds)),
        Some(Fault::NotStarted) => Err(unavailable.with_detail(&router::not_started())),
        Some(Fault::GarbledDetails) => Err(Status {
            details: Some("!".into()),
            ..unavailable
        }),
        Some(Fault::LoseReply) => carry_out().await.and(Err(unavailable)),
        Some(Fault::Message(message)) => Ok(stream::iter([message]).boxed()),
        Some(Fault::Body(text)) => return Response::new(text.into()),
        Some(Fault::Stall) => future::pending().await,
    };
    match outcome {
        Ok(messages) => reply(messages, fault),
        Err(status) => refusal(status),
    }
}

/// Records a call, and returns the fault that it gets.
fn record_call(mock: &ModalMock, path: &str) -> Option<Fault> {
    let method = path.rsplit('/').next().unwrap();
    mock.calls.lock().unwrap().push(RecordedCall {
        method: method.into(),
        at: Instant::now(),
    });
    let mut faults = mock.faults.lock().unwrap();
    let index = faults.iter().position(|(target, _)| *target == method)?;
    faults.remove(index).map(|(_, fault)| fault)
}

fn check_login(mock: &ModalMock, path: &str, headers: &HeaderMap) -> Outcome<()> {
    let header = |name| headers.get(name).map_or("", |value| value.to_str().unwrap());
    // The message quotes what was sent, to show that the client keeps tokens out of its errors.
    let expect = |name, wanted: &str| {
        let message = format!("{name} is not valid: {}", header(name));
        require(header(name) == wanted, Code::Unauthenticated, &message)
    };
    if path.contains("TaskCommandRouter") {
        assert_eq!(header("x-modal-token-secret"), "", "the router got the user's token");
        return expect("authorization", &format!("Bearer {}", mock.token_for("router")));
    }
    expect("x-modal-token-id", TOKEN_ID)?;
    expect("x-modal-token-secret", KEY)?;
    expect("x-modal-client-type", "1")?;
    expect("x-modal-client-version", "1.7.1")?;
    if path.contains("/Sandbox") {
        expect("x-modal-auth-token", &mock.token_for("control"))?;
    }
    Ok(())
}

async fn route(mock: &Arc<ModalMock>, path: &str, message: Bytes) -> Outcome<Messages> {
    // Each handler's type of request says which RPC it serves.
    macro_rules! dispatch {
        ($encode:ident: $($handler:path),+ $(,)?) => {
            $(if let Some(request) = decode_if_at(path, &message) {
                return $handler(mock, request?).await.map($encode);
            })+
        };
    }
    dispatch!(one_message:
        account::get_app,
        account::get_environment,
        account::get_token,
        images::delete,
        images::delete_name,
        images::get_or_create,
        images::list_names,
        images::publish,
        router::poll,
        router::snapshot,
        router::start,
        router::stdin_status,
        router::wait,
        router::write_stdin,
        sandboxes::create,
        sandboxes::get_router_access,
        sandboxes::get_status,
        sandboxes::get_tags,
        sandboxes::get_task_id,
        sandboxes::list,
        sandboxes::set_policy,
        sandboxes::set_tags,
        sandboxes::terminate,
    );
    dispatch!(many_messages: images::follow_build, router::read_output);
    Err(Status::new(Code::Unimplemented, path))
}

fn decode_if_at<R: Rpc>(path: &str, message: &Bytes) -> Option<Outcome<R>> {
    let decode = || R::decode(message.clone()).map_err(|cause| Status::new(Code::InvalidArgument, cause.to_string()));
    (path == R::PATH).then(decode)
}

fn one_message(message: impl Message + 'static) -> Messages {
    many_messages(stream::iter([message]))
}

fn many_messages(messages: impl Stream<Item = impl Message> + Send + 'static) -> Messages {
    messages.map(|message| message.encode_to_vec().into()).boxed()
}

fn reply(messages: Messages, fault: Option<Fault>) -> Response {
    let limit = match fault {
        Some(Fault::CutAfter(limit) | Fault::StallAfter(limit)) => limit,
        _ => usize::MAX,
    };
    let end = async move {
        match fault {
            Some(Fault::StallAfter(_)) => future::pending().await,
            Some(Fault::CutAfter(_)) => {
                tokio::time::sleep(CUT_DELAY).await;
                Err(std::io::Error::other("cut"))
            }
            _ => Ok(Frame::trailers(Status::new(Code::Ok, "").into_trailers())),
        }
    };
    let frames = messages
        .take(limit)
        .map(|message| Ok(Frame::data(with_prefix(&message))));
    grpc_response(Body::new(StreamBody::new(frames.chain(stream::once(end)))))
}

fn with_prefix(message: &[u8]) -> Bytes {
    let mut framed = BytesMut::new();
    framed.put_u8(0);
    framed.put_u32(message.len().try_into().unwrap());
    framed.put(message);
    framed.freeze()
}

/// A reply with no message, whose status is among its headers.
fn refusal(status: Status) -> Response {
    let mut response = grpc_response(Body::empty());
    response.headers_mut().extend(status.into_trailers());
    response
}

fn grpc_response(body: Body) -> Response {
    let head = Response::builder().header("content-type", "application/grpc");
    head.body(body).unwrap()
}
