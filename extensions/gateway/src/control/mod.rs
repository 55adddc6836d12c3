//! E2B's control plane: the REST routes that need an API key, and the upload to a link that one of them has signed.

mod create;
mod deprecated;
mod listing;
mod metrics;
mod sandboxes;
mod templates;

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Router};
pub(crate) use metrics::Samples;
use sandkit_e2b_protocol::header;

use crate::extract::{PathParams, malformed};
use crate::failure::{ApiResult, Failure};
use crate::keys::Tenant;
use crate::manager::{GatewaySandbox, SandboxManager};
use crate::templates::Uploads;

type ManagerState = State<Arc<SandboxManager>>;
type Caller = Extension<Tenant>;

pub(crate) fn routes(manager: &Arc<SandboxManager>) -> Router<Arc<SandboxManager>> {
    Router::new()
        .route("/sandboxes", post(create::create).get(listing::running))
        .route("/v2/sandboxes", post(create::create).get(listing::sandboxes))
        .route("/sandboxes/{id}", get(sandboxes::info).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(deprecated::refresh))
        .route("/sandboxes/{id}/resume", post(deprecated::resume))
        .route("/sandboxes/{id}/logs", get(sandboxes::logs))
        .route("/v2/sandboxes/{id}/logs", get(sandboxes::logs))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/paused-retention", put(sandboxes::set_retention))
        .route("/sandboxes/{id}/network", put(sandboxes::set_network))
        .route("/sandboxes/{id}/snapshots", post(sandboxes::snapshot))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/metrics", get(metrics::metrics))
        .route("/snapshots", get(listing::snapshots))
        .route("/v3/templates", post(templates::request_build))
        .route("/templates/{id}/files/{hash}", get(templates::upload_link))
        .route("/v2/templates/{id}/builds/{build}", post(templates::start_build))
        .route("/templates/{id}/builds/{build}/status", get(templates::build_status))
        .route("/templates/aliases/{name}", get(templates::exists))
        .route(
            "/templates/tags",
            post(templates::assign_tags).delete(templates::remove_tags),
        )
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}", delete(templates::delete))
        .route("/templates/{id}/{name}", delete(templates::delete))
        .route_layer(middleware::from_fn_with_state(Arc::clone(manager), authenticate))
        .route(Uploads::PATH, put(templates::upload))
}

/// Checks the API key. The handler then runs in a task of its own, so that a client that disconnects cannot cancel
/// a change halfway.
async fn authenticate(State(manager): ManagerState, mut request: Request, next: Next) -> ApiResult<Response> {
    let headers = request.headers();
    let bearer = || headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ");
    let offered = headers.get(header::API_KEY).map(|key| key.as_bytes()).or_else(bearer);
    let tenant = offered.and_then(|key| Tenant::authenticate(&manager.settings.api_keys, key));
    let tenant = tenant.ok_or_else(|| Failure::unauthenticated("the API key is missing or wrong"))?;
    request.extensions_mut().insert(tenant);
    let response = manager.tasks.spawn(next.run(request)).await;
    response.map_err(|cause| Failure::internal(cause.to_string()))
}

/// The caller's sandbox that the path names.
struct PathSandbox(Arc<GatewaySandbox>);

impl FromRequestParts<Arc<SandboxManager>> for PathSandbox {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, manager: &Arc<SandboxManager>) -> ApiResult<Self> {
        let PathParams(id) = PathParams::<String>::from_request_parts(parts, manager).await?;
        let Extension(tenant) = Caller::from_request_parts(parts, manager).await.map_err(malformed)?;
        manager.find_for_tenant(&tenant, &id).map(Self)
    }
}
