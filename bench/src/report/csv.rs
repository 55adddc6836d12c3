//! Renders a report as CSV.

use sandkit_core::internal::escaped;

use super::answer::DIFFERS_MARK;
use super::table::Row;
use super::{BackendResults, Report, Series};

/// These columns come last, so that those of release 0.1.0 keep their places.
const LATER_COLUMNS: [&str; 14] = [
    "differs",
    "verdict",
    "max_ms",
    "time_ratio",
    "time_ratio_low",
    "time_ratio_high",
    "overhead_ms",
    "cost",
    "build",
    "exec",
    "solution",
    "tests",
    "ratio_low",
    "ratio_high",
];

impl Report {
    /// The table as CSV. Each row also has the backend's details, the machine and the series' failures.
    pub fn csv(&self) -> String {
        let summary = self.summary();
        let caveats = self.caveats();
        let mut writer = ::csv::Writer::from_writer(Vec::new());
        for (index, (backend, series)) in self.all_series().enumerate() {
            let mut row = self.row(summary.as_ref(), backend, series, |value| format!("{value:.4}"));
            row.extend(self.context_cells(&caveats, backend, series));
            split_verdict(&mut row);
            row.sort_by_key(|(name, _)| LATER_COLUMNS.contains(name));
            // Writing cannot fail: the writer is in memory, and every row has the same length.
            if index == 0 {
                writer.write_record(row.iter().map(|(name, _)| name)).ok();
            }
            writer.write_record(row.iter().map(|(_, cell)| as_text(cell))).ok();
        }
        String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
    }

    fn context_cells(&self, report_caveats: &[String], backend: &BackendResults, series: &Series) -> Row {
        let details = Vec::from_iter(backend.details.iter().map(|(key, value)| format!("{key} {value}")));
        vec![
            ("isolation", backend.isolation.clone()),
            ("image", backend.image.clone()),
            ("details", details.join("; ")),
            ("machine", self.data.machine.to_string()),
            ("sandkit", self.data.sandkit.clone()),
            ("started_at", self.data.started_at.clone()),
            ("caveats", [report_caveats, &backend.caveats].concat().join(" ")),
            ("skipped", series.skipped.clone().unwrap_or_default()),
            ("failures", series.failures.join(" | ")),
        ]
    }
}

/// An apostrophe keeps a spreadsheet from taking a task's name or output for a formula.
fn as_text(cell: &str) -> String {
    let cell = escaped(cell);
    let is_formula = cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
    if is_formula { format!("'{cell}") } else { cell }
}

/// Gives the mark of a differing verdict a column of its own, so that either can be filtered by.
fn split_verdict(row: &mut Row) {
    if let Some((_, verdict)) = row.iter_mut().find(|(name, _)| *name == "verdict") {
        let differs = verdict.ends_with(DIFFERS_MARK);
        *verdict = verdict.trim_end_matches(DIFFERS_MARK).to_owned();
        row.push(("differs", differs.to_string()));
    }
}
