//! One sandbox's proxy, in one of its clients.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use sandkit_core::driver::async_trait;
use sandkit_core::record::Activity;
use sandkit_core::{ErrorKind, Network, Result, Secret};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::secrets::Secrets;
use crate::visit::Visit;
use crate::{Authority, Io, Policy, Target, http, lock, tunnel};

const MAX_CONNECTIONS: usize = 256;
/// How often open connections are checked against a policy that another client may have changed.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
const UNREVIEWED_FOR: Duration = Duration::from_secs(30);
const MAX_LOOK_UPS: usize = 8;

type Observer = Arc<dyn Fn(Activity) + Send + Sync>;

/// What a proxy asks of the host.
#[async_trait]
pub trait Surroundings: Send + Sync + 'static {
    /// The sandbox's policy now, from where the sandbox cannot change it.
    async fn network(&self) -> Result<Network>;

    /// The addresses of a name.
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(tokio::net::lookup_host((name, 0))
            .await?
            .map(|found| found.ip())
            .collect())
    }

    /// Which targets go through which proxy of the host's own.
    fn upstream(&self) -> Matcher {
        Matcher::from_env()
    }
}

/// Clones are the same proxy.
#[derive(Clone)]
pub struct Proxy(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) surroundings: Box<dyn Surroundings>,
    pub(crate) authority: Option<Authority>,
    pub(crate) secrets: Secrets,
    observers: Mutex<Observers>,
    open: Mutex<Open>,
    closed_one: Notify,
    room: Semaphore,
    look_ups: Arc<Semaphore>,
    reviewed_at: tokio::sync::Mutex<Instant>,
}

#[derive(Default)]
struct Observers {
    all: Vec<Observer>,
    /// For the first of them, since a restored sandbox may connect before its spawn has returned.
    early: Vec<Activity>,
}

#[derive(Default)]
struct Open {
    /// Numbered in order of arrival.
    links: BTreeMap<u64, Known>,
    arrivals: u64,
}

struct Known {
    target: Target,
    address: Option<IpAddr>,
    cut: CancellationToken,
}

/// Keeps a connection to a server among those that a tighter policy ends.
pub(crate) struct Pass {
    pub(crate) proxy: Proxy,
    number: u64,
}

impl Pass {
    pub(crate) fn leads_to(&self, address: Option<IpAddr>) {
        lock(&self.proxy.0.open)
            .links
            .entry(self.number)
            .and_modify(|known| known.address = address);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        lock(&self.proxy.0.open).links.remove(&self.number);
        self.proxy.0.closed_one.notify_waiters();
    }
}

impl Proxy {
    /// `authority` is needed for secrets.
    pub fn new(surroundings: impl Surroundings, authority: Option<Authority>) -> Self {
        Self(Arc::new(Shared {
            surroundings: Box::new(surroundings),
            authority,
            secrets: Secrets::default(),
            observers: Mutex::default(),
            open: Mutex::default(),
            closed_one: Notify::new(),
            room: Semaphore::new(MAX_CONNECTIONS),
            look_ups: Semaphore::new(MAX_LOOK_UPS).into(),
            reviewed_at: Instant::now().into(),
        }))
    }

    /// Takes a secret, with or without its value.
    pub fn keep(&self, secret: Secret) -> Result<()> {
        self.0.secrets.keep(secret)
    }

    /// Those that it was given.
    pub fn secrets(&self) -> Vec<Secret> {
        self.0.secrets.all()
    }

    /// The authority that its sandbox must trust.
    pub fn authority(&self) -> Option<&Authority> {
        self.0.authority.as_ref()
    }

    /// Has `observer` told of each connection.
    pub fn observe(&self, observer: Observer) {
        let mut observers = lock(&self.0.observers);
        std::mem::take(&mut observers.early).into_iter().for_each(&*observer);
        observers.all.push(observer);
    }

