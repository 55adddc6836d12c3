//! Renders a report as an SVG bar chart. Each backend and case has a bar split by phase, above a dot for each run.

use super::html::escape_text;
use super::series::PHASES;
use super::{BackendResults, Report, Series, format_number};
use crate::Case;

const WIDTH: f64 = 860.0;
const BARS_X: f64 = 190.0;
const BARS_WIDTH: f64 = 540.0;
const ROW_HEIGHT: f64 = 24.0;
const FOOTNOTE_CHARACTERS: usize = 125;
const MAX_DOTS: usize = 60;
const MAX_AXIS_STEPS: f64 = 6.0;
/// Colours that colour-blind readers can tell apart, from Okabe and Ito's palette and from Tol's, in the order of
/// [`PHASES`].
const COLOURS: [&str; 12] = [
    "#000000", "#ddcc77", "#0072b2", "#56b4e9", "#e69f00", "#009e73", "#332288", "#117733", "#882255", "#cc79a7",
    "#d55e00", "#999999",
];
const SANDKIT_COLOUR: &str = COLOURS[2];
const BASELINE_COLOUR: &str = COLOURS[11];

/// A time axis from zero, with ticks at round numbers.
struct Axis {
    step_ms: f64,
    steps: u32,
}

impl Axis {
    #[expect(clippy::cast_possible_truncation, reason = "there are at most six steps")]
    fn reaching(longest_ms: f64) -> Self {
        let least_step = longest_ms.max(0.001) / MAX_AXIS_STEPS;
        let power = 10_f64.powf(least_step.log10().floor());
        let round_step = [1.0, 2.0, 5.0]
            .map(|digit| digit * power)
            .into_iter()
            .find(|step| *step >= least_step);
        let step_ms = round_step.unwrap_or(10.0 * power);
        Self {
            step_ms,
            steps: (longest_ms / step_ms).ceil().clamp(1.0, MAX_AXIS_STEPS) as u32,
        }
    }

    fn end_ms(&self) -> f64 {
        self.step_ms * f64::from(self.steps)
    }

    fn label(&self, step: u32) -> String {
        let (divisor, unit) = if self.end_ms() >= 2000.0 {
            (1000.0, "s")
        } else {
            (1.0, "ms")
        };
        // Rounding hides the error of binary fractions.
        let value = (self.step_ms * f64::from(step) / divisor * 1e6).round() / 1e6;
        format!("{value} {unit}")
    }
}

struct Canvas {
    shapes: String,
    /// The top of the row that is being drawn.
    y: f64,
}

impl Canvas {
    fn draw_text(&mut self, x: f64, style: &str, text: &str) {
        self.shapes += &format!(
            r#"<text x="{x:.1}" y="{}" {style}>{}</text>"#,
            self.y + 12.0,
            escape_text(text)
        );
    }

    fn draw_rectangle(&mut self, x: f64, width: f64, colour: &str, title: &str) {
        let y = self.y;
        let title = escape_text(title);
        self.shapes += &format!(
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="14" fill="{colour}"><title>{title}</title></rect>"#
        );
    }

