//! The command line, with one file of arguments for each group of commands.
//!
//! Clap turns the doc comments here into the help text. Every build defines every command, so `--help` is the same
//! whichever Cargo features are on. Nothing here derives `Debug`, since arguments hold keys and variables' values.

mod build;
mod evaluation;
mod format;
mod images;
mod log;
mod run;
mod sandboxes;
mod servers;
mod snapshots;
mod spec;
mod workspaces;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

pub(crate) use self::build::{BuildArgs, DownArgs, GrantArgs, UpArgs, VolumesAction, VolumesArgs};
pub(crate) use self::evaluation::{BenchArgs, ConformanceArgs, DoctorArgs};
pub(crate) use self::format::{Format, ListFormat};
pub(crate) use self::images::{ImagesAction, ImagesArgs};
pub(crate) use self::log::LogArgs;
pub(crate) use self::run::{CommandArgs, ExecArgs, RunArgs};
pub(crate) use self::sandboxes::{CpArgs, CreateArgs, ExcludeArgs, ExposeArgs, LsArgs, RmArgs, SandboxList};
pub(crate) use self::servers::{McpArgs, ServeArgs};
pub(crate) use self::snapshots::{
    CommitArgs, DiffArgs, ExportArgs, FolderArgs, ForkArgs, MigrateArgs, RestoreArgs, SnapshotArgs, SnapshotsAction,
    SnapshotsArgs,
};
pub(crate) use self::spec::{EnvArgs, NameArgs, SpecArgs, StartArgs};
#[cfg(feature = "workspaces")]
pub(crate) use self::workspaces::WorkspacesAction;
pub(crate) use self::workspaces::{WorkspaceArgs, WorkspacesArgs};

const EXIT_CODES_HELP: &str = "Exits with the command's code: 124 on timeout, 125 for sandkit's own failure, 126 and 127 as a shell does, 128+N on signal N.";

const INHERITANCE_HELP: &str = "Whatever no flag sets comes from the source, except its group and its host name.";

/// Runs untrusted commands in a sandbox
#[derive(Parser)]
#[command(
    name = "sandkit",
    version,
    after_help = "An ID is a sandbox's id, the start of its id, or its name.\n\
        State and caches live under SANDKIT_HOME, or else in the XDG folders.\n\
        SANDKIT_RECORD=off keeps no record, and =output keeps commands' output too."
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
    /// Log each step to stderr; a filter in SANDKIT_LOG, such as `trace`, wins over this
    #[arg(long, global = true)]
    pub(crate) verbose: bool,
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Run a command in a new sandbox, and tear it down
    #[command(after_help = EXIT_CODES_HELP)]
    Run(RunArgs),
    /// Start a detached sandbox, and print its id
    Create(CreateArgs),
    /// Run a command in an existing sandbox
    #[command(after_help = EXIT_CODES_HELP)]
    Exec(ExecArgs),
    /// Copy a file or a tree into or out of a sandbox
    #[command(after_help = "A tree's contents go into TARGET, which is made if missing. Nothing is deleted.")]
    Cp(CpArgs),
    /// List running and stopped sandboxes
    #[command(visible_alias = "ps")]
    Ls(LsArgs),
    /// Tear sandboxes down
    #[command(
        after_help = "--all and --label print the ids that they remove, and leave other programs' sandboxes alone."
    )]
    Rm(RmArgs),
    /// Say what takes disk, and which command frees it
    Df(Format),
    /// Build a Dockerfile into a named image, which every local backend can run
    Build(BuildArgs),
    /// Start a compose file's services as a detached group, and wait for their health
    Up(UpArgs),
    /// Stop a group's services and tear its members down, on every local backend
    Down(DownArgs),
    /// List, create and delete named volumes
    Volumes(VolumesArgs),
    /// Remove what dead owners left behind
    Gc(Format),
    /// End a persistent sandbox's processes and free its memory; its files stay
    Stop {
        #[command(flatten)]
        sandboxes: SandboxList,
        /// Save the processes to disk, for `start` to continue
        #[arg(long)]
        keep_memory: bool,
    },
    /// Start a stopped sandbox again, under the same id
    Start {
        #[command(flatten)]
        sandboxes: SandboxList,
        /// Discard the processes that `stop --keep-memory` saved
        #[arg(long)]
        files_only: bool,
    },
    /// Freeze a sandbox's processes where they are
    Pause(SandboxList),
    /// Let a paused sandbox go on
    #[command(visible_alias = "unpause")]
    Resume(SandboxList),
    /// Save a sandbox's state, and print the snapshot's id
    Snapshot(SnapshotArgs),
    /// List and delete snapshots
    Snapshots(SnapshotsArgs),
    /// Kill a sandbox's processes, and roll its files back to a snapshot
    Restore(RestoreArgs),
    /// Make a named image of a sandbox, which every local backend can run
    Commit(CommitArgs),
    /// Start detached copies of a sandbox, and print their ids
    #[command(after_help = INHERITANCE_HELP)]
    Fork(ForkArgs),
    /// Write a sandbox's files to an archive, which `create --from` restores on any backend
    Export(ExportArgs),
    /// Copy a sandbox to another backend, and print the new id; the source goes on
    #[command(after_help = INHERITANCE_HELP)]
    Migrate(MigrateArgs),
    /// List the paths that were added (A), changed (C) and deleted (D)
    Diff(DiffArgs),
    /// List, show or delete the records of sandboxes
    Log(LogArgs),
    /// List, create, compare and apply workspaces, whose files outlive their sandboxes
    Workspaces(WorkspacesArgs),
    /// List, pull, name, save, remove and prune images
    Images(ImagesArgs),
    /// Prepare Firecracker's guest kernel, and print its version
    #[cfg(target_os = "linux")]
    Kernel {
        /// A Debian package such as linux-image-VERSION-cloud-amd64, or an ELF kernel with its drivers built in
        package: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Print a URL for a server in a sandbox, and forward to it until interrupted
    Expose(ExposeArgs),
    /// Serve a backend over E2B's protocol, and print the variables that point a client at it
    Serve(ServeArgs),
    /// Give an MCP client tools to work in a new sandbox, over stdin and stdout
    Mcp(McpArgs),
    /// Say which backends work here, what they can do, and how to fix the rest
    Doctor(DoctorArgs),
    /// Check a backend against the contract
    Conformance(ConformanceArgs),
    /// Measure how long tasks and calls take on the backends in --backend A,B,…
    Bench(BenchArgs),
    /// Print a completion script
    Completions {
        /// The shell that will load it
        shell: clap_complete::Shell,
    },
}
