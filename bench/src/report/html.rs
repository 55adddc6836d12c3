//! Renders a report as one self-contained HTML page.

use super::answer::DIFFERS_MARK;
use super::table::WORD_COLUMNS;
use super::{Report, Verdict};

const STYLE: &str = "body { font: 15px/1.45 system-ui, sans-serif; color: #111; background: #fff; max-width: 84em; margin: 2em auto; padding: 0 1em }
svg { max-width: 100%; height: auto }
li { overflow-wrap: anywhere }
.troubles { color: #c00 }
.rows { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; text-align: right; border-bottom: 1px solid #ddd }
td { white-space: nowrap }
.words, .verdicts td, .verdicts th { text-align: left }
.summary { font-size: 16px }
td.passed { color: #117733 }
.differs { color: #c00; font-weight: bold }
.legend { color: #555; font-size: 13px }";

/// Escapes any text for use inside an HTML or SVG element.
pub(super) fn escape_text(raw: &str) -> String {
    sandkit_core::internal::escaped(raw)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

/// Wraps each of `texts` in the element `tag`.
fn elements(tag: &str, texts: &[String]) -> String {
    texts
        .iter()
        .map(|raw| format!("<{tag}>{}</{tag}>", escape_text(raw)))
        .collect()
}

/// The first row is the heading.
fn table(class: &str, rows: &[Vec<String>]) -> String {
    let mut html = String::new();
    for (index, cells) in rows.iter().enumerate() {
        let tag = if index == 0 { "th" } else { "td" };
        html += "<tr>";
        for (cell, name) in cells.iter().zip(&rows[0]) {
            let alignment = if WORD_COLUMNS.contains(&name.as_str()) {
                "words"
            } else {
                "number"
            };
            let mark = if cell.ends_with(DIFFERS_MARK) {
                " differs"
            } else if *cell == Verdict::Passed.to_string() {
                " passed"
            } else {
                ""
            };
            html += &format!(r#"<{tag} class="{alignment}{mark}">{}</{tag}>"#, escape_text(cell));
        }
        html += "</tr>\n";
    }
    format!(r#"<div class="rows"><table class="{class}">{html}</table></div>"#)
}

impl Report {
    /// An HTML page with the answer, each failure, the chart, the table, and the machine and backends.
    pub fn html(&self) -> String {
        let answer = self.summary().map(|summary| {
            format!(
                r#"{}<ul>{}</ul><p class="legend">{}</p><h2>Verdicts</h2>{}"#,
                table("summary", &summary.summary_rows()),
                elements("li", &summary.sentences()),
                escape_text(&summary.summary_legend().join(" ")),
                table("verdicts", &summary.verdict_rows()),
            )
        });
        let answer = answer.unwrap_or_default();
        let suite = self.suite();
        let failures = self.failures();
        let chart = self.svg();
        let legend = self.legend();
        let figures = table("figures", &self.rows());
        let context_items = elements("li", &self.context_lines());
        let failure_section = match &*elements("li", &self.failure_lines()) {
            "" => String::new(),
            items => format!(r#"<h2>Failures and warnings</h2><ul class="troubles">{items}</ul>"#),
        };
        format!(
            r#"<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>sandkit bench: {suite}</title><style>{STYLE}</style>
<h1>sandkit bench: {suite}</h1>
{answer}
<h2>What was measured</h2><ul>{context_items}<li>Failed runs: {failures}</li></ul>
<h2>Times</h2>{chart}
{failure_section}
<h2>Figures</h2><p class="legend">{legend}</p>
{figures}
</html>"#
        )
    }
}
