//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use sandkit::{ByteSize, Isolation, Mount, SandboxId};

use crate::values::{self, Timeout};

/// Runs untrusted commands in a sandbox
#[derive(Debug, Parser)]
#[command(
    name = "sandkit",
    version,
    after_help = "State and caches live under SANDKIT_HOME, or else in the XDG folders."
)]
pub(crate) struct Cli {
    /// A backend's name, with any settings as NAME?KEY=VALUE [default: auto]
    #[arg(long, global = true, env = "SANDKIT_BACKEND", hide_env_values = true, value_name = "NAME")]
    pub(crate) backend: Option<String>,
    #[command(subcommand)]
    pub(crate) action: Action,
}

const EXIT_CODES: &str = "Exits with the command's code: 124 on timeout, 125 for sandkit's own failure, 126 and 127 as a shell does, 128+N on signal N.";

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Run a command in a new sandbox, and tear it down
    #[command(after_help = EXIT_CODES)]
    Run(RunArgs),
    /// Start a detached sandbox, and print its id
    Create(CreateArgs),
    /// Run a command in an existing sandbox
    #[command(after_help = EXIT_CODES)]
    Exec(ExecArgs),
    /// Copy a file or a tree into or out of a sandbox
    #[command(after_help = "A tree's contents go into TARGET, which is made if missing. Nothing is deleted.")]
    Cp(CpArgs),
    /// List running sandboxes
    Ls(LsArgs),
    /// Tear sandboxes down
    Rm {
        /// The sandboxes
        #[arg(required = true, value_name = "ID")]
        ids: Vec<SandboxId>,
    },
    /// Remove what dead owners left behind
    Gc(Format),
    /// List, pull and prune images
    Images(ImagesArgs),
    /// Say which backends work here, what they can do, and how to fix the rest
    Doctor(Format),
    /// Check a backend against the contract
    Conformance(ConformanceArgs),
    /// Print a completion script
    Completions {
        /// The shell that will load it
        shell: clap_complete::Shell,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct RunArgs {
    /// Copy a file or a tree's contents in first
    #[arg(long, value_name = "HOST:GUEST", value_parser = values::host_and_guest)]
    pub(crate) copy_in: Vec<(PathBuf, String)>,
    /// Copy a file or a tree's contents out afterwards, even if the command fails
    #[arg(long, value_name = "GUEST:HOST", value_parser = values::guest_and_host)]
    pub(crate) copy_out: Vec<(String, PathBuf)>,
    #[command(flatten)]
    pub(crate) command: CommandArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Debug, Args)]
pub(crate) struct CreateArgs {
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Debug, Args)]
pub(crate) struct ExecArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// Set a variable for this command
    #[arg(long, value_name = "K=V", value_parser = values::pair)]
    pub(crate) env: Vec<(String, String)>,
    /// Run as this user: a name or a uid, with an optional :GROUP
    #[arg(long)]
    pub(crate) user: Option<String>,
    #[command(flatten)]
    pub(crate) command: CommandArgs,
}

#[derive(Debug, Args)]
pub(crate) struct CommandArgs {
    /// Kill the command's whole tree after this long, or `none` [default: 10m, or none with -it]
    #[arg(long, value_name = "30s", value_parser = values::timeout)]
    pub(crate) timeout: Option<Timeout>,
    /// The folder to run in; a relative one starts at the work folder
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Pass stdin to the command
    #[arg(short, long)]
    pub(crate) interactive: bool,
    /// Run the command on a terminal
    #[arg(short, long)]
    pub(crate) tty: bool,
    /// Print the outcome and the output, capped at 8MiB a stream, as JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// The program and its arguments; no shell is involved
    #[arg(last = true, required = true, value_name = "PROGRAM")]
    pub(crate) argv: Vec<OsString>,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SpecArgs {
    /// A registry reference, `host`, or the path of a root file system, `docker save` archive or OCI layout
    #[arg(long)]
    pub(crate) image: Option<String>,
    /// Set a variable for every command
    #[arg(long, value_name = "K=V", value_parser = values::pair)]
    pub(crate) env: Vec<(String, String)>,
    /// The work folder [default: the image's, or /workspace]
    #[arg(long, value_name = "DIR")]
    pub(crate) workdir: Option<String>,
    /// Who runs commands: a name or a uid, with an optional :GROUP
    #[arg(long)]
    pub(crate) user: Option<String>,
    /// Limit memory
    #[arg(long, value_name = "512MiB")]
    pub(crate) memory: Option<ByteSize>,
    /// Limit CPU time, in cores
    #[arg(long, value_name = "1.5")]
    pub(crate) cpus: Option<f64>,
    /// Limit processes and threads
    #[arg(long, value_name = "N")]
    pub(crate) pids: Option<u32>,
    /// Limit the bytes written
    #[arg(long, value_name = "1GiB")]
    pub(crate) disk: Option<ByteSize>,
    /// End the sandbox after this long [default: 1h]
    #[arg(long, value_name = "10m", value_parser = sandkit::parse_duration)]
    pub(crate) lifetime: Option<Duration>,
    /// Add a label
    #[arg(long, value_name = "K=V", value_parser = values::pair)]
    pub(crate) label: Vec<(String, String)>,
    /// Show a host folder or file, read-only unless :rw follows
    #[arg(long, value_name = "HOST:GUEST[:rw]", value_parser = values::mount)]
    pub(crate) mount: Vec<Mount>,
    /// Refuse a weaker backend: in-process, shared-kernel, user-space-kernel or virtual-machine
    #[arg(long, value_name = "LEVEL")]
    pub(crate) min_isolation: Option<Isolation>,
    /// Let setuid programs such as sudo gain privileges
    #[arg(long)]
    pub(crate) allow_privilege_escalation: bool,
    /// Read the spec from a TOML or JSON file; flags win over it
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct CpArgs {
    /// A host path, ID:PATH, or - for stdin
    pub(crate) source: OsString,
    /// A host path, ID:PATH, or - for stdout
    pub(crate) target: OsString,
}

#[derive(Debug, Args)]
pub(crate) struct LsArgs {
    /// List only sandboxes with this label
    #[arg(long, value_name = "K=V", value_parser = values::pair)]
    pub(crate) label: Vec<(String, String)>,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    pub(crate) quiet: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct ImagesArgs {
    #[command(subcommand)]
    pub(crate) action: Option<ImagesAction>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum ImagesAction {
    /// List the images that are ready (the default)
    Ls,
    /// Get images ready, asking the registry again what a tag means
    Pull {
        /// References or paths
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
    /// Remove sandkit's copies of images that no sandbox is using, and list them
    Prune,
}

#[derive(Debug, Args)]
pub(crate) struct ConformanceArgs {
    /// Run only the checks whose names hold this text
    pub(crate) filter: Option<String>,
    /// The image to check with; it needs sh, bash, coreutils, grep, setsid and python3
    #[arg(long)]
    pub(crate) image: Option<String>,
    #[command(flatten)]
    pub(crate) format: Format,
}
