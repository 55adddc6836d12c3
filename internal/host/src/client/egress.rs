//! Carries the connections that the agent accepts to this client's proxy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sandkit_core::driver::{ForwardRequest, Forwarding, async_trait};
use sandkit_core::{Error, ErrorKind, Network, Result, SandboxInfo, Secret};
use sandkit_egress::{Policy, Proxy, Surroundings, Target};
use sandkit_protocol::wire::{self, Connection, Door, Item, Message, Receiver, Request};
use tokio::task::JoinSet;

use super::pipe::Pipe;
use super::{AgentSandbox, GREETING_LIMIT, Inner, Launched, convert};
use crate::Record;

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
const OWN_LOOPBACK: &str = "localhost,127.0.0.1,::1,0.0.0.0";
const AUTHORITY_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];
const CONNECT_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// More than an honest agent announces while the proxy is full.
const MAX_KNOCKS: usize = 1024;
/// How long a server has to take what the workload sent before it closed.
const LAST_BYTES_WITHIN: Duration = Duration::from_secs(60);

pub(super) struct Egress {
    pub(super) proxy: Proxy,
    variables: BTreeMap<String, String>,
    is_direct: bool,
    /// Whether this client knows that the sandbox uses the proxy.
    is_on: AtomicBool,
    tasks: Mutex<JoinSet<()>>,
}

/// Weak, so that open connections do not keep alive a sandbox whose handles are all dropped.
struct Kept(Weak<dyn Launched>);

#[async_trait]
impl Surroundings for Kept {
    async fn network(&self) -> Result<Network> {
        Ok(self.0.upgrade().ok_or_else(|| crate::gone(None))?.info().await?.network)
    }
}

impl Egress {
    pub(super) fn new(
        launched: &Arc<dyn Launched>,
        record: &Record,
        info: &SandboxInfo,
        secrets: &[Secret],
    ) -> Result<Self> {
        let proxy = Proxy::new(Kept(Arc::downgrade(launched)), record.authority.clone());
        secrets.iter().try_for_each(|secret| proxy.keep(secret.clone()))?;
        let trust = AUTHORITY_VARIABLES
            .map(|name| (name, wire::Proxy::AUTHORITIES))
            .into_iter();
        let variables = (PROXY_VARIABLES.map(|name| (name, wire::Proxy::URL)).into_iter())
            .chain([
                ("no_proxy", OWN_LOOPBACK),
                ("NO_PROXY", OWN_LOOPBACK),
                ("NODE_USE_ENV_PROXY", "1"),
            ])
            .chain(trust.filter(|_| !secrets.is_empty()))
            .filter(|(name, _)| !info.env.contains_key(*name))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .chain(
                secrets
                    .iter()
                    .map(|secret| (secret.name().to_owned(), secret.placeholder())),
            )
            .collect();
        let is_on = matches!(info.network, Network::Allow(_) | Network::Public) || !secrets.is_empty();
        Ok(Self {
            proxy,
            variables,
            is_direct: info.network == Network::Direct,
            is_on: is_on.into(),
            tasks: Mutex::default(),
        })
    }

    fn opening(&self) -> Request {
        Request::Proxy(wire::Proxy {
            variables: self.variables.clone(),
            authority: self
                .proxy
                .authority()
                .map(|authority| authority.certificate().to_owned()),
            rank: self.proxy.secrets().iter().filter_map(Secret::reveal).count(),
        })
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock().unwrap_or_else(PoisonError::into_inner);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }
}

