//! The arguments of the commands that manage sandboxes: `create`, `ls`, `rm`, `cp` and `expose`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;

use super::{Format, ListFormat, SpecArgs, StartArgs};
use crate::label_filter::LabelFilter;
use crate::values;

#[derive(Args)]
pub(crate) struct CreateArgs {
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) start: StartArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Args)]
pub(crate) struct LsArgs {
    /// List only sandboxes with this label
    #[arg(short, long, value_name = "K[=V]")]
    pub(crate) label: Vec<LabelFilter>,
    /// List only this group's members, on every local backend
    #[arg(long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// Changes nothing, since stopped sandboxes are always listed
    #[arg(short = 'a', long = "all", hide = true)]
    _all: bool,
    #[command(flatten)]
    pub(crate) listing: ListFormat,
}

#[derive(Args)]
pub(crate) struct RmArgs {
    /// The sandboxes
    #[arg(value_name = "ID", required_unless_present_any = ["all", "label"], conflicts_with_all = ["all", "label"])]
    pub(crate) sandboxes: Vec<String>,
    /// Remove every detached sandbox, running or stopped
    #[arg(short, long)]
    all: bool,
    /// Remove the detached sandboxes that have this label; if repeated, those that have them all
    #[arg(short, long, value_name = "K[=V]")]
    pub(crate) label: Vec<LabelFilter>,
    /// Succeed even if no sandbox has the name; a running sandbox needs no force
    #[arg(short, long)]
    pub(crate) force: bool,
}

#[derive(Args)]
pub(crate) struct SandboxList {
    /// The sandboxes
    #[arg(required = true, value_name = "ID")]
    pub(crate) ids: Vec<String>,
}

#[derive(Args)]
pub(crate) struct ExcludeArgs {
    /// Leave out of a tree that is copied in what matches this line of a .gitignore; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub(crate) exclude: Vec<String>,
    /// Leave out what the patterns in this file match; may be repeated
    #[arg(long, value_name = "FILE")]
    pub(crate) exclude_from: Vec<PathBuf>,
    /// Leave out what the tree's .gitignore files ignore
    #[arg(long)]
    pub(crate) gitignore: bool,
}

#[derive(Args)]
pub(crate) struct CpArgs {
    /// A host path, ID:PATH, or - for stdin
    pub(crate) source: OsString,
    /// A host path, ID:PATH, or - for stdout
    pub(crate) target: OsString,
    #[command(flatten)]
    pub(crate) exclusions: ExcludeArgs,
}

#[derive(Args)]
pub(crate) struct ExposeArgs {
    /// The sandbox
    pub(crate) id: String,
    /// The port that its server listens on
    pub(crate) port: u16,
    /// Listen on this port of the host; with no address, on the loopback [default: a free port]
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = values::listen_address)]
    pub(crate) listen: Option<SocketAddr>,
    #[command(flatten)]
    pub(crate) format: Format,
}
