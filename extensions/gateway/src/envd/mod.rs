//! What envd, the agent in E2B's sandboxes, would answer.

mod accounts;
mod commands;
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
pub(crate) use commands::{Commands, Started};
use sandkit_e2b_protocol::header;
pub(crate) use watch::Watchers;

use crate::failure::{Answer, Failure};
use crate::fleet::{Fleet, Hosted, Live};
use crate::keys;
use crate::server::addressee;

pub(crate) fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route("/health", get(health))
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/process.Process/{method}", post(call))
        .route("/filesystem.Filesystem/{method}", post(call))
}

async fn health(State(fleet): State<Arc<Fleet>>, headers: HeaderMap) -> Answer<StatusCode> {
    addressed(&fleet, &headers)?.running()?.sandbox.info().await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn call(State(fleet): State<Arc<Fleet>>, Path(method): Path<String>, request: Request) -> Response {
    let hosted = admitted(&fleet, request.headers());
    let live = match async { hosted?.awake(&fleet).await }.await {
        Ok(live) => live,
        Err(failure) => return failure.into_response(),
    };
    let (is_process, call) = (
        request.uri().path().starts_with("/process."),
        rpc::Call::new(&fleet, request),
    );
    let (is_stream, name) = (call.is_stream(), named_user(&call.headers));
    let answer = async {
        let user = live.accounts.user(&live, &name?).await?;
        let visit = Visit { live, user };
        if is_process {
            processes::answer(&method, visit, call).await
        } else {
            filesystem::answer(&method, visit, call).await
        }
    };
    answer.await.unwrap_or_else(|failure| rpc::refusal(failure, is_stream))
}

fn addressed(fleet: &Fleet, headers: &HeaderMap) -> Answer<Arc<Hosted>> {
    let (id, _) = addressee(headers).ok_or_else(|| Failure::invalid("the header E2b-Sandbox-Id is missing"))?;
    fleet.find(id).ok_or_else(Failure::not_running)
}

/// The sandbox, if the request has its token.
fn admitted(fleet: &Fleet, headers: &HeaderMap) -> Answer<Arc<Hosted>> {
    let hosted = addressed(fleet, headers)?;
    let offered = headers
        .get(header::ACCESS_TOKEN)
        .map_or(&[][..], |token| token.as_bytes());
    let is_right = hosted.read(|record| keys::same(offered, &record.access_token));
    if is_right {
        Ok(hosted)
    } else {
        Err(Failure::unauthenticated("the access token is missing or wrong"))
    }
}

/// Empty for the sandbox's own user.
fn named_user(headers: &HeaderMap) -> Answer<String> {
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

/// A sandbox, and who asks.
#[derive(Clone)]
struct Visit {
    live: Arc<Live>,
    user: User,
}
