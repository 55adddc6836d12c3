//! `log` with no id: lists the records.

use std::collections::{BTreeMap, HashSet};

use sandkit::internal::escaped;
use sandkit::record::{RecordFilter, RecordOutcome, RecordSummary};
use sandkit::{Error, ErrorKind, Records, Result};
use serde_json::json;

use super::{ascii_json, asking_backends};
use crate::args::LogArgs;
use crate::backends::{self, BackendChoice};
use crate::print;

/// A longer cell is cut, because every row is padded to the longest. `--json --long` has the whole text.
const MAX_CELL_CHARACTERS: usize = 80;

pub(super) async fn list(choice: &BackendChoice, records: &Records, args: &LogArgs) -> Result<u8> {
    let filter = filter_from(choice, records, args).await?;
    let prints_only_ids = args.quiet || (args.format.json && !args.long);
    let needs_outcomes = !prints_only_ids || !args.filters.outcome.is_empty();
    let mut found = if needs_outcomes {
        asking_backends(choice, records).search(&filter).await?
    } else {
        records.search(&filter).await?
    };
    found
        .problems
        .retain(|record| needs_outcomes || record.outcome == RecordOutcome::Damaged);
    let code = if args.quiet {
        print::lines(found.records.iter().map(|record| &record.id))
    } else if prints_only_ids {
        // Scripts rely on this shape and on this order: ids, from the least recently written.
        let matching: HashSet<_> = found.records.iter().map(|record| &record.id).collect();
        let mut ids = records.list().await?;
        ids.retain(|id| matching.contains(id));
        print::line(json!(ids))
    } else if args.format.json {
        print::line(ascii_json(&json!(found.records)))
    } else {
        print::line(table(&found.records))
    };
    note_problems(&found.problems);
    code
}

/// The filter that the flags ask for.
pub(super) async fn filter_from(choice: &BackendChoice, records: &Records, args: &LogArgs) -> Result<RecordFilter> {
    let flags = &args.filters;
    let mut filter = RecordFilter::all();
    if let Some(time) = flags.since {
        filter = filter.since(time);
    }
    if let Some(time) = flags.until {
        filter = filter.until(time);
    }
    if flags.since.zip(flags.until).is_some_and(|(since, until)| since > until) {
        return Err(Error::new(ErrorKind::InvalidInput, "--since is later than --until"));
    }
    if let Some(image) = &flags.image {
        filter = filter.image(image);
    }
    if let Some(name) = &flags.name {
        filter = filter.name(name);
    }
    for label in &flags.label {
        filter = match label.split_once('=') {
            Some((key, value)) => filter.label(key, value),
            None => filter.has_label(label),
        };
    }
    for &outcome in &flags.outcome {
        filter = filter.outcome(outcome);
    }
    if args.backend.is_typed
        && let Some(name) = choice.named().map(|named| backends::name_of(named.trim()))
    {
        // Another program's backend can have records too. Any other name gets the error that lists the backends.
        if !backends::is_registered(name) && !records.list().await?.iter().any(|id| id.backend() == name) {
            choice.open().await?;
        }
        filter = filter.backend(name);
    }
    Ok(filter)
}

fn table(records: &[RecordSummary]) -> String {
    let mut rows = vec![["ID", "NAME", "STARTED", "OUTCOME", "IMAGE", "LABELS"].map(String::from)];
    for record in records {
        rows.push([
            record.id.to_string(),
            cell(record.name.as_deref()),
            print::time(record.started_at),
            record.outcome.to_string(),
            cell(record.image.as_deref()),
            print::labels(&record.labels),
        ]);
    }
    print::table(&rows)
}

/// Cuts a long text at its start, since an image's path ends with what tells it apart.
fn cell(text: Option<&str>) -> String {
    let text = escaped(text.filter(|text| !text.is_empty()).unwrap_or("-"));
    match text.char_indices().nth_back(MAX_CELL_CHARACTERS) {
        Some((start, _)) => format!("…{}", &text[start..]),
        None => text,
    }
}

/// Names each damaged record, and gives each reason for an unknown outcome once.
fn note_problems(records: &[RecordSummary]) {
    let mut unknown_counts = BTreeMap::<String, usize>::new();
    for record in records {
        let problem = escaped(record.problem.as_deref().unwrap_or_default());
        if record.outcome == RecordOutcome::Damaged {
            print::note(format_args!("the record of {} is damaged: {problem}", record.id));
        } else {
            *unknown_counts.entry(problem).or_default() += 1;
        }
    }
    for (problem, count) in unknown_counts {
        print::note(format_args!("unknown outcomes: {count}; {problem}"));
    }
}
