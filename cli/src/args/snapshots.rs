//! The arguments of `snapshot`, `snapshots`, `restore`, `commit`, `fork`, `export`, `migrate` and `diff`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use sandkit::SnapshotKind;

use super::{Format, ListFormat, NameArgs, SpecArgs};
use crate::values;

#[derive(Args)]
pub(crate) struct SnapshotArgs {
    /// The sandbox
    pub(crate) id: String,
    /// Save every file change, or the running processes too
    #[arg(long, value_name = "files|memory", default_value_t = SnapshotKind::Files)]
    pub(crate) kind: SnapshotKind,
    /// Add a label to the snapshot
    #[arg(short, long, value_name = "K=V", value_parser = values::key_and_value)]
    pub(crate) label: Vec<(String, String)>,
    /// Delete the snapshot after this long [default: never]
    #[arg(long, value_name = "24h", value_parser = sandkit::parse_duration)]
    pub(crate) lifetime: Option<Duration>,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct RestoreArgs {
    /// The sandbox
    pub(crate) id: String,
    /// A snapshot of this sandbox, or of another with the same image
    pub(crate) snapshot: String,
    /// Restore the files of a memory snapshot, and not its processes
    #[arg(long)]
    pub(crate) files_only: bool,
}

#[derive(Args)]
pub(crate) struct CommitArgs {
    /// The sandbox
    pub(crate) id: String,
    /// The image's name, as REPOSITORY[:TAG]; an earlier commit of that name is replaced
    pub(crate) name: String,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct SnapshotListArgs {
    /// List only snapshots with this label
    #[arg(short, long, value_name = "K=V", value_parser = values::key_and_value)]
    pub(crate) label: Vec<(String, String)>,
    #[command(flatten)]
    pub(crate) format: ListFormat,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct SnapshotsArgs {
    #[command(subcommand)]
    pub(crate) action: Option<SnapshotsAction>,
    #[command(flatten)]
    pub(crate) listing: SnapshotListArgs,
}

#[derive(Subcommand)]
pub(crate) enum SnapshotsAction {
    /// List the snapshots, oldest first (the default)
    Ls(SnapshotListArgs),
    /// Delete snapshots; sandboxes that started from them go on
    Rm {
        /// The snapshots
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

#[derive(Args)]
pub(crate) struct ForkArgs {
    /// The sandbox
    pub(crate) id: String,
    /// How many copies
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    pub(crate) count: usize,
    /// Copy the files, or the running processes too [default: memory where the backend can]
    #[arg(long, value_name = "files|memory")]
    pub(crate) kind: Option<SnapshotKind>,
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) name: NameArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Args)]
pub(crate) struct ExportArgs {
    /// The sandbox
    pub(crate) id: String,
    /// The archive to write; one that exists is replaced
    pub(crate) file: PathBuf,
    #[command(flatten)]
    pub(crate) folders: FolderArgs,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct MigrateArgs {
    /// The sandbox
    pub(crate) id: String,
    /// The backend to copy it to, with any settings as NAME?KEY=VALUE
    #[arg(long, value_name = "BACKEND")]
    pub(crate) to: String,
    #[command(flatten)]
    pub(crate) folders: FolderArgs,
    #[command(flatten)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) name: NameArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}

#[derive(Args)]
pub(crate) struct FolderArgs {
    /// Take only this folder, which then suits any image; may be repeated [default: every change]
    #[arg(long, value_name = "DIR")]
    pub(crate) path: Vec<OsString>,
}

#[derive(Args)]
pub(crate) struct DiffArgs {
    /// The sandbox
    pub(crate) id: String,
    /// Compare with this snapshot [default: the image]
    #[arg(long, value_name = "SNAPSHOT")]
    pub(crate) since: Option<String>,
    #[command(flatten)]
    pub(crate) format: Format,
}
