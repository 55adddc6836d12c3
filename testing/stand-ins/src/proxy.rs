//! An HTTP proxy between a client and a mock server, which records requests and injects faults.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, Uri};
use axum::response::Response;
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures_util::{StreamExt, stream};

#[derive(Clone)]
pub enum Fault {
    /// Answers with this status, these headers and this body, and does not forward the request.
    Answer(u16, &'static [(&'static str, &'static str)], String),
    /// Forwards the request, and answers with this status in place of the server's response.
    PassAndAnswer(u16),
    /// Forwards the request, and breaks the connection after about this many bytes of the response.
    CutAfter(usize),
    /// Forwards the request, and stops sending after about this many bytes of the response.
    StallAfter(usize),
    /// Neither forwards the request nor answers.
    Stall,
}

/// A request that the proxy has recorded.
#[derive(Clone, Debug)]
pub struct Seen {
    /// `METHOD PATH`.
    pub route: String,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub from: SocketAddr,
    pub at: Instant,
}

#[derive(Default)]
struct ProxyState {
    seen: Vec<Seen>,
    faults: VecDeque<(&'static str, Fault)>,
}

#[derive(Clone)]
pub struct Proxy {
    pub url: String,
    upstream: String,
    client: reqwest::Client,
    state: Arc<Mutex<ProxyState>>,
}

impl Proxy {
    /// Starts a proxy in front of the server at the URL `upstream`.
    pub async fn before(upstream: &str) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, client) = (
            format!("http://{}", listener.local_addr().unwrap()),
            reqwest::Client::new(),
        );
        let proxy = Self {
            url,
            upstream: upstream.into(),
            client,
            state: Arc::default(),
        };
        let routes = axum::Router::new().fallback(handle_request).with_state(proxy.clone());
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).into_future());
        proxy
    }

    /// Each of the next `times` requests whose `METHOD PATH` contains `route` gets `fault`.
    pub fn inject(&self, route: &'static str, times: usize, fault: Fault) {
        self.state
            .lock()
            .unwrap()
            .faults
            .extend(std::iter::repeat_n((route, fault), times));
    }

    /// Returns the requests that were recorded since the last call, and drops any unused faults.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut *self.state.lock().unwrap()).seen
    }
}

async fn handle_request(
    State(proxy): State<Proxy>,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    request: Request,
) -> Response {
    let (parts, body) = request.into_parts();
    let (route, body) = (
        format!("{} {}", parts.method, parts.uri.path()),
        axum::body::to_bytes(body, usize::MAX).await.unwrap(),
    );
    let seen = Seen {
        route,
        uri: parts.uri.clone(),
        headers: parts.headers.clone(),
        body: body.clone(),
        from,
        at: Instant::now(),
    };
    let fault = {
        let mut state = proxy.state.lock().unwrap();
        let index = state.faults.iter().position(|(route, _)| seen.route.contains(route));
        state.seen.push(seen);
        index
            .and_then(|index| state.faults.remove(index))
            .map(|(_, fault)| fault)
    };
    match &fault {
        Some(Fault::Stall) => std::future::pending().await,
        Some(Fault::Answer(status, headers, body)) => {
            let head = headers
                .iter()
                .fold(Response::builder().status(*status), |head, (name, value)| {
                    head.header(*name, *value)
                });
            return head.body(body.clone().into()).unwrap();
        }
        _ => {}
    }
    let mut headers = parts.headers;
    headers.remove("transfer-encoding");
    let forwarded = proxy
        .client
        .request(parts.method, format!("{}{}", proxy.upstream, parts.uri))
        .headers(headers);
    let reply = forwarded.body(body).send().await.unwrap();
    let mut response = Response::new(Body::empty());
    (*response.status_mut(), *response.headers_mut()) = (reply.status(), reply.headers().clone());
    let (limit, should_disconnect) = match fault {
        Some(Fault::PassAndAnswer(status)) => return Response::builder().status(status).body(Body::empty()).unwrap(),
        Some(Fault::CutAfter(limit)) => (limit, true),
        Some(Fault::StallAfter(limit)) => (limit, false),
        _ => (usize::MAX, false),
    };
    *response.body_mut() = Body::from_stream(stream::unfold(
        (reply.bytes_stream(), 0),
        move |(mut chunks, sent)| async move {
            if sent < limit {
                let chunk = chunks.next().await?.map_err(std::io::Error::other);
                let sent = sent + chunk.as_ref().map_or(0, Bytes::len);
                return Some((chunk, (chunks, sent)));
            }
            // The delay lets the bytes that were already forwarded reach the client.
            tokio::time::sleep(std::time::Duration::from_millis(if should_disconnect {
                50
            } else {
                3_600_000
            }))
            .await;
            Some((Err(std::io::Error::other("cut")), (chunks, sent)))
        },
    ));
    response
}
