//! Runs a benchmark: checks its settings, gets each backend ready, and hands the backends to the suite.

use std::fmt;
use std::num::NonZero;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use sandkit_core::{Backend, Error, ErrorKind, Result, Spec};
use sandkit_support::lock;

use crate::report::{
    BASELINE_NAME, BackendResults, LoadRecorder, TASKS_OWN_IMAGE, check_price, distinct_names, unknown_backend,
};
use crate::{Baseline, Bench, Case, Report, Status, Suite, Task, calls, invalid_input, scale, tasks, workspace};

const MAX_RUNS: usize = 10_000;
const MAX_COUNT: usize = 4096;

/// One backend in a benchmark.
pub(crate) struct Contender {
    pub(crate) backend: Backend,
    /// The benchmark's spec, with the backend's own image if it has one.
    pub(crate) spec: Spec,
    pub(crate) results: BackendResults,
}

/// What one benchmark keeps from turn to turn.
#[derive(Default)]
pub(crate) struct TurnLog {
    rounds: AtomicUsize,
    load: Mutex<LoadRecorder>,
}

impl Bench {
    /// Measures the backends. In [`Suite::Tasks`] they take turns at each run, and otherwise one follows another.
    ///
    /// The baselines block their thread, so run nothing else on this runtime.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) or [`LimitExceeded`](ErrorKind::LimitExceeded) for bad settings.
    /// - [`Unsupported`](ErrorKind::Unsupported) if this build leaves out a baseline that the suite needs.
    /// - The first task's error if no task's folder can be read, and the first backend's if none can spawn the spec.
    ///   Any other failure is in the report instead.
    pub async fn run(&self, backends: &[Backend]) -> Result<Report> {
        self.validate(backends)?;
        let unavailable_names = self.unavailable.iter().map(|(name, _)| name.as_str());
        let names = distinct_names(backends.iter().map(Backend::name).chain(unavailable_names));
        self.validate_backend_names(&names)?;
        let bench = Self {
            turns: Default::default(),
            ..self.clone()
        };
        let mut report = Report::new(self.suite);

        let (mut contenders, mut refused) = bench.get_ready(backends, &names).await?;
        let mut baseline = None;
        if self.suite == Suite::Tasks {
            baseline = tasks::measure(&bench, &mut contenders).await?;
        } else {
            for contender in &mut contenders {
                bench.measure_alone(contender).await;
            }
        }

        for ((_, reason), name) in self.unavailable.iter().zip(&names[backends.len()..]) {
            refused.push(BackendResults::unavailable(name, reason));
        }
        let measured = contenders.into_iter().map(|contender| contender.results);
        report.finish(
            measured.chain(refused).collect(),
            baseline,
            lock(&bench.turns.load).finish(),
        );
        self.prices
            .iter()
            .try_fold(report, |report, (backend, price)| report.with_price(backend, *price))
    }

    /// Spawns once on each backend, so that no run pays for a pull. Also returns the results of those that refuse.
    async fn get_ready(&self, backends: &[Backend], names: &[String]) -> Result<(Vec<Contender>, Vec<BackendResults>)> {
        let (mut contenders, mut refused) = (Vec::new(), Vec::new());
        let mut first_error = None;
        for (backend, name) in backends.iter().zip(names) {
            let own_image = self.images.get(name);
            let mut contender = Contender {
                backend: backend.clone(),
                spec: own_image.into_iter().fold(self.spec.clone(), Spec::with_image),
                results: BackendResults::new(name, backend),
            };
            contender.results.image = own_image.map_or(TASKS_OWN_IMAGE, String::as_str).into();
            match self.try_spawn(&mut contender).await {
                Ok(()) => contenders.push(contender),
                Err(error) => {
                    contender.results.image = contender.spec.get_image().unwrap_or("none").into();
                    contender.results.give_up("everything", &error);
                    refused.push(contender.results);
                    first_error.get_or_insert(error);
                }
            }
        }
        match first_error {
            Some(error) if contenders.is_empty() => Err(error),
            _ => Ok((contenders, refused)),
        }
    }

    async fn try_spawn(&self, contender: &mut Contender) -> Result<()> {
        if self.needs_image() {
            self.show_status(&contender.results.name, "getting the image ready");
            let sandbox = contender.backend.spawn(contender.spec.clone()).await?;
            contender.results.image = sandbox.info().await?.image;
            sandbox.teardown().await?;
        }
        Ok(())
    }

