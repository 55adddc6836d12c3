//! Axum extractors that reject a request with E2B's JSON error, where axum's own would answer in plain text.

use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use crate::failure::{ApiResult, Failure};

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

/// The parameters in the URL's path.
pub(crate) struct PathParams<T>(pub(crate) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for PathParams<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let Path(params) = Path::from_request_parts(parts, state).await.map_err(malformed)?;
        Ok(Self(params))
    }
}

/// A body of JSON, of at most `MAX_MIB` mebibytes. An empty body sets no option.
pub(crate) struct JsonBody<T, const MAX_MIB: usize = 1>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync, const MAX_MIB: usize> FromRequest<S> for JsonBody<T, MAX_MIB> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let body = axum::body::to_bytes(request.into_body(), MAX_MIB << 20).await;
        let body =
            body.map_err(|_| Failure::too_large(format!("the body is cut short, or over the limit of {MAX_MIB}MiB")))?;
        serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map(Self)
            .map_err(malformed)
    }
}

pub(crate) fn malformed(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("the request is malformed: {cause}"))
}
