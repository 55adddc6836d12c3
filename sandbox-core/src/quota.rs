//! Caps on what one tenant has running.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use crate::choice::Driver;
use crate::driver::{
    BackendDriver, ConnectRequest, Description, Done, ExecRequest, Execution, InfoRequest, ListRequest, Opened,
    SandboxDriver, SpawnRequest, TeardownRequest, async_trait,
};
use crate::id::random_name;
use crate::{Backend, ByteSize, Capability, Error, ErrorKind, Filter, Limits, Result, SandboxInfo, lock};

const DEFAULT_WAIT: Duration = Duration::from_secs(60);
const LONGEST_WAIT: Duration = Duration::from_secs(366 * 24 * 3600);
/// Nothing announces a sandbox that expires, or that another process ends.
const COUNT_AGAIN_AFTER: Duration = Duration::from_millis(500);
const LOOK_AHEAD_EVERY: Duration = Duration::from_millis(20);

/// Caps one tenant's live sandboxes, on the backends given to [`Backend::with_quota`].
///
/// A spawn that does not fit waits, in order of arrival, and fails as
/// [`QuotaExceeded`](ErrorKind::QuotaExceeded) at the deadline. Clones share the queue. Where a
/// backend has labels, the tenant's sandboxes from other processes count too, but two processes
/// that spawn at one moment can both take the last place.
///
/// ```
/// # use sandkit_core::{ByteSize, Quota};
/// let quota = Quota::new("acme").sandboxes(8).memory(ByteSize::gib(16)).cpus(4.0);
/// ```
#[derive(Debug, Clone)]
pub struct Quota {
    tenant: String,
    sandboxes: Option<usize>,
    memory: Option<ByteSize>,
    cpus: Option<f64>,
    wait: Duration,
    books: Arc<Books>,
}

#[derive(Debug, Default)]
struct Books {
    /// Fair, so the spawns that wait for it are the queue.
    turn: tokio::sync::Mutex<()>,
    /// The cap at which the head of the queue is waiting.
    reached: Mutex<Option<String>>,
    /// By ticket, the sandboxes that no backend lists: those still starting, and those without labels.
    unlisted: Mutex<BTreeMap<String, Limits>>,
    /// The backends that it was given. One whose handles are dropped stays while it lists a sandbox that no other does.
    listers: Mutex<Listers>,
    changed: Notify,
}

impl Quota {
    /// With no caps yet. Its sandboxes get a label whose key is `sandkit.tenant.TENANT`.
    pub fn new(tenant: impl Into<String>) -> Self {
        let books = Arc::default();
        Self {
            tenant: tenant.into(),
            sandboxes: None,
            memory: None,
            cpus: None,
            wait: DEFAULT_WAIT,
            books,
        }
    }

    /// Caps their number.
    #[must_use]
    pub fn sandboxes(mut self, most: usize) -> Self {
        self.sandboxes = Some(most);
        self
    }

    /// Caps the sum of their memory limits. A spec must then set one.
    #[must_use]
    pub fn memory(mut self, most: ByteSize) -> Self {
        self.memory = Some(most);
        self
    }

    /// Caps the sum of their CPU limits. A spec must then set one.
    #[must_use]
    pub fn cpus(mut self, most: f64) -> Self {
        self.cpus = Some(most);
        self
    }

    /// How long a spawn may wait for room: a minute unless set. With zero it fails at once.
    #[must_use]
    pub fn wait(mut self, most: Duration) -> Self {
        self.wait = most.min(LONGEST_WAIT);
        self
    }

