//! The arguments of the commands that manage sandboxes: `create`, `ls`, `cp`, `expose` and `log`.

use std::ffi::OsString;
use std::net::SocketAddr;

use clap::Args;
use sandkit::SandboxId;

use super::{Format, ListFormat, SpecArgs, StartArgs};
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
    #[arg(long, value_name = "K=V", value_parser = values::key_and_value)]
    pub(crate) label: Vec<(String, String)>,
    /// List only this group's members, on every local backend
    #[arg(long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    #[command(flatten)]
    pub(crate) listing: ListFormat,
}

#[derive(Args)]
pub(crate) struct CpArgs {
    /// A host path, ID:PATH, or - for stdin
    pub(crate) source: OsString,
    /// A host path, ID:PATH, or - for stdout
    pub(crate) target: OsString,
}

#[derive(Args)]
pub(crate) struct ExposeArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// The port that its server listens on
    pub(crate) port: u16,
    /// Listen on this port of the host; with no address, on the loopback [default: a free port]
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = values::listen_address)]
    pub(crate) listen: Option<SocketAddr>,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct LogArgs {
    /// The sandbox, by its id or by the id that `serve` gave its client
    pub(crate) id: Option<String>,
    /// Go on printing until the sandbox ends
    #[arg(short, long, requires = "id")]
    pub(crate) follow: bool,
    /// Print its live processes and what it uses now, and not its record
    #[arg(long, requires = "id", conflicts_with = "follow")]
    pub(crate) usage: bool,
    /// Print a running sandbox's entry point's output and exit, and not its record; with --follow, exit as the entry point does
    #[arg(long, requires = "id", conflicts_with = "usage")]
    pub(crate) entrypoint: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}
