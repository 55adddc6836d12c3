//! Renders a report as rows, and aligns them for a terminal.

use sandkit_core::internal::escaped;

use super::figures::{Figures, call_figures};
use super::series::PHASES;
use super::summary::Summary;
use super::{BackendResults, Report, Series, format_cost, format_number};
use crate::{Case, Suite};

/// The columns that hold words, and are aligned left.
pub(super) const WORD_COLUMNS: [&str; 6] = ["backend", "name", "case", "verdict", "isolation", "task"];
const MAX_COLUMN_WIDTH: usize = 60;
const SCALE_FIGURES: [&str; 4] = ["all_started_ms", "starts_per_second", "host_mib_each", "tenfold_cost"];
const WORKSPACE_FIGURES: [&str; 3] = ["times_one_file", "times_find", "times_grep"];

/// Cells, each with its column's name. The rows of one table have the same columns.
pub(super) type Row = Vec<(&'static str, String)>;

/// The heading and the rows, with only the columns in which some row has a value.
pub(super) fn without_empty_columns(rows: Vec<Row>) -> Vec<Vec<String>> {
    let Some(first) = rows.first() else { return Vec::new() };
    let kept = Vec::from_iter((0..first.len()).filter(|column| rows.iter().any(|row| !row[*column].1.is_empty())));
    let heading = kept.iter().map(|column| first[*column].0.to_owned()).collect();
    let cells = rows
        .iter()
        .map(|row| kept.iter().map(|column| row[*column].1.clone()).collect());
    [heading].into_iter().chain(cells).collect()
}

impl Report {
    fn figures(&self, summary: Option<&Summary>, backend: &BackendResults, series: &Series) -> Figures {
        let stored = |name: &'static str| (name, series.figures.get(name).copied());
        let mut figures = vec![
            ("min_ms", series.percentile(0)),
            ("p50_ms", series.median()),
            ("p99_ms", series.p99()),
            ("max_ms", series.percentile(100)),
        ];
        match self.suite() {
            Suite::Tasks => {
                figures.extend(
                    summary
                        .into_iter()
                        .flat_map(|summary| summary.task_figures(backend, series)),
                );
                figures.extend(PHASES.map(|(phase, name)| (name, series.phase(phase))));
            }
            Suite::Calls => figures.extend(call_figures(backend, series)),
            Suite::Workspace => figures.extend(WORKSPACE_FIGURES.map(stored)),
            Suite::Scale => figures.extend(SCALE_FIGURES.map(stored)),
        }
        figures
    }

    pub(super) fn row(
        &self,
        summary: Option<&Summary>,
        backend: &BackendResults,
        series: &Series,
        format_figure: fn(f64) -> String,
    ) -> Row {
        let mut row = vec![
            ("backend", backend.name.clone()),
            ("name", series.name.clone()),
            ("case", series.case.clone()),
        ];
        if let Some(summary) = summary {
            // The verdict is the task's, which a run without the solution would only seem to contradict.
            let summed = summary
                .find(&backend.name)
                .filter(|_| series.case != Case::Unsolved.name());
            let verdict = summed.map(|summed| summary.verdict_cell(summed, &series.name));
            row.push(("verdict", verdict.unwrap_or_default()));
        }
        row.extend([
            ("runs", series.runs().to_string()),
            ("failed", series.failures.len().to_string()),
        ]);
        for (name, value) in self.figures(summary, backend, series) {
            let format = if name == "cost" { format_cost } else { format_figure };
            row.push((name, value.map(format).unwrap_or_default()));
        }
        row
    }

    /// The heading, and then a row for each series. The backends of one task stand together.
    pub(super) fn rows(&self) -> Vec<Vec<String>> {
        let summary = self.summary();
        let ordered = match summary {
            Some(_) => self.series_by_name().concat(),
            None => self.all_series().collect(),
        };
        let rows = ordered
            .into_iter()
            .map(|(backend, series)| self.row(summary.as_ref(), backend, series, format_number));
        without_empty_columns(rows.collect())
    }

    pub(super) fn legend(&self) -> &'static str {
        match self.suite() {
            Suite::Tasks => "Phases are in ms, from the median run. `runs` counts those with the right result.",
            Suite::Calls => "A ratio is the baseline's median time over sandkit's, with the ends of its 95% interval.",
            Suite::Scale => "A sandbox's time runs from the moment that all are asked for, to its first result.",
            Suite::Workspace => {
                "Each `times_` is the median time over that of the same call on one file, or of that command."
            }
        }
    }

    /// The report as text for a terminal: the answer, what was measured, an aligned table, and each failure.
    pub fn table(&self) -> String {
        let mut paragraphs = Vec::new();
        if let Some(summary) = self.summary() {
            paragraphs.push([align(&summary.summary_rows()), summary.summary_legend()].concat());
            paragraphs.push(summary.sentences());
        }
        paragraphs.push(self.context_lines());
        paragraphs.push(align(&self.rows()));
        paragraphs.push(
            [self.legend().to_owned()]
                .into_iter()
                .chain(self.failure_lines())
                .collect(),
        );
        paragraphs.retain(|lines| !lines.is_empty());
        let join_lines = |lines: &Vec<String>| Vec::from_iter(lines.iter().map(|line| escaped(line))).join("\n");
        Vec::from_iter(paragraphs.iter().map(join_lines)).join("\n\n")
    }
}

/// The first row is the heading.
fn align(rows: &[Vec<String>]) -> Vec<String> {
    let Some(heading) = rows.first() else { return Vec::new() };
    let longest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..heading.len()).map(|column| longest(column).min(MAX_COLUMN_WIDTH)));
    let align_row = |row: &Vec<String>| {
        let mut line = String::new();
        for ((cell, name), &width) in row.iter().zip(heading).zip(&widths) {
            if WORD_COLUMNS.contains(&name.as_str()) {
                line += &format!("{cell:<width$}  ");
            } else {
                line += &format!("{cell:>width$}  ");
            }
        }
        line.trim_end().to_owned()
    };
    rows.iter().map(align_row).collect()
}
