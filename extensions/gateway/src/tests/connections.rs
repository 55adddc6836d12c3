//! Idle and slow clients.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::Request;
use axum::routing::get;
use futures_util::{StreamExt, stream};
use sandkit_e2b_protocol::header;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{KEY, TestGateway};
use crate::connections::{IdleLimits, serve};

const NEVER: Duration = Duration::from_secs(3600);
/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// Serves `/`, and `/slow`, whose body ends once `finish` is cancelled.
async fn start(limits: IdleLimits, finish: CancellationToken) -> SocketAddr {
    let slow = async move || {
        let last = stream::once(finish.cancelled_owned()).map(|()| "finished");
        Body::from_stream(stream::iter(["begun"]).chain(last).map(Ok::<_, io::Error>))
    };
    let router = Router::new().route("/", get("hello")).route("/slow", get(slow));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(serve(listener, router, limits, CancellationToken::new()));
    address
}

async fn send(address: SocketAddr, text: &str) -> TcpStream {
    let mut client = TcpStream::connect(address).await.unwrap();
    client.write_all(text.as_bytes()).await.unwrap();
    client
}

async fn read_until_closed(mut client: TcpStream) -> String {
    let mut text = String::new();
    let read = tokio::time::timeout(PATIENCE, client.read_to_string(&mut text)).await;
    read.expect("the connection stays open").unwrap();
    text
}

#[tokio::test]
async fn an_idle_connection_is_closed_and_a_slow_answer_is_not() {
    let limits = IdleLimits {
        timeout: Duration::from_secs(1),
        ..IdleLimits::DEFAULT
    };
    let finish = CancellationToken::new();
    let address = start(limits, finish.clone()).await;
    let slow = send(address, "GET /slow HTTP/1.1\r\n\r\n").await;
    let silent = send(address, "").await;
    let half_a_head = send(address, "GET / HTTP/1.1\r\nHo").await;
    let answered = send(address, "GET / HTTP/1.1\r\n\r\n").await;
    assert_eq!(read_until_closed(silent).await, "");
    assert!(!read_until_closed(half_a_head).await.contains("hello"));
    assert!(read_until_closed(answered).await.ends_with("hello"));
    finish.cancel();
    assert!(read_until_closed(slow).await.contains("finished"));
}

#[tokio::test]
async fn the_oldest_idle_connection_makes_room_and_a_busy_one_stays() {
    let limits = IdleLimits {
        timeout: NEVER,
        max_count: 2,
        grace: Duration::from_secs(1),
    };
    let finish = CancellationToken::new();
    let address = start(limits, finish.clone()).await;
    let mut busy = send(address, "GET /slow HTTP/1.1\r\nConnection: close\r\n\r\n").await;
    busy.read_u8().await.unwrap();
    let oldest = send(address, "").await;
    let _newer = send(address, "").await;
    let client = send(address, "GET / HTTP/1.1\r\nConnection: close\r\n\r\n").await;
    assert!(read_until_closed(client).await.ends_with("hello"));
    assert_eq!(read_until_closed(oldest).await, "");
    finish.cancel();
    assert!(read_until_closed(busy).await.contains("finished"));
}

#[tokio::test]
async fn a_connection_that_has_been_answered_has_no_grace() {
    let limits = IdleLimits {
        timeout: NEVER,
        max_count: 1,
        grace: NEVER,
    };
    let address = start(limits, CancellationToken::new()).await;
    let _polling = send(address, "GET / HTTP/1.1\r\n\r\n").await;
    let client = send(address, "GET / HTTP/1.1\r\nConnection: close\r\n\r\n").await;
    assert!(read_until_closed(client).await.ends_with("hello"));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_is_refused() {
    let gateway = TestGateway::start().await;
    let body = Body::from_stream(stream::pending::<io::Result<Bytes>>());
    let request = Request::post("/sandboxes").header(header::API_KEY, KEY).body(body);
    let answering = crate::routing::router(&gateway.manager).oneshot(request.unwrap());
    let response = tokio::time::timeout(NEVER, answering).await.unwrap().unwrap();
    assert!(response.status().is_client_error(), "{response:?}");
}
