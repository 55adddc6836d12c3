//! Follows one pod as it changes.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use hyper::Method;
use kube::api::WatchEvent;
use sandkit_core::Result;

use crate::api::{Api, DEADLINE, in_time, request};
use crate::view::PodView;

const AGAIN_AFTER: Duration = Duration::from_millis(250);

pub(crate) struct Watch {
    api: Api,
    name: String,
    /// `None` once it has been deleted.
    pub(crate) pod: Option<PodView>,
    events: Option<BoxStream<'static, kube::Result<WatchEvent<PodView>>>>,
}

impl Watch {
    pub(crate) fn new(api: &Api, name: &str, pod: Option<PodView>) -> Self {
        Self {
            api: api.clone(),
            name: name.into(),
            pod,
            events: None,
        }
    }

    /// Returns when `pod` may have changed. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Result<()> {
        match self.event().await {
            Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => self.pod = Some(pod),
            Some(WatchEvent::Deleted(_)) => self.pod = None,
            // Watches end, go stale and are cut. Asking afresh mends all of that, or tells what is wrong.
            _ => {
                self.events = None;
                tokio::time::sleep(AGAIN_AFTER).await;
                self.pod = self.api.get(&self.name).await?;
            }
        }
        Ok(())
    }

    async fn event(&mut self) -> Option<WatchEvent<PodView>> {
        if self.events.is_none() {
            let (selector, since) = (format!("metadata.name={}", self.name), &self.pod.as_ref()?.metadata);
            let query = [
                ("watch", "1"),
                ("fieldSelector", &selector),
                ("resourceVersion", &since.resource_version),
            ];
            let request = request(Method::GET, &self.api.pods("", &query), None).ok()?;
            self.events = Some(in_time(self.api.client.request_events(request)).await.ok()?.boxed());
        }
        tokio::time::timeout(DEADLINE, self.events.as_mut()?.next())
            .await
            .ok()??
            .ok()
    }
}
