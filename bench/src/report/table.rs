//! A report as rows: for a terminal, and as CSV.

use sandkit_core::internal::escaped;

use super::series::PHASES;
use super::{Measured, Report, Series, number};
use crate::Suite;

const LABELS: usize = 3;
const WIDEST: usize = 60;
const SCALE_FIGURES: [&str; 4] = ["all_started_ms", "starts_per_second", "host_mib_each", "tenfold_cost"];

impl Report {
    /// The figures of a row, by column.
    fn figures(&self, backend: &Measured, series: &Series) -> Vec<(&'static str, Option<f64>)> {
        let mut all = vec![
            ("min_ms", series.percentile(0)),
            ("p50_ms", series.median()),
            ("p99_ms", series.percentile(99)),
        ];
        match self.suite() {
            Suite::Tasks => all.extend(PHASES.map(|(phase, name)| (name, series.phase(phase)))),
            Suite::Calls => all.push((
                "ratio",
                backend
                    .ratios
                    .get(&series.name)
                    .copied()
                    .filter(|_| series.case == "sandkit"),
            )),
            Suite::Scale => all.extend(SCALE_FIGURES.map(|name| (name, series.figures.get(name).copied()))),
        }
        all
    }

    /// The heading, and then a row for each series.
    pub(super) fn rows(&self, show: fn(f64) -> String) -> Vec<Vec<String>> {
        let figures = self
            .all()
            .take(1)
            .flat_map(|(backend, series)| self.figures(backend, series))
            .map(|(name, _)| name);
        let heading = ["backend", "name", "case", "runs", "failed"]
            .into_iter()
            .chain(figures)
            .map(String::from)
            .collect();
        let rows = self.all().map(|(backend, series)| {
            let labels = [&backend.name, &series.name, &series.case].map(String::clone);
            let counts = [series.runs(), series.failures.len()].map(|count| count.to_string());
            let figures = self
                .figures(backend, series)
                .into_iter()
                .map(|(_, value)| value.map(show).unwrap_or_default());
            labels.into_iter().chain(counts).chain(figures).collect()
        });
        std::iter::once(heading).chain(rows).collect()
    }

    pub(super) fn legend(&self) -> &'static str {
        match self.suite() {
            Suite::Tasks => "Phases are in ms, from the median run. A warm run takes a prepared sandbox from a pool.",
            Suite::Calls => "A ratio is the baseline's median time over sandkit's.",
            Suite::Scale => "A sandbox's time runs from the moment that all are asked for, to its first result.",
        }
    }

    /// For a terminal.
    pub fn table(&self) -> String {
        let rows = self.rows(number);
        let width = |column: usize| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
                .min(WIDEST)
        };
        let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
        let aligned = rows.iter().map(|row| {
            let pad = |(column, (cell, width))| {
                if column < LABELS {
                    format!("{cell:<width$}  ")
                } else {
                    format!("{cell:>width$}  ")
                }
            };
            row.iter()
                .zip(widths.iter().copied())
                .enumerate()
                .map(pad)
                .collect::<String>()
                .trim_end()
                .to_owned()
        });
        let lines = self
            .setting()
            .into_iter()
            .chain([String::new()])
            .chain(aligned)
            .chain([String::new(), self.legend().into()]);
        lines
            .chain(self.troubles())
            .map(|line| escaped(&line))
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// The table's rows, each with its setting and its failures.
    pub fn csv(&self) -> String {
        const SETTING: [&str; 9] = [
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
        let settings = self.all().map(|(backend, series)| {
            let details: Vec<_> = backend
                .details
                .iter()
                .map(|(key, value)| format!("{key} {value}"))
                .collect();
            let caveats: Vec<_> = self
                .caveats()
                .map(String::from)
                .chain(backend.caveats.clone())
                .collect();
            [
                backend.isolation.clone(),
                backend.image.clone(),
                details.join("; "),
                self.0.machine.to_string(),
                self.0.sandkit.clone(),
                self.0.started_at.clone(),
                caveats.join(" "),
                series.skipped.clone().unwrap_or_default(),
                series.failures.join(" | "),
            ]
        });
        let mut writer = csv::Writer::from_writer(Vec::new());
        let settings = std::iter::once(SETTING.map(String::from)).chain(settings);
        for (row, setting) in self.rows(|value| format!("{value:.4}")).into_iter().zip(settings) {
            // Rows of one length always go into memory.
            writer
                .write_record(row.into_iter().chain(setting).map(|cell| escaped(&cell)))
                .ok();
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
    }
}
