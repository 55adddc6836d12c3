//! A handle on one pod: reads, annotates and deletes the pod, and remembers how it ended.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::plan::EndReason;
use serde_json::Value;
use tokio::time::timeout;

use crate::api::Api;
use crate::pod_status::PodEnd;
use crate::pod_view::PodView;
use crate::watch::PodWatch;

/// How long to spend on asking the agent to exit. After that, the kubelet has killed the agent anyway.
const STOP_AGENT_TIMEOUT: Duration = Duration::from_secs(2);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct PodHandle {
    pub(crate) api: Api,
    pub(crate) name: String,
    /// How the pod ended, as first observed. This is kept because a deleted pod no longer tells why it ended.
    end: OnceLock<PodEnd>,
}

impl PodHandle {
    pub(crate) fn new(api: Api, name: String) -> Arc<Self> {
        Arc::new(Self {
            api,
            name,
            end: OnceLock::new(),
        })
    }

    /// Fails with `Gone` if the pod is already known to have ended. Sends no request.
    pub(crate) fn fail_if_ended(&self) -> Result<()> {
        match self.end.get() {
            Some(end) => Err(end.to_error()),
            None => Ok(()),
        }
    }

    /// Reads the pod. Fails with `Gone` if it has ended.
    pub(crate) async fn get_live(&self) -> Result<PodView> {
        self.fail_if_ended()?;
        self.require_live(self.api.get(&self.name).await?)
    }

    /// As [`Api::annotate`], but fails with `Gone` if the pod has ended.
    pub(crate) async fn annotate(&self, resource_version: Option<&str>, annotations: Value) -> Result<PodView> {
        self.require_live(self.api.annotate(&self.name, resource_version, annotations).await?)
    }

    fn require_live(&self, pod: Option<PodView>) -> Result<PodView> {
        let end = match pod {
            Some(pod) => match PodEnd::of(&pod) {
                Some(end) => end,
                None => return Ok(pod),
            },
            None => PodEnd::Deleted,
        };
        Err(self.end.get_or_init(|| end).to_error())
    }

    /// Deletes the pod, and waits until its node has freed the pod's resources, so that the next pod fits.
    ///
    /// `stop_agent` runs once the pod is marked for deletion, to save waiting for the kubelet's kill.
    pub(crate) async fn delete_and_wait(&self, stop_agent: impl Future<Output = ()>) -> Result<()> {
        let started = Instant::now();
        let existed = self.api.delete(&self.name).await?;
        if existed {
            timeout(STOP_AGENT_TIMEOUT, stop_agent).await.ok();
        }
        self.end.get_or_init(|| PodEnd::Ended(EndReason::TornDown));
        if !existed {
            return Ok(());
        }
        let Ok(result) = timeout(REMOVAL_TIMEOUT, self.wait_until_gone()).await else {
            let message = format!(
                "the pod {} is marked for deletion, and its node has not confirmed that",
                self.name
            );
            return Err(
                Error::new(ErrorKind::Unreachable, message).with_fix("check the node, and the pod's finalizers")
            );
        };
        result?;
        tracing::debug!(pod = %self.name, elapsed = ?started.elapsed(), "removed the pod");
        Ok(())
    }

    async fn wait_until_gone(&self) -> Result<()> {
        let pod = self.api.get(&self.name).await?;
        let mut watch = PodWatch::new(&self.api, &self.name, pod);
        while watch.pod.is_some() {
            watch.wait_for_change().await?;
        }
        Ok(())
    }
}
