//! Turns a sandbox's network on, and has its connections carried: by this client's proxy, or by the sandbox's router.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sandkit_core::driver::{ObserveRequest, async_trait};
use sandkit_core::{Caveat, Error, ErrorKind, Network, Result, SandboxInfo, Secret};
use sandkit_egress::{MemberChannel, Proxy, ProxyEnvironment};
use sandkit_protocol::wire::{Connection, EgressListener, Request};
use sandkit_support::{Backoff, LogFailure, lock};
use tokio::task::JoinSet;
use tracing::{Instrument, Span, debug, debug_span};

use super::network_settings::NetworkSettings;
use super::router::Router;
use super::{AgentDriver, HANDSHAKE_TIMEOUT, Inner, SandboxInstance};
use crate::{SandboxDescriptor, caveats};

pub(super) const RECONNECT_DELAY: Duration = Duration::from_millis(100);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(10);

/// One client's part in one sandbox's network.
pub(super) struct Egress {
    /// Carries this client's forwarded ports, and everything else unless there is a router.
    pub(super) proxy: Proxy,
    router: Option<Router>,
    settings: NetworkSettings,
    /// Whether the sandbox has the network `direct`, which bypasses the proxy.
    pub(super) is_direct: bool,
    is_member: bool,
    /// Whether this client knows that the sandbox has a network, a secret or a group.
    is_in_use: AtomicBool,
    /// Set once the agent has failed to open its link.
    link_caveat: Mutex<Option<Caveat>>,
    /// Aborted when the client is dropped.
    tasks: Mutex<JoinSet<()>>,
    /// Names the sandbox in the events of background tasks.
    pub(super) span: Span,
}

/// Gives the proxy the current network policy, and the members of the sandbox's group.
struct InstanceEnvironment {
    /// Weak, so that open connections do not keep alive a sandbox whose handles are all dropped.
    instance: Weak<dyn SandboxInstance>,
    group: Option<String>,
    peers: Option<BTreeMap<String, String>>,
}

impl InstanceEnvironment {
    fn instance(&self) -> Result<Arc<dyn SandboxInstance>> {
        self.instance.upgrade().ok_or_else(|| crate::gone_error(None))
    }
}

#[async_trait]
impl ProxyEnvironment for InstanceEnvironment {
    async fn network(&self) -> Result<Network> {
        Ok(self.instance()?.info().await?.network)
    }

    fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    fn peers(&self) -> Option<&BTreeMap<String, String>> {
        self.peers.as_ref()
    }

    async fn find_member(&self, hostname: &str) -> Result<Option<MemberChannel>> {
        let Some(group) = &self.group else { return Ok(None) };
        let member = self.instance()?.find_member(group, hostname).await?;
        Ok(member.map(|(channel, key)| MemberChannel::new(tokio::io::join(channel.reader, channel.writer), key)))
    }
}

impl Egress {
    pub(super) fn new(
        instance: &Arc<dyn SandboxInstance>,
        descriptor: &SandboxDescriptor,
        info: &SandboxInfo,
        secrets: &[Secret],
    ) -> Result<Self> {
        let environment = InstanceEnvironment {
            instance: Arc::downgrade(instance),
            group: info.group.clone(),
            peers: info.peers.clone(),
        };
        let proxy = Proxy::new(environment, descriptor.ca.clone());
        for secret in secrets {
            proxy.add_secret(secret.clone())?;
        }
        Ok(Self {
            proxy,
            router: instance
                .keeper()
                .and_then(|keeper| Router::new(keeper, descriptor, info)),
            settings: NetworkSettings::new(info),
            is_direct: info.network == Network::Direct,
            is_member: info.group.is_some(),
            is_in_use: needs_link(info).into(),
            link_caveat: Mutex::default(),
            tasks: Mutex::default(),
            span: debug_span!(parent: None, "sandbox", id = %info.id),
        })
    }

