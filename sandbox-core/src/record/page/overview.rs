//! The top of the page: the sandbox's facts, the totals, and what the record lacks.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::changed_files::ChangedFiles;
use super::html::{badge, code, duration, notice, size, text};
use super::network::Destinations;
use super::timeline::Timeline;
use crate::record::{Activity, Entry, RecordSummary};

pub(super) fn render(
    summary: &RecordSummary,
    entries: &[Entry],
    timeline: &Timeline,
    destinations: &Destinations,
    files: &ChangedFiles,
) -> String {
    let title = text(summary.name.as_deref().unwrap_or(summary.id.as_str()));
    let outcome = badge(summary.outcome.into(), &summary.outcome.name().replace('_', " "));
    let mut html = format!("<header>\n<h1><bdi>{title}</bdi> {outcome}</h1>\n<dl>\n");
    for (name, value) in facts(summary, entries) {
        html += &format!("<dt>{name}</dt><dd>{value}</dd>\n");
    }
    html += "</dl>\n<nav>\n";
    for (section, count, label) in [
        ("timeline", Some(timeline.command_count), "Commands"),
        ("timeline", Some(timeline.failure_count), "Did not succeed"),
        ("connections", destinations.allowed_count(), "Connections allowed"),
        ("connections", destinations.refused_count(), "Refused"),
        ("files", files.count(), "Files changed"),
    ] {
        let count = count.map_or("?".into(), |count| count.to_string());
        html += &format!("<a href=\"#{section}\"><b>{count}</b> {label}</a>\n");
    }
    html += "</nav>\n";
    if let Some(problem) = &summary.problem {
        html += &notice(&format!("The outcome is not known: {problem}."));
    }
    let has_end = entries
        .iter()
        .any(|entry| matches!(entry.activity, Activity::Ended { .. }));
    if summary.outcome.has_ended() && !has_end {
        html += &notice("The sandbox ended some time after the last entry, with no client to record the end.");
    }
    let mut missing_parts = BTreeSet::new();
    for entry in entries {
        if let Activity::Missing { part, .. } = &entry.activity {
            missing_parts.insert(part.as_str());
        }
    }
    if !missing_parts.is_empty() {
        let parts = Vec::from_iter(missing_parts).join(", ");
        html += &notice(&format!(
            "The record has gaps in: {parts}. The timeline gives each reason."
        ));
    }
    html + "</header>\n"
}

/// The names of the facts, and their values as HTML.
fn facts(summary: &RecordSummary, entries: &[Entry]) -> Vec<(&'static str, String)> {
    let mut facts = vec![("Id", code(summary.id.as_str()))];
    facts.extend(summary.image.as_ref().map(|image| ("Image", code(image))));
    if !summary.labels.is_empty() {
        let labels = summary
            .labels
            .iter()
            .map(|(key, value)| code(&format!("{key}={value}")));
        facts.push(("Labels", Vec::from_iter(labels).join("<br>")));
    }
    facts.push(("Started", date_and_time(summary.started_at)));
    let length = summary.last_entry_at.duration_since(summary.started_at);
    let length = duration(length.unwrap_or_default());
    facts.push((
        "Last entry",
        format!("{}, {length} later", date_and_time(summary.last_entry_at)),
    ));
    if let Some(Activity::Spawned {
        from, network, secrets, ..
    }) = entries.first().map(|entry| &entry.activity)
    {
        facts.extend(from.as_ref().map(|from| ("From", code(from))));
        facts.push(("Network", code(&network.to_string())));
        if !secrets.is_empty() {
            let secrets = secrets.iter().map(|secret| code(&secret.to_string()));
            facts.push(("Secrets", Vec::from_iter(secrets).join("<br>")));
        }
    }
    let usage = entries.iter().rev().find_map(|entry| match entry.activity {
        Activity::Usage { cpu_ms, memory, .. } => Some((Duration::from_millis(cpu_ms), memory)),
        _ => None,
    });
    if let Some((cpu, memory)) = usage {
        facts.push((
            "Used",
            format!("{} of CPU, and {} of memory at the end", duration(cpu), size(memory)),
        ));
    }
    facts
}

fn date_and_time(time: SystemTime) -> String {
    let rfc3339 = humantime::format_rfc3339_seconds(time).to_string();
    rfc3339.replace('T', " ").replace('Z', " UTC")
}
