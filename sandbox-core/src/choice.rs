//! The drivers behind one [`Backend`](crate::Backend): a single one, or those that `auto` may pick.

use std::sync::Arc;

use tokio::sync::OnceCell;

use crate::driver::{BackendDriver, BackendFactory, Settings};
use crate::{Error, ErrorKind, Result};

pub(crate) type Driver = Arc<dyn BackendDriver>;

type Wrapper = Arc<dyn Fn(Driver) -> Driver + Send + Sync>;

pub(crate) struct Choice {
    pub(crate) preferred: Driver,
    /// Opened only when needed, so that a slow or absent runtime costs the preferred one nothing.
    others: Vec<(Arc<dyn BackendFactory>, OnceCell<Driver>)>,
    /// What goes around each of those, innermost first.
    wrappers: Vec<Wrapper>,
    /// What else to try when no runtime is there.
    last_resort: Option<&'static str>,
}

impl Choice {
    pub(crate) fn only(driver: Driver) -> Self {
        Self {
            preferred: driver,
            others: Vec::new(),
            wrappers: Vec::new(),
            last_resort: None,
        }
    }

    pub(crate) fn wrapped(&self, wrapper: Wrapper) -> Self {
        let others = self.others.iter().map(|(factory, opened)| {
            (
                Arc::clone(factory),
                OnceCell::new_with(opened.get().map(|driver| wrapper(Arc::clone(driver)))),
            )
        });
        Self {
            preferred: wrapper(Arc::clone(&self.preferred)),
            others: others.collect(),
            wrappers: self.wrappers.iter().cloned().chain([wrapper]).collect(),
            last_resort: self.last_resort,
        }
    }

    /// Prefers the first of `factories` that opens.
    pub(crate) async fn among(
        factories: Vec<Arc<dyn BackendFactory>>,
        last_resort: Option<&'static str>,
    ) -> Result<Self> {
        let mut refusals = Vec::new();
        for (index, factory) in factories.iter().enumerate() {
            match open(&**factory, Settings::default()).await {
                Ok(preferred) => {
                    let others = factories[index + 1..]
                        .iter()
                        .map(|other| (Arc::clone(other), OnceCell::new()));
                    return Ok(Self {
                        preferred,
                        others: others.collect(),
                        wrappers: Vec::new(),
                        last_resort,
                    });
                }
                Err(error) => refusals.push(error),
            }
        }
        Err(offer(all_refused(refusals), last_resort))
    }

    async fn get(&self, index: usize) -> Option<Result<Driver>> {
        let Some(index) = index.checked_sub(1) else {
            return Some(Ok(Arc::clone(&self.preferred)));
        };
        let (factory, driver) = self.others.get(index)?;
        let open = async || {
            let opened = open(&**factory, Settings::default()).await?;
            Ok(self.wrappers.iter().fold(opened, |driver, wrapper| wrapper(driver)))
        };
        Some(driver.get_or_try_init(open).await.cloned())
    }

    /// The driver of the backend `name`.
    pub(crate) async fn named(&self, name: &str) -> Option<Result<Driver>> {
        let other = self
            .others
            .iter()
            .position(|(factory, _)| factory.name() == name)
            .map(|index| index + 1);
        self.get(if self.preferred.describe().name == name {
            0
        } else {
            other?
        })
        .await
    }

    /// Every driver whose runtime is there.
    pub(crate) async fn usable(&self) -> Result<Vec<Driver>> {
        let mut usable = Vec::new();
        for index in 0..=self.others.len() {
            match self.get(index).await.transpose() {
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                opened => usable.extend(opened?),
            }
        }
        Ok(usable)
    }

    /// Tries each driver until one does more than refuse.
    pub(crate) async fn first_able<T, F>(&self, operation: &'static str, attempt: impl Fn(Driver) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut refusals = Vec::new();
        while let Some(opened) = self.get(refusals.len()).await {
            let attempted = async {
                let driver = opened?;
                let name = driver.describe().name;
                let span = tracing::debug_span!("backend", name, operation);
                tracing::Instrument::instrument(attempt(driver), span)
                    .await
                    .map_err(|error| error.during(&name, operation))
            };
            match attempted.await {
                Err(error) if is_refusal(&error) => refusals.push(error),
                settled => return settled,
            }
        }
        let refusal = all_refused(refusals);
        let last_resort = self.last_resort.filter(|_| refusal.kind() == ErrorKind::Unavailable);
        Err(offer(refusal, last_resort))
    }
}

pub(crate) async fn open(factory: &dyn BackendFactory, settings: Settings) -> Result<Driver> {
    factory
        .open(settings)
        .await
        .map_err(|error| error.during(factory.name(), "open"))
}

/// Whether nothing was done and another backend may do better: its runtime may hold the image already.
fn is_refusal(error: &Error) -> bool {
    use ErrorKind::{ImageNotFound, Unauthorized, Unavailable, Unsupported};
    // A quota spans the backends.
    let may_retry = error.is_retry_safe() && error.kind() != ErrorKind::QuotaExceeded;
    matches!(error.kind(), Unsupported | Unavailable | ImageNotFound | Unauthorized) || may_retry
}

/// Adds `last_resort` to the fix that `error` has.
fn offer(error: Error, last_resort: Option<&str>) -> Error {
    let Some(last_resort) = last_resort else { return error };
    let fix = error
        .fix()
        .map_or(last_resort.to_owned(), |fix| format!("{fix}; or {last_resort}"));
    error.with_fix(fix)
}

/// One error that lists every refusal, or the first when all say the same.
fn all_refused(mut refusals: Vec<Error>) -> Error {
    refusals.dedup_by(|later, earlier| later.message() == earlier.message());
    match <[Error; 1]>::try_from(refusals) {
        Ok([only]) => only,
        Err(refusals) => {
            let kind = refusals
                .iter()
                .map(Error::kind)
                .find(|kind| *kind != ErrorKind::Unavailable);
            let reasons: String = refusals.iter().map(|error| format!("\n- {error}")).collect();
            Error::new(
                kind.unwrap_or(ErrorKind::Unavailable),
                format!("no local backend can do this{reasons}"),
            )
        }
    }
}
