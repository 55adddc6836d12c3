//! Reads from the tests' output whether a task was solved, as each layout's own harness does.

use std::collections::BTreeMap;

use serde_json::Value;

use super::find::Layout;
use super::runner::ScriptOutput;
use crate::workload::excerpt;

const PYTEST_SUMMARY: &str = "short test summary info";

#[derive(Debug, PartialEq)]
pub(super) enum Grade {
    Passed,
    /// Has the reason.
    Failed(String),
}

pub(super) fn grade(layout: Layout, tests: &ScriptOutput) -> Grade {
    let fault = match layout {
        Layout::Harbor => reward_fault(tests.stderr.trim()),
        Layout::TerminalBench => pytest_fault(&tests.stdout),
    };
    fault.map_or(Grade::Passed, |fault| {
        Grade::Failed(format!("{fault}: {}", excerpt(&tests.stdout)))
    })
}

/// A reward is a number, or a JSON object of numbers. Of those, `reward` decides, or else all must be full.
fn reward_fault(reward: &str) -> Option<String> {
    if reward.is_empty() {
        return Some("the tests wrote no reward".into());
    }
    let numbers = match serde_json::from_str::<BTreeMap<String, Value>>(reward) {
        Ok(named) if named.contains_key("reward") => vec![as_number(&named["reward"])],
        Ok(named) => named.values().map(as_number).collect(),
        Err(_) => vec![reward.parse().ok().filter(|number: &f64| number.is_finite())],
    };
    let is_full = !numbers.is_empty() && numbers.iter().all(|number| *number >= Some(1.0));
    (!is_full).then(|| format!("the reward is {}", excerpt(reward)))
}

fn as_number(value: &Value) -> Option<f64> {
    value.as_bool().map(f64::from).or(value.as_f64())
}

/// Goes by the summary that `pytest -rA` prints, in which a test's last line counts. The script's exit code does not.
fn pytest_fault(output: &str) -> Option<String> {
    let output = anstream::adapter::strip_str(output).to_string();
    let summary = output.split_once(PYTEST_SUMMARY).map_or("", |(_, summary)| summary);
    let mut has_passed = BTreeMap::new();
    for (status, test) in summary.lines().filter_map(|line| line.trim().split_once(' ')) {
        match status.trim_end_matches(':') {
            "PASSED" | "XFAIL" | "SKIPPED" => has_passed.insert(test, true),
            "FAILED" => has_passed.insert(test.rsplit_once(" - ").map_or(test, |(name, _)| name), false),
            "XPASS" | "ERROR" => has_passed.insert(test, false),
            _ => None,
        };
    }
    match has_passed.values().filter(|passed| !**passed).count() {
        _ if has_passed.is_empty() => Some("the tests printed no summary of `pytest -rA`".into()),
        0 => None,
        failed => Some(format!("{failed} of {} tests failed", has_passed.len())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_full_reward_passes() {
        for reward in [
            "1",
            "1.0",
            "2",
            r#"{"reward": 1, "style": 0.2}"#,
            r#"{"a": true, "b": 1.0}"#,
        ] {
            assert_eq!(reward_fault(reward), None, "{reward}");
        }
        for reward in [
            "",
            "0",
            "0.99",
            "inf",
            "nan",
            "yes",
            "{}",
            r#"{"a": 1, "b": 0}"#,
            r#"{"reward": "1"}"#,
        ] {
            assert!(reward_fault(reward).is_some(), "{reward}");
        }
    }

    #[test]
    fn only_the_summary_of_pytest_counts() {
        let with_summary = |lines: &str| pytest_fault(&format!("FAILED before\n=== {PYTEST_SUMMARY} ===\n{lines}\n"));
        assert_eq!(with_summary("PASSED t.py::a\nSKIPPED [1] t.py:3: why"), None);
        assert_eq!(
            with_summary("PASSED t.py::a\nERROR t.py::a - in teardown").unwrap(),
            "1 of 2 tests failed"
        );
        assert_eq!(
            with_summary("FAILED t.py::a - assert 0\n\x1b[32mPASSED\x1b[0m t.py::a"),
            None
        );
        assert!(with_summary("").is_some());
        assert!(pytest_fault("PASSED t.py::a").is_some());
    }
}
