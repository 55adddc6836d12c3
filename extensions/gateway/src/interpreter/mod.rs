//! The routes of E2B's code interpreter, answered with sandkit's own interpreter.
//!
//! E2B's SDK sends the access token only with a cell. To its calls on contexts it adds only the traffic token, so a
//! sandbox with an interpreter always has one of those, and no route here is open to whoever knows the sandbox's id.

mod messages;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use sandkit_core::{ByteSize, Capability};
use sandkit_e2b_protocol::control::UnknownFields;
use sandkit_interpreter::{Cell, Context, ContextOptions, Interpreter};
use serde::{Deserialize, Serialize};

use crate::extract::{JsonBody, PathParams};
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::manager::{BackendSandbox, GatewaySandbox, SandboxManager};
use crate::{envd, keys};

const OUTPUT_CAP: ByteSize = ByteSize::mib(64);
const MAX_REQUEST_MIB: usize = 16;
const MAX_CONTEXTS: usize = 100;
const DEFAULT_LANGUAGE: &str = "python";

type ManagerState = State<Arc<SandboxManager>>;

pub(crate) fn routes(manager: &Arc<SandboxManager>) -> Router<Arc<SandboxManager>> {
    let with_manager = Arc::clone(manager);
    let contexts = Router::new()
        .route("/contexts", get(list_contexts).post(create_context))
        .route("/contexts/{id}", delete(close_context))
        .route("/contexts/{id}/restart", post(restart_context))
        .route_layer(middleware::from_fn_with_state(with_manager, require_either_token));
    Router::new()
        .route("/execute", post(execute))
        .route_layer(middleware::from_fn_with_state(
            Arc::clone(manager),
            require_access_token,
        ))
        .merge(contexts)
        .route("/health", get(health))
}

/// The sandbox's interpreter. As on E2B, its kernels run as root and start in the folder of the sandbox's user.
pub(crate) async fn of(backend_sandbox: &Arc<BackendSandbox>) -> ApiResult<Interpreter> {
    let make = async || {
        let sandbox = &backend_sandbox.sandbox;
        let interpreter = Interpreter::new(sandbox).workdir(envd::default_folder(backend_sandbox).await?);
        Ok(if sandbox.capabilities().supports(Capability::SeveralUsers) {
            interpreter.as_user("root")
        } else {
            interpreter
        })
    };
    backend_sandbox.interpreter.get_or_try_init(make).await.cloned()
}

/// Starts Python's default context, so that the first cell does not wait for a kernel.
pub(crate) async fn start_kernel(backend_sandbox: &Arc<BackendSandbox>) -> ApiResult<()> {
    of(backend_sandbox).await?.default_context(DEFAULT_LANGUAGE).await?;
    Ok(())
}

async fn require_access_token(State(manager): ManagerState, request: Request, next: Next) -> ApiResult<Response> {
    let gateway_sandbox = envd::authenticate(&manager, request.headers())?;
    run_with_interpreter(&manager, &gateway_sandbox, request, next).await
}

async fn require_either_token(State(manager): ManagerState, request: Request, next: Next) -> ApiResult<Response> {
    let gateway_sandbox = envd::target_sandbox(&manager, request.headers())?;
    let token = gateway_sandbox.with_descriptor(|descriptor| descriptor.issued_traffic_token());
    if !token.is_some_and(|token| keys::has_traffic_token(request.headers(), &token)) {
        return require_access_token(State(manager), request, next).await;
    }
    run_with_interpreter(&manager, &gateway_sandbox, request, next).await
}

/// Passes an authenticated request on to its route, with the sandbox's interpreter.
async fn run_with_interpreter(
    manager: &Arc<SandboxManager>,
    gateway_sandbox: &Arc<GatewaySandbox>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    let interpreter = of(&gateway_sandbox.running_or_resumed(manager).await?).await?;
    request.extensions_mut().insert(interpreter);
    Ok(next.run(request).await)
}

async fn health(manager: ManagerState, headers: HeaderMap) -> ApiResult<StatusCode> {
    envd::health(manager, headers).await.map(|_| StatusCode::OK)
}

#[derive(Deserialize)]
struct ExecuteRequest {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<std::collections::BTreeMap<String, String>>,
    #[serde(flatten)]
    unknown_fields: UnknownFields,
}

async fn execute(
    State(manager): ManagerState,
    Extension(interpreter): Extension<Interpreter>,
    JsonBody(request): JsonBody<ExecuteRequest, MAX_REQUEST_MIB>,
) -> ApiResult<Response> {
    refuse_unknown_options(&request.unknown_fields)?;
    let context = match (&request.context_id, &request.language) {
        (Some(_), Some(_)) => return Err(Failure::invalid("give `context_id` or `language`, and not both")),
        (Some(id), None) => interpreter.open_context(id).await?,
        (None, language) => {
            let language = language.as_deref().unwrap_or(DEFAULT_LANGUAGE);
            interpreter.default_context(language).await?
        }
    };
    // The SDK sends no timeout. It hangs up instead, which drops the events and so interrupts the cell.
    let mut cell = Cell::new(request.code).no_timeout().output_cap(OUTPUT_CAP);
    for (name, value) in request.env_vars.unwrap_or_default() {
        cell = cell.env(name, value);
    }
    let events = context.stream(cell).await?;
    Ok(messages::respond(events, manager.shutdown_token.clone()))
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
    #[serde(flatten)]
    unknown_fields: UnknownFields,
}

#[derive(Serialize)]
struct ContextInfo {
    id: String,
    language: String,
    cwd: String,
}

fn describe(context: &Context) -> ContextInfo {
    ContextInfo {
        id: context.id().to_owned(),
        language: context.language().to_owned(),
        cwd: String::from_utf8_lossy(context.cwd().as_bytes()).into_owned(),
    }
}

async fn create_context(
    Extension(interpreter): Extension<Interpreter>,
    JsonBody(request): JsonBody<NewContext>,
) -> ApiResult<Json<ContextInfo>> {
    refuse_unknown_options(&request.unknown_fields)?;
    if interpreter.contexts().await?.len() >= MAX_CONTEXTS {
        return Err(Failure::too_many(format!(
            "the sandbox has reached its limit of {MAX_CONTEXTS} contexts: remove one"
        )));
    }
    let mut options = ContextOptions::new().language(request.language.as_deref().unwrap_or(DEFAULT_LANGUAGE));
    if let Some(cwd) = request.cwd {
        options = options.cwd(cwd);
    }
    Ok(Json(describe(&interpreter.create_context(options).await?)))
}

/// On E2B, Python's default context exists from the sandbox's start, and so comes first.
async fn list_contexts(Extension(interpreter): Extension<Interpreter>) -> ApiResult<Json<Vec<ContextInfo>>> {
    let default = interpreter.default_context(DEFAULT_LANGUAGE).await?;
    let mut contexts = interpreter.contexts().await?;
    if !contexts.iter().any(|context| context.id() == default.id()) {
        default.restart().await?;
        contexts.push(default.clone());
    }
    contexts.sort_by_key(|context| context.id() != default.id());
    Ok(Json(contexts.iter().map(describe).collect()))
}

async fn restart_context(
    Extension(interpreter): Extension<Interpreter>,
    PathParams(id): PathParams<String>,
) -> ApiResult<()> {
    Ok(interpreter.open_context(&id).await?.restart().await?)
}

async fn close_context(
    Extension(interpreter): Extension<Interpreter>,
    PathParams(id): PathParams<String>,
) -> ApiResult<()> {
    Ok(interpreter.open_context(&id).await?.close().await?)
}
