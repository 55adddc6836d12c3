//! The arguments of `log`.

use std::path::PathBuf;
use std::time::SystemTime;

use clap::parser::ValueSource;
use clap::{ArgGroup, ArgMatches, Args, Command, FromArgMatches};
use sandkit::record::RecordOutcome;

use super::Format;
use crate::log::time;

#[derive(Args)]
#[command(group(ArgGroup::new("view").multiple(true).requires("ids").conflicts_with("rm")))]
pub(crate) struct LogArgs {
    /// The sandbox: its name, its id, a prefix of its id, or the id that `serve` gave its client. With none, list the
    /// records. Only --rm takes several
    #[arg(value_name = "ID")]
    pub(crate) ids: Vec<String>,
    /// Go on printing until the sandbox ends
    #[arg(short, long, group = "view")]
    pub(crate) follow: bool,
    /// Print its live processes and what it uses now, and not its record
    #[arg(long, group = "view", conflicts_with = "follow")]
    pub(crate) usage: bool,
    /// Print a running sandbox's entry point's output and exit, and not its record; with --follow, exit as the entry point does
    #[arg(long, group = "view", conflicts_with = "usage")]
    pub(crate) entrypoint: bool,
    /// Write the record as one self-contained web page; `-` is stdout
    #[arg(long, value_name = "FILE", group = "view", conflicts_with_all = ["follow", "usage", "entrypoint", "json"])]
    pub(crate) html: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) format: Format,
    /// With --json, list an object for each record, and not only its id
    #[arg(long, requires = "json", conflicts_with_all = ["ids", "rm"])]
    pub(crate) long: bool,
    /// List only the ids
    #[arg(short, long, conflicts_with_all = ["ids", "rm", "json", "long"])]
    pub(crate) quiet: bool,
    /// Delete the records that are named, or that the filters match, and print their ids
    #[arg(long)]
    pub(crate) rm: bool,
    /// Choose every record, which --rm needs when it has no id and no filter
    #[arg(short, long, conflicts_with = "ids")]
    pub(crate) all: bool,
    /// With --rm, also delete damaged records, and those of sandboxes that may still run
    #[arg(long, requires = "rm")]
    pub(crate) force: bool,
    #[command(flatten)]
    pub(crate) backend: BackendFlag,
    #[command(flatten)]
    pub(crate) filters: LogFilters,
}

#[derive(Args, Default, PartialEq)]
#[group(conflicts_with = "ids")]
#[command(next_help_heading = "Filters (--backend is one too)")]
pub(crate) struct LogFilters {
    /// Only sandboxes that were active since: a time ago (2h, 3d), `today`, `yesterday`, or 2026-01-31[T14:30] in UTC
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    pub(crate) since: Option<SystemTime>,
    /// Only sandboxes that started before this time
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    pub(crate) until: Option<SystemTime>,
    /// Only this image; with no tag, any of its tags
    #[arg(long)]
    pub(crate) image: Option<String>,
    /// Only sandboxes that had this name
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// Only sandboxes with this label; repeat it to require several
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    pub(crate) label: Vec<String>,
    /// Only these outcomes, separated by commas: running, paused, stopped, succeeded, failed, timed_out, killed,
    /// expired, lost, unknown, damaged
    #[arg(long, value_delimiter = ',')]
    pub(crate) outcome: Vec<RecordOutcome>,
}

impl LogFilters {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Whether the global `--backend` was typed. Only then does it filter records: `SANDKIT_BACKEND` hides none.
pub(crate) struct BackendFlag {
    pub(crate) is_typed: bool,
}

impl FromArgMatches for BackendFlag {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_typed = matches.value_source("backend") == Some(ValueSource::CommandLine);
        Ok(Self { is_typed })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for BackendFlag {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
