//! The arguments of `snapshot`, `snapshots`, `fork`, `export`, `migrate` and `diff`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use sandkit::{SandboxId, SnapshotId, SnapshotKind};

use super::{Format, ListFormat, SpecArgs};

#[derive(Args)]
pub(crate) struct SnapshotArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
    /// Save every file change, or the running processes too
    #[arg(long, value_name = "files|memory", default_value_t = SnapshotKind::Files)]
    pub(crate) kind: SnapshotKind,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct SnapshotsArgs {
    #[command(subcommand)]
    pub(crate) action: Option<SnapshotsAction>,
    #[command(flatten)]
    pub(crate) listing: ListFormat,
}

#[derive(Subcommand)]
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

#[derive(Args)]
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

#[derive(Args)]
pub(crate) struct ExportArgs {
    /// The sandbox
    pub(crate) id: SandboxId,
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
    pub(crate) id: SandboxId,
    /// The backend to copy it to, with any settings as NAME?KEY=VALUE
    #[arg(long, value_name = "BACKEND")]
    pub(crate) to: String,
    #[command(flatten)]
    pub(crate) folders: FolderArgs,
    #[command(flatten)]
    pub(crate) format: Format,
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
    pub(crate) id: SandboxId,
    /// Compare with this snapshot [default: the image]
    #[arg(long, value_name = "SNAPSHOT")]
    pub(crate) since: Option<SnapshotId>,
    #[command(flatten)]
    pub(crate) format: Format,
}
