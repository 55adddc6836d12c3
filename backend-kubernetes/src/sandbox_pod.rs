//! The sandbox in a pod: opens channels to its agent, and keeps its changing state in the pod's annotations.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use sandkit_core::driver::async_trait;
use sandkit_core::internal::settings::past_max_lifetime;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use sandkit_host::{AgentDriver, Channel, SandboxDescriptor, SandboxInstance};
use sandkit_image::{Config, Source, fetch_config};
use sandkit_protocol::pod::PodConfig;
use sandkit_protocol::wire::Key;
use sandkit_support::{CleanupGuard, lock};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::names::{annotation, encode_time};
use crate::pod_handle::PodHandle;
use crate::{channel, members};

const MIN_INFO_INTERVAL: Duration = Duration::from_millis(50);
/// An annotation stores a time in whole milliseconds.
const ANNOTATION_PRECISION: Duration = Duration::from_millis(1);

pub(crate) struct SandboxPod {
    handle: Arc<PodHandle>,
    descriptor: SandboxDescriptor,
    /// The configuration that a new agent waits for. The owner's first channel takes and sends it.
    agent_config: Mutex<Option<PodConfig>>,
    /// Deletes the pod when the owner drops the sandbox. A detached sandbox has none.
    delete_guard: Mutex<Option<CleanupGuard>>,
    last_info: tokio::sync::Mutex<Option<CachedInfo>>,
    next_member_search: tokio::sync::Mutex<Instant>,
}

struct CachedInfo {
    requested_at: Instant,
    info: SandboxInfo,
}

impl SandboxPod {
    /// Only the client that created the pod has an `agent_config`.
    pub(crate) fn new(handle: Arc<PodHandle>, descriptor: SandboxDescriptor, agent_config: Option<PodConfig>) -> Self {
        Self {
            handle,
            descriptor,
            agent_config: Mutex::new(agent_config),
            delete_guard: Mutex::default(),
            last_info: tokio::sync::Mutex::default(),
            next_member_search: Instant::now().into(),
        }
    }

    pub(crate) fn delete_on_drop(&self, guard: CleanupGuard) {
        *lock(&self.delete_guard) = Some(guard);
    }
}

#[async_trait]
impl SandboxInstance for SandboxPod {
    async fn channel(&self) -> Result<Channel> {
        let agent_config = lock(&self.agent_config).take();
        channel::open(&self.handle, self.descriptor.key(), agent_config).await
    }

    /// Does not wait for the pod's status to change: by the time a channel breaks, its attempts to reconnect have
    /// already polled the pod.
    async fn end_error(&self) -> Option<Error> {
        let error = self.handle.get_live().await.err()?;
        // The call that was interrupted may have taken effect.
        Some(error.with_retry_safe(false))
    }

    /// The egress proxy calls this for each connection, so a workload could flood the API server. Requests are
    /// therefore spaced out, and a caller shares the answer to any request that was sent after the caller arrived.
    async fn info(&self) -> Result<SandboxInfo> {
        let arrived_at = Instant::now();
        let mut last_info = self.last_info.lock().await;
        if let Some(cached) = &*last_info {
            if cached.requested_at > arrived_at {
                return Ok(cached.info.clone());
            }
            sleep_until(cached.requested_at + MIN_INFO_INTERVAL).await;
        }
        let requested_at = Instant::now();
        let pod = self.handle.get_live().await?;
        // The owner's own descriptor lacks any caveat that only the running agent could show.
        let stored = pod.descriptor().transpose()?;
        let info = pod.sandbox_info(&self.handle.api.namespace, stored.as_ref().unwrap_or(&self.descriptor));
        *last_info = Some(CachedInfo {
            requested_at,
            info: info.clone(),
        });
        Ok(info)
    }

    /// No API of Kubernetes tells an image's configuration.
    async fn image_config(&self) -> Result<Option<Config>> {
        let name = self.descriptor.info(SystemTime::now(), false, None).image;
        match Source::parse(&name).await? {
            Source::Remote(image) => fetch_config(&image).await.map(Some),
            Source::Local(_) => {
                let message = format!("a file here has the name of the pod's image, `{name}`");
                Err(Error::new(ErrorKind::InvalidInput, message).with_fix("work in another folder"))
            }
        }
    }

    async fn extend(&self, agent: &AgentDriver, remaining: Duration) -> Result<SystemTime> {
        let new_expiry = SystemTime::now() + remaining;
        let mut pod = self.handle.get_live().await?;
        if pod
            .time_annotation(annotation::MAX_EXPIRES_AT)
            .is_some_and(|max_expiry| new_expiry > max_expiry)
        {
            return Err(past_max_lifetime());
        }
        agent.extend_lifetime(remaining).await?;
        loop {
            if let Some(expiry) = pod.time_annotation(annotation::EXPIRES_AT)
                && expiry + ANNOTATION_PRECISION > new_expiry
            {
                return Ok(expiry);
            }
            let annotations = json!({annotation::EXPIRES_AT: encode_time(new_expiry)});
            pod = match self
                .handle
                .annotate(Some(&pod.metadata.resource_version), annotations)
                .await
            {
                // The pod has changed, perhaps because another client asked for a later expiry.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    tracing::debug!(pod = %self.handle.name, "the pod changed during an extension, so retrying");
                    self.handle.get_live().await?
                }
                result => result?,
            };
        }
    }

    async fn mark_paused(&self, is_paused: bool) -> Result<()> {
        let value = if is_paused { Some("true") } else { None };
        self.handle.annotate(None, json!({annotation::PAUSED: value})).await?;
        Ok(())
    }

    async fn store_network_policy(&self, network_json: String) -> Result<()> {
        self.handle
            .annotate(None, json!({annotation::NETWORK: network_json}))
            .await?;
        Ok(())
    }

    /// A workload can cause a search with each lookup, so searches are spaced out as in [`info`](Self::info).
    async fn find_member(&self, group: &str, hostname: &str) -> Result<Option<(Channel, Key)>> {
        let api = &self.handle.api;
        let member = {
            let mut next_search = self.next_member_search.lock().await;
            sleep_until(*next_search).await;
            *next_search = Instant::now() + MIN_INFO_INTERVAL;
            members::find(api, group, hostname).await?
        };
        let Some((pod_name, key)) = member else { return Ok(None) };
        let channel = channel::open(&PodHandle::new(api.clone(), pod_name), key, None).await?;
        Ok(Some((channel, key)))
    }

    async fn teardown(&self, agent: &AgentDriver) -> Result<()> {
        self.handle.delete_and_wait(agent.request_exit()).await?;
        if let Some(guard) = lock(&self.delete_guard).take() {
            guard.disarm();
        }
        Ok(())
    }
}
