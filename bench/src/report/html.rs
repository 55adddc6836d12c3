//! Renders a report as one self-contained HTML page.

use super::{Report, format_number};

const STYLE: &str = "body { font: 15px/1.45 system-ui, sans-serif; color: #111; background: #fff; max-width: 84em; margin: 2em auto; padding: 0 1em }
svg { max-width: 100%; height: auto }
li { overflow-wrap: anywhere }
.troubles { color: #c00 }
.rows { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; text-align: right; border-bottom: 1px solid #ddd }
tr > :nth-child(-n+3) { text-align: left }";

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

impl Report {
    /// An HTML page with the chart, the machine and backends, each failure and the table.
    pub fn html(&self) -> String {
        let mut rows = String::new();
        for (index, cells) in self.rows(format_number).iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            rows += &format!("<tr>{}</tr>\n", elements(tag, cells));
        }
        let suite = self.suite();
        let failures = self.failures();
        let chart = self.svg();
        let legend = self.legend();
        let context_items = elements("li", &self.context_lines());
        let failure_items = elements("li", &self.failure_lines());
        format!(
            r#"<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>sandkit bench: {suite}</title><style>{STYLE}</style>
<h1>sandkit bench: {suite}</h1>
<ul>{context_items}<li>Failed runs: {failures}</li></ul>
<ul class="troubles">{failure_items}</ul>
{chart}
<h2>Figures</h2><p>{legend}</p>
<div class="rows"><table>{rows}</table></div>
</html>"#
        )
    }
}
