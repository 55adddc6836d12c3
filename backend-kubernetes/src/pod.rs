//! One sandbox's pod.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use sandkit_core::driver::async_trait;
use sandkit_core::internal::settings::past_max_lifetime;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use sandkit_host::{AgentSandbox, Channel, Launched, Record};
use sandkit_protocol::plan::Ending;
use sandkit_protocol::pod::Claim;
use sandkit_support::CleanupGuard;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use crate::api::Api;
use crate::channel;
use crate::fate::Fate;
use crate::view::{PodView, millis, note};
use crate::watch::Watch;

/// After this the kubelet has killed the agent anyway.
const AGENT_ENDS_WITHIN: Duration = Duration::from_secs(2);
const ASK_AT_MOST_EVERY: Duration = Duration::from_millis(50);
const REMOVED_WITHIN: Duration = Duration::from_secs(120);

/// Where a pod is, and how it ended. That is kept, since a deleted pod no longer tells.
pub(crate) struct Place {
    pub(crate) api: Api,
    pub(crate) name: String,
    fate: OnceLock<Fate>,
}

impl Place {
    pub(crate) fn new(api: Api, name: String) -> Arc<Self> {
        Arc::new(Self {
            api,
            name,
            fate: OnceLock::new(),
        })
    }

    pub(crate) fn refuse_if_ended(&self) -> Result<()> {
        self.fate.get().map_or(Ok(()), |fate| Err(fate.error()))
    }

    pub(crate) async fn live(&self) -> Result<PodView> {
        self.refuse_if_ended()?;
        self.unless_ended(self.api.get(&self.name).await?)
    }

    fn unless_ended(&self, pod: Option<PodView>) -> Result<PodView> {
        match (Fate::of(pod.as_ref()), pod) {
            (None, Some(pod)) => Ok(pod),
            (fate, _) => Err(self.fate.get_or_init(|| fate.unwrap_or(Fate::Unknown)).error()),
        }
    }

    pub(crate) async fn annotate(&self, version: Option<&str>, notes: Value) -> Result<PodView> {
        self.unless_ended(self.api.annotate(&self.name, version, notes).await?)
    }

    /// Deletes the pod, and waits until its node has let go of it, so that the next one fits.
    pub(crate) async fn remove(&self, hasten: impl Future<Output = ()>) -> Result<()> {
        let was_there = self.api.delete(&self.name).await?;
        if was_there {
            timeout(AGENT_ENDS_WITHIN, hasten).await.ok();
        }
        self.fate.get_or_init(|| Fate::Ended(Ending::TornDown));
        let removed = async {
            let pod = if was_there {
                self.api.get(&self.name).await?
            } else {
                None
            };
            let mut watch = Watch::new(&self.api, &self.name, pod);
            while watch.pod.is_some() {
                watch.next().await?;
            }
            Ok(())
        };
        timeout(REMOVED_WITHIN, removed).await.map_err(|_| {
            let message = format!(
                "the pod {} is marked for deletion, and its node has not confirmed that",
                self.name
            );
            Error::new(ErrorKind::Unreachable, message).with_fix("check the node, and the pod's finalizers")
        })?
    }
}

pub(crate) struct Pod {
    pub(crate) place: Arc<Place>,
    pub(crate) record: Record,
    /// For the owner's first channel.
    pub(crate) claim: Mutex<Option<Claim>>,
    /// Deletes the pod when its owner lets go.
    pub(crate) unless_detached: Mutex<Option<CleanupGuard>>,
    /// With when it was asked for.
    last_info: tokio::sync::Mutex<Option<(Instant, SandboxInfo)>>,
}

impl Pod {
    pub(crate) fn new(place: Arc<Place>, record: Record) -> Self {
        Self {
            place,
            record,
            claim: Mutex::default(),
            unless_detached: Mutex::default(),
            last_info: Default::default(),
        }
    }

    pub(crate) fn let_go(&self) {
        self.unless_detached
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
            .into_iter()
            .for_each(CleanupGuard::disarm);
    }
}

#[async_trait]
impl Launched for Pod {
    async fn channel(&self) -> Result<Channel> {
        let claim = self.claim.lock().unwrap_or_else(PoisonError::into_inner).take();
        channel::open(&self.place, self.record.key(), claim).await
    }

    /// A channel breaks only once it has asked about the pod for a while, so this need not wait.
    async fn ending(&self) -> Option<Error> {
        // The call that was cut may have taken effect.
        self.place.live().await.err().map(|error| error.with_retry_safe(false))
    }

    /// The proxy asks at each connection, so a workload could flood the API server. Callers share any answer
    /// that was asked for after they came.
    async fn info(&self) -> Result<SandboxInfo> {
        let (came_at, mut last) = (Instant::now(), self.last_info.lock().await);
        match &*last {
            Some((asked_at, info)) if *asked_at > came_at => return Ok(info.clone()),
            Some((asked_at, _)) => sleep_until(*asked_at + ASK_AT_MOST_EVERY).await,
            None => {}
        }
        let (asked_at, pod) = (Instant::now(), self.place.live().await?);
        Ok(last
            .insert((asked_at, pod.info(&self.place.api.namespace, &self.record)))
            .1
            .clone())
    }

    async fn extend(&self, agent: &AgentSandbox, remaining: Duration) -> Result<SystemTime> {
        let (wanted, mut pod) = (SystemTime::now() + remaining, self.place.live().await?);
        if pod.time(note::CEILING).is_some_and(|ceiling| wanted > ceiling) {
            return Err(past_max_lifetime());
        }
        agent.extend_lease(remaining).await?;
        loop {
            if let Some(end) = pod
                .time(note::EXPIRES_AT)
                .filter(|end| *end + Duration::from_millis(1) > wanted)
            {
                return Ok(end);
            }
            let notes = json!({note::EXPIRES_AT: millis(wanted)});
            pod = match self.place.annotate(Some(&pod.metadata.resource_version), notes).await {
                // Another client may have asked for more.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => self.place.live().await?,
                annotated => annotated?,
            };
        }
    }

    async fn mark_paused(&self, paused: bool) -> Result<()> {
        self.place
            .annotate(None, json!({note::PAUSED: paused.then_some("true")}))
            .await
            .map(drop)
    }

    async fn keep_network(&self, network: String) -> Result<()> {
        self.place
            .annotate(None, json!({note::NETWORK: network}))
            .await
            .map(drop)
    }

    async fn teardown(&self, agent: &AgentSandbox) -> Result<()> {
        self.place.remove(agent.end()).await.inspect(|()| self.let_go())
    }
}
