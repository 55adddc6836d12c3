//! Carries the connections that the agent accepts to this client's egress proxy.
//!
//! The client subscribes to an egress listener of the agent, which announces each connection that it
//! accepts. The client takes the connection as a new stream of the channel, and the proxy serves it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sandkit_core::driver::{ForwardRequest, Forwarding, async_trait};
use sandkit_core::{Error, ErrorKind, Network, Result, SandboxInfo, Secret};
use sandkit_egress::{Policy, Proxy, ProxyEnvironment, Target};
use sandkit_protocol::wire::{self, Connection, EgressListener, Item, Message, Receiver, Request};
use sandkit_support::{Backoff, lock};
use tokio::task::JoinSet;
use tracing::{Instrument, Span, debug, debug_span};

use super::byte_stream::ByteStream;
use super::{AgentDriver, HANDSHAKE_TIMEOUT, Inner, SandboxInstance, convert};
use crate::SandboxDescriptor;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
const NO_PROXY_HOSTS: &str = "localhost,127.0.0.1,::1,0.0.0.0";
/// The variables through which common programs find their trusted CA certificates.
const CA_BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(10);
/// More than an honest agent announces while the proxy is full.
const MAX_PENDING_CONNECTIONS: usize = 1024;
/// How long a server has to take what the workload sent before it closed.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

/// One client's proxy for one sandbox.
pub(super) struct Egress {
    pub(super) proxy: Proxy,
    /// What the agent adds to the environment of this client's commands.
    variables: BTreeMap<String, String>,
    /// Whether the sandbox has the network `direct`, which bypasses the proxy.
    is_direct: bool,
    /// Whether this client knows that the sandbox uses the proxy.
    is_proxy_in_use: AtomicBool,
    /// Aborted when the client is dropped.
    tasks: Mutex<JoinSet<()>>,
    /// Names the sandbox in the events of background tasks.
    span: Span,
}

/// Gives the proxy the current network policy.
///
/// The reference is weak, so that open connections do not keep alive a sandbox whose handles are all dropped.
struct PolicySource(Weak<dyn SandboxInstance>);

#[async_trait]
impl ProxyEnvironment for PolicySource {
    async fn network(&self) -> Result<Network> {
        let instance = self.0.upgrade().ok_or_else(|| crate::gone_error(None))?;
        Ok(instance.info().await?.network)
    }
}

impl Egress {
    pub(super) fn new(
        instance: &Arc<dyn SandboxInstance>,
        descriptor: &SandboxDescriptor,
        info: &SandboxInfo,
        secrets: &[Secret],
    ) -> Result<Self> {
        let proxy = Proxy::new(PolicySource(Arc::downgrade(instance)), descriptor.ca.clone());
        for secret in secrets {
            proxy.add_secret(secret.clone())?;
        }
        let is_proxy_in_use = matches!(info.network, Network::Allow(_) | Network::Public) || !secrets.is_empty();
        Ok(Self {
            proxy,
            variables: proxy_variables(info, secrets),
            is_direct: info.network == Network::Direct,
            is_proxy_in_use: is_proxy_in_use.into(),
            tasks: Mutex::default(),
            span: debug_span!(parent: None, "sandbox", id = %info.id),
        })
    }

    /// The request that has the agent point this client's commands at the proxy.
    fn proxy_settings(&self) -> Request {
        Request::Proxy(wire::ProxySettings {
            variables: self.variables.clone(),
            ca_certificate: self.proxy.authority().map(|ca| ca.certificate().to_owned()),
            // The agent prefers the client that knows the values of the most secrets.
            priority: self.proxy.secrets().iter().filter_map(Secret::reveal).count(),
        })
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = lock(&self.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task.instrument(self.span.clone()));
    }
}

