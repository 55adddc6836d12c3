//! Parses HTTP requests, and builds responses.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{Query, Request};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde_json::Value;

/// The services document no limit on a request's body, so the mocks assume a low limit.
const MAX_BODY_BYTES: usize = 1 << 20;

/// A response, or else an HTTP status and an error code, which each mock formats as its service does.
pub(super) type RouteResult = Result<Response, (u16, &'static str)>;

pub(super) struct ParsedRequest {
    pub(super) method: String,
    pub(super) path: String,
    pub(super) query: BTreeMap<String, String>,
    pub(super) body: Value,
    headers: HeaderMap,
}

impl ParsedRequest {
    pub(super) async fn of(request: Request) -> Result<Self, (u16, &'static str)> {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, MAX_BODY_BYTES)
            .await
            .map_err(|_| (413, "PAYLOAD_TOO_LARGE"))?;
        let (query, body) = (
            Query::try_from_uri(&head.uri).unwrap().0,
            serde_json::from_slice(&body).unwrap_or_default(),
        );
        Ok(Self {
            method: head.method.to_string(),
            path: head.uri.path().into(),
            query,
            body,
            headers: head.headers,
        })
    }

    pub(super) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(super) fn query_param(&self, name: &str) -> &str {
        self.query.get(name).map_or("", String::as_str)
    }

    /// Returns the body, or status 400 if it has a field that is not in the space-separated list `known`. This checks
    /// that sandkit spells each field as the vendor's own client does.
    pub(super) fn checked_body(&self, known: &str) -> Result<&Value, (u16, &'static str)> {
        let mut given = self.body.as_object().into_iter().flatten();
        if given.all(|(name, _)| known.split(' ').any(|field| field == name)) {
            Ok(&self.body)
        } else {
            Err((400, "BAD_REQUEST"))
        }
    }

    /// Returns one page and the next cursor, which is the page's last key. A page has two items, to exercise paging.
    pub(super) fn page(&self, all: BTreeMap<String, Value>) -> (Vec<Value>, Option<String>) {
        let rest: Vec<_> = all
            .into_iter()
            .filter(|(key, _)| key.as_str() > self.query_param("cursor"))
            .collect();
        let next = (rest.len() > 2).then(|| rest[1].0.clone());
        (rest.into_iter().take(2).map(|(_, item)| item).collect(), next)
    }
}

pub(super) fn json(status: u16, body: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), axum::Json(body)).into_response()
}

pub(super) fn streamed(kind: &'static str, chunks: impl Stream<Item = String> + Send + 'static) -> Response {
    (
        [("content-type", kind)],
        Body::from_stream(chunks.map(Ok::<_, Infallible>)),
    )
        .into_response()
}

pub(super) fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap().as_millis().try_into().unwrap()
}

pub(super) fn strings_in(list: &Value) -> impl Iterator<Item = String> {
    list.as_array()
        .into_iter()
        .flatten()
        .map(|text| text.as_str().unwrap().to_owned())
}
