//! What a report of the suite `tasks` leads with: a table of the backends, and sentences on verdicts and speed.

use std::collections::BTreeMap;

use super::standings::{Standing, Standings};
use super::table::{Row, without_empty_columns};
use super::{Verdict, format_cost, format_number};

/// Ends the cell of a verdict that is not the reference's.
pub(super) const DIFFERS_MARK: &str = ", DIFFERS";
/// A sentence names at most this many tasks. The table of runs has them all.
const MAX_NAMED_TASKS: usize = 8;

impl Standings<'_> {
    /// The heading, and then a row for each backend.
    pub(super) fn summary_rows(&self) -> Vec<Vec<String>> {
        without_empty_columns(self.all().map(|standing| self.summary_row(standing)).collect())
    }

    fn summary_row(&self, standing: &Standing) -> Row {
        let figures = BTreeMap::from_iter(self.backend_figures(standing));
        let cell = |name: &str, format: fn(f64) -> String| figures[name].map(format).unwrap_or_default();
        let seconds = |milliseconds| format!("{} s", format_number(milliseconds / 1000.0));
        let ratio = self
            .baseline_for(standing)
            .and_then(|baseline| standing.time_ratio(baseline, self.main_case));
        vec![
            ("backend", standing.name().into()),
            ("isolation", standing.results.isolation.clone()),
            ("passed", format!("{} of {}", standing.passed_count(), self.tasks.len())),
            ("cold", cell("cold_ms", seconds)),
            ("warm", cell("warm_ms", seconds)),
            ("time ratio", ratio.map(|ratio| ratio.to_string()).unwrap_or_default()),
            ("median ratio", cell("median_time_ratio", format_number)),
            (
                "overhead",
                cell("overhead_ms", |time| format!("{} ms", format_number(time))),
            ),
            ("overhead ratio", cell("overhead_ratio", format_number)),
            ("cost", cell("cost", format_cost)),
        ]
    }

    pub(super) fn summary_legend(&self) -> String {
        let mut legend = match self.common_tasks.len() {
            0 => "No task passes on every backend, so no times are set side by side.".to_owned(),
            count => format!("Times are per task, over the {} that all pass.", count_of_tasks(count)),
        };
        if self.baseline.is_some() {
            legend += &format!(
                " A ratio is the {} time over the baseline's, which is Docker's command line, with a 95% interval. \
                 Overhead is the time outside the solution and the tests.",
                self.main_case
            );
        }
        legend
    }

    pub(super) fn sentences(&self) -> Vec<String> {
        let mut sentences = self.verdict_sentences();
        sentences.extend(self.speed_sentences());
        sentences
    }

    fn verdict_sentences(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        for standing in &self.backends {
            let differing = self.differing_tasks(standing);
            if !standing.has_run() {
                sentences.push(format!("{} ran no task.", standing.name()));
            } else if !differing.is_empty() {
                let listed = list_tasks(&differing, |task| self.describe_difference(standing, task));
                sentences.push(format!("The verdict on {} DIFFERS for {listed}.", standing.name()));
            }
        }
        if sentences.is_empty() && self.all().count() > 1 {
            let every_task_has_baseline = self.tasks.iter().all(|task| {
                let verdict = self.baseline.as_ref().and_then(|baseline| baseline.verdict(task));
                verdict.is_some_and(|verdict| verdict != Verdict::Refused)
            });
            let whose = if every_task_has_baseline {
                "the baseline's"
            } else {
                "the same"
            };
            sentences.push(format!("Every backend gives {whose} verdict on every task."));
        }
        let tasks_where = |is_wanted: &dyn Fn(&str) -> bool| {
            Vec::from_iter(self.tasks.iter().copied().filter(|task| is_wanted(task)))
        };
        let cannot_fail = |task: &str| {
            self.all()
                .any(|standing| standing.verdict(task) == Some(Verdict::CannotFail))
        };
        let passes = |task: &str| {
            self.all()
                .any(|standing| standing.verdict(task) == Some(Verdict::Passed))
        };
        for (tasks, complaint) in [
            (tasks_where(&cannot_fail), "The tests pass even without the solution in"),
            (
                tasks_where(&|task| !passes(task) && !cannot_fail(task)),
                "No backend passes",
            ),
        ] {
            if !tasks.is_empty() {
                sentences.push(format!("{complaint} {}.", list_tasks(&tasks, str::to_owned)));
            }
        }
        sentences
    }

    fn describe_difference(&self, standing: &Standing, task: &str) -> String {
        let verdict_of = |standing: &Standing| standing.verdict(task).unwrap_or(Verdict::Refused);
        let reference = self.reference(task).unwrap_or(standing);
        format!(
            "{task} ({}; {}: {})",
            verdict_of(standing),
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
            pairs.extend([best].into_iter().chain(others).map(|standing| (standing, baseline)));
        }
        pairs
            .into_iter()
            .filter_map(|(standing, other)| self.compare_speed(standing, other))
            .collect()
    }

    /// Of the backends that pass the most tasks, the fastest.
    fn best_backend(&self) -> Option<&Standing<'_>> {
        let most_passed = self.backends.iter().map(Standing::passed_count).max()?;
        let candidates = self
            .backends
            .iter()
            .filter(|standing| standing.passed_count() == most_passed);
        candidates.reduce(|best, next| match next.time_ratio(best, self.main_case) {
            Some(ratio) if ratio.value < 1.0 => next,
            _ => best,
        })
    }

    fn compare_speed(&self, standing: &Standing, other: &Standing) -> Option<String> {
        let ratio = standing.time_ratio(other, self.main_case)?;
        let name = standing.name();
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
            .chain(self.all().map(Standing::name))
            .map(String::from)
            .collect();
        let rows = self.tasks.iter().map(|task| {
            let verdicts = self.all().map(|standing| self.verdict_cell(standing, task));
            [(*task).to_owned()].into_iter().chain(verdicts).collect()
        });
        [heading].into_iter().chain(rows).collect()
    }

    pub(super) fn verdict_cell(&self, standing: &Standing, task: &str) -> String {
        match standing.verdict(task) {
            Some(verdict) if self.differs(standing, task) => format!("{verdict}{DIFFERS_MARK}"),
            Some(verdict) => verdict.to_string(),
            None => String::new(),
        }
    }
}

fn count_of_tasks(count: usize) -> String {
    format!("{count} {}", if count == 1 { "task" } else { "tasks" })
}

/// As in `2 tasks: a, b`.
fn list_tasks(tasks: &[&str], describe: impl Fn(&str) -> String) -> String {
    let mut named = Vec::from_iter(tasks.iter().take(MAX_NAMED_TASKS).map(|task| describe(task)));
    if tasks.len() > MAX_NAMED_TASKS {
        named.push("and more".into());
    }
    format!("{}: {}", count_of_tasks(tasks.len()), named.join(", "))
}
