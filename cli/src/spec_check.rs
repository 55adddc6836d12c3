//! `doctor --config`: says what each backend would refuse in a spec, and which caveats the sandbox would have.

use std::path::Path;

use sandkit::{Error, ErrorKind, Result, Spec, SpecReport};
use serde_json::{Value, json};

use crate::args::DoctorArgs;
use crate::backends::{self, BackendChoice};
use crate::config::set_if_some;
use crate::{features, print};

/// Exits with 1 if the chosen backend would refuse the spec. For `auto`, exits with 1 if every backend would.
pub(crate) async fn check(choice: &BackendChoice, spec_file: &Path, args: &DoctorArgs) -> Result<u8> {
    let mut spec = crate::spec_file::read(spec_file)?;
    spec = set_if_some(spec, args.image.as_ref(), Spec::with_image);
    spec = set_if_some(spec, args.memory, Spec::memory);
    spec = set_if_some(spec, args.cpus, Spec::cpus);
    let registry = sandkit::registry();
    let candidates = match choice.named() {
        Some(named) => vec![named],
        None => registry.names().collect(),
    };
    let mut reports = Vec::new();
    for name_and_settings in candidates {
        let name = backends::name_of(name_and_settings.trim());
        let checked = match features::require_backend(name) {
            Ok(()) => registry.check(name_and_settings, &spec).await,
            Err(left_out) => Err(left_out),
        };
        match checked {
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
            checked => reports.push((name, checked)),
        }
    }

    if args.format.json {
        let entries = reports.iter().map(|(name, checked)| to_json(name, checked));
        print::line(entries.collect::<Value>())?;
    } else {
        let paragraphs: Vec<_> = reports.iter().map(|(name, checked)| to_text(name, checked)).collect();
        print::line(paragraphs.join("\n\n"))?;
    }
    let is_accepted = reports.iter().any(|(_, checked)| accepts(checked) == Some(true));
    Ok(if is_accepted { 0 } else { 1 })
}

/// `None` if the backend could not be checked.
fn accepts(checked: &Result<SpecReport>) -> Option<bool> {
    checked.as_ref().ok().map(|report| report.refusals.is_empty())
}

fn to_json(name: &str, checked: &Result<SpecReport>) -> Value {
    let error_json = |error: &Error| json!({"reason": error.message(), "fix": error.fix()});
    let report = checked.as_ref().ok();
    let unavailable = match checked {
        Ok(report) => report.unavailable.as_ref(),
        Err(error) => Some(error),
    };
    json!({
        "backend": name,
        "accepts": accepts(checked),
        "refusals": report.map(|report| report.refusals.iter().map(error_json).collect::<Value>()),
        "caveats": report.map(|report| &report.caveats),
        "unavailable": unavailable.map(error_json),
    })
}

fn to_text(name: &str, checked: &Result<SpecReport>) -> String {
    let report = match checked {
        Ok(report) => report,
        Err(error) => return format!("{name}: not checked\n  why: {}", with_fix(error)),
    };
    let verdict = if report.refusals.is_empty() {
        "accepts"
    } else {
        "refuses"
    };
    let mut lines = vec![format!("{name}: {verdict} the spec")];
    for refusal in &report.refusals {
        lines.push(format!("refused: {}", with_fix(refusal)));
    }
    for caveat in &report.caveats {
        lines.push(format!("caveat {caveat}"));
    }
    if let Some(error) = &report.unavailable {
        lines.push(format!("not usable here, so judged at its best: {}", with_fix(error)));
    }
    lines.join("\n  ")
}

fn with_fix(error: &Error) -> String {
    match error.fix() {
        Some(fix) => format!("{} ({fix})", error.message()),
        None => error.message().to_owned(),
    }
}
