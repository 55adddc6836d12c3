//! The drivers behind one [`Backend`](crate::Backend): a single one, or all those that `auto` may pick.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use futures_util::future::{self, Either};
use tokio::sync::OnceCell;
use tracing::Instrument;

use crate::driver::{BackendDriver, BackendFactory, Description, Settings};
use crate::{Caveat, Error, ErrorKind, Result};

pub(crate) type SharedDriver = Arc<dyn BackendDriver>;

type Wrapper = Arc<dyn Fn(SharedDriver) -> SharedDriver + Send + Sync>;

/// The drivers that a call may go to, in order of preference.
pub(crate) struct Candidates {
    pub(crate) preferred: SharedDriver,
    fallbacks: Vec<Fallback>,
    /// The wrappers to put around each fallback when it is opened, innermost first.
    wrappers: Vec<Wrapper>,
    /// A fix to suggest when no candidate is available.
    last_resort_fix: Option<&'static str>,
}

/// A backend that is opened only when needed, so that a slow or absent runtime does not delay the preferred backend.
struct Fallback {
    factory: Arc<dyn BackendFactory>,
    driver: OnceCell<SharedDriver>,
}

impl Candidates {
    pub(crate) fn single(driver: SharedDriver) -> Self {
        Self {
            preferred: driver,
            fallbacks: Vec::new(),
            wrappers: Vec::new(),
            last_resort_fix: None,
        }
    }

    /// Prefers the first of `factories` that opens, and keeps the later ones as fallbacks.
    pub(crate) async fn open_first_available(
        factories: Vec<Arc<dyn BackendFactory>>,
        last_resort_fix: Option<&'static str>,
    ) -> Result<Self> {
        let mut refusals = Vec::new();
        let mut factories = factories.into_iter();
        while let Some(factory) = factories.next() {
            match open_driver(&*factory, Settings::default()).await {
                Ok(preferred) => {
                    tracing::debug!(backend = factory.name(), "`auto` prefers this backend");
                    let fallbacks = factories.map(|factory| Fallback {
                        factory,
                        driver: OnceCell::new(),
                    });
                    return Ok(Self {
                        preferred,
                        fallbacks: fallbacks.collect(),
                        wrappers: Vec::new(),
                        last_resort_fix,
                    });
                }
                Err(error) => {
                    log_passed_over(&error);
                    refusals.push(error);
                }
            }
        }
        Err(append_fix(combine_refusals(refusals), last_resort_fix))
    }

    /// The same candidates, with `wrapper` around each driver.
    pub(crate) fn wrapped(&self, wrapper: Wrapper) -> Self {
        let fallbacks = self.fallbacks.iter().map(|fallback| Fallback {
            factory: Arc::clone(&fallback.factory),
            driver: OnceCell::new_with(fallback.driver.get().map(|driver| wrapper(Arc::clone(driver)))),
        });
        Self {
            preferred: wrapper(Arc::clone(&self.preferred)),
            fallbacks: fallbacks.collect(),
            wrappers: self.wrappers.iter().cloned().chain([wrapper]).collect(),
            last_resort_fix: self.last_resort_fix,
        }
    }

    async fn open_fallback(&self, fallback: &Fallback) -> Result<SharedDriver> {
        let open = async || {
            let driver = open_driver(&*fallback.factory, Settings::default()).await?;
            Ok(self.wrappers.iter().fold(driver, |driver, wrapper| wrapper(driver)))
        };
        fallback.driver.get_or_try_init(open).await.cloned()
    }

    /// The driver at `rank` in the order of preference, or `None` past the last.
    async fn driver_at(&self, rank: usize) -> Option<Result<SharedDriver>> {
        match rank {
            0 => Some(Ok(Arc::clone(&self.preferred))),
            _ => Some(self.open_fallback(self.fallbacks.get(rank - 1)?).await),
        }
    }

    /// The driver of the backend `name`, or `None` if that backend is no candidate.
    pub(crate) async fn driver_named(&self, name: &str) -> Option<Result<SharedDriver>> {
        if self.preferred.describe().name == name {
            return Some(Ok(Arc::clone(&self.preferred)));
        }
        let fallback = self.fallbacks.iter().find(|fallback| fallback.factory.name() == name)?;
        Some(self.open_fallback(fallback).await)
    }

