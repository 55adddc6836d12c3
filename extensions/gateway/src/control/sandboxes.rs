//! Requests about one sandbox or snapshot.

use std::num::NonZero;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use sandkit_core::{ByteSize, Network, SnapshotKind};
use sandkit_e2b_protocol::control::{
    self, ALL_ADDRESSES, ActionRequest, ForkResult, NetworkConfig, Retention, SandboxAccess, SandboxDetail, Snapshot,
};

use super::create::{self, DEFAULT_TIMEOUT_SECONDS};
use super::{ManagerState, PathSandbox};
use crate::extract::JsonBody;
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::manager::{Memory, OnTimeout, SandboxDescriptor, SandboxManager, SnapshotDescriptor};

/// The version of envd that the gateway imitates. E2B's SDK decides from this version which features to use.
const ENVD_VERSION: &str = "0.6.13";
const DEFAULT_FORK_TIMEOUT_SECONDS: u64 = 15;
const MAX_CLONES: usize = 100;

/// What a client needs to reach the sandbox, its tokens included.
pub(super) fn access(manager: &SandboxManager, descriptor: &SandboxDescriptor) -> SandboxAccess {
    SandboxAccess {
        template_id: descriptor.template.clone(),
        sandbox_id: descriptor.id.clone(),
        client_id: "sandkit".into(),
        envd_version: ENVD_VERSION.into(),
        envd_access_token: Some(descriptor.access_token.clone()),
        traffic_access_token: descriptor.issued_traffic_token(),
        domain: manager.settings.domain.clone(),
    }
}

#[allow(clippy::cast_possible_truncation, reason = "there are at most 4096")]
pub(super) fn cores(descriptor: &SandboxDescriptor) -> u32 {
    let host_cores = || std::thread::available_parallelism().map_or(1, NonZero::get) as u32;
    descriptor
        .limits
        .cpus
        .map_or_else(host_cores, |cores| cores.ceil() as u32)
}

/// The sandbox as E2B describes one. A size that has no limit is 0.
pub(super) fn detail(manager: &SandboxManager, descriptor: &SandboxDescriptor) -> SandboxDetail {
    let mebibytes = |limit: Option<ByteSize>| limit.map_or(0, |size| size.as_u64() >> 20);
    let allowed = if let Network::Allow(rules) = &descriptor.network {
        Some(rules.clone())
    } else {
        None
    };
    SandboxDetail {
        access: access(manager, descriptor),
        started_at: descriptor.started_at,
        end_at: descriptor.end_at,
        cpu_count: cores(descriptor),
        memory_mb: mebibytes(descriptor.limits.memory),
        disk_size_mb: mebibytes(descriptor.limits.disk),
        state: if descriptor.paused {
            control::State::Paused
        } else {
            control::State::Running
        },
        paused_retention_seconds: descriptor.lifecycle.retention.map(u64::from),
        expires_at: if descriptor.paused { descriptor.deadline() } else { None },
        metadata: Some(descriptor.metadata.clone()),
        allow_internet_access: Some(descriptor.network == Network::Public),
        network: Some(NetworkConfig {
            deny_out: allowed.as_ref().map(|_| vec![ALL_ADDRESSES.into()]),
            allow_out: allowed,
            allow_public_traffic: Some(descriptor.traffic_token.is_none()),
            mask_request_host: descriptor.masked_host.clone(),
            ..NetworkConfig::default()
        }),
        lifecycle: Some(control::Lifecycle {
            auto_resume: descriptor.lifecycle.auto_resume,
            on_timeout: if descriptor.lifecycle.on_timeout == OnTimeout::Kill {
                "kill"
            } else {
                "pause"
            },
        }),
    }
}

pub(super) fn describe_snapshot(snapshot: &SnapshotDescriptor) -> Snapshot {
    Snapshot {
        snapshot_id: snapshot.id.clone(),
        names: Vec::from_iter(snapshot.is_named.then(|| snapshot.id.clone())),
    }
}

pub(super) async fn info(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
) -> Json<SandboxDetail> {
    Json(gateway_sandbox.with_descriptor(|descriptor| detail(&manager, descriptor)))
}