    pub(super) async fn observe(&self, request: ObserveRequest) -> Result<()> {
        self.proxy.observe(Arc::clone(&request.observer));
        match &self.router {
            Some(router) => router.observe(request, &self.proxy.secrets()).await,
            None => Ok(()),
        }
    }

    /// Closes every connection, for a teardown.
    pub(super) async fn close_all(&self) {
        self.is_in_use.store(false, Ordering::Relaxed);
        self.proxy.close_all().await;
        if let Some(router) = &self.router {
            router.stop().await;
        }
    }

    /// Before a command: the router may have been killed, or another client may have started one.
    pub(super) async fn refresh_router(&self) {
        let Some(router) = &self.router else { return };
        let secrets = self.proxy.secrets();
        if self.is_in_use.load(Ordering::Relaxed) {
            router
                .ensure_running(&secrets)
                .await
                .log_failure("start the sandbox's router");
        } else {
            router.inform(&secrets).await.log_failure("inform the sandbox's router");
        }
    }

    async fn ensure_router(&self) -> Result<()> {
        match &self.router {
            Some(router) => router.ensure_running(&self.proxy.secrets()).await,
            None => Ok(()),
        }
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = lock(&self.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task.instrument(self.span.clone()));
    }
}

/// Whether a sandbox with these settings gets the proxy and the link.
pub fn needs_link(info: &SandboxInfo) -> bool {
    matches!(info.network, Network::Allow(_) | Network::Public) || !info.secrets.is_empty() || info.group.is_some()
}

impl AgentDriver {
    pub(super) fn egress(&self) -> Result<&Egress> {
        self.0
            .egress
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this client has no proxy"))
    }

    /// Connects in the background, if the sandbox uses its network.
    pub(super) fn connect_egress_in_background(&self) {
        if let Some(egress) = &self.0.egress {
            egress.spawn(connect_if_in_use(Arc::downgrade(&self.0), Duration::ZERO));
        }
    }

    /// Prepares a new connection to the agent. The agent takes requests in order, so this comes before any command.
    pub(super) async fn serve_egress_on(&self, connection: &Connection) {
        let Some(egress) = self.0.egress.as_ref().filter(|egress| !egress.is_direct) else {
            return;
        };
        let is_in_use = egress.is_in_use.load(Ordering::Relaxed);
        // The offer to carry connections is made even with the network off, since another client may turn it on.
        let announcements = match egress.router {
            Some(_) => None,
            None => connection.subscribe(&Request::Listen(EgressListener::Proxy)).ok(),
        };
        let mut calls = Vec::new();
        if is_in_use {
            // A router may have been killed, and a failed memory snapshot leaves a new agent.
            egress.ensure_router().await.log_failure("start the sandbox's router");
            let requests = [
                egress.settings.proxy_request(&egress.proxy),
                egress.settings.link_request(),
            ];
            calls.extend(requests.iter().flat_map(|request| connection.open(request)));
        }
        let connection = connection.clone();
        let proxy = egress.proxy.clone();
        let sandbox = Arc::downgrade(&self.0);
        egress.spawn(async move {
            for (_, mut answer) in calls {
                answer.next().await.ok();
            }
            let Some(announcements) = announcements else { return };
            proxy.carry(&connection, announcements).await;
            // A memory snapshot may break the channel. Running commands must not wait for the client's next call.
            if let Some(transport_error) = connection.transport_error() {
                debug!(cause = ?transport_error.to_string(), "the channel that carries egress has closed");
                connect_if_in_use(sandbox, RECONNECT_DELAY).await;
            }
        });
    }

