//! A report as bars: one for each backend and case, split by phase, over a dot for each run.

use super::html::text;
use super::series::PHASES;
use super::{Measured, Report, Series, number};
use crate::Suite;

const WIDTH: f64 = 860.0;
const BARS_AT: f64 = 190.0;
const BARS_WIDTH: f64 = 540.0;
const ROW: f64 = 24.0;
const MAX_DOTS: usize = 60;
/// Okabe and Ito's, which the colour-blind can tell apart. In the order of the phases.
const COLOURS: [&str; 8] = [
    "#000000", "#0072b2", "#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#999999",
];

struct Canvas {
    shapes: String,
    y: f64,
}

impl Canvas {
    fn write(&mut self, x: f64, style: &str, words: &str) {
        self.shapes += &format!(
            r#"<text x="{x:.1}" y="{}" {style}>{}</text>"#,
            self.y + 12.0,
            text(words)
        );
    }

    fn block(&mut self, x: f64, width: f64, colour: &str, title: &str) {
        let (y, title) = (self.y, text(title));
        self.shapes += &format!(
            r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="14" fill="{colour}"><title>{title}</title></rect>"#
        );
    }

    fn legend(&mut self) {
        let mut x = 12.0;
        for ((_, name), colour) in PHASES.into_iter().zip(COLOURS) {
            self.block(x, 14.0, colour, name);
            self.write(x + 19.0, "", &name.replace('_', " "));
            x += 40.0 + 7.0 * name.len() as f64;
        }
        self.y += ROW;
    }

    /// `longest` is the time that fills the width.
    fn bar(&mut self, backend: &Measured, series: &Series, longest: f64) {
        let scaled = |time: f64| time / longest * BARS_WIDTH;
        self.write(
            BARS_AT - 8.0,
            r#"text-anchor="end""#,
            &format!("{}, {}", backend.name, series.case),
        );
        let phases = PHASES
            .into_iter()
            .zip(COLOURS)
            .filter_map(|((phase, name), colour)| Some((name, colour, series.phase(phase)?)));
        let colour = if series.case == "baseline" {
            COLOURS[7]
        } else {
            COLOURS[1]
        };
        let whole = series
            .median()
            .filter(|_| series.phases_ms.is_empty())
            .map(|time| ("median", colour, time));
        let mut x = BARS_AT;
        for (name, colour, time) in phases.chain(whole) {
            self.block(x, scaled(time), colour, &format!("{name}: {} ms", number(time)));
            x += scaled(time);
        }
        let shown = series
            .times_ms
            .iter()
            .step_by(series.runs().div_ceil(MAX_DOTS).max(1))
            .filter(|time| **time <= longest);
        for time in shown {
            self.shapes += &format!(
                r#"<circle cx="{:.1}" cy="{}" r="2" opacity=".5"/>"#,
                BARS_AT + scaled(*time),
                self.y + 18.0
            );
        }
        let median = series.median().map(|time| format!("{} ms", number(time)));
        let failed = series.has_failed().then(|| format!("{} failed", series.failures.len()));
        let notes: Vec<_> = [median, failed, series.skipped.as_ref().map(|_| "skipped".into())]
            .into_iter()
            .flatten()
            .collect();
        self.write(
            BARS_AT + BARS_WIDTH + 10.0,
            if series.has_failed() { r##"fill="#c00""## } else { "" },
            &notes.join(", "),
        );
        self.y += ROW;
    }
}

impl Report {
    /// The chart of [`html`](Self::html), as a picture of its own.
    pub fn svg(&self) -> String {
        let mut canvas = Canvas {
            shapes: String::new(),
            y: 12.0,
        };
        if self.suite() == Suite::Tasks {
            canvas.legend();
        }
        let mut names = Vec::new();
        for (_, series) in self.all() {
            names.extend((!names.contains(&&series.name)).then_some(&series.name));
        }
        for name in names {
            let group = || self.all().filter(|(_, series)| series.name == *name);
            canvas.y += 4.0;
            canvas.write(12.0, r#"font-weight="bold""#, name);
            canvas.y += ROW - 4.0;
            let longest = group()
                .filter_map(|(_, series)| series.percentile(95))
                .fold(f64::MIN_POSITIVE, f64::max);
            group().for_each(|(backend, series)| canvas.bar(backend, series, longest));
        }
        let own = self.0.backends.iter().flat_map(|backend| {
            backend
                .caveats
                .iter()
                .map(|caveat| format!("{}: {caveat}", backend.name))
        });
        let key = "A bar is the median run, and the dots are single runs. Each group has its own scale.";
        for line in [key.into(), self.0.machine.to_string()]
            .into_iter()
            .chain(self.caveats().map(String::from))
            .chain(own)
        {
            canvas.write(12.0, r##"fill="#555" font-size="12""##, &line);
            canvas.y += 17.0;
        }
        let (height, shapes) = (canvas.y + 8.0, canvas.shapes);
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="system-ui, sans-serif" font-size="13"><title>Times of the suite {}</title><rect width="100%" height="100%" fill="#fff"/>{shapes}</svg>"##,
            self.suite()
        )
    }
}
