//! Lists sandboxes and snapshots, with filters and paging.

use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{DateTime, Utc};
use sandkit_e2b_protocol::control::{SandboxDetail, decode_filter};
use sandkit_e2b_protocol::header;
use serde::{Deserialize, Serialize};

use super::sandboxes::{describe_snapshot, detail};
use super::{Caller, ManagerState};
use crate::extract::QueryParams;
use crate::failure::{ApiResult, Failure};
use crate::keys::Tenant;
use crate::manager::{SandboxDescriptor, SandboxManager};

const MAX_PAGE_SIZE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct SandboxQuery {
    metadata: String,
    state: Option<String>,
    order: Option<SortOrder>,
    started_after: Option<DateTime<Utc>>,
    template: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SortOrder {
    Asc,
    Desc,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct SnapshotQuery {
    #[serde(rename = "sandboxID")]
    sandbox_id: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub(super) async fn sandboxes(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    QueryParams(query): QueryParams<SandboxQuery>,
) -> ApiResult<Response> {
    let keyed = matching(&manager, &tenant, &query)?.into_iter();
    let keyed = keyed.map(|detail| (sort_key(detail.started_at, &detail.access.sandbox_id), detail));
    page(
        keyed.collect(),
        query.order.unwrap_or(SortOrder::Desc),
        query.limit,
        query.next_token,
    )
}

/// `GET /sandboxes`, which lists only running sandboxes and has no pages.
pub(super) async fn running(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    QueryParams(query): QueryParams<SandboxQuery>,
) -> ApiResult<Json<Vec<SandboxDetail>>> {
    let query = SandboxQuery {
        state: Some("running".into()),
        ..query
    };
    matching(&manager, &tenant, &query).map(Json)
}

fn matching(manager: &SandboxManager, tenant: &Tenant, query: &SandboxQuery) -> ApiResult<Vec<SandboxDetail>> {
    let wanted = decode_filter(&query.metadata).ok_or_else(|| Failure::invalid("`metadata` is not KEY=VALUE&…"))?;
    let states: Vec<_> = query.state.as_deref().unwrap_or("running,paused").split(',').collect();
    if let Some(other) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(Failure::invalid(format!(
            "{other:?} is not a state: use running or paused"
        )));
    }
    let matches = |descriptor: &SandboxDescriptor| {
        descriptor.tenant == *tenant
            && states.contains(&if descriptor.paused { "paused" } else { "running" })
            && wanted
                .iter()
                .all(|(key, value)| descriptor.metadata.get(key) == Some(value))
            && query.started_after.is_none_or(|time| descriptor.started_at >= time)
            && query
                .template
                .as_ref()
                .is_none_or(|template| descriptor.template == *template)
    };
    let listed = |descriptor: &SandboxDescriptor| {
        if !matches(descriptor) {
            return None;
        }
        let mut detail = detail(manager, descriptor);
        detail.access.envd_access_token = None;
        detail.access.traffic_access_token = None;
        Some(detail)
    };
    Ok(manager
        .all()
        .iter()
        .filter_map(|gateway_sandbox| gateway_sandbox.with_descriptor(listed))
        .collect())
}

pub(super) async fn snapshots(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    QueryParams(query): QueryParams<SnapshotQuery>,
) -> ApiResult<Response> {
    let mut all = manager.snapshots_of(&tenant).await;
    all.retain(|snapshot| query.sandbox_id.as_ref().is_none_or(|id| snapshot.source == *id));
    all.retain(|snapshot| query.name.as_ref().is_none_or(|name| snapshot.has_name(name)));
    let keyed = all
        .iter()
        .map(|snapshot| (sort_key(snapshot.created_at, &snapshot.id), describe_snapshot(snapshot)));
    page(keyed.collect(), SortOrder::Desc, query.limit, query.next_token)
}

/// Orders items by time. A page's last key is its `nextToken`, so deleting an item shifts no later page.
fn sort_key(time: DateTime<Utc>, id: &str) -> String {
    format!("{:020}.{id}", time.timestamp_micros())
}

fn page<T: Serialize>(
    mut items: Vec<(String, T)>,
    order: SortOrder,
    limit: Option<usize>,
    after: Option<String>,
) -> ApiResult<Response> {
    let limit = limit.unwrap_or(MAX_PAGE_SIZE);
    if !(1..=MAX_PAGE_SIZE).contains(&limit) {
        return Err(Failure::invalid(format!("`limit` is from 1 to {MAX_PAGE_SIZE}")));
    }
    let compare = |a: &String, b: &String| {
        if order == SortOrder::Asc { a.cmp(b) } else { b.cmp(a) }
    };
    if let Some(after) = after.filter(|token| !token.is_empty()) {
        if after
            .split_once('.')
            .is_none_or(|(time, _)| time.parse::<u64>().is_err())
        {
            return Err(Failure::invalid("`nextToken` is not one that this server gave"));
        }
        items.retain(|(sort_key, _)| compare(sort_key, &after).is_gt());
    }
    items.sort_by(|(a, _), (b, _)| compare(a, b));
    let next = (items.len() > limit).then(|| (header::NEXT_TOKEN, items[limit - 1].0.clone()));
    let items: Vec<_> = items.into_iter().take(limit).map(|(_, item)| item).collect();
    Ok((AppendHeaders(next), Json(items)).into_response())
}
