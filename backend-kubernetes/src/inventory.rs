//! Finds sandkit's pods. An id holds its namespace, so that it is all that a client needs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, TryStreamExt, future};
use sandkit_core::driver::Opened;
use sandkit_core::{Filter, Result, SandboxId, SandboxInfo};
use sandkit_host::{AgentSandbox, no_such_sandbox};

use crate::NAME;
use crate::api::Api;
use crate::client::is_namespace;
use crate::fate::Fate;
use crate::manifest::is_label;
use crate::pod::{Place, Pod};
use crate::view::{MANAGED, PodView, note};

const PREFIX: &str = "sandkit-";
/// Allows for clients whose clocks differ.
const GRACE: Duration = Duration::from_secs(120);

/// With the name of its pod.
pub(crate) fn new_id(api: &Api) -> Result<(SandboxId, String)> {
    let name = format!("{PREFIX}{}", SandboxId::random(NAME)?.local());
    Ok((id_of(api, &name)?, name))
}

fn id_of(api: &Api, pod: &str) -> Result<SandboxId> {
    SandboxId::new(NAME, &format!("{}-{}", api.namespace, pod.trim_start_matches(PREFIX)))
}

pub(crate) async fn connect(api: &Api, id: &SandboxId) -> Result<Opened> {
    let parts = id
        .local()
        .rsplit_once('-')
        .filter(|(namespace, _)| is_namespace(namespace));
    let (namespace, rest) = parts.ok_or_else(|| no_such_sandbox(id))?;
    let (api, name) = (
        Api {
            namespace: namespace.into(),
            ..api.clone()
        },
        format!("{PREFIX}{rest}"),
    );
    let pod = api.get(&name).await?.ok_or_else(|| no_such_sandbox(id))?;
    if let Some(fate) = Fate::of(Some(&pod)) {
        return Err(fate.error());
    }
    let record = pod.record().ok_or_else(|| no_such_sandbox(id))??;
    let info = pod.info(namespace, &record);
    AgentSandbox::found(Arc::new(Pod::new(Place::new(api, name), record.clone())), &record, info)
}

fn selector(filter: &Filter) -> String {
    let labels = [MANAGED]
        .into_iter()
        .chain(filter.labels().filter(|(key, value)| is_label(key, value)));
    labels
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>()
        .join(",")
}

/// One whose record cannot be read is left out, so that it hides no other.
pub(crate) fn list(api: &Api, filter: &Filter) -> impl Stream<Item = Result<SandboxInfo>> + use<> {
    let namespace = api.namespace.clone();
    api.list(selector(filter)).try_filter_map(move |pod| {
        let record = pod
            .record()
            .and_then(Result::ok)
            .filter(|_| Fate::of(Some(&pod)).is_none());
        future::ok(record.map(|record| pod.info(&namespace, &record)))
    })
}

/// A running agent ends by itself, so this is a pod that has ended, never started, or failed to end.
fn is_abandoned(pod: &PodView) -> bool {
    let due = pod.time(note::EXPIRES_AT).or(pod.time(note::START_BY));
    let is_overdue = due.is_some_and(|due| due.elapsed().is_ok_and(|since| since > GRACE));
    // Without that annotation, it only has sandkit's label.
    due.is_some() && pod.metadata.deletion_timestamp.is_none() && (is_overdue || Fate::of(Some(pod)).is_some())
}

pub(crate) async fn gc(api: &Api) -> Result<Vec<SandboxId>> {
    let mut removed = Vec::new();
    for pod in api.list(selector(&Filter::all())).try_collect::<Vec<_>>().await? {
        if is_abandoned(&pod) && api.delete(&pod.metadata.name).await? {
            removed.push(id_of(api, &pod.metadata.name)?);
        }
    }
    Ok(removed)
}
