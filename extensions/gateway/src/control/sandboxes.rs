//! Requests about one sandbox or snapshot.

use std::num::NonZero;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use sandkit_core::{ByteSize, Network, SnapshotKind};
use sandkit_e2b_protocol::control::{
    self, ALL_ADDRESSES, ActionRequest, ForkResult, NetworkConfig, Retention, SandboxAccess, SandboxDetail, Snapshot,
};

use super::create::{self, DEFAULT_TIMEOUT_SECONDS};
use super::{Caller, FleetState, PathSandbox};
use crate::extract::{JsonBody, malformed};
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::fleet::{Fleet, Memory, OnTimeout, SandboxDescriptor, SnapshotDescriptor};

/// The envd whose features the gateway has. The SDK switches them on by this number.
const ENVD_VERSION: &str = "0.6.13";
const DEFAULT_FORK_TIMEOUT_SECONDS: u64 = 15;
const MAX_CLONES: usize = 100;

/// What a client needs to reach the sandbox, its tokens included.
pub(super) fn access(fleet: &Fleet, descriptor: &SandboxDescriptor) -> SandboxAccess {
    SandboxAccess {
        template_id: descriptor.template.clone(),
        sandbox_id: descriptor.id.clone(),
        client_id: "sandkit".into(),
        envd_version: ENVD_VERSION.into(),
        envd_access_token: Some(descriptor.access_token.clone()),
        traffic_access_token: descriptor.traffic_token.clone(),
        domain: fleet.settings.domain.clone(),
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
pub(super) fn detail(fleet: &Fleet, descriptor: &SandboxDescriptor) -> SandboxDetail {
    let mebibytes = |limit: Option<ByteSize>| limit.map_or(0, |size| size.as_u64() >> 20);
    let allowed = if let Network::Allow(rules) = &descriptor.network {
        Some(rules.clone())
    } else {
        None
    };
    SandboxDetail {
        access: access(fleet, descriptor),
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
        expires_at: if descriptor.paused { descriptor.due_at() } else { None },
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

pub(super) async fn info(State(fleet): FleetState, PathSandbox(hosted): PathSandbox) -> Json<SandboxDetail> {
    Json(hosted.read(|descriptor| detail(&fleet, descriptor)))
}

pub(super) async fn kill(State(fleet): FleetState, PathSandbox(hosted): PathSandbox) -> ApiResult<StatusCode> {
    hosted.kill(&fleet).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn connect(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(change): JsonBody<ActionRequest>,
) -> ApiResult<(StatusCode, Json<SandboxAccess>)> {
    refuse_unknown_options(&change.unknown_fields)?;
    let timeout = create::timeout(change.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS))?;
    let was_paused = hosted
        .connect(&fleet, timeout, Memory::from_option(change.memory))
        .await?;
    let status = if was_paused {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok((status, Json(hosted.read(|descriptor| access(&fleet, descriptor)))))
}

pub(super) async fn set_timeout(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(change): JsonBody<ActionRequest>,
) -> ApiResult<StatusCode> {
    refuse_unknown_options(&change.unknown_fields)?;
    let timeout = create::timeout(change.timeout.ok_or_else(|| Failure::invalid("`timeout` is missing"))?)?;
    hosted
        .set_timeout(&fleet, timeout)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// `requireHealthyGuest` always holds, since a pause fails if the sandbox does not answer.
pub(super) async fn pause(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(change): JsonBody<ActionRequest>,
) -> ApiResult<StatusCode> {
    refuse_unknown_options(&change.unknown_fields)?;
    let was_running = hosted.pause(&fleet, Memory::from_option(change.memory)).await?;
    if was_running {
        Ok(StatusCode::NO_CONTENT)
    } else {
        Err(Failure::conflict("the sandbox is already paused"))
    }
}

pub(super) async fn set_retention(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(wanted): JsonBody<Retention>,
) -> ApiResult<StatusCode> {
    let seconds = create::retention(wanted.paused_retention_seconds)?;
    hosted
        .set_retention(&fleet, seconds)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn set_network(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(config): JsonBody<NetworkConfig>,
) -> ApiResult<StatusCode> {
    if config.allow_public_traffic.is_some() || config.mask_request_host.is_some() {
        return Err(Failure::invalid(
            "`allowPublicTraffic` and `maskRequestHost` are set only at creation",
        ));
    }
    hosted
        .set_network(&fleet, create::network(&fleet.settings, &config)?)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn snapshot(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(change): JsonBody<ActionRequest>,
) -> ApiResult<(StatusCode, Json<Snapshot>)> {
    refuse_unknown_options(&change.unknown_fields)?;
    let kind = if change.memory == Some(false) {
        SnapshotKind::Files
    } else {
        SnapshotKind::Memory
    };
    let snapshot = fleet.create_snapshot(&hosted, kind, change.name).await?;
    Ok((StatusCode::CREATED, Json(describe_snapshot(&snapshot))))
}

pub(super) async fn fork(
    State(fleet): FleetState,
    PathSandbox(hosted): PathSandbox,
    JsonBody(change): JsonBody<ActionRequest>,
) -> ApiResult<(StatusCode, Json<Vec<ForkResult>>)> {
    refuse_unknown_options(&change.unknown_fields)?;
    let count = change.count.unwrap_or(1);
    if !(1..=MAX_CLONES).contains(&count) {
        return Err(Failure::invalid(format!("`count` is from 1 to {MAX_CLONES}")));
    }
    let timeout = create::timeout(change.timeout.unwrap_or(DEFAULT_FORK_TIMEOUT_SECONDS))?;
    let clones = fleet.fork(&hosted, count, timeout).await?;
    let results = clones.into_iter().map(|clone| match clone {
        Ok(clone) => ForkResult::Sandbox(clone.read(|descriptor| access(&fleet, descriptor))),
        Err(failure) => ForkResult::Error(failure.into_api_error()),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}

pub(super) async fn delete_snapshot(
    State(fleet): FleetState,
    Extension(tenant): Caller,
    name: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> ApiResult<StatusCode> {
    fleet
        .delete_snapshot(&tenant, &name.map_err(malformed)?)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}