    /// Runs a suite in which a backend is compared with a baseline of its own, and not with the other backends.
    async fn measure_alone(&self, contender: &mut Contender) {
        let bench = Self {
            spec: contender.spec.clone(),
            ..self.clone()
        };
        let Contender { backend, results, .. } = contender;
        let finished = match self.suite {
            Suite::Calls => calls::measure(&bench, backend, results).await,
            Suite::Scale => scale::measure(&bench, backend, results).await,
            _ => workspace::measure(&bench, backend, results).await,
        };
        if let Err(error) = finished {
            results.give_up("the rest", error);
        }
    }

    fn validate(&self, backends: &[Backend]) -> Result<()> {
        let suite_options = [
            ("task", Suite::Tasks, !self.tasks.is_empty()),
            ("case", Suite::Tasks, !self.cases.is_empty()),
            ("baseline", Suite::Tasks, self.baseline.is_some()),
            ("logs", Suite::Tasks, self.log_folder.is_some()),
            ("price", Suite::Tasks, !self.prices.is_empty()),
            ("call", Suite::Calls, !self.calls.is_empty()),
            ("count", Suite::Scale, !self.counts.is_empty()),
            ("project", Suite::Workspace, self.project.is_some()),
        ];
        for (option, suite, is_set) in suite_options {
            if is_set && suite != self.suite {
                let message = format!(
                    "`{option}` belongs to the suite `{suite}`, and this is `{}`",
                    self.suite
                );
                return Err(invalid_input(message));
            }
        }
        if backends.is_empty() || self.spec.is_detached() {
            return Err(invalid_input(
                "a benchmark needs a backend, and a spec that is not `detached`",
            ));
        }
        if self.runs_or(1) > MAX_RUNS || self.counts.iter().any(|count| count.get() > MAX_COUNT) {
            let message = format!("`runs` is at most {MAX_RUNS}, and a `count` at most {MAX_COUNT}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if self.suite == Suite::Calls {
            backends.iter().try_for_each(calls::check_baseline_is_built)?;
        }
        if let Some(folder) = &self.project {
            let listed = folder.read_dir();
            listed.map_err(|cause| Error::io(format_args!("cannot read {}", folder.display()), cause))?;
        }
        calls::validate(&self.calls)?;
        tasks::validate(self)
    }

    fn validate_backend_names(&self, names: &[String]) -> Result<()> {
        let mut known = Vec::from_iter(names.iter().map(String::as_str));
        if self.tasks.iter().any(Task::is_folder) && self.baseline != Some(Baseline::None) {
            known.push(BASELINE_NAME);
        }
        let mut named = self.images.keys().chain(self.prices.keys());
        if let Some(unknown) = named.find(|name| !known.contains(&name.as_str())) {
            return Err(unknown_backend(unknown, &known));
        }
        self.prices.values().copied().try_for_each(check_price)
    }

    /// Whether any sandbox starts from the spec's image, and not from a task's own environment.
    pub(crate) fn needs_image(&self) -> bool {
        self.tasks.is_empty() || !self.tasks.iter().all(Task::is_folder)
    }

    pub(crate) fn measures(&self, case: Case) -> bool {
        self.cases.is_empty() || self.cases.contains(&case)
    }

    pub(crate) fn runs_or(&self, default_runs: usize) -> usize {
        self.runs.map_or(default_runs, NonZero::get)
    }

    /// The order of `count` contenders in the next round, which rotates so that each goes first equally often.
    pub(crate) fn next_turn_order(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let round = self.turns.rounds.fetch_add(1, Ordering::Relaxed);
        (0..count).map(move |turn| (round + turn) % count)
    }

    /// Tells the listener what is measured next, and records the machine's load, which blocks for a moment.
    pub(crate) fn begin_turn(&self, backend_name: &str, activity: impl fmt::Display) {
        self.show_status(backend_name, activity);
        lock(&self.turns.load).sample();
    }

    pub(crate) fn report_status(&self, backend: &Backend, activity: impl fmt::Display) {
        self.begin_turn(backend.name(), activity);
    }

    pub(crate) fn show_status(&self, backend_name: &str, activity: impl fmt::Display) {
        (self.progress)(&Status {
            backend: backend_name.into(),
            doing: sandkit_core::internal::escaped(&activity.to_string()),
        });
    }
}
