//! Tests of retries and error responses, against a mock server on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use reqwest::StatusCode;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use super::RetryPolicy::{Idempotent, IfUnavailable, NonIdempotent};
use super::*;

const TIMEOUT: Duration = Duration::from_secs(30);
const API_KEY: &str = "the-api-key";
/// As a mock response, closes the connection without an answer.
const HANG_UP: String = String::new();

fn client(base_url: String) -> HttpClient {
    HttpClient {
        client: Client::builder().no_proxy().build().unwrap(),
        base_url,
        secrets: Arc::new(Mutex::new(vec![API_KEY.into()])),
        retries_rate_limits: true,
    }
}

fn response(status: u16, headers: &str, body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n{body}")
}

fn without_delay(status: u16) -> String {
    response(status, "retry-after: 0\r\n", "")
}

/// Sends one request to a server that gives `responses` in turn. Returns the outcome and the number of attempts.
async fn exchange(retry: RetryPolicy, responses: Vec<String>) -> (Result<Response>, u32) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = client(format!("http://{}", listener.local_addr().unwrap()));
    let attempts = Arc::new(AtomicU32::new(0));
    let counter = Arc::clone(&attempts);
    tokio::spawn(async move {
        for response in responses {
            let (mut connection, _) = listener.accept().await.unwrap();
            let mut headers = BufReader::new(&mut connection).lines();
            while headers.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            counter.fetch_add(1, Ordering::SeqCst);
            connection.write_all(response.as_bytes()).await.unwrap();
        }
    });
    let request = client.request(Method::GET, "/");
    let outcome = client.send_checked(request, TIMEOUT, retry, |_| None).await;
    (outcome, attempts.load(Ordering::SeqCst))
}

#[tokio::test]
async fn each_policy_retries_only_its_own_statuses() {
    let retried_statuses: [(RetryPolicy, &[u16]); 3] = [
        (NonIdempotent, &[429]),
        (IfUnavailable, &[429, 503]),
        (Idempotent, &[429, 502, 503, 504]),
    ];
    for (retry, retried) in retried_statuses {
        for status in [404, 429, 500, 502, 503, 504] {
            let (outcome, _) = exchange(retry, vec![without_delay(status), without_delay(200)]).await;
            assert_eq!(outcome.is_ok(), retried.contains(&status), "{retry:?} after {status}");
        }
    }
}

#[tokio::test]
async fn a_broken_connection_is_retried_only_for_an_idempotent_request() {
    let (outcome, attempts) = exchange(Idempotent, vec![HANG_UP, without_delay(200)]).await;
    assert!(outcome.is_ok());
    assert_eq!(attempts, 2);

    let (outcome, attempts) = exchange(IfUnavailable, vec![HANG_UP, without_delay(200)]).await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(attempts, 1);
}

#[tokio::test]
async fn retries_end_after_the_last_attempt() {
    let (outcome, attempts) = exchange(Idempotent, vec![without_delay(429); 10]).await;
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::RateLimited);
    assert_eq!(attempts, MAX_ATTEMPTS);
}

#[tokio::test]
async fn a_response_can_forbid_a_retry_or_ask_for_too_long_a_delay() {
    for header in ["should-retry: false\r\n", "retry-after: 3600\r\n"] {
        let (outcome, attempts) = exchange(Idempotent, vec![response(429, header, ""), without_delay(200)]).await;
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::RateLimited);
        assert_eq!(attempts, 1, "{header}");
    }
}

#[tokio::test]
async fn an_error_carries_its_response_and_hides_the_key() {
    let body = format!(r#"{{"error": {{"code": "slow", "message": "no {API_KEY}"}}}}"#);
    let (outcome, _) = exchange(NonIdempotent, vec![response(504, "", &body)]).await;
    let error = outcome.unwrap_err();
    assert_eq!(
        error.message(),
        "the service answered 504 Gateway Timeout: no [the key]"
    );
    assert_eq!(
        summary_for_log(&error),
        "OutcomeUnknown (HTTP status 504 Gateway Timeout)"
    );
    let source = ErrorResponse::source_of(&error).unwrap();
    assert_eq!(source.status, StatusCode::GATEWAY_TIMEOUT);
    assert_eq!(source.code, "slow");
}

#[test]
fn the_logged_path_has_no_part_of_the_base_url_or_the_query() {
    let client = client("https://user:token@token.invalid/token".into());
    let request = client.request(Method::GET, "/files?path=private").build().unwrap();
    assert_eq!(client.path_for_log(request.url()), "/files");
}

#[test]
fn an_id_cannot_leave_its_path_segment() {
    assert_eq!(path_segment("a-B_1").unwrap(), "a-B_1");
    for id in ["", "..", "a/b", "a?b", "a%2f"] {
        assert!(path_segment(id).is_err(), "{id}");
    }
}
