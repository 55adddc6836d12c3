//! The control plane: what an API key can do.

mod create;
mod listing;
mod metrics;
mod sandboxes;

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header::AUTHORIZATION};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Router};
pub(crate) use metrics::Samples;
use sandkit_e2b_protocol::header;
use serde::de::DeserializeOwned;

use crate::failure::{Answer, Failure};
use crate::fleet::{Fleet, Hosted};
use crate::keys::Owner;

const MAX_BODY: usize = 1 << 20;

type Shared = State<Arc<Fleet>>;
type Caller = Extension<Owner>;

pub(crate) fn routes(fleet: &Arc<Fleet>) -> Router<Arc<Fleet>> {
    Router::new()
        .route("/sandboxes", post(create::create).get(listing::running))
        .route("/v2/sandboxes", post(create::create).get(listing::sandboxes))
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/snapshots", post(sandboxes::snapshot))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/metrics", get(metrics::metrics))
        .route("/snapshots", get(listing::snapshots))
        .route("/templates/{*id}", delete(sandboxes::delete_snapshot))
        .route_layer(middleware::from_fn_with_state(Arc::clone(fleet), admit))
}

/// Checks the key, and then sees the request through even if its client leaves.
async fn admit(State(fleet): Shared, mut request: Request, next: Next) -> Answer<Response> {
    let headers = request.headers();
    let bearer = || headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    let offered = headers.get(header::API_KEY).map(|key| key.as_bytes()).or_else(bearer);
    let owner = offered.and_then(|key| Owner::among(&fleet.settings.api_keys, key));
    request
        .extensions_mut()
        .insert(owner.ok_or_else(|| Failure::unauthenticated("the API key is missing or wrong"))?);
    let answered = fleet.changes.spawn(next.run(request)).await;
    answered.map_err(|cause| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", cause.to_string()))
}

/// The caller's sandbox that the path names.
struct Named(Arc<Hosted>);

impl FromRequestParts<Arc<Fleet>> for Named {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> Answer<Self> {
        let Path(id) = Path::<String>::from_request_parts(parts, fleet)
            .await
            .map_err(malformed)?;
        let Extension(owner) = Caller::from_request_parts(parts, fleet).await.map_err(malformed)?;
        fleet.owned(&owner, &id).map(Self)
    }
}

/// A query, whose rejection is JSON too.
pub(crate) struct Asked<T>(pub(crate) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Asked<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(asked)| Self(asked))
            .map_err(malformed)
    }
}

/// A body of JSON. An empty one sets no option.
struct Options<T>(T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Options<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Answer<Self> {
        let body = axum::body::to_bytes(request.into_body(), MAX_BODY).await;
        let body = body.map_err(|_| Failure::too_large("the body is cut short, or over the limit of 1MiB"))?;
        serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map(Self)
            .map_err(malformed)
    }
}

fn malformed(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("the request is malformed: {cause}"))
}
