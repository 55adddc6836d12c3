//! What a report of the suite `tasks` leads with: a table of the backends, and sentences on verdicts and speed.

use std::collections::BTreeMap;

use super::ratio::Ratio;
use super::summary::{BackendSummary, Summary};
use super::table::{Row, without_empty_columns};
use super::{Verdict, format_cost, format_number};

/// Ends the cell of a verdict that is not the reference's.
pub(super) const DIFFERS_MARK: &str = ", DIFFERS";
/// A sentence names at most this many tasks. The table of runs has them all.
const MAX_NAMED_TASKS: usize = 8;

impl<'a> Summary<'a> {
    /// The heading, and then a row for each backend.
    pub(super) fn summary_rows(&self) -> Vec<Vec<String>> {
        without_empty_columns(self.all().map(|backend| self.summary_row(backend)).collect())
    }

    fn summary_row(&self, backend: &BackendSummary<'a>) -> Row {
        let figures = BTreeMap::from_iter(self.backend_figures(backend));
        let cell = |name: &str, format: fn(f64) -> String| figures[name].map(format).unwrap_or_default();
        let seconds = |milliseconds| format!("{} s", format_number(milliseconds / 1000.0));
        let ratio_cell = |ratio: Option<Ratio>| ratio.map(|ratio| ratio.to_string()).unwrap_or_default();
        let baseline = self.baseline_for(backend);
        vec![
            ("backend", backend.name().into()),
            ("isolation", backend.results.isolation.clone()),
            ("passed", format!("{} of {}", backend.passed_count(), self.tasks.len())),
            ("cold", cell("cold_ms", seconds)),
            ("warm", cell("warm_ms", seconds)),
            (
                "time ratio",
                ratio_cell(baseline.and_then(|baseline| self.time_ratio(backend, baseline))),
            ),
            ("median ratio", cell("median_time_ratio", format_number)),
            ("overhead", cell("overhead_ms", seconds)),
            (
                "overhead ratio",
                ratio_cell(baseline.and_then(|baseline| self.overhead_ratio(backend, baseline))),
            ),
            ("cost", cell("cost", format_cost)),
        ]
    }

    pub(super) fn summary_legend(&self) -> Vec<String> {
        let mut lines = vec![match self.common_tasks.len() {
            0 => "No task passes on every backend, so no times are set side by side.".to_owned(),
            count if count == self.tasks.len() => "Times and costs are for one task.".to_owned(),
            count => format!(
                "Times and costs are for one task, and cover only the {} passed by every backend that has times.",
                count_of_tasks(count)
            ),
        }];
        if self.baseline.is_some() && !self.common_tasks.is_empty() {
            let case = self.main_case;
            lines.push(format!("The time ratio is the geometric mean of the {case} times over the baseline's, which is Docker's command line."));
            lines.push("Overhead is the time outside the solution and the tests. Brackets hold a 95% interval.".into());
        }
        lines
    }

    pub(super) fn sentences(&self) -> Vec<String> {
        let mut sentences = Vec::from_iter(self.pick_sentence());
        sentences.extend(self.agreement_sentences());
        sentences.extend(self.task_sentences());
        sentences.extend(self.speed_sentences());
        sentences
    }

