//! Sends each request to the control plane, to envd, to the interpreter or to a sandbox's port, and logs it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use futures_util::{TryStreamExt, stream};
use sandkit_core::Capability;
use sandkit_e2b_protocol::{ENVD_PORT, INTERPRETER_PORT, header};
use tower::ServiceExt;
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer, ExposeHeaders};

use crate::failure::Failure;
use crate::manager::SandboxManager;
use crate::target::Target;
use crate::{Gateway, control, envd, interpreter, keys, ports};

/// How long a client may stall in the middle of a request's body.
const BODY_SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a browser may remember that a request is allowed.
const PREFLIGHT_LIFETIME: Duration = Duration::from_secs(600);
/// The one call whose body may rightly be silent for any time, since a person types it.
const STREAM_INPUT_PATH: &str = "/process.Process/StreamInput";

/// The layer that is added last sees a request first.
pub(crate) fn router(manager: &Arc<SandboxManager>) -> Router {
    let interpreter_routes = interpreter::routes(manager)
        .fallback(unknown_route)
        .method_not_allowed_fallback(unknown_route)
        .with_state(Arc::clone(manager));
    let mut router = control::routes(manager)
        .merge(envd::routes())
        .fallback(unknown_route)
        .method_not_allowed_fallback(unknown_route)
        .layer(middleware::from_fn_with_state(
            (Arc::clone(manager), interpreter_routes),
            route_by_target,
        ));
    if !manager.settings.cors_origins.is_empty() {
        router = router.layer(cors(&manager.settings.cors_origins));
    }
    router
        .layer(middleware::from_fn_with_state(
            Arc::clone(manager),
            forward_to_user_port,
        ))
        .layer(middleware::from_fn(log_request))
        .with_state(Arc::clone(manager))
}

/// Keys and tokens travel in headers, so a page gains nothing by the browser's cookies, and those stay refused.
fn cors(origins: &[String]) -> CorsLayer {
    let allowed = if origins.iter().any(|origin| origin == "*") {
        AllowOrigin::any()
    } else {
        AllowOrigin::list(origins.iter().filter_map(|origin| origin.parse().ok()))
    };
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods(AllowMethods::mirror_request())
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(ExposeHeaders::any())
        .max_age(PREFLIGHT_LIFETIME)
}

/// Never logs the query, because signatures and tokens travel there, nor the path of a request for the user's own
/// server, which may hold a token too. For a streamed response, the time runs until the response's headers.
async fn log_request(request: Request, next: Next) -> Response {
    let started = Instant::now();
    let method = request.method().clone();
    let path = request.uri().path().to_owned();
    let target = Target::of(request.headers());
    let user_port = target
        .as_ref()
        .map(|target| target.port)
        .filter(|port| *port != ENVD_PORT);
    let sandbox_id = match target {
        Some(target) => Some(target.sandbox_id),
        None => path.split('/').find(|segment| keys::is_id(segment)).map(str::to_owned),
    };
    let response = next.run(request).await;
    tracing::info!(
        %method,
        path = user_port.is_none().then(|| tracing::field::debug(&path)),
        port = user_port,
        sandbox = sandbox_id.map(tracing::field::debug),
        status = response.status().as_u16(),
        elapsed = ?started.elapsed(),
        "answered a request"
    );
    response
}

/// Handles requests for a server of the user's, which answers browsers by its own rules.
async fn forward_to_user_port(State(manager): State<Arc<SandboxManager>>, request: Request, next: Next) -> Response {
    let is_own_port = |target: &Target| match target.port {
        ENVD_PORT => true,
        INTERPRETER_PORT => manager
            .find(&target.sandbox_id)
            .is_some_and(|found| found.with_descriptor(|descriptor| descriptor.traits.has_interpreter)),
        _ => false,
    };
    match Target::of(request.headers()) {
        Some(target) if !is_own_port(&target) => ports::forward(&manager, &target.sandbox_id, target.port, request)
            .await
            .into_response(),
        _ => next.run(request).await,
    }
}

/// Handles requests for the interpreter, and the gateway's own `/health`. Other requests are routed by their path.
async fn route_by_target(
    State((manager, interpreter_routes)): State<(Arc<SandboxManager>, Router)>,
    request: Request,
    next: Next,
) -> Response {
    match Target::of(request.headers()) {
        Some(target) if target.port == INTERPRETER_PORT => {
            let request = request.map(fail_after_silence);
            interpreter_routes.oneshot(request).await.into_response()
        }
        None if request.uri().path() == "/health" => gateway_health(&manager.settings),
        _ if request.uri().path() == STREAM_INPUT_PATH => next.run(request).await,
        _ => next.run(request.map(fail_after_silence)).await,
    }
}

fn fail_after_silence(body: Body) -> Body {
    let chunks = stream::try_unfold(body.into_data_stream(), |mut chunks| async move {
        let next = tokio::time::timeout(BODY_SILENCE_TIMEOUT, chunks.try_next()).await?;
        Ok::<_, io::Error>(next.map_err(io::Error::other)?.map(|chunk| (chunk, chunks)))
    });
    Body::from_stream(chunks)
}

/// Tells sandkit's own `e2b` backend the isolation and capabilities here, for which E2B's protocol has no field.
fn gateway_health(settings: &Gateway) -> Response {
    let capabilities: Vec<_> = settings.backend.capabilities().iter().map(Capability::name).collect();
    let headers = [
        (header::ISOLATION, settings.backend.isolation().to_string()),
        (header::CAPABILITIES, capabilities.join(",")),
    ];
    (StatusCode::NO_CONTENT, headers).into_response()
}

async fn unknown_route(request: Request) -> Failure {
    Failure::unsupported(format!(
        "this server does not offer {} {}",
        request.method(),
        request.uri().path()
    ))
}
