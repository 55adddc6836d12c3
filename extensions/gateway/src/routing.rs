//! Sends each request to the control plane, to envd or to a sandbox's port, and logs it.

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
use sandkit_e2b_protocol::{ENVD_PORT, header};

use crate::failure::Failure;
use crate::manager::SandboxManager;
use crate::target::Target;
use crate::{Gateway, control, envd, keys, ports};

/// How long a client may stall in the middle of a request's body.
const BODY_SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// The one call whose body may rightly be silent for any time, since a person types it.
const STREAM_INPUT_PATH: &str = "/process.Process/StreamInput";

pub(crate) fn router(manager: &Arc<SandboxManager>) -> Router {
    control::routes(manager)
        .merge(envd::routes())
        .fallback(unknown_route)
        .method_not_allowed_fallback(unknown_route)
        .layer(middleware::from_fn_with_state(Arc::clone(manager), route_by_target))
        .layer(middleware::from_fn(log_request))
        .with_state(Arc::clone(manager))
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

/// Handles requests for a sandbox's port, and the gateway's own `/health`. Other requests are routed by their path.
async fn route_by_target(State(manager): State<Arc<SandboxManager>>, request: Request, next: Next) -> Response {
    match Target::of(request.headers()) {
        Some(Target { sandbox_id, port }) if port != ENVD_PORT => ports::forward(&manager, &sandbox_id, port, request)
            .await
            .into_response(),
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
