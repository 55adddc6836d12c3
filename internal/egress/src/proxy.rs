//! One sandbox's proxy, which runs in one of the sandbox's clients, or in its router.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use hyper_util::client::proxy::matcher::Matcher;
use sandkit_core::driver::async_trait;
use sandkit_core::{ErrorKind, Network, Result, Secret};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::Instant;

use crate::ca::CertificateAuthority;
use crate::members::{MemberChannel, Members};
use crate::observers::{Observer, Observers};
use crate::open_connections::{ConnectionId, OpenConnections};
use crate::policy::Policy;
use crate::secrets::Secrets;

const MAX_CONNECTIONS: usize = 256;
const MAX_DNS_LOOKUPS: usize = 8;
/// How often open connections are checked against the policy, which another client may have changed.
const POLICY_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A connection is closed once the policy has been unreadable for this long.
const MAX_TIME_WITHOUT_POLICY: Duration = Duration::from_secs(30);
/// How long [`Proxy::enforce`] waits for the next connection to close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What a proxy needs from the host: the sandbox's policy and group, DNS, and the upstream proxy's settings.
#[async_trait]
pub trait ProxyEnvironment: Send + Sync + 'static {
    /// Reads the sandbox's current network policy, from where the sandbox cannot change it.
    async fn network(&self) -> Result<Network>;

    /// The sandbox's group, if it has one.
    fn group(&self) -> Option<&str> {
        None
    }

    /// The names that lead to members, each with that member's host name. `None` if every member is reached by its own.
    fn peers(&self) -> Option<&BTreeMap<String, String>> {
        None
    }

    /// Opens a channel to the member of the sandbox's group that has this host name, if there is one.
    async fn find_member(&self, _hostname: &str) -> Result<Option<MemberChannel>> {
        Ok(None)
    }

    /// Looks up the addresses of a host name.
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let sockets = tokio::net::lookup_host((name, 0)).await?;
        Ok(sockets.map(|socket| socket.ip()).collect())
    }

    /// Says which targets go through which upstream proxy.
    fn upstream(&self) -> Matcher {
        Matcher::from_env()
    }
}

/// One sandbox's egress proxy. Clones share their state.
#[derive(Clone)]
pub struct Proxy {
    pub(crate) state: Arc<ProxyState>,
}

pub(crate) struct ProxyState {
    pub(crate) environment: Box<dyn ProxyEnvironment>,
    pub(crate) secrets: Secrets,
    pub(crate) members: Members,
    pub(crate) observers: Observers,
    pub(crate) open_connections: Arc<OpenConnections>,
    authority: Option<CertificateAuthority>,
    connection_slots: Semaphore,
    dns_slots: Arc<Semaphore>,
    last_policy_check: Mutex<Instant>,
}

impl Proxy {
    /// Creates a proxy. Without a certificate `authority`, the proxy cannot insert secrets.
    pub fn new(environment: impl ProxyEnvironment, authority: Option<CertificateAuthority>) -> Self {
        let state = ProxyState {
            environment: Box::new(environment),
            secrets: Secrets::default(),
            members: Members::default(),
            observers: Observers::default(),
            open_connections: Arc::default(),
            authority,
            connection_slots: Semaphore::new(MAX_CONNECTIONS),
            dns_slots: Arc::new(Semaphore::new(MAX_DNS_LOOKUPS)),
            last_policy_check: Mutex::new(Instant::now()),
        };
        Self { state: Arc::new(state) }
    }

    /// Adds a secret, with or without its value, in place of any earlier copy.
    pub fn add_secret(&self, secret: Secret) -> Result<()> {
        self.state.secrets.add(secret)
    }

    /// The secrets that were added.
    pub fn secrets(&self) -> Vec<Secret> {
        self.state.secrets.all()
    }

    /// The certificate authority that the sandbox must trust.
    pub fn authority(&self) -> Option<&CertificateAuthority> {
        self.state.authority.as_ref()
    }

    /// Calls `observer` for each connection that is allowed, refused or closed. Calls may be concurrent.
    pub fn observe(&self, observer: Observer) {
        self.state.observers.add(observer);
    }

    /// Waits until the proxy can take one more connection.
    pub(crate) async fn reserve_slot(&self) -> Option<SemaphorePermit<'_>> {
        self.state.connection_slots.acquire().await.ok()
    }

    /// Closes the connections that `network` does not allow, and waits until they have closed.
    pub async fn enforce(&self, network: &Network) -> Result<()> {
        let connections = &self.state.open_connections;
        let cancelled = connections.cancel_forbidden(&Policy::new(network)?, ConnectionId::MAX);
        connections.wait_until_closed(&cancelled, CLOSE_TIMEOUT).await;
        Ok(())
    }

    /// Closes every connection, also those to members of the group, and waits until they have closed.
    pub async fn close_all(&self) {
        let connections = &self.state.open_connections;
        connections
            .wait_until_closed(&connections.cancel_all(), CLOSE_TIMEOUT)
            .await;
    }

    /// Keeps closing the connections that the current policy forbids.
    ///
    /// Returns when the sandbox has ended, or when its policy has been unreadable for too long.
    pub(crate) async fn keep_enforcing_policy(&self) {
        let started = Instant::now();
        loop {
            tokio::time::sleep(POLICY_CHECK_INTERVAL / 2).await;
            // Every connection runs this loop, and whichever holds the lock checks for all of them.
            // If that connection closes meanwhile, the next one takes over.
            let mut last_check = self.state.last_policy_check.lock().await;
            if last_check.elapsed() < POLICY_CHECK_INTERVAL {
                continue;
            }
            // A connection that arrives while the policy is being read may be under a newer policy, so it is not
            // checked in this round.
            let newest_id = self.state.open_connections.newest_id();
            match self.read_policy().await {
                Ok(policy) => {
                    self.state.open_connections.cancel_forbidden(&policy, newest_id);
                    *last_check = Instant::now();
                }
                Err(error) if error.kind() == ErrorKind::Gone => return,
                Err(error) if started.max(*last_check).elapsed() > MAX_TIME_WITHOUT_POLICY => {
                    tracing::warn!(cause = ?error.kind(), "closing a connection, because the policy cannot be read");
                    return;
                }
                Err(error) => tracing::debug!(cause = ?error.kind(), "cannot read the policy, so retrying"),
            }
        }
    }

    pub(crate) async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let permit = Arc::clone(&self.state.dns_slots).acquire_owned().await;
        let state = Arc::clone(&self.state);
        let name = name.to_owned();
        // A lookup occupies a thread until it returns, even if its connection has closed. So a task holds the permit.
        let lookup = tokio::spawn(async move {
            let _permit = permit;
            state.environment.resolve(&name).await
        });
        lookup.await?
    }

    pub(crate) async fn read_policy(&self) -> Result<Policy> {
        Policy::new(&self.state.environment.network().await?)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").finish_non_exhaustive()
    }
}