    /// The first cap that `all` would pass.
    fn excess<'a>(&self, all: impl Iterator<Item = &'a Limits> + Clone) -> Option<String> {
        let memory = all
            .clone()
            .filter_map(|each| each.memory)
            .map(ByteSize::as_u64)
            .fold(0, u64::saturating_add);
        let cpus: f64 = all.clone().filter_map(|each| each.cpus).sum();
        let count = self
            .sandboxes
            .filter(|most| all.count() > *most)
            .map(|most| format!("sandboxes ({most})"));
        let memory = self
            .memory
            .filter(|most| memory > most.as_u64())
            .map(|most| format!("memory ({most})"));
        // Tenths do not add up exactly.
        count.or(memory).or(self
            .cpus
            .filter(|most| cpus > most + 1e-6)
            .map(|most| format!("cpus ({most})")))
    }

    fn validate(&self, wanted: &Limits) -> Result<()> {
        let tenant = &self.tenant;
        if tenant.is_empty() || self.cpus.is_some_and(f64::is_nan) {
            return Err(Error::invalid("a quota needs a tenant's name, and a number for `cpus`"));
        }
        let unset = [
            ("memory", self.memory.is_some(), wanted.memory.is_some()),
            ("cpus", self.cpus.is_some(), wanted.cpus.is_some()),
        ];
        if let Some((option, ..)) = unset.into_iter().find(|(_, is_capped, is_set)| *is_capped && !is_set) {
            return Err(Error::invalid(format!(
                "the quota of `{tenant}` caps `{option}`, and the spec sets none"
            ))
            .with_fix(format!("set `{option}`")));
        }
        self.excess([wanted].into_iter()).map_or(Ok(()), |cap| {
            Err(Error::new(
                ErrorKind::QuotaExceeded,
                format!("this sandbox alone passes the cap of `{tenant}` on {cap}"),
            ))
        })
    }

    /// Its value is the ticket. With the tenant in the key, one sandbox can be under several quotas.
    fn label(&self) -> String {
        format!("sandkit.tenant.{}", self.tenant)
    }

    /// The tenant's sandboxes, by id or else by ticket.
    async fn count(&self) -> Result<BTreeMap<String, Limits>> {
        // First, so that one whose spawn returns meanwhile is in one place or both.
        let mut counted = lock(&self.books.unlisted).clone();
        let is_abandoned = |lister: &Driver| (Arc::strong_count(lister) == 1, Arc::clone(lister));
        let listers: Vec<_> = lock(&self.books.listers).0.iter().rev().map(is_abandoned).collect();
        for (mut is_spent, lister) in listers {
            let mut listed = lister.list(ListRequest::new(Filter::all())).await?.items;
            while let Some(info) = listed.try_next().await? {
                if let Some(ticket) = info.labels.get(&self.label()) {
                    counted.remove(ticket);
                    is_spent &= counted.insert(info.id.to_string(), info.limits).is_some();
                }
            }
            if is_spent {
                lock(&self.books.listers).0.retain(|other| !Arc::ptr_eq(other, &lister));
            }
        }
        Ok(counted)
    }

    async fn admit(&self, wanted: Limits) -> Result<Place> {
        self.validate(&wanted)?;
        let deadline = Instant::now() + self.wait;
        let refusal = |cap: String| {
            let (tenant, wait) = (&self.tenant, humantime::format_duration(self.wait));
            Error::new(
                ErrorKind::QuotaExceeded,
                format!("`{tenant}` is at its cap on {cap}, and no room came in {wait}"),
            )
            .with_retry_safe(true)
            .with_fix("tear one of its sandboxes down, or wait longer")
        };
        let mut turn = pin!(self.books.turn.lock());
        let _turn = loop {
            // One ahead that is only counting is no reason to give up.
            match timeout_at(deadline.max(Instant::now() + LOOK_AHEAD_EVERY), &mut turn).await {
                Ok(turn) => break turn,
                Err(_) => lock(&self.books.reached)
                    .clone()
                    .map_or(Ok(()), |cap| Err(refusal(cap)))?,
            }
        };
        loop {
            let changed = self.books.changed.notified();
            let Some(cap) = self.excess(self.count().await?.values().chain([&wanted])) else {
                break;
            };
            if Instant::now() >= deadline {
                return Err(refusal(cap));
            }
            let _waiting = Waiting::at(cap, &self.books);
            timeout_at(deadline, timeout(COUNT_AGAIN_AFTER, changed)).await.ok();
        }
        let ticket = random_name()?;
        lock(&self.books.unlisted).insert(ticket.clone(), wanted);
        Ok(Place {
            books: Arc::clone(&self.books),
            ticket,
        })
    }
}

#[derive(Default)]
struct Listers(Vec<Driver>);

impl std::fmt::Debug for Listers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|driver| driver.describe().name))
            .finish()
    }
}

/// Tells the queue that its head is waiting for room.
struct Waiting<'a>(&'a Books);

impl<'a> Waiting<'a> {
    fn at(cap: String, books: &'a Books) -> Self {
        *lock(&books.reached) = Some(cap);
        Self(books)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        lock(&self.0.reached).take();
    }
}

/// A sandbox's entry among the unlisted.
struct Place {
    books: Arc<Books>,
    ticket: String,
}

impl Drop for Place {
    fn drop(&mut self) {
        lock(&self.books.unlisted).remove(&self.ticket);
        self.books.changed.notify_waiters();
    }
}

impl Backend {
    /// This backend, with every spawn, restore and fork counted against `quota`.
    #[must_use]
    pub fn with_quota(&self, quota: &Quota) -> Self {
        let quota = quota.clone();
        self.wrapped(move |inner| {
            if inner.describe().capabilities.supports(Capability::Labels) {
                let mut listers = lock(&quota.books.listers);
                if !listers.0.iter().any(|other| Arc::ptr_eq(other, &inner)) {
                    listers.0.push(Arc::clone(&inner));
                }
            }
            Arc::new(Capped {
                inner,
                quota: quota.clone(),
            })
        })
    }
}

struct Capped {
    inner: Driver,
    quota: Quota,
}

impl Capped {
    fn counted(&self, Opened { driver, info }: Opened, place: Option<Place>) -> Opened {
        Opened::new(
            Arc::new(Counted {
                inner: driver,
                books: Arc::clone(&self.quota.books),
                place: place.into(),
            }),
            info,
        )
    }
}

#[async_trait]
impl BackendDriver for Capped {
    fn describe(&self) -> Description {
        self.inner.describe()
    }

    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.inner)
    }

    async fn spawn(&self, mut request: SpawnRequest) -> Result<Opened> {
        let capabilities = self.describe().capabilities;
        let has_labels = capabilities.supports(Capability::Labels);
        if request.spec.is_detached() {
            capabilities.require(Capability::Labels, "a quota on a detached sandbox")?;
        }
        let place = self.quota.admit(request.spec.get_limits()).await?;
        if has_labels {
            request.spec = request.spec.label(self.quota.label(), &place.ticket);
        }
        let opened = self.inner.spawn(request).await?;
        Ok(self.counted(opened, (!has_labels).then_some(place)))
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        Ok(self.counted(self.inner.connect(request).await?, None))
    }
}

struct Counted {
    inner: Arc<dyn SandboxDriver>,
    books: Arc<Books>,
    place: Mutex<Option<Place>>,
}

#[async_trait]
impl SandboxDriver for Counted {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.inner)
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.inner.exec(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.inner.info(request).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        let done = self.inner.teardown(request).await?;
        lock(&self.place).take();
        self.books.changed.notify_waiters();
        Ok(done)
    }
}