/// The variables that point programs at the proxy, unless the spec sets them, and a placeholder for each secret.
fn proxy_variables(info: &SandboxInfo, secrets: &[Secret]) -> BTreeMap<String, String> {
    let mut defaults = vec![
        ("no_proxy", NO_PROXY_HOSTS),
        ("NO_PROXY", NO_PROXY_HOSTS),
        ("NODE_USE_ENV_PROXY", "1"),
    ];
    defaults.extend(PROXY_VARIABLES.map(|name| (name, wire::ProxySettings::URL_PLACEHOLDER)));
    if !secrets.is_empty() {
        defaults.extend(CA_BUNDLE_VARIABLES.map(|name| (name, wire::ProxySettings::CA_BUNDLE_PATH)));
    }
    let mut variables = BTreeMap::new();
    for (name, value) in defaults {
        if !info.env.contains_key(name) {
            variables.insert(name.to_owned(), value.to_owned());
        }
    }
    for secret in secrets {
        variables.insert(secret.name().to_owned(), secret.placeholder());
    }
    variables
}

impl AgentDriver {
    pub(super) fn egress(&self) -> Result<&Egress> {
        self.0
            .egress
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this client has no proxy"))
    }

    /// Connects in the background, if the sandbox uses the proxy.
    pub(super) fn connect_egress_in_background(&self) {
        if let Some(egress) = &self.0.egress {
            egress.spawn(connect_if_proxy_in_use(Arc::downgrade(&self.0), Duration::ZERO));
        }
    }

    /// Offers to carry connections, even with the network off, since another client may turn it on.
    /// The agent takes requests in order, so the offer comes before any command.
    pub(super) fn serve_egress_on(&self, connection: &Connection) {
        let Some(egress) = self.0.egress.as_ref().filter(|egress| !egress.is_direct) else {
            return;
        };
        let Ok(announcements) = connection.subscribe(&Request::Listen(EgressListener::Proxy)) else {
            return;
        };
        let settings_call = if egress.is_proxy_in_use.load(Ordering::Relaxed) {
            connection.open(&egress.proxy_settings()).ok()
        } else {
            None
        };
        let connection = connection.clone();
        let proxy = egress.proxy.clone();
        let sandbox = Arc::downgrade(&self.0);
        egress.spawn(async move {
            if let Some((_, mut answer)) = settings_call {
                answer.next().await.ok();
            }
            accept_connections(&connection, announcements, EgressListener::Proxy, &proxy, None).await;
            // A memory snapshot may break the channel. Running commands must not wait for the client's next call.
            if let Some(transport_error) = connection.transport_error() {
                debug!(cause = ?transport_error.to_string(), "the channel that carries egress has closed");
                connect_if_proxy_in_use(sandbox, RECONNECT_DELAY).await;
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
        // The agent is told last, so that an agent that does not answer cannot keep a wider policy in force.
        if network == Network::None {
            Ok(())
        } else {
            self.enable_proxy().await
        }
    }

    pub(super) async fn enable_proxy(&self) -> Result<()> {
        let egress = self.egress()?;
        self.call(&egress.proxy_settings()).await?.done().await?;
        egress.is_proxy_in_use.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) async fn forward_port(
        &self,
        ForwardRequest {
            port, host, host_port, ..
        }: ForwardRequest,
    ) -> Result<Forwarding> {
        let target = Target::new(&host, host_port).ok_or_else(|| convert::unsupported("this target"))?;
        if self.egress()?.is_direct {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the network `direct` has no proxy to forward through",
            )
            .with_fix(format!("connect to {target} itself")));
        }
        Policy::new(&self.0.instance.info().await?.network)?
            .admit(&target)
            .map_err(|reason| {
                Error::new(
                    ErrorKind::PermissionDenied,
                    format!("cannot forward to {target}: {reason}"),
                )
                .with_fix(format!("allow {target}"))
            })?;
        let sandbox = self.clone();
        let proxy = self.egress()?.proxy.clone();
        // Dropping the set aborts the task, which ends the forwarding.
        let mut task = JoinSet::new();
        let mut listening: Result<_> = Ok(self.listen(port).await?);
        let forwarding = async move {
            loop {
                match listening {
                    Ok((connection, announcements)) => {
                        accept_connections(
                            &connection,
                            announcements,
                            EgressListener::Port(port),
                            &proxy,
                            Some(&target),
                        )
                        .await;
                    }
                    Err(error) if error.kind() == ErrorKind::Gone => return,
                    Err(error) => debug!(port, cause = ?error.message(), "cannot listen on a forwarded port"),
                }
                debug!(port, delay = ?RECONNECT_DELAY, "listening on a forwarded port again");
                tokio::time::sleep(RECONNECT_DELAY).await;
                listening = sandbox.listen(port).await;
            }
        };
        task.spawn(forwarding.instrument(self.egress()?.span.clone()));
        Ok(Forwarding::new(Box::new(task)))
    }

    async fn listen(&self, port: u16) -> Result<(Connection, Receiver)> {
        let connection = self.connection(HANDSHAKE_TIMEOUT).await?;
        let answered = async {
            let (_, mut announcements) = connection.open(&Request::Listen(EgressListener::Port(port)))?;
            Ok((announcements.next().await?, announcements))
        };
        match answered.await {
            Ok((Item::Message(Message::Failed(failure)), _)) => Err(convert::failure_to_error(failure)),
            Ok((_, announcements)) => Ok((connection, announcements)),
            Err(transport_error) => Err(self.explain_transport_error(transport_error).await),
        }
    }
}

/// Connects to the agent after `delay`, and retries until the sandbox is gone or no longer uses the proxy.
///
/// The future is boxed because it is recursive: a new connection spawns it again.
fn connect_if_proxy_in_use(sandbox: Weak<Inner>, mut delay: Duration) -> BoxFuture<'static, ()> {
    let mut backoff = Backoff::new((delay * 2).max(RECONNECT_DELAY), MAX_RECONNECT_DELAY);
    async move {
        loop {
            tokio::time::sleep(delay).await;
            let Some(sandbox) = sandbox.upgrade().map(AgentDriver) else {
                return;
            };
            let is_proxy_in_use = sandbox
                .egress()
                .is_ok_and(|egress| egress.is_proxy_in_use.load(Ordering::Relaxed));
            if !is_proxy_in_use {
                return;
            }
            match sandbox.connection(HANDSHAKE_TIMEOUT).await {
                Err(error) if error.kind() != ErrorKind::Gone => {
                    delay = backoff.next_delay();
                    debug!(cause = ?error.message(), ?delay, "retrying the connection that carries egress");
                }
                _ => return,
            }
        }
    }
    .boxed()
}

