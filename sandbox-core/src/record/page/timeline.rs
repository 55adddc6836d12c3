//! The page's timeline. A command's row also has its exit, its output and the files that it changed.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use super::html::{self, MAX_ITEMS, Tone, badge, code, counted, cut_notice, lines, list, text};
use super::network::destination;
use crate::ProcessId;
use crate::record::display::{describe, joined_argv, kind_name};
use crate::record::{Activity, Entry, RecordOutcome};

/// How many changed paths a command's row lists. The section on files has all of them.
const MAX_PATHS_PER_COMMAND: usize = 200;

/// The radio buttons with which the style sheet hides rows. Each id is `show-` and a class of rows.
const FILTERS: &str = r#"<div class="filters" role="radiogroup" aria-label="Show">
<label><input type="radio" name="show" id="show-all" checked> All</label>
<label><input type="radio" name="show" id="show-command"> Commands</label>
<label><input type="radio" name="show" id="show-problem"> Problems</label>
<label><input type="radio" name="show" id="show-network"> Network</label>
<label><input type="radio" name="show" id="show-file"> Files</label>
</div>
"#;

/// A kind of row. Each kind has its own limit, so that a flood of one hides no other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Command,
    Allowed,
    Refused,
    File,
    Other,
}

impl Kind {
    fn class(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Allowed | Self::Refused => "network",
            Self::File => "file",
            Self::Other => "other",
        }
    }
}

#[derive(PartialEq)]
struct Row {
    kind: Kind,
    tone: Tone,
    label: String,
    /// HTML.
    body: String,
}

/// A row, and how many equal entries in succession it stands for.
struct TimedRow {
    time: SystemTime,
    row: Row,
    count: usize,
}

#[derive(Default)]
pub(super) struct Timeline {
    rows: Vec<TimedRow>,
    counts_by_kind: HashMap<Kind, usize>,
    omitted_count: usize,
    pub(super) command_count: usize,
    pub(super) failure_count: usize,
}

impl Timeline {
    pub(super) fn new(entries: &[Entry], sandbox_outcome: RecordOutcome) -> Self {
        let results = results_by_command(entries);
        let mut timeline = Self::default();
        for (index, entry) in entries.iter().enumerate() {
            let row = match &entry.activity {
                Activity::Command { .. } => command_row(&entry.activity, &results[index], sandbox_outcome),
                activity => other_row(activity),
            };
            if let Some(row) = row {
                timeline.push(entry.time, row);
            }
        }
        timeline
    }

    fn push(&mut self, time: SystemTime, row: Row) {
        if row.kind == Kind::Command {
            self.command_count += 1;
            self.failure_count += usize::from(is_problem(row.tone));
        } else if let Some(last) = self.rows.last_mut()
            && last.row == row
        {
            last.count += 1;
            return;
        }
        let count_of_kind = self.counts_by_kind.entry(row.kind).or_default();
        *count_of_kind += 1;
        if *count_of_kind > MAX_ITEMS {
            self.omitted_count += 1;
        } else {
            self.rows.push(TimedRow { time, row, count: 1 });
        }
    }