impl AgentSandbox {
    pub(super) fn egress(&self) -> Result<&Egress> {
        self.0
            .egress
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "this client has no proxy"))
    }

    /// Connects in the background, if the sandbox uses the proxy.
    pub(super) fn carry_soon(&self) {
        self.0
            .egress
            .iter()
            .for_each(|egress| egress.spawn(connect_if_on(Arc::downgrade(&self.0), Duration::ZERO)));
    }

    /// Offers to carry connections, even with the network off, since another client may turn it on.
    /// The agent takes requests in order, so this comes before any command.
    pub(super) fn carry_on(&self, connection: &Connection) {
        let Some(egress) = self.0.egress.as_ref().filter(|egress| !egress.is_direct) else {
            return;
        };
        let Ok(knocks) = connection.open_standing(&Request::Listen(Door::Proxy)) else {
            return;
        };
        let opening = egress
            .is_on
            .load(Ordering::Relaxed)
            .then(|| connection.open(&egress.opening()));
        let (connection, proxy, sandbox) = (connection.clone(), egress.proxy.clone(), Arc::downgrade(&self.0));
        egress.spawn(async move {
            if let Some(Ok((_, mut answer))) = opening {
                answer.next().await.ok();
            }
            answer_knocks(&connection, knocks, Door::Proxy, &proxy, None).await;
            // As after a snapshot of memory. What runs must not have to wait for the next call.
            if connection.fault().is_some() {
                connect_if_on(sandbox, CONNECT_AGAIN_AFTER).await;
            }
        });
    }

    pub(super) async fn change_network(&self, network: Network) -> Result<()> {
        let egress = self.egress()?;
        match (egress.is_direct, &network) {
            (true, Network::Direct) => return self.0.launched.info().await.map(drop),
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
        self.0.launched.keep_network(json).await?;
        egress.proxy.enforce(&network).await?;
        // Last, so that an agent that does not answer cannot keep a wider policy.
        if network == Network::None {
            Ok(())
        } else {
            self.open_proxy().await
        }
    }

    pub(super) async fn open_proxy(&self) -> Result<()> {
        let egress = self.egress()?;
        self.call(&egress.opening()).await?.done().await?;
        egress.is_on.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub(super) async fn forward_port(
        &self,
        ForwardRequest {
            port, host, host_port, ..
        }: ForwardRequest,
    ) -> Result<Forwarding> {
        let target = Target::new(&host, host_port).ok_or_else(|| convert::unknown("this target"))?;
        if self.egress()?.is_direct {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the network `direct` has no proxy to forward through",
            )
            .with_fix(format!("connect to {target} itself")));
        }
        Policy::new(&self.0.launched.info().await?.network)?
            .admit(&target)
            .map_err(|reason| {
                Error::new(
                    ErrorKind::PermissionDenied,
                    format!("cannot forward to {target}: {reason}"),
                )
                .with_fix(format!("allow {target}"))
            })?;
        let (sandbox, proxy, mut task) = (self.clone(), self.egress()?.proxy.clone(), JoinSet::new());
        let mut listening: Result<_> = Ok(self.listen(port).await?);
        task.spawn(async move {
            loop {
                match listening {
                    Ok((connection, knocks)) => {
                        answer_knocks(&connection, knocks, Door::Port(port), &proxy, Some(&target)).await;
                    }
                    Err(error) if error.kind() == ErrorKind::Gone => return,
                    Err(_) => {}
                }
                tokio::time::sleep(CONNECT_AGAIN_AFTER).await;
                listening = sandbox.listen(port).await;
            }
        });
        Ok(Forwarding::new(Box::new(task)))
    }

    async fn listen(&self, port: u16) -> Result<(Connection, Receiver)> {
        let connection = self.connection(GREETING_LIMIT).await?;
        let answered = async {
            let (_, mut knocks) = connection.open(&Request::Listen(Door::Port(port)))?;
            Ok((knocks.next().await?, knocks))
        };
        match answered.await {
            Ok((Item::Message(Message::Failed(failure)), _)) => Err(convert::failure(failure)),
            Ok((_, knocks)) => Ok((connection, knocks)),
            Err(fault) => Err(self.explain(fault).await),
        }
    }
}

/// Boxed, since connecting spawns it again.
fn connect_if_on(sandbox: Weak<Inner>, mut pause: Duration) -> BoxFuture<'static, ()> {
    const LONGEST_PAUSE: Duration = Duration::from_secs(10);
    async move {
        loop {
            tokio::time::sleep(pause).await;
            let Some(sandbox) = sandbox.upgrade().map(AgentSandbox) else {
                return;
            };
            if !sandbox
                .egress()
                .is_ok_and(|egress| egress.is_on.load(Ordering::Relaxed))
            {
                return;
            }
            match sandbox.connection(GREETING_LIMIT).await {
                Err(error) if error.kind() != ErrorKind::Gone => {
                    pause = (pause * 2).clamp(CONNECT_AGAIN_AFTER, LONGEST_PAUSE)
                }
                _ => return,
            }
        }
    }
    .boxed()
}

/// Returns when the agent stops announcing connections. Those that are open end with it.
async fn answer_knocks(
    connection: &Connection,
    mut knocks: Receiver,
    door: Door,
    proxy: &Proxy,
    target: Option<&Target>,
) {
    let mut carried = JoinSet::new();
    loop {
        tokio::select! {
            knock = knocks.next(), if carried.len() < MAX_KNOCKS => match knock {
                Ok(Item::Message(Message::Ready)) => {}
                Ok(Item::Message(Message::Knocked)) => {
                    let (connection, proxy, target) = (connection.clone(), proxy.clone(), target.cloned());
                    carried.spawn(async move { carry(&connection, door, &proxy, target).await });
                }
                _ => return,
            },
            Some(_) = carried.join_next() => {}
        }
    }
}

async fn carry(connection: &Connection, door: Door, proxy: &Proxy, target: Option<Target>) {
    let Some(place) = proxy.room().await else { return };
    let Ok((sender, receiver)) = connection.open(&Request::Take(door)) else {
        return;
    };
    // The proxy may be waiting on a silent server, and would not notice.
    let abandoned = async {
        sender.closed().await;
        tokio::time::sleep(LAST_BYTES_WITHIN).await;
    };
    tokio::select! {
        () = place.serve(Pipe::new((sender.clone(), receiver)), target) => {}
        () = abandoned => {}
    }
}
