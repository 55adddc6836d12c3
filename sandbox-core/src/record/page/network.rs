//! The page's section on connections, with one row for each destination.

use std::collections::BTreeMap;

use super::html::{MAX_ITEMS, Tone, badge, code, cut_notice, list, notice, size, text};
use crate::record::{Activity, Entry};

#[derive(Default)]
struct Totals<'a> {
    allowed: usize,
    refused: usize,
    sent: u64,
    received: u64,
    last_reason: &'a str,
}

/// The connections, summed by host and port.
#[derive(Default)]
pub(super) struct Destinations<'a> {
    totals: BTreeMap<(&'a str, u16), Totals<'a>>,
    gaps: Vec<&'a str>,
}

impl<'a> Destinations<'a> {
    pub(super) fn new(entries: &'a [Entry]) -> Self {
        let mut destinations = Self::default();
        for entry in entries {
            destinations.add(&entry.activity);
        }
        destinations
    }

    fn add(&mut self, activity: &'a Activity) {
        match activity {
            Activity::Allowed { host, port, .. } => self.totals_of(host, *port).allowed += 1,
            Activity::Refused { host, port, reason } => {
                let totals = self.totals_of(host, *port);
                totals.refused += 1;
                totals.last_reason = reason;
            }
            Activity::Closed {
                host,
                port,
                sent,
                received,
                ..
            } => {
                let totals = self.totals_of(host, *port);
                totals.sent = totals.sent.saturating_add(*sent);
                totals.received = totals.received.saturating_add(*received);
            }
            Activity::Missing { part, reason } if part == "connections" || part == "refusals" => self.gaps.push(reason),
            _ => {}
        }
    }

    fn totals_of(&mut self, host: &'a str, port: u16) -> &mut Totals<'a> {
        self.totals.entry((host, port)).or_default()
    }

    pub(super) fn allowed_count(&self) -> Option<usize> {
        self.sum(|totals| totals.allowed)
    }

    pub(super) fn refused_count(&self) -> Option<usize> {
        self.sum(|totals| totals.refused)
    }

    /// `None` if the record has no connections and says that it lacks some.
    fn sum(&self, count: impl Fn(&Totals) -> usize) -> Option<usize> {
        let is_known = self.gaps.is_empty() || !self.totals.is_empty();
        is_known.then(|| self.totals.values().map(count).sum())
    }

    pub(super) fn render(&self) -> String {
        let mut html = String::from("<section id=\"connections\">\n<h2>Connections</h2>\n");
        if let Some(reason) = self.gaps.last() {
            html += &notice(&format!("Connections are missing from the record: {reason}."));
        } else if self.totals.is_empty() {
            html += "<p class=\"detail\">The sandbox made no connection, and none was refused.</p>\n";
        }
        // The allowed ones come first, so that a flood of refusals cannot push them off the page.
        let mut destinations = Vec::from_iter(&self.totals);
        destinations.sort_by_key(|(_, totals)| totals.allowed == 0);
        let shown = destinations.iter().take(MAX_ITEMS);
        let rows: Vec<_> = shown.map(|((host, port), totals)| row(host, *port, totals)).collect();
        html += &cut_notice(destinations.len() - rows.len(), "destination");
        html + &list(&rows) + "</section>\n"
    }
}

fn row(host: &str, port: u16, totals: &Totals) -> String {
    let mut badges = Vec::new();
    let mut details = Vec::new();
    if totals.allowed > 0 {
        badges.push(badge(Tone::Good, &format!("{} allowed", totals.allowed)));
        details.push(format!(
            "sent {}, received {}",
            size(totals.sent),
            size(totals.received)
        ));
    }
    if totals.refused > 0 {
        badges.push(badge(Tone::Bad, &format!("{} refused", totals.refused)));
        details.push(text(totals.last_reason));
    }
    format!(
        r#"<li><div>{}</div><div>{} <span class="detail">{}</span></div></li>"#,
        badges.join(" "),
        destination(host, port),
        details.join("; ")
    )
}

/// The port is 0 for the lookup of a name.
pub(super) fn destination(host: &str, port: u16) -> String {
    match port {
        0 => code(host),
        _ => code(&format!("{host}:{port}")),
    }
}