    pub(super) fn render(&self) -> String {
        let mut items = Vec::new();
        let mut last_date = String::new();
        for TimedRow { time, row, count } in &self.rows {
            let rfc3339 = humantime::format_rfc3339_seconds(*time).to_string();
            let (date, clock) = rfc3339.trim_end_matches('Z').split_once('T').unwrap_or_default();
            if date != last_date {
                items.push(format!(r#"<li class="date">{date}</li>"#));
                last_date = date.into();
            }
            let repeats = if *count > 1 {
                detail(&format!("{count} times"))
            } else {
                String::new()
            };
            items.push(format!(
                r#"<li class="{}{}"><time>{clock}</time><div>{}</div><div>{}{repeats}</div></li>"#,
                row.kind.class(),
                if is_problem(row.tone) { " problem" } else { "" },
                badge(row.tone, &row.label),
                row.body
            ));
        }
        let cut = cut_notice(self.omitted_count, "later row");
        let list = list(&items);
        format!("<section id=\"timeline\">\n<h2>Timeline</h2>\n{FILTERS}{cut}{list}</section>\n")
    }
}

fn is_problem(tone: Tone) -> bool {
    matches!(tone, Tone::Bad | Tone::Warning)
}

/// For the index of each command's entry, the entries that belong in that command's row.
fn results_by_command(entries: &[Entry]) -> Vec<Vec<&Activity>> {
    let mut results = vec![Vec::new(); entries.len()];
    // The entry point has the same id after each start of its sandbox, so an id stands for its latest command.
    let mut latest_commands = HashMap::<&ProcessId, usize>::new();
    for (index, Entry { activity, .. }) in entries.iter().enumerate() {
        match activity {
            Activity::Command {
                process: Some(process), ..
            } => {
                latest_commands.insert(process, index);
            }
            Activity::Exit { process, .. }
            | Activity::Output { process, .. }
            | Activity::Changed {
                after: Some(process), ..
            } => {
                if let Some(&command) = latest_commands.get(process) {
                    results[command].push(activity);
                }
            }
            _ => {}
        }
    }
    results
}

fn command_row(command: &Activity, results: &[&Activity], sandbox_outcome: RecordOutcome) -> Option<Row> {
    let Activity::Command {
        argv,
        line,
        error,
        background,
        ..
    } = command
    else {
        return None;
    };
    let mut details = context_of(command);
    let (mut tone, mut label) = match error {
        Some(_) => (Tone::Bad, "not run".into()),
        None if sandbox_outcome.has_ended() => (Tone::Warning, "no exit seen".into()),
        None => (Tone::Plain, "no exit yet".into()),
    };
    details.extend(error.as_deref().map(text));
    let mut outputs = String::new();
    let mut paths = Vec::new();
    for result in results {
        match result {
            Activity::Exit {
                outcome,
                code,
                signal,
                duration_ms,
                ..
            } => {
                tone = RecordOutcome::of_exit(outcome, *code).into();
                label = match (outcome.as_str(), code, signal) {
                    ("exited", Some(code), _) => format!("exit {code}"),
                    ("signalled", _, Some(signal)) => format!("signal {signal}"),
                    _ => outcome.replace('_', " "),
                };
                details.insert(
                    0,
                    format!("<b>{}</b>", html::duration(Duration::from_millis(*duration_ms))),
                );
            }
            Activity::Output {
                stream, text, dropped, ..
            } => {
                let cut = if *dropped > 0 { ", cut" } else { "" };
                outputs += &folded(
                    &format!("{stream}, {}{cut}", counted(text.lines().count(), "line")),
                    text,
                );
            }
            Activity::Changed { kind, path, .. } => paths.push((kind_name(*kind), path.as_str())),
            _ => {}
        }
    }
    // It is usual for a background command to run until it is killed.
    if *background && tone == Tone::Warning {
        tone = Tone::Plain;
    }
    let line = line.clone().unwrap_or_else(|| joined_argv(argv));
    let body = format!(
        r#"<pre class="line">{}</pre><p class="detail">{}</p>{outputs}{}"#,
        preformatted(&line),
        details.join(" · "),
        changed_paths(&paths)
    );
    Some(Row {
        kind: Kind::Command,
        tone,
        label,
        body,
    })
}

/// Where and how a command ran, as pieces of HTML.
fn context_of(command: &Activity) -> Vec<String> {
    let Activity::Command {
        cwd,
        user,
        line,
        session,
        background,
        internal,
        ..
    } = command
    else {
        return Vec::new();
    };
    // A session has its own folder, which the host does not know.
    let mut context = vec![match (line, session) {
        (None, _) => format!("in {}", code(cwd)),
        (Some(_), Some(name)) => format!("in the session {}", code(name)),
        (Some(_), None) => "in a session".into(),
    }];
    context.extend(user.as_ref().map(|user| format!("as {}", code(user))));
    if *background {
        context.push("in the background".into());
    }
    if *internal {
        context.push("sent by sandkit itself".into());
    }
    context
}

fn changed_paths(paths: &[(&str, &str)]) -> String {
    if paths.is_empty() {
        return String::new();
    }
    let mut listing = String::new();
    for (kind, path) in paths.iter().take(MAX_PATHS_PER_COMMAND) {
        // A line end in a path must not pass for another path.
        listing += &format!("{kind:8}{}\n", crate::internal::escaped(path));
    }
    if paths.len() > MAX_PATHS_PER_COMMAND {
        listing += &format!("… and {} more", paths.len() - MAX_PATHS_PER_COMMAND);
    }
    folded(&format!("{} changed", counted(paths.len(), "path")), &listing)
}

fn folded(summary: &str, content: &str) -> String {
    format!(
        "<details><summary>{}</summary><pre>{}</pre></details>",
        text(summary),
        preformatted(content)
    )
}

/// The content of a `pre` element. A parser drops the line end that directly follows the tag, so one is added.
fn preformatted(raw: &str) -> String {
    format!("\n{}", lines(raw))
}

fn detail(raw: &str) -> String {
    format!(r#" <span class="detail">{}</span>"#, text(raw))
}

fn other_row(activity: &Activity) -> Option<Row> {
    let (word, description) = describe(activity);
    let tone_of = |error: &Option<String>| if error.is_some() { Tone::Bad } else { Tone::Plain };
    let (kind, tone, label, body) = match activity {
        // These are in a command's row, or in another section.
        Activity::Exit { .. } | Activity::Output { .. } | Activity::Changed { .. } | Activity::Closed { .. } => {
            return None;
        }
        Activity::Usage { processes, .. } if processes.is_empty() => return None,
        Activity::Usage { processes, .. } => {
            let processes = Vec::from_iter(processes.iter().map(|process| code(process)));
            (Kind::Other, Tone::Plain, "left running", processes.join("<br>"))
        }
        Activity::Spawned { image, .. } => (Kind::Other, Tone::Plain, "started", code(image)),
        Activity::Allowed { host, port, address } => {
            let address = address.as_ref().map(|address| detail(&format!("at {address}")));
            (
                Kind::Allowed,
                Tone::Good,
                word,
                destination(host, *port) + &address.unwrap_or_default(),
            )
        }
        Activity::Refused { host, port, reason } => (
            Kind::Refused,
            Tone::Bad,
            word,
            destination(host, *port) + &detail(reason),
        ),
        Activity::Inbound { .. } => (Kind::Allowed, Tone::Plain, word, text(&description)),
        Activity::File {
            call,
            path,
            to,
            user,
            error,
        } => {
            let mut body = code(path);
            body.extend(to.as_ref().map(|to| format!(" to {}", code(to))));
            body.extend(user.as_ref().map(|user| detail(&format!("as {user}"))));
            body.extend(error.as_deref().map(detail));
            // A `stat` that fails only says that a path does not exist.
            let tone = if call == "stat" { Tone::Plain } else { tone_of(error) };
            (Kind::File, tone, call.as_str(), body)
        }
        Activity::Lifecycle { error, .. } => (Kind::Other, tone_of(error), word, text(description.trim())),
        Activity::Missing { .. } => (Kind::Other, Tone::Warning, word, text(&description)),
        _ => (Kind::Other, Tone::Plain, word, text(&description)),
    };
    Some(Row {
        kind,
        tone,
        label: label.into(),
        body,
    })
}
