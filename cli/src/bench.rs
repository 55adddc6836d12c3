//! `bench`: runs a benchmark suite, or reads a stored report, and writes the report in each form that was asked for.

use std::io;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit, setrlimit};
use sandkit::{Backend, Error, ErrorKind, Result};
use sandkit_bench::{Bench, Report, Task};

use crate::args::BenchArgs;
use crate::backends::{self, BackendChoice};
use crate::config::{self, set_if_some};
use crate::{print, progress};

const MAX_OPEN_FILES: u64 = 65536;

/// A file that `--csv`, `--html` or `--svg` asks for.
struct ReportFile {
    path: PathBuf,
    render: fn(&Report) -> String,
}

/// Exits with 1 when a run fails.
pub(crate) async fn bench(choice: &BackendChoice, args: BenchArgs) -> Result<u8> {
    // Mistakes in the arguments are found before the minutes of measuring.
    let files = report_files(&args);
    for file in &files {
        check_writable(&file.path).map_err(|cause| write_error(&file.path, cause))?;
    }
    let old_report = args.compare.as_ref().map(Report::from_file).transpose()?;
    let wants_json = args.format.json;
    let report = match &args.from {
        Some(file) => args
            .price
            .iter()
            .try_fold(Report::from_file(file)?, |report, (backend, price)| {
                report.with_price(backend, *price)
            })?,
        None => measure(choice, args, old_report.as_ref()).await?,
    };

    // The files are written even if stdout has failed.
    let printed = print::line(if wants_json { report.json() } else { report.table() });
    for ReportFile { path, render } in files {
        std::fs::write(&path, render(&report)).map_err(|cause| write_error(&path, cause))?;
    }
    if let Some(old_report) = old_report {
        let comparison = report.compare(&old_report)?;
        if wants_json {
            print::note(comparison);
        } else {
            print::line(format_args!("\n{comparison}"))?;
        }
    }
    match printed? {
        0 if report.failures() > 0 => Ok(1),
        code => Ok(code),
    }
}

fn report_files(args: &BenchArgs) -> Vec<ReportFile> {
    let report_file = |path: &Option<PathBuf>, render| path.clone().map(|path| ReportFile { path, render });
    let files = [
        report_file(&args.csv, Report::csv),
        report_file(&args.html, Report::html),
        report_file(&args.svg, Report::svg),
    ];
    files.into_iter().flatten().collect()
}

async fn measure(choice: &BackendChoice, args: BenchArgs, old_report: Option<&Report>) -> Result<Report> {
    if let Some(old_suite) = old_report.map(Report::suite)
        && old_suite != args.suite
    {
        let message = format!("the old report is of the suite `{old_suite}`");
        return Err(Error::new(ErrorKind::InvalidInput, message).with_fix(format!("add `--suite {old_suite}`")));
    }
    let mut bench = Bench::new(args.suite, config::for_one_command(config::spec(args.spec)?)?)
        .on_progress(|status| progress::status(&format!("{}: {}", status.backend, status.doing)));
    bench = set_if_some(bench, args.project, Bench::project);
    bench = set_if_some(bench, args.baseline, Bench::baseline);
    bench = set_if_some(bench, args.logs, Bench::logs);
    for name_or_path in args.task {
        bench = load_tasks(&name_or_path)?.into_iter().fold(bench, Bench::task);
    }
    bench = args.case.into_iter().fold(bench, Bench::case);
    for (backend, image) in args.image_for {
        bench = bench.image_for(backend, image);
    }
    for (backend, price) in args.price {
        bench = bench.price(backend, price);
    }
    for call in args.call {
        bench = bench.call(call);
    }
    for count in args.count {
        bench = bench.count(count);
    }
    bench = set_if_some(bench, args.runs, Bench::runs);
    raise_open_file_limit();

    let mut opened = Vec::new();
    let mut first_error = None;
    for (name, backend) in open_backends(choice).await? {
        match backend {
            Ok(backend) => opened.push(backend),
            Err(error) => {
                bench = bench.unavailable(name, &error);
                first_error.get_or_insert(error);
            }
        }
    }
    match first_error {
        Some(error) if opened.is_empty() => Err(error),
        _ => bench.run(&opened).await,
    }
}

/// A built-in task's name wins over a folder of that name, which `./` then selects.
fn load_tasks(name_or_path: &Path) -> Result<Vec<Task>> {
    let built_in = name_or_path
        .to_str()
        .filter(|word| !word.contains(['.', '/']))
        .map(Task::built_in);
    let file_name = name_or_path.file_name().unwrap_or_default();
    match built_in {
        Some(Ok(task)) => Ok(vec![task]),
        _ if name_or_path.is_dir() => Task::from_folder(name_or_path),
        Some(Err(error)) => Err(error),
        None => Task::from_file(name_or_path).map(|task| vec![task]).map_err(|error| {
            if file_name == "task.toml" || file_name == "task.yaml" {
                return error.with_fix("for a task of Harbor or Terminal-Bench, name its folder");
            }
            error
        }),
    }
}

/// Each backend's name, with the backend or the reason why this machine cannot offer it. A mistyped one is an error.
async fn open_backends(choice: &BackendChoice) -> Result<Vec<(String, Result<Backend>)>> {
    let mut attempts = Vec::new();
    for name_and_settings in split_backend_list(choice.named().unwrap_or("auto")) {
        if name_and_settings.is_empty() {
            let message = "--backend has an empty name between its commas";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let name = backends::name_of(&name_and_settings).to_owned();
        match BackendChoice::new(Some(name_and_settings)).open_one().await {
            Err(error) if error.kind() == ErrorKind::InvalidInput || !backends::is_registered(&name) => {
                return Err(error);
            }
            opened => attempts.push((name, opened.map(|backend| backend.on_progress(progress::listener())))),
        }
    }
    Ok(attempts)
}

/// Splits `A,B,…`. A setting's value may hold commas too, so after a `?` only a backend's name starts a new item.
fn split_backend_list(list: &str) -> Vec<String> {
    let mut items: Vec<String> = Vec::new();
    for part in list.split(',').map(str::trim) {
        let name = backends::name_of(part);
        let names_a_backend = name == "auto" || backends::is_registered(name);
        match items.last_mut() {
            Some(previous) if previous.contains('?') && !names_a_backend => previous.extend([",", part]),
            _ => items.push(part.into()),
        }
    }
    items
}

/// Each sandbox takes a few file descriptors, and a login shell's soft limit is only 1024.
fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = Some(limit.maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES));
    // The old limit is enough for most benchmarks.
    setrlimit(Resource::Nofile, limit).ok();
}

/// Checks that `path` can be written, without changing an existing file or leaving a new one.
fn check_writable(path: &Path) -> io::Result<()> {
    let is_new = path.symlink_metadata().is_err();
    std::fs::File::options().append(true).create(true).open(path)?;
    if is_new {
        std::fs::remove_file(path)?;
    }
    Ok(())
}

fn write_error(path: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("cannot write {}", path.display()), cause)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comma_in_a_setting_starts_no_backend() {
        crate::features::register_placeholder_backends();
        let names = super::split_backend_list("docker, e2b?templates=a=x,b=y,gvisor?terminal=basic,virtual");
        assert_eq!(
            names,
            ["docker", "e2b?templates=a=x,b=y", "gvisor?terminal=basic", "virtual"]
        );
    }
}