/// E2B's logs are those of envd and of its virtual machine, and a sandbox here has neither.
pub(super) async fn logs(_: PathSandbox) -> Failure {
    Failure::unsupported(
        "this server does not offer a sandbox's logs: its operator reads what happened there with `sandkit log`",
    )
}

pub(super) async fn kill(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
) -> ApiResult<StatusCode> {
    gateway_sandbox.kill(&manager).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn connect(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<ActionRequest>,
) -> ApiResult<(StatusCode, Json<SandboxAccess>)> {
    refuse_unknown_options(&request.unknown_fields)?;
    let timeout = create::timeout(request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS))?;
    let was_paused = gateway_sandbox
        .resume_and_extend(&manager, timeout, Memory::from_option(request.memory))
        .await?;
    let status = if was_paused {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok((
        status,
        Json(gateway_sandbox.with_descriptor(|descriptor| access(&manager, descriptor))),
    ))
}

pub(super) async fn set_timeout(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<ActionRequest>,
) -> ApiResult<StatusCode> {
    refuse_unknown_options(&request.unknown_fields)?;
    let timeout = create::timeout(
        request
            .timeout
            .ok_or_else(|| Failure::invalid("`timeout` is missing"))?,
    )?;
    gateway_sandbox
        .set_timeout(&manager, timeout)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// `requireHealthyGuest` always holds, since a pause fails if the sandbox does not answer.
pub(super) async fn pause(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<ActionRequest>,
) -> ApiResult<StatusCode> {
    refuse_unknown_options(&request.unknown_fields)?;
    let was_running = gateway_sandbox
        .pause(&manager, Memory::from_option(request.memory))
        .await?;
    if was_running {
        Ok(StatusCode::NO_CONTENT)
    } else {
        Err(Failure::conflict("the sandbox is already paused"))
    }
}

pub(super) async fn set_retention(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(wanted): JsonBody<Retention>,
) -> ApiResult<StatusCode> {
    let seconds = create::retention(wanted.paused_retention_seconds)?;
    gateway_sandbox
        .set_retention(&manager, seconds)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn set_network(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(config): JsonBody<NetworkConfig>,
) -> ApiResult<StatusCode> {
    if config.allow_public_traffic.is_some() || config.mask_request_host.is_some() {
        return Err(Failure::invalid(
            "`allowPublicTraffic` and `maskRequestHost` are set only at creation",
        ));
    }
    gateway_sandbox
        .set_network(&manager, create::network(&manager.settings, &config)?)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn snapshot(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<ActionRequest>,
) -> ApiResult<(StatusCode, Json<Snapshot>)> {
    refuse_unknown_options(&request.unknown_fields)?;
    let kind = if request.memory == Some(false) {
        SnapshotKind::Files
    } else {
        SnapshotKind::Memory
    };
    let snapshot = manager.create_snapshot(&gateway_sandbox, kind, request.name).await?;
    Ok((StatusCode::CREATED, Json(describe_snapshot(&snapshot))))
}

pub(super) async fn fork(
    State(manager): ManagerState,
    PathSandbox(gateway_sandbox): PathSandbox,
    JsonBody(request): JsonBody<ActionRequest>,
) -> ApiResult<(StatusCode, Json<Vec<ForkResult>>)> {
    refuse_unknown_options(&request.unknown_fields)?;
    let count = request.count.unwrap_or(1);
    if !(1..=MAX_CLONES).contains(&count) {
        return Err(Failure::invalid(format!("`count` is from 1 to {MAX_CLONES}")));
    }
    let timeout = create::timeout(request.timeout.unwrap_or(DEFAULT_FORK_TIMEOUT_SECONDS))?;
    let clones = manager.fork(&gateway_sandbox, count, timeout).await?;
    let results = clones.into_iter().map(|clone| match clone {
        Ok(clone) => ForkResult::Sandbox(clone.with_descriptor(|descriptor| access(&manager, descriptor))),
        Err(failure) => ForkResult::Error(failure.into_api_error()),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}
