//! E2B's control plane: the REST routes that need an API key.

mod create;
mod listing;
mod metrics;
mod sandboxes;

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Router};
pub(crate) use metrics::Samples;
use sandkit_e2b_protocol::header;

use crate::extract::malformed;
use crate::failure::{ApiResult, Failure};
use crate::fleet::{Fleet, HostedSandbox};
use crate::keys::Tenant;

type FleetState = State<Arc<Fleet>>;
type Caller = Extension<Tenant>;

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
        .route_layer(middleware::from_fn_with_state(Arc::clone(fleet), authenticate))
}

/// Checks the API key. The handler then runs in a task of its own, so that a client that disconnects cannot cancel
/// a change halfway.
async fn authenticate(State(fleet): FleetState, mut request: Request, next: Next) -> ApiResult<Response> {
    let headers = request.headers();
    let bearer = || headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    let offered = headers.get(header::API_KEY).map(|key| key.as_bytes()).or_else(bearer);
    let tenant = offered.and_then(|key| Tenant::authenticate(&fleet.settings.api_keys, key));
    let tenant = tenant.ok_or_else(|| Failure::unauthenticated("the API key is missing or wrong"))?;
    request.extensions_mut().insert(tenant);
    let response = fleet.changes.spawn(next.run(request)).await;
    response.map_err(|cause| Failure::internal(cause.to_string()))
}

/// The caller's sandbox that the path names.
struct PathSandbox(Arc<HostedSandbox>);

impl FromRequestParts<Arc<Fleet>> for PathSandbox {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, fleet: &Arc<Fleet>) -> ApiResult<Self> {
        let Path(id) = Path::<String>::from_request_parts(parts, fleet)
            .await
            .map_err(malformed)?;
        let Extension(tenant) = Caller::from_request_parts(parts, fleet).await.map_err(malformed)?;
        fleet.owned(&tenant, &id).map(Self)
    }
}
