//! Renders a report as rows: aligned for a terminal, or as CSV.

use sandkit_core::internal::escaped;

use super::series::PHASES;
use super::{BackendResults, Report, Series, format_number};
use crate::Suite;

/// The first columns hold names, and are aligned left.
const LABEL_COLUMNS: usize = 3;
const MAX_COLUMN_WIDTH: usize = 60;
const SCALE_FIGURES: [&str; 4] = ["all_started_ms", "starts_per_second", "host_mib_each", "tenfold_cost"];
const WORKSPACE_FIGURES: [&str; 3] = ["times_one_file", "times_find", "times_grep"];

impl Report {
    /// The figures of a row, by column.
    fn figures(&self, backend: &BackendResults, series: &Series) -> Vec<(&'static str, Option<f64>)> {
        let mut figures = vec![
            ("min_ms", series.percentile(0)),
            ("p50_ms", series.median()),
            ("p99_ms", series.percentile(99)),
        ];
        match self.suite() {
            Suite::Tasks => figures.extend(PHASES.map(|(phase, name)| (name, series.phase(phase)))),
            Suite::Calls if series.case == "sandkit" => {
                figures.push(("ratio", backend.ratios.get(&series.name).copied()))
            }
            Suite::Calls => figures.push(("ratio", None)),
            Suite::Workspace => figures.extend(WORKSPACE_FIGURES.map(|name| (name, series.figures.get(name).copied()))),
            Suite::Scale => figures.extend(SCALE_FIGURES.map(|name| (name, series.figures.get(name).copied()))),
        }
        figures
    }

    /// The heading, and then a row for each series.
    pub(super) fn rows(&self, format_figure: fn(f64) -> String) -> Vec<Vec<String>> {
        let figures = self
            .all_series()
            .take(1)
            .flat_map(|(backend, series)| self.figures(backend, series))
            .map(|(name, _)| name);
        let heading = ["backend", "name", "case", "runs", "failed"]
            .into_iter()
            .chain(figures)
            .map(String::from)
            .collect();
        let rows = self.all_series().map(|(backend, series)| {
            let labels = [&backend.name, &series.name, &series.case].map(String::clone);
            let counts = [series.runs(), series.failures.len()].map(|count| count.to_string());
            let figures = self
                .figures(backend, series)
                .into_iter()
                .map(|(_, value)| value.map(format_figure).unwrap_or_default());
            labels.into_iter().chain(counts).chain(figures).collect()
        });
        std::iter::once(heading).chain(rows).collect()
    }

    pub(super) fn legend(&self) -> &'static str {
        match self.suite() {
            Suite::Tasks => "Phases are in ms, from the median run. A warm run takes a prepared sandbox from a pool.",
            Suite::Calls => "A ratio is the baseline's median time over sandkit's.",
            Suite::Scale => "A sandbox's time runs from the moment that all are asked for, to its first result.",
            Suite::Workspace => {
                "Each `times_` is the median time over that of the same call on one file, or of that command."
            }
        }
    }

    /// The report as text for a terminal: what was measured, an aligned table, and each failure.
    pub fn table(&self) -> String {
        let rows = self.rows(format_number);
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
                .min(MAX_COLUMN_WIDTH)
        };
        let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
        let mut lines = self.context_lines();
        lines.push(String::new());
        lines.extend(rows.iter().map(|row| align_row(row, &widths)));
        lines.push(String::new());
        lines.push(self.legend().into());
        lines.extend(self.failure_lines());
        let lines: Vec<_> = lines.iter().map(|line| escaped(line)).collect();
        lines.join("\n")
    }

    /// The table as CSV. Each row also has the backend's details, the machine and the series' failures.
    pub fn csv(&self) -> String {
        const CONTEXT_COLUMNS: [&str; 9] = [
            "isolation",
            "image",
            "details",
            "machine",
            "sandkit",
            "started_at",
            "caveats",
            "skipped",
            "failures",
        ];
        let contexts = self.all_series().map(|(backend, series)| {
            let details: Vec<_> = backend
                .details
                .iter()
                .map(|(key, value)| format!("{key} {value}"))
                .collect();
            let mut caveats = self.caveats();
            caveats.extend(backend.caveats.clone());
            [
                backend.isolation.clone(),
                backend.image.clone(),
                details.join("; "),
                self.data.machine.to_string(),
                self.data.sandkit.clone(),
                self.data.started_at.clone(),
                caveats.join(" "),
                series.skipped.clone().unwrap_or_default(),
                series.failures.join(" | "),
            ]
        });
        let mut writer = csv::Writer::from_writer(Vec::new());
        let contexts = std::iter::once(CONTEXT_COLUMNS.map(String::from)).chain(contexts);
        for (row, context) in self.rows(|value| format!("{value:.4}")).into_iter().zip(contexts) {
            // This cannot fail: the writer is in memory, and every row has the same length.
            writer
                .write_record(row.into_iter().chain(context).map(|cell| escaped(&cell)))
                .ok();
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
    }
}

fn align_row(row: &[String], widths: &[usize]) -> String {
    let mut line = String::new();
    for (column, (cell, &width)) in row.iter().zip(widths).enumerate() {
        if column < LABEL_COLUMNS {
            line += &format!("{cell:<width$}  ");
        } else {
            line += &format!("{cell:>width$}  ");
        }
    }
    line.trim_end().to_owned()
}
