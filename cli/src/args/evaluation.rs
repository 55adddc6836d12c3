//! The arguments of the commands that evaluate a backend: `doctor`, `conformance` and `bench`.

use std::num::NonZero;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use sandkit::ByteSize;
#[cfg(feature = "bench")]
use sandkit_bench::{Baseline, Case, Suite};

use super::{Format, SpecArgs};
use crate::values;

/// A build without `bench` accepts any word for these, and then refuses the command.
#[cfg(not(feature = "bench"))]
type Suite = String;
#[cfg(not(feature = "bench"))]
type Case = String;
#[cfg(not(feature = "bench"))]
type Baseline = String;

#[derive(Args)]
#[command(group = ArgGroup::new("question").args(["config", "live"]))]
pub(crate) struct DoctorArgs {
    /// Say what each backend would refuse in this spec file, and its caveats; starts nothing
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Try what sandkit assumes of the backend in --backend, on one short sandbox
    #[arg(long)]
    pub(crate) live: bool,
    /// The image, which wins over --config; for --live it needs sh, coreutils, grep and perl
    #[arg(long, requires = "question")]
    pub(crate) image: Option<String>,
    /// Ask for this much memory; --live checks that it is there
    #[arg(long, value_name = "2GiB", requires = "question")]
    pub(crate) memory: Option<ByteSize>,
    /// Ask for this many CPUs; --live checks that they are there
    #[arg(long, value_name = "2", requires = "question")]
    pub(crate) cpus: Option<f64>,
    /// With --live: check that curl reaches this URL only while its host is allowed
    #[arg(long, value_name = "URL", requires = "live", conflicts_with = "config")]
    pub(crate) reach: Option<String>,
    /// With --live: also take and restore a snapshot, which costs up to two more sandboxes
    #[arg(long, requires = "live", conflicts_with = "config")]
    pub(crate) snapshot: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct ConformanceArgs {
    /// Run only the checks whose names hold any of these texts
    #[arg(value_name = "FILTER")]
    pub(crate) filters: Vec<String>,
    /// The image to check with; it needs sh, bash, coreutils, grep, setsid and python3
    #[arg(long)]
    pub(crate) image: Option<String>,
    /// For a host this many times slower: multiplies time limits and divides data sizes
    #[arg(long, value_name = "N", default_value = "1")]
    pub(crate) scale: std::num::NonZeroU32,
    /// Run each check with its least data and its fewest rounds, or only the quicker programs
    #[arg(long)]
    pub(crate) quick: bool,
    /// Run real programs instead, and compare each with plain `docker run`; scripts/programs-image builds the image
    #[arg(long, requires = "image")]
    pub(crate) programs: bool,
    /// Also save what the programs printed under Docker
    #[arg(long, value_name = "FILE", requires = "programs")]
    pub(crate) save_reference: Option<PathBuf>,
    /// Compare the programs with this saved reference, and use no Docker
    #[arg(long, value_name = "FILE", requires = "programs", conflicts_with = "save_reference")]
    pub(crate) reference: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct BenchArgs {
    /// tasks, calls, scale or workspace
    #[arg(long, default_value = "tasks")]
    pub(crate) suite: Suite,
    /// A task folder in Harbor's or Terminal-Bench's layout, a folder of those, a TOML file, or one of repair, web_app, data_job, rollouts, hung_command, missing_dependency and dead_preview
    #[arg(long, value_name = "FOLDER|FILE|NAME")]
    pub(crate) task: Vec<PathBuf>,
    /// Only these cases of each task: cold, warm, unsolved
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    pub(crate) case: Vec<Case>,
    /// What a task folder is compared with: docker (it also runs in a plain container), unfiltered (the same, with no allow-list) or none [default: docker]
    #[arg(long, value_name = "NAME")]
    pub(crate) baseline: Option<Baseline>,
    /// Save the output of each task folder's solution and tests here
    #[arg(long, value_name = "FOLDER")]
    pub(crate) logs: Option<PathBuf>,
    /// One backend's own image; for a task folder it replaces the main service's, and {task} is the task's name
    #[arg(long, value_name = "BACKEND=IMAGE", value_parser = values::key_and_value)]
    pub(crate) image_for: Vec<(String, String)>,
    /// What a second on one backend costs, to show the cost of a task
    #[arg(long, value_name = "BACKEND=NUMBER", value_parser = values::backend_and_price)]
    pub(crate) price: Vec<(String, f64)>,
    /// Only these calls: exec, session, write, read, stream, start, pooled_start, replay, upload
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    pub(crate) call: Vec<String>,
    /// How many sandboxes `scale` has at once [default: 1,10,100]
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    pub(crate) count: Vec<NonZero<usize>>,
    /// The folder that `workspace` works in, ignored files included [default: a made-up project of Django's size]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) project: Option<PathBuf>,
    /// Runs of each thing [default: 5 of a task, 3 of a count, at least 3 of a call, 20 of a tool call]
    #[arg(long, value_name = "N")]
    pub(crate) runs: Option<NonZero<usize>>,
    /// Measure nothing, and show the report that --json printed
    #[arg(long, value_name = "FILE", conflicts_with_all = ["suite", "task", "case", "baseline", "logs", "image_for", "call", "count", "project", "runs", "SpecArgs"])]
    pub(crate) from: Option<PathBuf>,
    /// Also say what moved since this report
    #[arg(long, value_name = "OLD.json")]
    pub(crate) compare: Option<PathBuf>,
    /// Also write the table as CSV
    #[arg(long, value_name = "FILE")]
    pub(crate) csv: Option<PathBuf>,
    /// Also write a page with a chart
    #[arg(long, value_name = "FILE")]
    pub(crate) html: Option<PathBuf>,
    /// Also write the chart alone
    #[arg(long, value_name = "FILE")]
    pub(crate) svg: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}
