//! A report as one page that loads nothing.

use super::{Report, number};

const STYLE: &str = "body { font: 15px/1.45 system-ui, sans-serif; color: #111; background: #fff; max-width: 84em; margin: 2em auto; padding: 0 1em }
svg { max-width: 100%; height: auto }
li { overflow-wrap: anywhere }
.troubles { color: #c00 }
.rows { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; text-align: right; border-bottom: 1px solid #ddd }
tr > :nth-child(-n+3) { text-align: left }";

/// Text that may hold anything, made safe inside an element.
pub(super) fn text(raw: &str) -> String {
    sandkit_core::internal::escaped(raw)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

fn each(tag: &str, texts: &[String]) -> String {
    texts
        .iter()
        .map(|raw| format!("<{tag}>{}</{tag}>", text(raw)))
        .collect()
}

impl Report {
    /// A page with the chart, the setting, each failure and the table.
    pub fn html(&self) -> String {
        let row = |(index, cells): (usize, &Vec<String>)| {
            format!("<tr>{}</tr>\n", each(if index == 0 { "th" } else { "td" }, cells))
        };
        let rows: String = self.rows(number).iter().enumerate().map(row).collect();
        let (suite, failures, chart, legend) = (self.suite(), self.failures(), self.svg(), self.legend());
        let (setting, troubles) = (each("li", &self.setting()), each("li", &self.troubles()));
        format!(
            r#"<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>sandkit bench: {suite}</title><style>{STYLE}</style>
<h1>sandkit bench: {suite}</h1>
<ul>{setting}<li>Failed runs: {failures}</li></ul>
<ul class="troubles">{troubles}</ul>
{chart}
<h2>Figures</h2><p>{legend}</p>
<div class="rows"><table>{rows}</table></div>
</html>"#
        )
    }
}
