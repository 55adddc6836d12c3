//! Changes in a folder, streamed or polled for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sandkit_core::{FileKind, GuestPath, Streamed, WatchEvent, WatchKind};
use sandkit_e2b_protocol::connect::Empty;
use sandkit_e2b_protocol::filesystem::{Event, EventType, Events, Watch, WatchReply, Watcher};

use super::Visit;
use super::accounts::User;
use super::entries::text;
use super::rpc::Call;
use crate::failure::{Answer, Failure};
use crate::fleet::Live;
use crate::{keys, lock};

const MAX_WATCHERS: usize = 64;
/// The rest wait for the next poll.
const MAX_POLLED: usize = 10_000;

/// What was asked for.
struct Subject {
    /// Weak, since it holds its polled watches.
    live: Weak<Live>,
    user: User,
    root: GuestPath,
    options: Watch,
}

impl Subject {
    async fn watch(visit: Visit, options: Watch) -> Answer<(Self, Streamed<WatchEvent>)> {
        let root = visit.resolve(&options.path)?;
        let changes = visit.files().watch(&root).await?;
        Ok((
            Self {
                live: Arc::downgrade(&visit.live),
                user: visit.user,
                root,
                options,
            },
            changes,
        ))
    }

    fn visit(&self) -> Answer<Visit> {
        Ok(Visit {
            live: self.live.upgrade().ok_or_else(Failure::not_running)?,
            user: self.user.clone(),
        })
    }

    async fn translate(&self, WatchEvent { kind, path, .. }: WatchEvent) -> Answer<Vec<Event>> {
        let names: Vec<_> = path.components().skip(self.root.components().count()).collect();
        if names.len() > 1 && !self.options.recursive {
            return Ok(Vec::new());
        }
        let name = if names.is_empty() {
            ".".into()
        } else {
            text(&names.join(&b'/').into())
        };
        let visit = self.visit()?;
        let has_content = async || {
            visit
                .files()
                .stat(&path)
                .await
                .is_ok_and(|new| new.kind == FileKind::File && new.size > 0)
        };
        let kinds = match kind {
            // A file call makes a file whole, where envd's makes it and then writes.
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
            let entry = if has_entry { visit.entry(&path).await.ok() } else { None };
            events.push(Event {
                name: name.clone(),
                kind,
                entry,
            });
        }
        Ok(events)
    }
}

pub(super) async fn stream(visit: Visit, mut call: Call) -> Answer<Response> {
    let (subject, changes) = Subject::watch(visit, call.request().await?).await?;
    let subject = Arc::new(subject);
    let events = changes.map_err(Failure::from).and_then(move |change| {
        let subject = Arc::clone(&subject);
        async move {
            Ok(stream::iter(subject.translate(change).await?).map(|event| Ok(WatchReply::Filesystem(event.into()))))
        }
    });
    let replies = stream::iter([Ok(WatchReply::Start(Empty {}))]).chain(events.try_flatten());
    Ok(call.stream(replies, WatchReply::Keepalive(Empty {})))
}

type Polled = Arc<(Subject, tokio::sync::Mutex<stream::Fuse<Streamed<WatchEvent>>>)>;

#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<String, Polled>>);

pub(super) async fn create(visit: Visit, options: Watch) -> Answer<Watcher> {
    let (live, watcher_id) = (Arc::clone(&visit.live), keys::random::<8>()?);
    let (subject, changes) = Subject::watch(visit, options).await?;
    let mut watchers = lock(&live.watchers.0);
    if watchers.len() >= MAX_WATCHERS {
        return Err(Failure::too_many(format!(
            "this sandbox has reached its limit of {MAX_WATCHERS} watchers"
        )));
    }
    watchers.insert(watcher_id.clone(), Arc::new((subject, changes.fuse().into())));
    Ok(Watcher { watcher_id })
}

impl Watchers {
    pub(super) async fn events(&self, Watcher { watcher_id }: Watcher) -> Answer<Events> {
        let polled = lock(&self.0)
            .get(&watcher_id)
            .cloned()
            .ok_or_else(|| no_such(&watcher_id))?;
        let (subject, mut changes, mut events) = (&polled.0, polled.1.lock().await, Vec::new());
        // A round trip, behind which come the changes that the client has caused so far.
        subject.visit()?.files().exists(&subject.root).await?;
        while events.len() < MAX_POLLED
            && let Some(Some(change)) = tokio::task::unconstrained(changes.next()).now_or_never()
        {
            events.extend(subject.translate(change?).await?);
        }
        Ok(Events { events })
    }

    pub(super) fn remove(&self, Watcher { watcher_id }: Watcher) -> Answer<Empty> {
        lock(&self.0)
            .remove(&watcher_id)
            .map(|_| Empty {})
            .ok_or_else(|| no_such(&watcher_id))
    }
}

fn no_such(id: &str) -> Failure {
    Failure::not_found(format!("watcher with id {id} not found"))
}
