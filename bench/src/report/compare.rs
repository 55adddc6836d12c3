//! What moved between two reports.

use sandkit_core::Result;
use sandkit_core::internal::escaped;

use super::{Measured, Report, Series, number};
use crate::invalid;

const LEAST_RUNS: usize = 3;
/// Runs that follow each other are more alike than those of two days, so a smaller step proves nothing.
const LEAST_FACTOR: f64 = 1.1;

/// Says how, if it moved beyond the noise or cannot be compared.
fn movement(old: &Series, new: &Series) -> Option<String> {
    if old.failures.len() != new.failures.len() {
        return Some(format!("{} failures, from {}", new.failures.len(), old.failures.len()));
    }
    if old.runs().min(new.runs()) < LEAST_RUNS {
        return (old.runs() + new.runs() > 0).then(|| format!("not compared, with fewer than {LEAST_RUNS} runs"));
    }
    let is_beyond = |slow: &Series, fast: &Series| {
        let factor = slow.median()? / fast.median()?;
        (factor > LEAST_FACTOR && slow.percentile(25) > fast.percentile(75)).then_some(factor)
    };
    let (factor, way) = is_beyond(new, old)
        .map(|factor| (factor, "slower"))
        .or(is_beyond(old, new).map(|factor| (factor, "faster")))?;
    Some(format!(
        "{}× {way}: {} ms, from {}",
        number(factor),
        number(new.median()?),
        number(old.median()?)
    ))
}

fn key((backend, series): (&Measured, &Series)) -> String {
    format!("{} {} {}", backend.name, series.name, series.case)
}

impl Report {
    /// A line for each thing that moved since `old`: its median by more than a tenth, with the
    /// middle halves of its runs apart. So is each change in failures, and each thing that only one has.
    pub fn compare(&self, old: &Self) -> Result<String> {
        if old.suite() != self.suite() {
            return Err(invalid(format!(
                "the old report is of the suite `{}`, and this is `{}`",
                old.suite(),
                self.suite()
            )));
        }
        let mut changes = Vec::new();
        for new in self.all() {
            let change = old
                .all()
                .find(|old| key(*old) == key(new))
                .map_or(Some("new".into()), |old| movement(old.1, new.1));
            changes.extend(change.map(|change| format!("  {}: {change}", key(new))));
        }
        let lost = old.all().map(key).filter(|old| self.all().all(|new| key(new) != *old));
        changes.extend(lost.map(|old| format!("  {old}: not measured now")));

        let mut lines = vec![format!("Since {} (sandkit {}):", old.0.started_at, old.0.sandkit)];
        if old.0.machine != self.0.machine || old.0.optimised != self.0.optimised {
            lines.push(format!(
                "  That was another machine or kind of build: {}",
                old.0.machine
            ));
        }
        lines.extend(changes.is_empty().then(|| "  Nothing moved beyond the noise.".into()));
        Ok(lines
            .iter()
            .chain(&changes)
            .map(|line| escaped(line))
            .collect::<Vec<_>>()
            .join("\n"))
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
            assert_eq!(movement(&old, &new).as_deref(), expected);
        }
    }
}
