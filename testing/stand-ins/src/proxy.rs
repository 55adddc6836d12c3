//! Stands between a client and the gateway, to record requests and to inject faults.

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
    /// Answers with this status, these headers and this body, and passes nothing on.
    Answer(u16, &'static [(&'static str, &'static str)], String),
    /// Passes it on, and answers with this status whatever came of it.
    PassAndAnswer(u16),
    /// Passes it on, and cuts the reply once about this many bytes have gone.
    CutAfter(usize),
    /// The same, but the reply goes silent.
    StallAfter(usize),
    /// Neither passes it on nor answers.
    Stall,
}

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
struct Shared {
    seen: Vec<Seen>,
    faults: VecDeque<(&'static str, Fault)>,
}

#[derive(Clone)]
pub struct Proxy {
    pub url: String,
    upstream: String,
    client: reqwest::Client,
    shared: Arc<Mutex<Shared>>,
}

impl Proxy {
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
            shared: Arc::default(),
        };
        let routes = axum::Router::new().fallback(relay).with_state(proxy.clone());
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).into_future());
        proxy
    }

    /// Each of the next `times` requests whose route holds `route` gets `fault`.
    pub fn inject(&self, route: &'static str, times: usize, fault: Fault) {
        self.shared
            .lock()
            .unwrap()
            .faults
            .extend(std::iter::repeat_n((route, fault), times));
    }

    /// The requests since the last call. It also drops the faults that are left.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut *self.shared.lock().unwrap()).seen
    }
}

async fn relay(State(proxy): State<Proxy>, ConnectInfo(from): ConnectInfo<SocketAddr>, request: Request) -> Response {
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
        let mut shared = proxy.shared.lock().unwrap();
        let index = shared.faults.iter().position(|(route, _)| seen.route.contains(route));
        shared.seen.push(seen);
        index
            .and_then(|index| shared.faults.remove(index))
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
    let passed = proxy
        .client
        .request(parts.method, format!("{}{}", proxy.upstream, parts.uri))
        .headers(headers);
    let reply = passed.body(body).send().await.unwrap();
    let mut response = Response::new(Body::empty());
    (*response.status_mut(), *response.headers_mut()) = (reply.status(), reply.headers().clone());
    let (limit, is_cut) = match fault {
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
            // What has been passed on leaves first.
            tokio::time::sleep(std::time::Duration::from_millis(if is_cut { 50 } else { 3_600_000 })).await;
            Some((Err(std::io::Error::other("cut")), (chunks, sent)))
        },
    ));
    response
}