    /// `top` is where the group's first bar starts.
    fn draw_axis(&mut self, axis: &Axis, top: f64) {
        for step in 0..=axis.steps {
            let x = BARS_X + BARS_WIDTH * f64::from(step) / f64::from(axis.steps);
            self.shapes += &format!(r##"<path d="M{x:.1} {top}V{}" stroke="#000" opacity=".15"/>"##, self.y);
            self.draw_text(
                x,
                r##"text-anchor="middle" fill="#555" font-size="11""##,
                &axis.label(step),
            );
        }
        self.y += ROW_HEIGHT;
    }

    /// Lists the phases that the report has.
    fn draw_legend(&mut self, report: &Report) {
        let is_used = |phase| {
            report
                .all_series()
                .any(|(_, series)| series.phases_ms.contains_key(&phase))
        };
        let mut x = 12.0;
        for ((_, name), colour) in PHASES
            .into_iter()
            .zip(COLOURS)
            .filter(|((phase, _), _)| is_used(*phase))
        {
            self.draw_rectangle(x, 14.0, colour, name);
            self.draw_text(x + 19.0, "", &name.replace('_', " "));
            x += 34.0 + 7.0 * name.len() as f64;
        }
        if x > 12.0 {
            self.y += ROW_HEIGHT;
        }
    }

    /// `longest` is the time that fills the width.
    fn draw_series(&mut self, backend: &BackendResults, series: &Series, longest: f64) {
        let scaled = |time: f64| time / longest * BARS_WIDTH;
        self.draw_text(
            BARS_X - 8.0,
            r#"text-anchor="end""#,
            &format!("{}, {}", backend.name, series.case),
        );
        let mut x = BARS_X;
        let mut draw_segment = |name: &str, colour: &str, time: f64| {
            self.draw_rectangle(x, scaled(time), colour, &format!("{name}: {} ms", format_number(time)));
            x += scaled(time);
        };
        for ((phase, name), colour) in PHASES.into_iter().zip(COLOURS) {
            if let Some(time) = series.phase(phase) {
                draw_segment(name, colour, time);
            }
        }
        if series.phases_ms.is_empty()
            && let Some(median) = series.median()
        {
            let colour = if series.case == "baseline" {
                BASELINE_COLOUR
            } else {
                SANDKIT_COLOUR
            };
            draw_segment("median", colour, median);
        }
        let dots = series
            .times_ms
            .iter()
            .step_by(series.runs().div_ceil(MAX_DOTS).max(1))
            .filter(|time| **time <= longest);
        for time in dots {
            self.shapes += &format!(
                r#"<circle cx="{:.1}" cy="{}" r="2" opacity=".5"/>"#,
                BARS_X + scaled(*time),
                self.y + 18.0
            );
        }
        let mut notes = Vec::new();
        if let Some(median) = series.median() {
            notes.push(format!("{} ms", format_number(median)));
        }
        if series.has_failed() {
            notes.push(format!("{} failed", series.failures.len()));
        }
        if series.skipped.is_some() {
            notes.push("skipped".into());
        }
        self.draw_text(
            BARS_X + BARS_WIDTH + 10.0,
            if series.has_failed() { r##"fill="#c00""## } else { "" },
            &notes.join(", "),
        );
        self.y += ROW_HEIGHT;
    }
}

impl Report {
    /// The chart of [`html`](Self::html), as a standalone SVG image.
    pub fn svg(&self) -> String {
        let mut canvas = Canvas {
            shapes: String::new(),
            y: 12.0,
        };
        canvas.draw_legend(self);
        for mut group in self.series_by_name() {
            group.retain(|(_, series)| series.case != Case::Unsolved.name());
            // The bars that a reader compares stand together.
            group.sort_by_key(|(_, series)| series.case == Case::Warm.name());
            let longest = group
                .iter()
                .filter_map(|(_, series)| series.percentile(95))
                .reduce(f64::max);
            let (Some((_, first)), Some(longest)) = (group.first(), longest) else {
                continue;
            };
            canvas.y += 4.0;
            canvas.draw_text(12.0, r#"font-weight="bold""#, &first.name);
            canvas.y += ROW_HEIGHT - 4.0;
            let axis = Axis::reaching(longest);
            let top = canvas.y;
            for (backend, series) in group {
                canvas.draw_series(backend, series, axis.end_ms());
            }
            canvas.draw_axis(&axis, top);
        }
        for line in self.chart_footnotes().iter().flat_map(|note| wrap(note)) {
            canvas.draw_text(12.0, r##"fill="#555" font-size="12""##, &line);
            canvas.y += 17.0;
        }
        let height = canvas.y + 8.0;
        let shapes = canvas.shapes;
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="system-ui, sans-serif" font-size="13"><title>Times of the suite {}</title><rect width="100%" height="100%" fill="#fff"/>{shapes}</svg>"##,
            self.suite()
        )
    }

    fn chart_footnotes(&self) -> Vec<String> {
        let key = "A bar is the median run, and the dots are single runs. Each group has its own time axis.";
        let mut lines = vec![key.into(), self.data.machine.to_string()];
        lines.extend(self.caveats());
        for backend in self.all_results() {
            for caveat in &backend.caveats {
                lines.push(format!("{}: {caveat}", backend.name));
            }
        }
        lines
    }
}

/// SVG does not wrap text by itself.
fn wrap(text: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < FOOTNOTE_CHARACTERS => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}
