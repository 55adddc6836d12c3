//! Requests about one sandbox or snapshot.

use std::num::NonZero;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use sandkit_core::{ByteSize, Network, SnapshotKind};
use sandkit_e2b_protocol::control::{
    self, Access, Change, Detail, EVERYWHERE, Forked, NetworkConfig, Retention, Snapshot,
};

use super::create::{self, USUAL_TIMEOUT};
use super::{Caller, Named, Options, Shared};
use crate::failure::{Answer, Failure, refuse_others};
use crate::fleet::{Fleet, OnTimeout, Record, Saved};

/// The envd whose features the gateway has. The SDK switches them on by this number.
const ENVD_VERSION: &str = "0.6.13";
const USUAL_FORK_TIMEOUT: u64 = 15;
const MAX_CLONES: usize = 100;

pub(super) fn access(fleet: &Fleet, record: &Record) -> Access {
    Access {
        template_id: record.template.clone(),
        sandbox_id: record.id.clone(),
        client_id: "sandkit".into(),
        envd_version: ENVD_VERSION.into(),
        envd_access_token: Some(record.access_token.clone()),
        traffic_access_token: record.traffic_token.clone(),
        domain: fleet.settings.domain.clone(),
    }
}

#[allow(clippy::cast_possible_truncation, reason = "there are at most 4096")]
pub(super) fn cores(record: &Record) -> u32 {
    let hosts = || std::thread::available_parallelism().map_or(1, NonZero::get) as u32;
    record.limits.cpus.map_or_else(hosts, |cores| cores.ceil() as u32)
}

/// A size that has no limit is 0.
pub(super) fn detail(fleet: &Fleet, record: &Record) -> Detail {
    let mebibytes = |limit: Option<ByteSize>| limit.map_or(0, |size| size.as_u64() >> 20);
    let allowed = if let Network::Allow(rules) = &record.network {
        Some(rules.clone())
    } else {
        None
    };
    Detail {
        access: access(fleet, record),
        started_at: record.started_at,
        end_at: record.end_at,
        cpu_count: cores(record),
        memory_mb: mebibytes(record.limits.memory),
        disk_size_mb: mebibytes(record.limits.disk),
        state: if record.paused {
            control::State::Paused
        } else {
            control::State::Running
        },
        paused_retention_seconds: record.lifecycle.retention.map(u64::from),
        expires_at: record.due_at().filter(|_| record.paused),
        metadata: Some(record.metadata.clone()),
        allow_internet_access: Some(record.network == Network::Public),
        network: Some(NetworkConfig {
            deny_out: allowed.as_ref().map(|_| vec![EVERYWHERE.into()]),
            allow_out: allowed,
            allow_public_traffic: Some(record.traffic_token.is_none()),
            mask_request_host: record.masked_host.clone(),
            ..NetworkConfig::default()
        }),
        lifecycle: Some(control::Lifecycle {
            auto_resume: record.lifecycle.auto_resume,
            on_timeout: if record.lifecycle.on_timeout == OnTimeout::Kill {
                "kill"
            } else {
                "pause"
            },
        }),
    }
}

pub(super) fn describe_snapshot(saved: &Saved) -> Snapshot {
    Snapshot {
        snapshot_id: saved.id.clone(),
        names: Vec::from_iter(saved.is_named.then(|| saved.id.clone())),
    }
}

pub(super) async fn info(State(fleet): Shared, Named(hosted): Named) -> Json<Detail> {
    Json(hosted.read(|record| detail(&fleet, record)))
}

pub(super) async fn kill(State(fleet): Shared, Named(hosted): Named) -> Answer<StatusCode> {
    hosted.kill(&fleet).await.map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn connect(
    State(fleet): Shared,
    Named(hosted): Named,
    Options(change): Options<Change>,
) -> Answer<(StatusCode, Json<Access>)> {
    refuse_others(&change.others)?;
    let timeout = create::timeout(change.timeout.unwrap_or(USUAL_TIMEOUT))?;
    let was_paused = hosted.connect(&fleet, timeout, change.memory != Some(false)).await?;
    let status = if was_paused {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    };
    Ok((status, Json(hosted.read(|record| access(&fleet, record)))))
}

pub(super) async fn set_timeout(
    State(fleet): Shared,
    Named(hosted): Named,
    Options(change): Options<Change>,
) -> Answer<StatusCode> {
    refuse_others(&change.others)?;
    let timeout = create::timeout(change.timeout.ok_or_else(|| Failure::invalid("`timeout` is missing"))?)?;
    hosted
        .set_timeout(&fleet, timeout)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// `requireHealthyGuest` always holds, since a pause fails if the sandbox does not answer.
pub(super) async fn pause(
    State(fleet): Shared,
    Named(hosted): Named,
    Options(change): Options<Change>,
) -> Answer<StatusCode> {
    refuse_others(&change.others)?;
    let was_running = hosted.pause(&fleet, change.memory != Some(false)).await?;
    if was_running {
        Ok(StatusCode::NO_CONTENT)
    } else {
        Err(Failure::conflict("the sandbox is already paused"))
    }
}

pub(super) async fn set_retention(
    State(fleet): Shared,
    Named(hosted): Named,
    Options(wanted): Options<Retention>,
) -> Answer<StatusCode> {
    let seconds = create::retention(wanted.paused_retention_seconds)?;
    hosted
        .set_retention(&fleet, seconds)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

pub(super) async fn set_network(
    State(fleet): Shared,
    Named(hosted): Named,
    Options(config): Options<NetworkConfig>,
) -> Answer<StatusCode> {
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
    State(fleet): Shared,
    Named(hosted): Named,
    Options(change): Options<Change>,
) -> Answer<(StatusCode, Json<Snapshot>)> {
    refuse_others(&change.others)?;
    let kind = if change.memory == Some(false) {
        SnapshotKind::Files
    } else {
        SnapshotKind::Memory
    };
    Ok((
        StatusCode::CREATED,
        Json(describe_snapshot(&fleet.save(&hosted, kind, change.name).await?)),
    ))
}

pub(super) async fn fork(
    State(fleet): Shared,
    Named(hosted): Named,
    Options(change): Options<Change>,
) -> Answer<(StatusCode, Json<Vec<Forked>>)> {
    refuse_others(&change.others)?;
    let count = Some(change.count.unwrap_or(1)).filter(|count| (1..=MAX_CLONES).contains(count));
    let count = count.ok_or_else(|| Failure::invalid(format!("`count` is from 1 to {MAX_CLONES}")))?;
    let clones = fleet
        .fork(
            &hosted,
            count,
            create::timeout(change.timeout.unwrap_or(USUAL_FORK_TIMEOUT))?,
        )
        .await?;
    let results = clones.into_iter().map(|clone| match clone {
        Ok(clone) => Forked::Sandbox(clone.read(|record| access(&fleet, record))),
        Err(failure) => Forked::Error(failure.into_api_error()),
    });
    Ok((StatusCode::CREATED, Json(results.collect())))
}

pub(super) async fn delete_snapshot(
    State(fleet): Shared,
    Extension(owner): Caller,
    name: Result<Path<String>, axum::extract::rejection::PathRejection>,
) -> Answer<StatusCode> {
    fleet
        .delete_snapshot(&owner, &name.map_err(super::malformed)?)
        .await
        .map(|()| StatusCode::NO_CONTENT)
}
