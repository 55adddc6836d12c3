//! Axum extractors that reject a request with E2B's JSON error, where axum's own would answer in plain text.

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use crate::failure::{ApiResult, Failure};

const MAX_BODY_BYTES: usize = 1 << 20;

/// The URL's query.
pub(crate) struct QueryParams<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for QueryParams<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(params)| Self(params))
            .map_err(malformed)
    }
}

/// A body of JSON. An empty body sets no option.
pub(crate) struct JsonBody<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let body = axum::body::to_bytes(request.into_body(), MAX_BODY_BYTES).await;
        let body = body.map_err(|_| Failure::too_large("the body is cut short, or over the limit of 1MiB"))?;
        serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map(Self)
            .map_err(malformed)
    }
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("the request is malformed: {cause}"))
}
