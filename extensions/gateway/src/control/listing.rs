//! Lists, a page at a time.

use axum::extract::State;
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{DateTime, Utc};
use sandkit_e2b_protocol::control::{Detail, decode_filter};
use sandkit_e2b_protocol::header;
use serde::{Deserialize, Serialize};

use super::sandboxes::{describe_snapshot, detail};
use super::{Asked, Caller, Shared};
use crate::failure::{Answer, Failure};
use crate::fleet::{Fleet, Record};
use crate::keys::Owner;

const MAX_PAGE: usize = 100;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct SandboxQuery {
    metadata: String,
    state: Option<String>,
    order: Option<Direction>,
    started_after: Option<DateTime<Utc>>,
    template: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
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
    State(fleet): Shared,
    Extension(owner): Caller,
    Asked(query): Asked<SandboxQuery>,
) -> Answer<Response> {
    let keyed = matching(&fleet, &owner, &query)?.into_iter();
    let keyed = keyed.map(|detail| (position(detail.started_at, &detail.access.sandbox_id), detail));
    page(
        keyed.collect(),
        query.order.unwrap_or(Direction::Desc),
        query.limit,
        query.next_token,
    )
}

/// The older route, which has no pages.
pub(super) async fn running(
    State(fleet): Shared,
    Extension(owner): Caller,
    Asked(query): Asked<SandboxQuery>,
) -> Answer<Json<Vec<Detail>>> {
    matching(
        &fleet,
        &owner,
        &SandboxQuery {
            state: Some("running".into()),
            ..query
        },
    )
    .map(Json)
}

fn matching(fleet: &Fleet, owner: &Owner, query: &SandboxQuery) -> Answer<Vec<Detail>> {
    let wanted = decode_filter(&query.metadata).ok_or_else(|| Failure::invalid("`metadata` is not KEY=VALUE&…"))?;
    let states: Vec<_> = query.state.as_deref().unwrap_or("running,paused").split(',').collect();
    if let Some(other) = states.iter().find(|state| !["running", "paused"].contains(state)) {
        return Err(Failure::invalid(format!(
            "{other:?} is not a state: use running or paused"
        )));
    }
    let matches = |record: &Record| {
        record.owner == *owner
            && states.contains(&if record.paused { "paused" } else { "running" })
            && wanted
                .iter()
                .all(|(key, value)| record.metadata.get(key) == Some(value))
            && query.started_after.is_none_or(|time| record.started_at >= time)
            && query
                .template
                .as_ref()
                .is_none_or(|template| record.template == *template)
    };
    let listed = |record: &Record| {
        let mut detail = matches(record).then(|| detail(fleet, record))?;
        (detail.access.envd_access_token, detail.access.traffic_access_token) = (None, None);
        Some(detail)
    };
    Ok(fleet.all().iter().filter_map(|hosted| hosted.read(listed)).collect())
}

pub(super) async fn snapshots(
    State(fleet): Shared,
    Extension(owner): Caller,
    Asked(query): Asked<SnapshotQuery>,
) -> Answer<Response> {
    let mut all = fleet.snapshots_of(&owner).await;
    all.retain(|saved| query.sandbox_id.as_ref().is_none_or(|id| saved.source == *id));
    all.retain(|saved| query.name.as_ref().is_none_or(|name| saved.answers_to(name)));
    let keyed = all
        .iter()
        .map(|saved| (position(saved.created_at, &saved.id), describe_snapshot(saved)));
    page(keyed.collect(), Direction::Desc, query.limit, query.next_token)
}

/// Sorts by time, and is the token for what follows. So an item that ends meanwhile shifts no other.
fn position(time: DateTime<Utc>, id: &str) -> String {
    format!("{:020}.{id}", time.timestamp_micros())
}

fn page<T: Serialize>(
    mut items: Vec<(String, T)>,
    direction: Direction,
    limit: Option<usize>,
    after: Option<String>,
) -> Answer<Response> {
    let limit = Some(limit.unwrap_or(MAX_PAGE)).filter(|limit| (1..=MAX_PAGE).contains(limit));
    let limit = limit.ok_or_else(|| Failure::invalid(format!("`limit` is from 1 to {MAX_PAGE}")))?;
    let compare = |a: &String, b: &String| {
        if direction == Direction::Asc {
            a.cmp(b)
        } else {
            b.cmp(a)
        }
    };
    if let Some(after) = after.filter(|token| !token.is_empty()) {
        if after
            .split_once('.')
            .is_none_or(|(time, _)| time.parse::<u64>().is_err())
        {
            return Err(Failure::invalid("`nextToken` is not one that this server gave"));
        }
        items.retain(|(position, _)| compare(position, &after).is_gt());
    }
    items.sort_by(|(a, _), (b, _)| compare(a, b));
    let next = (items.len() > limit).then(|| (header::NEXT_TOKEN, items[limit - 1].0.clone()));
    let items: Vec<_> = items.into_iter().take(limit).map(|(_, item)| item).collect();
    Ok((AppendHeaders(next), Json(items)).into_response())
}
