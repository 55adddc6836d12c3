//! Follows one pod as it changes.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use hyper::Method;
use kube::api::WatchEvent;
use sandkit_core::Result;

use crate::api::{Api, REQUEST_TIMEOUT, build_request, with_timeout};
use crate::pod_view::PodView;

const RESTART_DELAY: Duration = Duration::from_millis(250);

type Events = BoxStream<'static, kube::Result<WatchEvent<PodView>>>;

pub(crate) struct PodWatch {
    api: Api,
    name: String,
    /// The pod's latest state, or `None` once the pod has been deleted.
    pub(crate) pod: Option<PodView>,
    events: Option<Events>,
}

impl PodWatch {
    /// Watches for changes after the state `pod`.
    pub(crate) fn new(api: &Api, name: &str, pod: Option<PodView>) -> Self {
        Self {
            api: api.clone(),
            name: name.into(),
            pod,
            events: None,
        }
    }

    /// Returns when [`pod`](Self::pod) may have changed. Cancellation is safe.
    pub(crate) async fn wait_for_change(&mut self) -> Result<()> {
        match self.next_event().await {
            Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => self.pod = Some(pod),
            Some(WatchEvent::Deleted(_)) => self.pod = None,
            // A watch may end, go stale or be cut. Reading the pod again either recovers or reports the real error.
            _ => {
                tracing::debug!(pod = %self.name, delay = ?RESTART_DELAY, "the watch ended, so reading the pod again");
                self.events = None;
                tokio::time::sleep(RESTART_DELAY).await;
                self.pod = self.api.get(&self.name).await?;
            }
        }
        Ok(())
    }

    /// Returns `None` if the watch fails, ends or stays silent.
    async fn next_event(&mut self) -> Option<WatchEvent<PodView>> {
        if self.events.is_none() {
            let selector = format!("metadata.name={}", self.name);
            let version = &self.pod.as_ref()?.metadata.resource_version;
            let query = [
                ("watch", "1"),
                ("fieldSelector", &selector),
                ("resourceVersion", version),
            ];
            let request = build_request(Method::GET, &self.api.pods_path("", &query), None).ok()?;
            let events = with_timeout(self.api.client.request_events(request)).await.ok()?;
            self.events = Some(events.boxed());
        }
        match tokio::time::timeout(REQUEST_TIMEOUT, self.events.as_mut()?.next()).await {
            Ok(Some(Ok(event))) => Some(event),
            _ => None,
        }
    }
}
