//! Compares two reports, and lists the changes that are larger than the noise.

use std::collections::BTreeMap;

use sandkit_core::Result;
use sandkit_core::internal::escaped;

use super::{Report, Series, format_number, series_label};
use crate::{Case, invalid_input};

const MIN_RUNS: usize = 3;
/// Consecutive runs vary less than runs on different days, so a smaller factor proves nothing.
const MIN_FACTOR: f64 = 1.1;

/// Describes the change from `old` to `new`. Returns `None` if the change is within the noise.
fn describe_change(old: &Series, new: &Series) -> Option<String> {
    if old.failures.len() != new.failures.len() {
        return Some(format!("{} failures, from {}", new.failures.len(), old.failures.len()));
    }
    if old.runs().min(new.runs()) < MIN_RUNS {
        if old.runs() + new.runs() == 0 || new.case == Case::Unsolved.name() {
            return None;
        }
        return Some(format!("not compared, with fewer than {MIN_RUNS} runs"));
    }
    let (factor, direction) = match significant_slowdown(new, old) {
        Some(factor) => (factor, "slower"),
        None => (significant_slowdown(old, new)?, "faster"),
    };
    Some(format!(
        "{}× {direction}: {} ms, from {}",
        format_number(factor),
        format_number(new.median()?),
        format_number(old.median()?)
    ))
}

/// How many times slower `slow` is than `fast`, if by more than [`MIN_FACTOR`] and with no interquartile overlap.
fn significant_slowdown(slow: &Series, fast: &Series) -> Option<f64> {
    let factor = slow.median()? / fast.median()?;
    let is_significant = factor > MIN_FACTOR && slow.percentile(25) > fast.percentile(75);
    is_significant.then_some(factor)
}

impl Report {
    /// Lists what changed since the report `old`, with a line for each series.
    ///
    /// A series is listed if its median moved by more than 10% and the two interquartile ranges do not overlap, if its
    /// number of failures changed, or if only one of the reports has it.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](sandkit_core::ErrorKind::InvalidInput) if the reports are of different suites.
    pub fn compare(&self, old: &Self) -> Result<String> {
        if old.suite() != self.suite() {
            return Err(invalid_input(format!(
                "the old report is of the suite `{}`, and this is `{}`",
                old.suite(),
                self.suite()
            )));
        }
        let changes = self.changes_since(old);
        let mut lines = vec![format!("Since {} (sandkit {}):", old.data.started_at, old.data.sandkit)];
        if old.data.machine != self.data.machine || old.data.optimised != self.data.optimised {
            lines.push(format!(
                "  That was another machine or kind of build: {}",
                old.data.machine
            ));
        }
        if changes.is_empty() {
            lines.push("  Nothing moved beyond the noise.".into());
        }
        lines.extend(changes);
        let lines: Vec<_> = lines.iter().map(|line| escaped(line)).collect();
        Ok(lines.join("\n"))
    }

    fn changes_since(&self, old: &Self) -> Vec<String> {
        let (old_by_label, new_by_label) = (old.series_by_label(), self.series_by_label());
        let mut changes = Vec::new();
        for (backend, series) in self.all_series() {
            let label = series_label(backend, series);
            let change = match old_by_label.get(&label) {
                Some(old_series) => describe_change(old_series, series),
                None => Some("new".into()),
            };
            if let Some(change) = change {
                changes.push(format!("  {label}: {change}"));
            }
        }
        for (backend, old_series) in old.all_series() {
            let label = series_label(backend, old_series);
            if !new_by_label.contains_key(&label) {
                changes.push(format!("  {label}: not measured now"));
            }
        }
        changes
    }

    fn series_by_label(&self) -> BTreeMap<String, &Series> {
        self.all_series()
            .map(|(backend, series)| (series_label(backend, series), series))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_step_beyond_the_spread_counts() {
        let of = |times: &[f64]| Series {
            times_ms: times.to_vec(),
            ..Series::default()
        };
        let old = of(&[10.0, 11.0, 12.0]);
        for (new, expected) in [
            (of(&[20.0, 22.0, 24.0]), Some("2.00× slower: 22.0 ms, from 11.0")),
            (of(&[5.0, 5.5, 6.0]), Some("2.00× faster: 5.50 ms, from 11.0")),
            (of(&[11.0, 22.0, 40.0]), None),
            (of(&[12.01, 12.02, 12.03]), None),
            (of(&[99.0]), Some("not compared, with fewer than 3 runs")),
            (
                Series {
                    failures: vec![String::new()],
                    ..old.clone()
                },
                Some("1 failures, from 0"),
            ),
        ] {
            assert_eq!(describe_change(&old, &new).as_deref(), expected);
        }
    }
}
