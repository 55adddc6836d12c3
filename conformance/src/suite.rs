//! Chooses checks and runs them.

use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandkit_core::{Backend, Capability, Error, ErrorKind, Result};

use crate::checks::{self, Check};
use crate::context::{Context, Stop};
use crate::{CheckResult, Report, owner};

/// Checks mostly wait, so a few at once suit even a small machine.
const CONCURRENT_CHECKS: usize = 3;

/// The checks, applied to one backend.
#[derive(Debug, Clone)]
pub struct Suite {
    pub(crate) backend: Backend,
    pub(crate) image: Option<String>,
    pub(crate) patience: Duration,
    pub(crate) scale: NonZeroU32,
    pub(crate) is_quick: bool,
    pub(crate) can_rerun: bool,
    pub(crate) required: Vec<Capability>,
    /// A check runs if its name holds any of these. With none, every check runs.
    filters: Vec<String>,
    /// No check runs whose name holds any of these.
    exclusions: Vec<String>,
}

impl Suite {
    /// Every check, on the backend's default image.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            image: None,
            patience: Duration::from_secs(30),
            scale: NonZeroU32::MIN,
            is_quick: false,
            can_rerun: false,
            required: Vec::new(),
            filters: Vec::new(),
            exclusions: Vec::new(),
        }
    }

    /// Uses this image.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Fails unless the backend declares these, so that declaring less is no way to pass.
    #[must_use]
    pub fn require(mut self, capabilities: impl IntoIterator<Item = Capability>) -> Self {
        self.required.extend(capabilities);
        self
    }

    /// Runs only the checks whose names hold `text`.
    #[must_use]
    pub fn filter(self, text: impl Into<String>) -> Self {
        self.filter_any([text])
    }

    /// Runs only the checks whose names hold any of `texts`, such as `["files::", "users::"]`.
    /// With no text, every check runs.
    #[must_use]
    pub fn filter_any(mut self, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.filters = texts.into_iter().map(Into::into).collect();
        self
    }

    /// Leaves out the checks whose names hold `text`, so that another run can have them.
    #[must_use]
    pub fn except(mut self, text: impl Into<String>) -> Self {
        self.exclusions.push(text.into());
        self
    }

    /// Sets how long a check waits for something that must happen (30 s by default). A whole
    /// check may take twenty times that.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Suits a host that is this many times slower, such as an emulated one. It multiplies every
    /// time limit, and divides data sizes and rounds as far as each check still means the same.
    #[must_use]
    pub fn scale(mut self, scale: NonZeroU32) -> Self {
        self.scale = scale;
        self
    }

    /// Runs every check with its least data and its fewest rounds, such as 20 MB of output instead
    /// of 2 GB. The assertions and time limits stay the same, but a rare fault is less likely to show.
    #[must_use]
    pub fn quick(mut self) -> Self {
        self.is_quick = true;
        self
    }

    /// Promises that this program, started again with the same arguments, reaches [`run`](Self::run)
    /// on the same suite. The checks on an owner's death use such a copy as the owner, and are
    /// skipped without this.
    #[must_use]
    pub fn rerun_as_owner(mut self) -> Self {
        self.can_rerun = true;
        self
    }

    /// Runs the checks, telling `progress` of each as it ends. A filter that matches none is an error.
    pub async fn run(&self, mut progress: impl FnMut(&CheckResult)) -> Result<Report> {
        owner::play_if_asked(self).await;
        let chosen = self.chosen_checks()?;
        let results = stream::iter(chosen)
            .map(|check| self.run_one(check))
            .buffer_unordered(CONCURRENT_CHECKS);
        let report = Report::new(
            self.backend.name(),
            results.inspect(|result| progress(result)).collect().await,
        );
        Ok(Report {
            scale: self.scale.get(),
            quick: self.is_quick,
            ..report
        })
    }

    /// The checks that the filters select. A filter that selects none is probably misspelt, so it is an error.
    pub(crate) fn chosen_checks(&self) -> Result<Vec<Check>> {
        let mut checks = checks::all();
        let selects_nothing = |filter: &&String| !checks.iter().any(|check| check.name.contains(*filter));
        if let Some(filter) = self.filters.iter().chain(&self.exclusions).find(selects_nothing) {
            let mut groups: Vec<_> = checks
                .iter()
                .filter_map(|check| check.name.split("::").next())
                .collect();
            groups.dedup();
            let message = format!("no check has `{filter}` in its name");
            let fix = format!("the groups are {}", groups.join(", "));
            return Err(Error::new(ErrorKind::InvalidInput, message).with_fix(fix));
        }
        if !self.filters.is_empty() {
            checks.retain(|check| self.filters.iter().any(|filter| check.name.contains(filter)));
        }
        checks.retain(|check| !self.exclusions.iter().any(|text| check.name.contains(text)));
        Ok(checks)
    }

    pub(crate) async fn run_one(&self, check: Check) -> CheckResult {
        let outcome = self.attempt(&check).await;
        CheckResult::new(check.name, outcome)
    }

    async fn attempt(&self, check: &Check) -> Result<(), Stop> {
        if let Some(absent) = check
            .needs
            .iter()
            .find(|needed| !self.backend.capabilities().supports(**needed))
        {
            return Err(Stop::Skipped(format!("the backend does not declare `{absent}` here")));
        }
        let context = Context::new(self.clone())?;
        let limit = context.scaled_time(self.patience).saturating_mul(20);
        // A task of its own, so that a panic in a backend fails one check.
        let outcome = match tokio::spawn(tokio::time::timeout(limit, (check.run)(context.clone()))).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Stop::Failed(format!("it hung for {limit:?}"))),
            Err(panic) => Err(Stop::Failed(panic.to_string())),
        };
        outcome.and(context.clean_up().await)
    }
}
