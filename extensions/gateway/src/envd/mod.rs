//! The routes of envd, the daemon in E2B's sandboxes, answered with calls on a sandkit sandbox.

mod accounts;
mod commands;
mod compose;
mod entries;
mod filesystem;
mod processes;
mod rpc;
mod transfer;
mod watch;

use std::sync::Arc;

pub(crate) use accounts::Accounts;
use accounts::User;
use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
pub(crate) use commands::{CommandDescriptor, Commands};
use sandkit_core::GuestPath;
use sandkit_e2b_protocol::header;
pub(crate) use watch::Watchers;

use crate::failure::{ApiResult, Failure};
use crate::keys;
use crate::manager::{BackendSandbox, GatewaySandbox, SandboxManager};
use crate::target::Target;

pub(crate) fn routes() -> Router<Arc<SandboxManager>> {
    Router::new()
        .route("/health", get(health))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/files/compose", post(compose::compose))
        .route("/process.Process/{method}", post(handle_rpc))
        .route("/filesystem.Filesystem/{method}", post(handle_rpc))
}

pub(crate) async fn health(State(manager): State<Arc<SandboxManager>>, headers: HeaderMap) -> ApiResult<StatusCode> {
    target_sandbox(&manager, &headers)?.running()?.sandbox.info().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Authenticates a Connect RPC, and dispatches it to its service.
async fn handle_rpc(
    State(manager): State<Arc<SandboxManager>>,
    Path(method): Path<String>,
    request: Request,
) -> Response {
    let gateway_sandbox = authenticate(&manager, request.headers());
    let backend_sandbox = match async { gateway_sandbox?.running_or_resumed(&manager).await }.await {
        Ok(backend_sandbox) => backend_sandbox,
        Err(failure) => return failure.into_response(),
    };
    let is_process = request.uri().path().starts_with("/process.");
    let call = rpc::RpcCall::new(&manager, request);
    let is_stream = call.is_stream();
    let user_name = requested_user(&call.headers);
    let response = async {
        let user = backend_sandbox.accounts.user(&backend_sandbox, &user_name?).await?;
        let context = UserContext { backend_sandbox, user };
        if is_process {
            processes::dispatch(&method, context, call).await
        } else {
            filesystem::dispatch(&method, context, call).await
        }
    };
    response
        .await
        .unwrap_or_else(|failure| rpc::error_response(failure, is_stream))
}

pub(crate) fn target_sandbox(manager: &SandboxManager, headers: &HeaderMap) -> ApiResult<Arc<GatewaySandbox>> {
    let target = Target::of(headers).ok_or_else(|| Failure::invalid("the header E2b-Sandbox-Id is missing"))?;
    manager.find(&target.sandbox_id).ok_or_else(Failure::not_running)
}

/// The sandbox, if the request has its token.
pub(crate) fn authenticate(manager: &SandboxManager, headers: &HeaderMap) -> ApiResult<Arc<GatewaySandbox>> {
    let gateway_sandbox = target_sandbox(manager, headers)?;
    let offered = headers
        .get(header::ACCESS_TOKEN)
        .map_or(&[][..], |token| token.as_bytes());
    let is_valid =
        gateway_sandbox.with_descriptor(|descriptor| keys::constant_time_eq(offered, &descriptor.access_token));
    if is_valid {
        Ok(gateway_sandbox)
    } else {
        Err(Failure::unauthenticated("the access token is missing or wrong"))
    }
}

/// The user name in the request's Basic authorization. An empty name means the sandbox's own user.
fn requested_user(headers: &HeaderMap) -> ApiResult<String> {
    let Some(encoded) = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.as_bytes().strip_prefix(b"Basic "))
    else {
        return Ok(String::new());
    };
    let decoded = BASE64_STANDARD
        .decode(encoded)
        .ok()
        .and_then(|bytes| String::from_utf8(bytes).ok());
    let name = decoded.and_then(|text| Some(text.split_once(':')?.0.to_owned()));
    name.ok_or_else(|| Failure::unauthenticated("the header Authorization names no user"))
}

/// The folder in which the sandbox's own user starts a command.
pub(crate) async fn default_folder(backend_sandbox: &Arc<BackendSandbox>) -> ApiResult<GuestPath> {
    let context = UserContext {
        user: backend_sandbox.accounts.user(backend_sandbox, "").await?,
        backend_sandbox: Arc::clone(backend_sandbox),
    };
    context.resolve("")
}

/// A sandbox, and the user in it as whom a request acts.
#[derive(Clone)]
struct UserContext {
    backend_sandbox: Arc<BackendSandbox>,
    user: User,
}
