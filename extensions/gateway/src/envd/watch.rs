//! Changes in a folder, streamed or polled for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sandkit_core::{FileKind, GuestPath, Streamed, WatchEvent, WatchKind};
use sandkit_e2b_protocol::connect::Empty;
use sandkit_e2b_protocol::filesystem::{Event, EventType, Events, Watch, WatchReply, Watcher};
use sandkit_support::lock;

use super::UserContext;
use super::accounts::User;
use super::entries::to_text;
use super::rpc::RpcCall;
use crate::failure::{ApiResult, Failure};
use crate::keys;
use crate::manager::BackendSandbox;

const MAX_WATCHERS: usize = 64;
const WATCHER_ID_BYTES: usize = 8;
/// Events beyond this many wait for the next poll.
const MAX_POLLED: usize = 10_000;

/// The folder that a client watches, with the client's options.
struct WatchTarget {
    /// Weak to avoid a reference cycle, since the sandbox owns its polled watchers.
    backend_sandbox: Weak<BackendSandbox>,
    user: User,
    root: GuestPath,
    options: Watch,
}

impl WatchTarget {
    async fn watch(context: UserContext, options: Watch) -> ApiResult<(Self, Streamed<WatchEvent>)> {
        let root = context.resolve(&options.path)?;
        let changes = context.files().watch(&root).await?;
        Ok((
            Self {
                backend_sandbox: Arc::downgrade(&context.backend_sandbox),
                user: context.user,
                root,
                options,
            },
            changes,
        ))
    }

    fn context(&self) -> ApiResult<UserContext> {
        Ok(UserContext {
            backend_sandbox: self.backend_sandbox.upgrade().ok_or_else(Failure::not_running)?,
            user: self.user.clone(),
        })
    }

    async fn translate(&self, WatchEvent { kind, path, .. }: WatchEvent) -> ApiResult<Vec<Event>> {
        let names: Vec<_> = path.components().skip(self.root.components().count()).collect();
        if names.len() > 1 && !self.options.recursive {
            return Ok(Vec::new());
        }
        let name = if names.is_empty() {
            ".".into()
        } else {
            to_text(&names.join(&b'/').into())
        };
        let context = self.context()?;
        let has_content = async || {
            context
                .files()
                .stat(&path)
                .await
                .is_ok_and(|new| new.kind == FileKind::File && new.size > 0)
        };
        let kinds = match kind {
            // sandkit creates a file with its content in one step, while envd reports a creation and then a write.
            WatchKind::Created if has_content().await => vec![EventType::Create, EventType::Write],
            WatchKind::Created => vec![EventType::Create],
            WatchKind::Modified => vec![EventType::Write],
            WatchKind::Removed => vec![EventType::Remove],
            _ => {
                let message = "changes came faster than they were read, and some are lost";
                return Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "data_loss", message));
            }
        };
        let mut events = Vec::new();
        for kind in kinds {
            let has_entry = self.options.include_entry && kind != EventType::Remove;
            let entry = if has_entry {
                context.entry(&path).await.ok()
            } else {
                None
            };
            events.push(Event {
                name: name.clone(),
                kind,
                entry,
            });
        }
        Ok(events)
    }
}

pub(super) async fn stream(context: UserContext, mut call: RpcCall) -> ApiResult<Response> {
    let (target, changes) = WatchTarget::watch(context, call.request().await?).await?;
    let target = Arc::new(target);
    let events = changes.map_err(Failure::from).and_then(move |change| {
        let target = Arc::clone(&target);
        async move {
            Ok(stream::iter(target.translate(change).await?).map(|event| Ok(WatchReply::Filesystem(event.into()))))
        }
    });
    let replies = stream::iter([Ok(WatchReply::Start(Empty {}))]).chain(events.try_flatten());
    Ok(call.stream(replies, WatchReply::Keepalive(Empty {})))
}

struct PolledWatcher {
    target: WatchTarget,
    changes: tokio::sync::Mutex<stream::Fuse<Streamed<WatchEvent>>>,
}

#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<String, Arc<PolledWatcher>>>);

pub(super) async fn create(context: UserContext, options: Watch) -> ApiResult<Watcher> {
    let backend_sandbox = Arc::clone(&context.backend_sandbox);
    let watcher_id = keys::random::<WATCHER_ID_BYTES>()?;
    let (target, changes) = WatchTarget::watch(context, options).await?;
    let mut watchers = lock(&backend_sandbox.watchers.0);
    if watchers.len() >= MAX_WATCHERS {
        return Err(Failure::too_many(format!(
            "this sandbox has reached its limit of {MAX_WATCHERS} watchers"
        )));
    }
    watchers.insert(
        watcher_id.clone(),
        Arc::new(PolledWatcher {
            target,
            changes: changes.fuse().into(),
        }),
    );
    Ok(Watcher { watcher_id })
}

impl Watchers {
    pub(super) async fn events(&self, Watcher { watcher_id }: Watcher) -> ApiResult<Events> {
        let polled = lock(&self.0)
            .get(&watcher_id)
            .cloned()
            .ok_or_else(|| not_found_error(&watcher_id))?;
        let target = &polled.target;
        let mut changes = polled.changes.lock().await;
        let mut events = Vec::new();
        // After one round trip to the sandbox, the events for the client's earlier changes have arrived.
        target.context()?.files().exists(&target.root).await?;
        while events.len() < MAX_POLLED
            && let Some(Some(change)) = tokio::task::unconstrained(changes.next()).now_or_never()
        {
            events.extend(target.translate(change?).await?);
        }
        Ok(Events { events })
    }

    pub(super) fn remove(&self, Watcher { watcher_id }: Watcher) -> ApiResult<Empty> {
        lock(&self.0)
            .remove(&watcher_id)
            .map(|_| Empty {})
            .ok_or_else(|| not_found_error(&watcher_id))
    }
}

fn not_found_error(id: &str) -> Failure {
    Failure::not_found(format!("watcher with id {id} not found"))
}
