//! The pieces of HTML that the page's sections share.

use std::time::Duration;

use crate::internal::escaped;
use crate::record::RecordOutcome;
use crate::record::display::printable_lines;

/// How many items one list shows. A browser stalls on many more.
pub(super) const MAX_ITEMS: usize = 20_000;
/// How many items share a block. The style sheet lets a browser skip the layout of the blocks that are off screen.
const ITEMS_PER_BLOCK: usize = 100;

/// `raw` as an element's content, on one line. Control characters and bidirectional overrides show as escapes.
pub(super) fn text(raw: &str) -> String {
    escape_markup(&escaped(raw))
}

/// Like [`text`], but keeps line ends and tabs.
pub(super) fn lines(raw: &str) -> String {
    escape_markup(&Vec::from_iter(printable_lines(raw)).join("\n"))
}

/// [`text`] in a fixed-width font, and isolated so that right-to-left letters cannot reorder the words around it.
pub(super) fn code(raw: &str) -> String {
    format!("<code>{}</code>", text(raw))
}

fn escape_markup(raw: &str) -> String {
    let mut html = String::with_capacity(raw.len());
    for character in raw.chars() {
        match character {
            '&' => html.push_str("&amp;"),
            '<' => html.push_str("&lt;"),
            '>' => html.push_str("&gt;"),
            '"' => html.push_str("&quot;"),
            '\'' => html.push_str("&#39;"),
            _ => html.push(character),
        }
    }
    html
}

/// The colour of a badge.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tone {
    Good,
    Bad,
    Warning,
    Plain,
}

impl From<RecordOutcome> for Tone {
    fn from(outcome: RecordOutcome) -> Self {
        match outcome {
            RecordOutcome::Succeeded => Self::Good,
            RecordOutcome::Failed | RecordOutcome::TimedOut | RecordOutcome::Damaged => Self::Bad,
            RecordOutcome::Running | RecordOutcome::Paused | RecordOutcome::Stopped => Self::Plain,
            _ => Self::Warning,
        }
    }
}

pub(super) fn badge(tone: Tone, label: &str) -> String {
    let class = match tone {
        Tone::Good => "good",
        Tone::Bad => "bad",
        Tone::Warning => "warning",
        Tone::Plain => "plain",
    };
    format!(r#"<span class="badge {class}">{}</span>"#, text(label))
}

/// A box that says what the page lacks.
pub(super) fn notice(sentence: &str) -> String {
    format!("<p class=\"notice\">{}</p>\n", text(sentence))
}

/// The notice for `omitted` items of a list, if there are any.
pub(super) fn cut_notice(omitted: usize, noun: &str) -> String {
    if omitted == 0 {
        return String::new();
    }
    notice(&format!(
        "This page is cut: it leaves out {}. The command `sandkit log ID` prints the whole record.",
        counted(omitted, noun)
    ))
}

/// A list of `items`, each of which is an `li` element.
pub(super) fn list(items: &[String]) -> String {
    let mut html = String::from("<div class=\"list\">\n");
    for block in items.chunks(ITEMS_PER_BLOCK) {
        html.push_str(if items.len() > ITEMS_PER_BLOCK {
            "<ul class=\"lazy\">\n"
        } else {
            "<ul>\n"
        });
        html.push_str(&block.join("\n"));
        html.push_str("\n</ul>\n");
    }
    html + "</div>\n"
}

/// `count` and `noun`, as in `1 line` and `2 lines`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn duration(length: Duration) -> String {
    match length.as_secs() {
        0 => format!("{} ms", length.as_millis()),
        1..60 => format!("{:.1} s", length.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

pub(super) fn size(bytes: u64) -> String {
    match bytes {
        0..1000 => format!("{bytes} B"),
        1000..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
        _ => format!("{:.1} MB", bytes as f64 / 1e6),
    }
}