    fn pick_sentence(&self) -> Option<String> {
        let best = self
            .best_backend()
            .filter(|best| self.backends.len() > 1 && best.passed_count() > 0)?;
        let is_rival =
            |other: &&BackendSummary| other.name() != best.name() && other.passed_count() == best.passed_count();
        let rivals = Vec::from_iter(self.backends.iter().filter(is_rival));
        let is_close = |rival: &&&BackendSummary<'a>| {
            let interval = self.time_ratio(best, rival).and_then(|ratio| ratio.interval());
            interval.is_none_or(|(_, high)| high >= 1.0)
        };
        let close_rivals = Vec::from_iter(rivals.iter().filter(is_close).map(|rival| rival.name()));
        let reason = if rivals.is_empty() {
            "it passes the most tasks"
        } else if close_rivals.is_empty() {
            "none passes more tasks, and it is the fastest"
        } else {
            "none passes more tasks, and none of them is faster beyond the noise"
        };
        let names = [&[best.name()], &close_rivals[..]].concat().join(" or ");
        Some(format!("Pick {names}, if that isolation is enough: {reason}."))
    }

    fn agreement_sentences(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        for backend in &self.backends {
            let differing = self.differing_tasks(backend);
            if !backend.has_run() {
                sentences.push(format!("{} ran no task: the failures below say why.", backend.name()));
            } else if !differing.is_empty() {
                let listed = list_tasks(&differing, |task| self.describe_difference(backend, task));
                let count = count_of_tasks(differing.len());
                sentences.push(format!(
                    "The verdict on {} DIFFERS for {count}: {listed}.",
                    backend.name()
                ));
            }
        }
        let compared = self.tasks_where(|task| self.all().filter(|backend| backend.has_tried(task)).count() > 1);
        if sentences.is_empty() && !compared.is_empty() {
            let has_baseline = |task: &&str| self.baseline.as_ref().is_some_and(|baseline| baseline.has_tried(task));
            let whose = if compared.iter().all(has_baseline) {
                "the baseline's"
            } else {
                "the same"
            };
            let which = match compared.len() {
                count if count == self.tasks.len() => "every task".to_owned(),
                count => format!("the {} that could be compared", count_of_tasks(count)),
            };
            sentences.push(format!("Every backend gives {whose} verdict on {which}."));
        }
        sentences
    }

    /// Says what is wrong with the tasks themselves.
    fn task_sentences(&self) -> Vec<String> {
        let cannot_fail = |task: &str| {
            self.all()
                .any(|backend| backend.verdict(task) == Some(Verdict::CannotFail))
        };
        let passes = |task: &str| self.all().any(|backend| backend.has_passed(task));
        let complaints = [
            ("Passing even without the solution", self.tasks_where(cannot_fail)),
            (
                "Passing on no backend",
                self.tasks_where(|task| !passes(task) && !cannot_fail(task)),
            ),
        ];
        let mut sentences = Vec::new();
        for (complaint, tasks) in complaints.into_iter().filter(|(_, tasks)| !tasks.is_empty()) {
            sentences.push(format!("{complaint}: {}.", list_tasks(&tasks, str::to_owned)));
        }
        if self.lacks_unsolved_runs() {
            sentences.push("No test ran without the solution, so a task that cannot fail counts as passed.".into());
        }
        sentences
    }

    fn tasks_where(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<&'a str> {
        self.tasks.iter().copied().filter(|task| is_wanted(task)).collect()
    }

    fn describe_difference(&self, backend: &BackendSummary, task: &str) -> String {
        let verdict_of = |backend: &BackendSummary| backend.verdict(task).unwrap_or(Verdict::Refused);
        let reference = self.reference(task).unwrap_or(backend);
        format!(
            "{task} ({}; {}: {})",
            verdict_of(backend),
            reference.name(),
            verdict_of(reference)
        )
    }

    /// Compares the backend to pick with each other one, and each other one with the baseline.
    fn speed_sentences(&self) -> Vec<String> {
        let Some(best) = self.best_backend() else {
            return Vec::new();
        };
        let others = Vec::from_iter(self.backends.iter().filter(|other| other.name() != best.name()));
        let mut pairs = Vec::from_iter(others.iter().map(|other| (best, *other)));
        if let Some(baseline) = &self.baseline {
            pairs.extend([best].into_iter().chain(others).map(|backend| (backend, baseline)));
        }
        pairs
            .into_iter()
            .filter_map(|(backend, other)| self.compare_speed(backend, other))
            .collect()
    }

    /// Of the backends that pass the most tasks, the fastest.
    fn best_backend(&self) -> Option<&BackendSummary<'a>> {
        let most_passed = self.backends.iter().map(BackendSummary::passed_count).max()?;
        let candidates = self
            .backends
            .iter()
            .filter(|backend| backend.passed_count() == most_passed);
        candidates.reduce(|best, next| match self.time_ratio(next, best) {
            Some(ratio) if ratio.value < 1.0 => next,
            _ => best,
        })
    }

    fn compare_speed(&self, backend: &BackendSummary<'a>, other: &BackendSummary<'a>) -> Option<String> {
        let ratio = self.time_ratio(backend, other)?;
        let name = backend.name();
        let other_name = if self.baseline.is_some() && self.baseline_for(other).is_none() {
            "the baseline"
        } else {
            other.name()
        };
        let finding = match ratio.interval() {
            None => format!("One run cannot tell {name} from {other_name} beyond the noise"),
            Some((_, high)) if high < 1.0 => format!("{name} is faster than {other_name}, beyond the noise"),
            Some((low, _)) if low > 1.0 => format!("{name} is slower than {other_name}, beyond the noise"),
            Some(_) => format!("The difference between {name} and {other_name} is within the noise"),
        };
        Some(format!(
            "{finding}: a {} task takes {ratio} times as long on {name}.",
            self.main_case
        ))
    }

    /// The heading, and then a row for each task with its verdict on each backend.
    pub(super) fn verdict_rows(&self) -> Vec<Vec<String>> {
        let heading = ["task"]
            .into_iter()
            .chain(self.all().map(BackendSummary::name))
            .map(String::from)
            .collect();
        let rows = self.tasks.iter().map(|task| {
            let verdicts = self.all().map(|backend| self.verdict_cell(backend, task));
            [(*task).to_owned()].into_iter().chain(verdicts).collect()
        });
        [heading].into_iter().chain(rows).collect()
    }

    pub(super) fn verdict_cell(&self, backend: &BackendSummary, task: &str) -> String {
        match backend.verdict(task) {
            Some(verdict) if self.differs(backend, task) => format!("{verdict}{DIFFERS_MARK}"),
            Some(verdict) => verdict.to_string(),
            None => String::new(),
        }
    }
}

fn count_of_tasks(count: usize) -> String {
    format!("{count} {}", if count == 1 { "task" } else { "tasks" })
}

fn list_tasks(tasks: &[&str], describe: impl Fn(&str) -> String) -> String {
    let mut named = Vec::from_iter(tasks.iter().take(MAX_NAMED_TASKS).map(|task| describe(task)));
    if tasks.len() > MAX_NAMED_TASKS {
        named.push(format!("and {} more", tasks.len() - MAX_NAMED_TASKS));
    }
    named.join(", ")
}
