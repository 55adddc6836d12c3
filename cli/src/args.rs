//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use sandkit::{ByteSize, Isolation, Mount, Network, SandboxId, SnapshotId, SnapshotKind};

use crate::checkout::WorkspaceArgs;
use crate::values::{self, Saved, Timeout};

/// Runs untrusted commands in a sandbox
#[derive(Debug, Parser)]
#[command(
    name = "sandkit",
    version,
    after_help = "State and caches live under SANDKIT_HOME, or else in the XDG folders. SANDKIT_RECORD=off keeps no record."
)]
pub(crate) struct Cli {
    /// A backend's name, with any settings as NAME?KEY=VALUE [default: auto]
    #[arg(
        long,
        global = true,
        env = "SANDKIT_BACKEND",
        hide_env_values = true,
        value_name = "NAME"
    )]
    pub(crate) backend: Option<String>,
    #[command(subcommand)]
    pub(crate) action: Action,
}

const EXIT_CODES: &str = "Exits with the command's code: 124 on timeout, 125 for sandkit's own failure, 126 and 127 as a shell does, 128+N on signal N.";

const INHERITS: &str = "Whatever no flag sets comes from the source.";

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
    /// Stop a sandbox's processes where they are
    Pause {
        /// The sandbox
        id: SandboxId,
    },
    /// Let a paused sandbox go on
    Resume {
        /// The sandbox
        id: SandboxId,
    },
    /// Save a sandbox's state, and print the snapshot's id
    Snapshot(SnapshotArgs),
    /// List and delete snapshots
    Snapshots(SnapshotsArgs),
    /// Start detached copies of a sandbox, and print their ids
    #[command(after_help = INHERITS)]
    Fork(ForkArgs),
    /// Write a sandbox's files to an archive, which `create --from` restores on any backend
    Export(ExportArgs),
    /// Copy a sandbox to another backend, and print the new id; the source goes on
    #[command(after_help = INHERITS)]
    Migrate(MigrateArgs),
    /// List the paths that were added (A), changed (C) and deleted (D)
    Diff(DiffArgs),
    /// Print what happened in a sandbox, even one that has ended; with no id, list those that have a record
    Log(crate::log::LogArgs),
    /// List, create, compare and apply workspaces, whose files outlive their sandboxes
    Workspaces(crate::workspaces::WorkspacesArgs),
    /// List, pull and prune images
    Images(ImagesArgs),
    /// Prepare Firecracker's guest kernel, and print its version
    #[cfg(target_os = "linux")]
    Kernel {
        /// A Debian package such as linux-image-VERSION-cloud-amd64, or an ELF kernel with its drivers built in
        package: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Print a loopback URL for a server in a sandbox, and forward to it until interrupted
    Expose(ExposeArgs),
    /// Serve a backend over E2B's protocol, and print the variables that point a client at it
    Serve(crate::serve::ServeArgs),
    /// Give an MCP client tools to work in a new sandbox, over stdin and stdout
    Mcp(crate::mcp::McpArgs),
    /// Say which backends work here, what they can do, and how to fix the rest
    Doctor(Format),
    /// Check a backend against the contract
    Conformance(ConformanceArgs),
    /// Measure how long tasks and calls take on the backends in --backend A,B,…
    Bench(crate::bench::BenchArgs),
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
pub(crate) struct ListFormat {
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    pub(crate) quiet: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct StartArgs {
    /// Start from a snapshot, or from a file that `export` wrote
    #[arg(long, value_name = "SNAPSHOT_OR_ARCHIVE", value_parser = OsStringValueParser::new().try_map(values::saved))]
    pub(crate) from: Option<Saved>,
    #[command(flatten)]
    pub(crate) workspace: WorkspaceArgs,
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
    pub(crate) start: StartArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Debug, Args)]
pub(crate) struct CreateArgs {
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) start: StartArgs,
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
    /// Supply a secret that the sandbox was created with, from the variable NAME
    #[arg(long, value_name = "NAME@HOST")]
    pub(crate) secret: Vec<String>,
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
    /// While the command runs, have this port inside lead to an allowed address; may be repeated
    #[arg(long, value_name = "PORT:HOST:PORT", value_parser = values::forward)]
    pub(crate) forward: Vec<(u16, String)>,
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
    /// What the sandbox may contact [default: none]
    #[arg(long, value_name = "none|public|direct")]
    pub(crate) network: Option<Network>,
    /// Let it contact only this host, *.DOMAIN, address or CIDR block; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "network")]
    pub(crate) allow: Vec<String>,
    /// Show it a placeholder for the variable NAME, and send the value only to HOST, over HTTPS
    #[arg(long, value_name = "NAME@HOST")]
    pub(crate) secret: Vec<String>,
    /// Refuse a weaker backend: in-process, shared-kernel, user-space-kernel or virtual-machine
    #[arg(long, value_name = "LEVEL")]
    pub(crate) min_isolation: Option<Isolation>,
    /// Let setuid programs such as sudo gain privileges
    #[arg(long)]
    pub(crate) allow_privilege_escalation: bool,
    /// Run this shell line first in each sandbox that is restored or forked, as to reseed a process
    #[arg(long, value_name = "LINE")]
    pub(crate) after_restore: Option<String>,
    /// Give every restored file to the sandbox's user
    #[arg(long)]
    pub(crate) flatten_owners: bool,
    /// Restore the files of a memory snapshot, and not its processes
    #[arg(long)]
    pub(crate) files_only: bool,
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
pub(crate) struct ExposeArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// The port that its server listens on
    pub(crate) port: u16,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct LsArgs {
    /// List only sandboxes with this label
    #[arg(long, value_name = "K=V", value_parser = values::pair)]
    pub(crate) label: Vec<(String, String)>,
    #[command(flatten)]
    pub(crate) listing: ListFormat,
}

#[derive(Debug, Args)]
pub(crate) struct SnapshotArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// Save every file change, or the running processes too
    #[arg(long, value_name = "files|memory", default_value_t = SnapshotKind::Files)]
    pub(crate) kind: SnapshotKind,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Debug, Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct SnapshotsArgs {
    #[command(subcommand)]
    pub(crate) action: Option<SnapshotsAction>,
    #[command(flatten)]
    pub(crate) listing: ListFormat,
}

#[derive(Debug, Subcommand)]
pub(crate) enum SnapshotsAction {
    /// List the snapshots, oldest first (the default)
    Ls(ListFormat),
    /// Delete snapshots; sandboxes that started from them go on
    Rm {
        /// The snapshots
        #[arg(required = true, value_name = "ID")]
        ids: Vec<SnapshotId>,
    },
}

#[derive(Debug, Args)]
pub(crate) struct ForkArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// How many copies
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    pub(crate) count: usize,
    /// Copy the files, or the running processes too [default: memory where the backend can]
    #[arg(long, value_name = "files|memory")]
    pub(crate) kind: Option<SnapshotKind>,
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Debug, Args)]
pub(crate) struct ExportArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// The archive to write; one that exists is replaced
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) folders: Folders,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Debug, Args)]
pub(crate) struct MigrateArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// The backend to copy it to, with any settings as NAME?KEY=VALUE
    #[arg(long, value_name = "BACKEND")]
    pub(crate) to: String,
    #[command(flatten)]
    pub(crate) folders: Folders,
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Debug, Args)]
pub(crate) struct Folders {
    /// Take only this folder, which then suits any image; may be repeated [default: every change]
    #[arg(long, value_name = "DIR")]
    pub(crate) path: Vec<OsString>,
}

#[derive(Debug, Args)]
pub(crate) struct DiffArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// Compare with this snapshot [default: the image]
    #[arg(long, value_name = "SNAPSHOT")]
    pub(crate) since: Option<SnapshotId>,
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
    /// Remove sandkit's copies of images that no sandbox or snapshot needs, and list them
    Prune,
}

#[derive(Debug, Args)]
pub(crate) struct ConformanceArgs {
    /// Run only the checks whose names hold this text
    pub(crate) filter: Option<String>,
    /// The image to check with; it needs sh, bash, coreutils, grep, setsid and python3
    #[arg(long)]
    pub(crate) image: Option<String>,
    /// For a host this many times slower: multiplies time limits and divides data sizes
    #[arg(long, value_name = "N", default_value = "1")]
    pub(crate) scale: std::num::NonZeroU32,
    /// Run each check with its least data and its fewest rounds
    #[arg(long)]
    pub(crate) quick: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}