    /// Every driver whose runtime is available.
    pub(crate) async fn available(&self) -> Result<Vec<SharedDriver>> {
        let mut drivers = vec![Arc::clone(&self.preferred)];
        for fallback in &self.fallbacks {
            match self.open_fallback(fallback).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => log_passed_over(&error),
                opened => drivers.push(opened?),
            }
        }
        Ok(drivers)
    }

    /// Like [`try_in_order`](Self::try_in_order), but tries a driver with a caveat only after all the others refused.
    pub(crate) async fn try_preferring_no_caveat<T, F>(
        &self,
        operation: &'static str,
        find_caveat: impl Fn(Description) -> Option<Caveat>,
        attempt: impl Fn(SharedDriver) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if self.fallbacks.is_empty() {
            return self.try_in_order(operation, attempt).await;
        }
        let has_passed_over = AtomicBool::new(false);
        let attempt_unless_caveat = |driver: SharedDriver| match find_caveat(driver.describe()) {
            Some(caveat) => {
                has_passed_over.store(true, Ordering::Relaxed);
                let message = format!("it has the caveat `{}`", caveat.name());
                Either::Left(future::err(Error::new(ErrorKind::Unsupported, message)))
            }
            None => Either::Right(attempt(driver)),
        };
        match self.try_in_order(operation, attempt_unless_caveat).await {
            Err(error) if has_passed_over.load(Ordering::Relaxed) && is_refusal(&error) => {}
            result => return result,
        }
        self.try_in_order(operation, attempt).await
    }

    /// Runs `attempt` on each driver in turn, until one succeeds or fails with more than a [refusal](is_refusal).
    pub(crate) async fn try_in_order<T, F>(
        &self,
        operation: &'static str,
        attempt: impl Fn(SharedDriver) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut refusals = Vec::new();
        while let Some(opened) = self.driver_at(refusals.len()).await {
            let attempted = async {
                let driver = opened?;
                let name = driver.describe().name;
                let span = tracing::debug_span!("backend", name, operation);
                let result = attempt(driver).instrument(span).await;
                result.map_err(|error| error.during(&name, operation))
            };
            match attempted.await {
                Err(error) if is_refusal(&error) => {
                    if !self.fallbacks.is_empty() {
                        log_passed_over(&error);
                    }
                    refusals.push(error);
                }
                result => return result,
            }
        }
        let error = combine_refusals(refusals);
        if error.kind() == ErrorKind::Unavailable {
            return Err(append_fix(error, self.last_resort_fix));
        }
        Err(error)
    }
}

pub(crate) async fn open_driver(factory: &dyn BackendFactory, settings: Settings) -> Result<SharedDriver> {
    let started = Instant::now();
    let driver = factory
        .open(settings)
        .await
        .map_err(|error| error.during(factory.name(), "open"))?;
    tracing::debug!(backend = factory.name(), elapsed = ?started.elapsed(), "opened the backend");
    Ok(driver)
}

fn log_passed_over(refusal: &Error) {
    tracing::debug!(backend = refusal.backend(), reason = ?refusal.log_text(), "`auto` passes over this backend");
}

/// Whether the call had no effect, and another backend may do better. A missing or forbidden image counts, because
/// another backend's runtime may hold the image already.
fn is_refusal(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::Unsupported | ErrorKind::Unavailable | ErrorKind::ImageNotFound | ErrorKind::Unauthorized => true,
        // A quota applies to all the backends together.
        ErrorKind::QuotaExceeded => false,
        _ => error.is_retry_safe(),
    }
}

/// Adds `extra_fix` as an alternative to the fix that `error` has.
fn append_fix(error: Error, extra_fix: Option<&str>) -> Error {
    let Some(extra_fix) = extra_fix else { return error };
    let fix = match error.fix() {
        Some(fix) => format!("{fix}; or {extra_fix}"),
        None => extra_fix.to_owned(),
    };
    error.with_fix(fix)
}

/// One error that lists every refusal, or the first refusal if they all have the same message.
fn combine_refusals(mut refusals: Vec<Error>) -> Error {
    refusals.dedup_by(|later, earlier| later.message() == earlier.message());
    if refusals.len() == 1 {
        return refusals.remove(0);
    }
    let specific_kind = refusals
        .iter()
        .map(Error::kind)
        .find(|kind| *kind != ErrorKind::Unavailable);
    let reasons: String = refusals.iter().map(|error| format!("\n- {error}")).collect();
    Error::new(
        specific_kind.unwrap_or(ErrorKind::Unavailable),
        format!("no local backend can do this{reasons}"),
    )
}
