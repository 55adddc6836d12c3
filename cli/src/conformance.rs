//! `conformance` and `doctor --live`: run the conformance suite, the programs suite or the short run on one backend.

use sandkit::{Backend, Error, ErrorKind, Result};
use sandkit_conformance::{CheckResult, Live, Programs, Reference, Report, Suite, Verdict};

use crate::args::{ConformanceArgs, DoctorArgs, Format};
use crate::backends::{self, BackendChoice};
use crate::config::set_if_some;
use crate::print;

/// Exits with 1 when a check fails or the backend is absent.
pub(crate) async fn conformance(choice: &BackendChoice, args: ConformanceArgs) -> Result<u8> {
    let report = match choice.open_one().await {
        Ok(backend) if args.programs => run_programs(&backend, &args).await?,
        Ok(backend) => {
            let mut suite = Suite::new(backend)
                .filter_any(args.filters)
                .scale(args.scale)
                .rerun_as_owner();
            if args.quick {
                suite = suite.quick();
            }
            suite = set_if_some(suite, args.image, Suite::image);
            suite.run(|check| print_check(check, &args.format)).await?
        }
        Err(error) => report_absent(choice, error, &args.format)?,
    };
    print_summary(&report, &args.format)
}

/// Exits with 1 when an assumption does not hold or the backend is absent.
pub(crate) async fn live(choice: &BackendChoice, args: DoctorArgs) -> Result<u8> {
    if choice.named().is_none() {
        let error = Error::new(ErrorKind::InvalidInput, "`--live` starts a sandbox on one backend");
        return Err(error.with_fix("name it with `--backend`"));
    }
    let report = match choice.open_one().await {
        Ok(backend) => {
            let mut live = Live::new(backend);
            live = set_if_some(live, args.image, Live::image);
            live = set_if_some(live, args.memory, Live::memory);
            live = set_if_some(live, args.cpus, Live::cpus);
            live = set_if_some(live, args.reach, Live::reach);
            if args.snapshot {
                live = live.snapshot();
            }
            live.run(|check| print_check(check, &args.format)).await
        }
        Err(error) => report_absent(choice, error, &args.format)?,
    };
    print_summary(&report, &args.format)
}

/// The report for a backend that did not open. A mistake in its name or its settings stays an error.
fn report_absent(choice: &BackendChoice, error: Error, format: &Format) -> Result<Report> {
    if error.kind() == ErrorKind::InvalidInput {
        return Err(error);
    }
    // A setting may hold a login.
    let report = Report::absent(backends::name_of(choice.named().unwrap_or("auto")), &error);
    for check in &report.checks {
        print_check(check, format);
    }
    Ok(report)
}

fn print_summary(report: &Report, format: &Format) -> Result<u8> {
    if format.json {
        print::line(serde_json::json!(report))?;
    } else {
        print::line(summary(report))?;
    }
    Ok(if report.failed > 0 { 1 } else { 0 })
}

async fn run_programs(backend: &Backend, args: &ConformanceArgs) -> Result<Report> {
    let mut programs = Programs::new(args.image.clone().unwrap_or_default())
        .filter_any(&args.filters)
        .scale(args.scale);
    if args.quick {
        programs = programs.quick();
    }
    let reference = match &args.reference {
        Some(path) => Reference::load(path).await?,
        None => {
            let docker = backends::open("docker").await?;
            print::note("running the programs under plain Docker first");
            programs.record_reference(&docker).await?
        }
    };
    if let Some(path) = &args.save_reference {
        reference.save(path).await?;
    }
    programs
        .run(backend, &reference, |job| print_check(job, &args.format))
        .await
}

/// With `--json`, the line goes to stderr, so that stdout holds only the report.
fn print_check(check: &CheckResult, format: &Format) {
    let verdict = match check.result {
        Verdict::Passed => "ok",
        Verdict::Skipped => "skip",
        _ => "FAIL",
    };
    let mut line = format!("{verdict:4}  {}", check.name);
    if let Some(reason) = &check.reason {
        line += &format!(": {reason}");
    }
    if format.json {
        print::note(line);
    } else {
        // If stdout is broken, printing the summary reports that.
        print::line(line).ok();
    }
}

fn summary(report: &Report) -> String {
    let mut summary = format!(
        "{}: {} passed, {} failed, {} skipped",
        report.backend, report.passed, report.failed, report.skipped
    );
    if report.scale > 1 {
        summary += &format!(", at scale {}", report.scale);
    }
    if report.quick {
        summary += ", in a quick run";
    }
    summary
}
