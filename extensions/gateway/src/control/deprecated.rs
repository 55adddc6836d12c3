//! The routes that E2B has replaced with `connect` and `timeout`, and that older clients still call.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use sandkit_core::Capability;
use sandkit_e2b_protocol::control::{SandboxAccess, UnknownFields};
use serde::Deserialize;

use super::sandboxes::access;
use super::{ManagerState, PathSandbox, create};
use crate::extract::JsonBody;
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::manager::{Memory, OnTimeout};

/// E2B's default for both routes, and the least that a refresh grants.
const SHORT_TIMEOUT_SECONDS: u32 = 15;
const MAX_REFRESH_SECONDS: u32 = 3600;

#[derive(Deserialize)]
pub(super) struct RefreshRequest {
    duration: Option<u32>,
    #[serde(flatten)]
    unknown_fields: UnknownFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ResumeRequest {
    timeout: Option<u64>,
    auto_pause: Option<bool>,
    memory: Option<bool>,
    #[serde(flatten)]
    unknown_fields: UnknownFields,
}

pub(super) async fn refresh(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<RefreshRequest>,
) -> ApiResult<StatusCode> {
    refuse_unknown_options(&request.unknown_fields)?;
    let seconds = request.duration.unwrap_or(0).max(SHORT_TIMEOUT_SECONDS);
    if seconds > MAX_REFRESH_SECONDS {
        return Err(Failure::invalid(format!("`duration` is at most {MAX_REFRESH_SECONDS}")));
    }
    gateway_sandbox.extend_timeout(&manager, seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn resume(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<ResumeRequest>,
) -> ApiResult<(StatusCode, Json<SandboxAccess>)> {
    refuse_unknown_options(&request.unknown_fields)?;
    let timeout = create::timeout(request.timeout.unwrap_or(SHORT_TIMEOUT_SECONDS.into()))?;
    let memory = Memory::from_option(request.memory);
    let (is_paused, on_timeout) =
        gateway_sandbox.with_descriptor(|descriptor| (descriptor.paused, descriptor.lifecycle.on_timeout));
    if !is_paused {
        return Err(Failure::conflict("the sandbox is already running"));
    }
    // This comes first, so that a short timeout cannot kill a sandbox that is to pause.
    match (request.auto_pause, on_timeout) {
        (Some(true), OnTimeout::Kill) => {
            manager
                .settings
                .backend
                .capabilities()
                .require(Capability::Pause, "`autoPause`")?;
            gateway_sandbox.set_on_timeout(&manager, OnTimeout::Pause).await?;
        }
        (Some(false), _) => gateway_sandbox.set_on_timeout(&manager, OnTimeout::Kill).await?,
        _ => {}
    }
    gateway_sandbox.resume_and_extend(&manager, timeout, memory).await?;
    let access = gateway_sandbox.with_descriptor(|descriptor| access(&manager, descriptor));
    Ok((StatusCode::CREATED, Json(access)))
}
