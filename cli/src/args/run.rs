//! The arguments of `run` and `exec`.

use std::ffi::OsString;

use clap::Args;

use super::{EnvArgs, ExcludeArgs, SpecArgs, StartArgs};
use crate::values::{self, CopyPaths, PortForward, Timeout};

#[derive(Args)]
pub(crate) struct RunArgs {
    /// Copy a file or a tree's contents in first
    #[arg(long, value_name = "HOST:GUEST", value_parser = values::host_and_guest)]
    pub(crate) copy_in: Vec<CopyPaths>,
    /// Copy a file or a tree's contents out afterwards, even if the command fails
    #[arg(long, value_name = "GUEST:HOST", value_parser = values::guest_and_host)]
    pub(crate) copy_out: Vec<CopyPaths>,
    #[command(flatten)]
    pub(crate) exclusions: ExcludeArgs,
    /// Changes nothing, since `run` always removes its sandbox
    #[arg(long = "rm", hide = true)]
    _rm: bool,
    #[command(flatten)]
    pub(crate) command: CommandArgs,
    // The `--` is required, since a Docker user's first word here would be an image.
    /// The program and its arguments; no shell is involved
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    pub(crate) argv: Vec<OsString>,
    #[command(flatten)]
    pub(crate) start: StartArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Args)]
pub(crate) struct ExecArgs {
    /// The sandbox
    pub(crate) id: String,
    /// Start the command in the background, with no timeout unless one is given, and print its pid
    #[arg(short, long, conflicts_with_all = ["interactive", "forward"])]
    pub(crate) detach: bool,
    #[command(flatten)]
    pub(crate) env: EnvArgs,
    /// The same as --cwd
    #[arg(short, long, value_name = "DIR", conflicts_with = "cwd")]
    pub(crate) workdir: Option<String>,
    /// Run as this user: a name or a uid, with an optional :GROUP
    #[arg(short, long)]
    pub(crate) user: Option<String>,
    /// Supply a secret that the sandbox was created with, from the variable NAME
    #[arg(long, value_name = "NAME@HOST")]
    pub(crate) secret: Vec<String>,
    #[command(flatten)]
    pub(crate) command: CommandArgs,
    /// The program and its arguments; no shell is involved
    #[arg(trailing_var_arg = true, required = true, value_name = "PROGRAM")]
    pub(crate) argv: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct CommandArgs {
    /// Kill the command's whole tree after this long, or `none` [default: 10m, or none with -it]
    #[arg(long, value_name = "30s", value_parser = values::timeout)]
    pub(crate) timeout: Option<Timeout>,
    /// The folder to run in; a relative one starts at the work folder
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// While the command runs, have this port inside lead to an allowed address; may be repeated
    #[arg(long, value_name = "PORT:HOST:PORT", value_parser = values::port_forward)]
    pub(crate) forward: Vec<PortForward>,
    /// Pass stdin to the command
    #[arg(short, long)]
    pub(crate) interactive: bool,
    /// Run the command on a terminal
    #[arg(short, long)]
    pub(crate) tty: bool,
    /// Print the outcome and the output, capped at 8MiB a stream, as JSON
    #[arg(long)]
    pub(crate) json: bool,
}
