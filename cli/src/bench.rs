//! `bench`.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandkit::{Backend, Error, ErrorKind, Result};
use sandkit_bench::{Bench, Report, Suite, Task};

use crate::args::{Format, SpecArgs};
use crate::lifecycle::Choice;
use crate::{config, print, progress};

#[derive(Debug, Args)]
pub(crate) struct BenchArgs {
    /// tasks, calls or scale
    #[arg(long, default_value = "tasks")]
    suite: Suite,
    /// Only this task: a TOML file, or repair, web_app, data_job, rollouts, hung_command, missing_dependency or dead_preview
    #[arg(long, value_name = "NAME_OR_FILE")]
    task: Vec<PathBuf>,
    /// Only these calls: exec, write, read, stream, start, pooled_start, replay, upload
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    call: Vec<String>,
    /// How many sandboxes `scale` has at once [default: 1,10,100]
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    count: Vec<NonZero<usize>>,
    /// Runs of each thing [default: 5 of a task, 3 of a count, at least 3 of a call]
    #[arg(long, value_name = "N")]
    runs: Option<NonZero<usize>>,
    /// Measure nothing, and show the report that --json printed
    #[arg(long, value_name = "FILE", conflicts_with_all = ["suite", "task", "call", "count", "runs", "SpecArgs"])]
    from: Option<PathBuf>,
    /// Also say what moved since this report
    #[arg(long, value_name = "OLD.json")]
    compare: Option<PathBuf>,
    /// Also write the table as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Also write a page with a chart
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the chart alone
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    spec: SpecArgs,
}

type Render = fn(&Report) -> String;

/// Exits with 1 when a run fails.
pub(crate) async fn bench(choice: &Choice, args: BenchArgs) -> Result<u8> {
    let files = [
        (args.csv, Report::csv as Render),
        (args.html, Report::html),
        (args.svg, Report::svg),
    ];
    let files: Vec<_> = files
        .into_iter()
        .filter_map(|(file, render)| Some((file?, render)))
        .collect();
    // Every mistake is found before the minutes of measuring.
    files.iter().try_for_each(|(file, _)| check_writable(file))?;
    let old = args.compare.map(Report::from_file).transpose()?;
    let report = match args.from {
        Some(file) => Report::from_file(file)?,
        None => {
            if let Some(other) = old.as_ref().map(Report::suite).filter(|other| *other != args.suite) {
                let message = format!("the old report is of the suite `{other}`");
                return Err(Error::new(ErrorKind::InvalidInput, message).with_fix(format!("add `--suite {other}`")));
            }
            let mut bench = Bench::new(args.suite, config::spec(args.spec)?)
                .on_progress(|now| progress::status(&format!("{}: {}", now.backend, now.doing)));
            bench = args
                .task
                .iter()
                .try_fold(bench, |bench, named| task(named).map(|task| bench.task(task)))?;
            bench = args.call.into_iter().fold(bench, Bench::call);
            bench = args.count.into_iter().fold(bench, Bench::count);
            allow_many_sandboxes();
            args.runs
                .into_iter()
                .fold(bench, Bench::runs)
                .run(&open_each(choice).await?)
                .await?
        }
    };
    let printed = print::line(if args.format.json {
        report.json()
    } else {
        report.table()
    });
    for (file, render) in files {
        std::fs::write(&file, render(&report)).map_err(|cause| unwritable(&file, cause))?;
    }
    match old.map(|old| report.compare(&old)).transpose()? {
        Some(moved) if args.format.json => print::note(moved),
        Some(moved) => drop(print::line(format_args!("\n{moved}"))?),
        None => {}
    }
    Ok(printed?.max((report.failures() > 0).into()))
}

/// A bare word is a task that is built in.
fn task(named: &Path) -> Result<Task> {
    match named.to_str().filter(|name| !name.contains(['.', '/'])) {
        Some(name) => Task::built_in(name),
        None => Task::from_file(named),
    }
}

async fn open_each(choice: &Choice) -> Result<Vec<Backend>> {
    let mut backends = Vec::new();
    for name in names_in(choice.named().unwrap_or("auto")) {
        if name.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "--backend has an empty name between its commas",
            ));
        }
        backends.push(
            Choice::new(Some(name))
                .open_one()
                .await?
                .on_progress(progress::listener()),
        );
    }
    Ok(backends)
}

/// A setting's value may hold commas too, so after a `?` only a backend's name starts the next one.
fn names_in(list: &str) -> Vec<String> {
    let (registry, mut names) = (sandkit::registry(), Vec::<String>::new());
    let is_backend = |part: &str| {
        registry
            .names()
            .chain(["auto"])
            .any(|name| part.split('?').next() == Some(name))
    };
    for part in list.split(',').map(str::trim) {
        match names.last_mut() {
            Some(last) if last.contains('?') && !is_backend(part) => last.extend([",", part]),
            _ => names.push(part.into()),
        }
    }
    names
}

/// Each sandbox takes a few descriptors, and a login shell allows 1024.
fn allow_many_sandboxes() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(most.unwrap_or(u64::MAX).min(65536)),
            maximum: most,
        },
    )
    .ok();
}

/// Leaves the file as it was.
fn check_writable(file: &Path) -> Result<()> {
    let is_new = file.symlink_metadata().is_err();
    let opened = std::fs::File::options().append(true).create(true).open(file);
    opened
        .and_then(|_| if is_new { std::fs::remove_file(file) } else { Ok(()) })
        .map_err(|cause| unwritable(file, cause))
}

fn unwritable(file: &Path, cause: std::io::Error) -> Error {
    Error::io(format_args!("cannot write {}", file.display()), cause)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comma_in_a_setting_starts_no_backend() {
        let names = super::names_in("docker, e2b?templates=a=x,b=y,gvisor?terminal=basic,virtual");
        assert_eq!(
            names,
            ["docker", "e2b?templates=a=x,b=y", "gvisor?terminal=basic", "virtual"]
        );
    }
}