/// Carries each connection that the agent announces. When the announcements end, the open connections are cut.
async fn accept_connections(
    connection: &Connection,
    mut announcements: Receiver,
    listener: EgressListener,
    proxy: &Proxy,
    target: Option<&Target>,
) {
    let mut connections = JoinSet::new();
    loop {
        let has_room = connections.len() < MAX_PENDING_CONNECTIONS;
        let announcement = tokio::select! {
            announcement = announcements.next(), if has_room => announcement,
            Some(_) = connections.join_next() => continue,
        };
        match announcement {
            Ok(Item::Message(Message::Ready)) => {}
            Ok(Item::Message(Message::ConnectionWaiting)) => {
                let connection = connection.clone();
                let proxy = proxy.clone();
                let target = target.cloned();
                let carrying = async move { carry(&connection, listener, &proxy, target).await };
                connections.spawn(carrying.in_current_span());
            }
            _ => return,
        }
    }
}

/// Takes one waiting connection from `listener`, once the proxy has a free slot.
async fn carry(connection: &Connection, listener: EgressListener, proxy: &Proxy, target: Option<Target>) {
    let Some(slot) = proxy.reserve_slot().await else { return };
    let Ok((sender, receiver)) = connection.open(&Request::Accept(listener)) else {
        return;
    };
    // The proxy may be waiting on a silent server, and would not notice that the workload has closed its end.
    let abandoned = async {
        sender.closed().await;
        tokio::time::sleep(DRAIN_TIMEOUT).await;
    };
    tokio::select! {
        () = slot.serve(ByteStream::new(sender.clone(), receiver), target) => {}
        () = abandoned => {}
    }
}