    pub(super) async fn change_network(&self, network: Network) -> Result<()> {
        let egress = self.egress()?;
        match (egress.is_direct, &network) {
            (true, Network::Direct) => return self.0.instance.info().await.map(drop),
            (true, _) | (_, Network::Direct) => {
                let message = "the network `direct` is set at the spawn, and cannot be given or taken later";
                return Err(
                    Error::new(ErrorKind::Unsupported, message).with_fix("use `public`, or fork with another network")
                );
            }
            (false, _) => {}
        }
        let json =
            serde_json::to_string(&network).map_err(|cause| Error::io("cannot encode the network", cause.into()))?;
        self.0.instance.store_network_policy(json).await?;
        egress.proxy.enforce(&network).await?;
        if let Some(router) = &egress.router {
            router.enforce(&network).await?;
        }
        // The agent is told last, so that an agent that does not answer cannot keep a wider policy in force.
        if network == Network::None {
            Ok(())
        } else {
            self.start_network().await
        }
    }

    pub(super) async fn add_secret(&self, secret: Secret) -> Result<()> {
        let egress = self.egress()?;
        egress.proxy.add_secret(secret.clone())?;
        self.start_network().await?;
        match &egress.router {
            Some(router) => router.supply(&secret).await,
            None => Ok(()),
        }
    }

    pub(super) async fn start_network_if_in_use(&self) -> Result<()> {
        match &self.0.egress {
            Some(egress) if egress.is_in_use.load(Ordering::Relaxed) => self.start_network().await,
            _ => Ok(()),
        }
    }

    async fn start_network(&self) -> Result<()> {
        let egress = self.egress()?;
        self.call(&egress.settings.proxy_request(&egress.proxy))
            .await?
            .done()
            .await?;
        egress.ensure_router().await?;
        egress.is_in_use.store(true, Ordering::Relaxed);
        if lock(&egress.link_caveat).is_some() {
            return Ok(());
        }
        match self.open_link(egress).await {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Gone | ErrorKind::Stopped | ErrorKind::Unreachable | ErrorKind::OutcomeUnknown
                ) =>
            {
                Err(error)
            }
            Err(error) if egress.is_member => {
                let message = format!(
                    "`group` needs a network interface, which this sandbox cannot have: {}",
                    error.message()
                );
                Err(Error::new(ErrorKind::Unsupported, message)
                    .with_fix("see `Where there is only the proxy` in docs/guide/network.md"))
            }
            Err(error) => {
                debug!(cause = ?error.message(), "the agent cannot open its link");
                *lock(&egress.link_caveat) = Some(caveats::proxy_only(error.message()));
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    async fn open_link(&self, egress: &Egress) -> Result<()> {
        let open = async || self.call(&egress.settings.link_request()).await?.done().await.map(drop);
        match open().await {
            Err(error) if error.kind() == ErrorKind::PermissionDenied && self.0.instance.create_link().await? => {
                open().await
            }
            opened => opened,
        }
    }

    pub(super) fn with_network_caveat(&self, mut info: SandboxInfo) -> SandboxInfo {
        if let Some(egress) = &self.0.egress {
            info.caveats.extend(lock(&egress.link_caveat).clone());
        }
        info
    }
}

/// Connects to the agent after `delay`, and retries until the sandbox is gone or no longer uses its network.
///
/// The future is boxed because it is recursive: a new connection spawns it again.
fn connect_if_in_use(sandbox: Weak<Inner>, mut delay: Duration) -> BoxFuture<'static, ()> {
    let mut backoff = Backoff::new((delay * 2).max(RECONNECT_DELAY), MAX_RECONNECT_DELAY);
    async move {
        loop {
            tokio::time::sleep(delay).await;
            let Some(sandbox) = sandbox.upgrade().map(AgentDriver) else {
                return;
            };
            let is_in_use = sandbox
                .egress()
                .is_ok_and(|egress| egress.is_in_use.load(Ordering::Relaxed));
            if !is_in_use {
                return;
            }
            match sandbox.connection(HANDSHAKE_TIMEOUT).await {
                Err(error) if !matches!(error.kind(), ErrorKind::Gone | ErrorKind::Stopped) => {
                    delay = backoff.next_delay();
                    debug!(cause = ?error.message(), ?delay, "retrying the connection that carries egress");
                }
                _ => return,
            }
        }
    }
    .boxed()
}