    /// Waits until it can take one more connection.
    pub async fn room(&self) -> Option<Place<'_>> {
        Some(Place {
            proxy: self,
            _room: self.0.room.acquire().await.ok()?,
        })
    }

    /// Ends the connections that `network` does not allow, and waits until they have.
    pub async fn enforce(&self, network: &Network) -> Result<()> {
        let ended = self.cut(&Policy::new(network)?, u64::MAX);
        loop {
            let closed_one = self.0.closed_one.notified();
            if !ended.iter().any(|number| lock(&self.0.open).links.contains_key(number)) {
                return Ok(());
            }
            // Their tasks may be on a runtime that is not being run.
            if tokio::time::timeout(REVIEW_EVERY, closed_one).await.is_err() {
                return Ok(());
            }
        }
    }

    /// Judges the first `arrivals` connections, and returns those that it ends.
    fn cut(&self, policy: &Policy, arrivals: u64) -> Vec<u64> {
        let is_allowed = |Known { target, address, .. }: &Known| {
            policy.admit(target).is_ok()
                && address.is_none_or(|address| policy.admit_address(address, target.port).is_ok())
        };
        let open = lock(&self.0.open);
        let refused = open.links.range(..=arrivals).filter(|(_, known)| !is_allowed(known));
        refused
            .inspect(|(_, known)| known.cut.cancel())
            .map(|(number, _)| *number)
            .collect()
    }

    /// Returns when the sandbox has ended, or its policy has been out of reach for too long.
    async fn keep_reviewing(&self) {
        let start = Instant::now();
        loop {
            tokio::time::sleep(REVIEW_EVERY / 2).await;
            // One connection asks for all. If it closes meanwhile, the next one does.
            let mut reviewed_at = self.0.reviewed_at.lock().await;
            if reviewed_at.elapsed() < REVIEW_EVERY {
                continue;
            }
            // One that arrives during the question may be under a newer policy than the answer.
            let arrivals = lock(&self.0.open).arrivals;
            match self.policy().await {
                Ok(policy) => {
                    self.cut(&policy, arrivals);
                    *reviewed_at = Instant::now();
                }
                Err(error) if error.kind() == ErrorKind::Gone || start.max(*reviewed_at).elapsed() > UNREVIEWED_FOR => {
                    return;
                }
                Err(_) => {}
            }
        }
    }

    /// A look-up holds a thread until it returns, even if its connection has closed.
    pub(crate) async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let turn = Arc::clone(&self.0.look_ups).acquire_owned().await;
        let (proxy, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move { (proxy.0.surroundings.resolve(&name).await, turn).0 }).await?
    }

    pub(crate) async fn policy(&self) -> Result<Policy> {
        Policy::new(&self.0.surroundings.network().await?)
    }

    pub(crate) fn pass(&self, target: Target, cut: CancellationToken) -> Pass {
        let mut open = lock(&self.0.open);
        open.arrivals += 1;
        let number = open.arrivals;
        open.links.insert(
            number,
            Known {
                target,
                address: None,
                cut,
            },
        );
        Pass {
            proxy: self.clone(),
            number,
        }
    }

    pub(crate) fn report(&self, activity: &Activity) {
        let mut observers = lock(&self.0.observers);
        observers.all.iter().for_each(|observer| observer(activity.clone()));
        if observers.all.is_empty() && observers.early.len() < MAX_CONNECTIONS {
            observers.early.push(activity.clone());
        }
    }
}

/// Room for one connection.
#[derive(Debug)]
pub struct Place<'a> {
    proxy: &'a Proxy,
    _room: SemaphorePermit<'a>,
}

impl Place<'_> {
    /// `guest` speaks HTTP's proxy protocol, unless it comes from a port that is forwarded to `target`.
    pub async fn serve(self, guest: impl Io, target: Option<Target>) {
        let visit = Visit::new(self.proxy.clone());
        let work = async {
            match target {
                Some(target) => tunnel::forward(&visit, guest, target).await,
                None => http::serve_proxy(&visit, guest).await,
            }
        };
        tokio::select! {
            () = visit.run(work) => {}
            () = self.proxy.keep_reviewing() => {}
        }
    }
}

impl std::fmt::Debug for Proxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Proxy").finish_non_exhaustive()
    }
}
