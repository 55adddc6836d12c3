//! `conformance`.

use sandkit::{ErrorKind, Result};
use sandkit_conformance::{CheckResult, Report, Suite, Verdict};

use crate::args::ConformanceArgs;
use crate::lifecycle::Choice;
use crate::print;

/// Exits with 1 when a check fails or the backend is absent.
pub(crate) async fn conformance(choice: &Choice, args: ConformanceArgs) -> Result<u8> {
    let json = args.format.json;
    let show = |check: &CheckResult| {
        let verdict = match check.result {
            Verdict::Passed => "ok",
            Verdict::Skipped => "skip",
            _ => "FAIL",
        };
        let line = format!(
            "{verdict:4}  {}{}",
            check.name,
            check
                .reason
                .as_ref()
                .map(|reason| format!(": {reason}"))
                .unwrap_or_default()
        );
        if json {
            print::note(line)
        } else {
            drop(print::line(line))
        }
    };
    let report = match choice.open_one().await {
        Ok(backend) => {
            let suite = Suite::new(backend)
                .filter(args.filter.unwrap_or_default())
                .scale(args.scale)
                .rerun_as_owner();
            let suite = if args.quick { suite.quick() } else { suite };
            args.image.into_iter().fold(suite, Suite::image).run(show).await?
        }
        Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
        Err(error) => {
            let report = Report::absent(choice.named().unwrap_or("auto"), &error);
            report.checks.iter().for_each(show);
            report
        }
    };
    if json {
        print::line(serde_json::json!(report))?;
    } else {
        let scale = if report.scale > 1 {
            format!(", at scale {}", report.scale)
        } else {
            String::new()
        };
        let quick = if report.quick { ", in a quick run" } else { "" };
        print::line(format_args!(
            "{}: {} passed, {} failed, {} skipped{scale}{quick}",
            report.backend, report.passed, report.failed, report.skipped
        ))?;
    }
    Ok((report.failed > 0).into())
}
