//! `--workspace`, and the arguments of `workspaces`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

#[derive(Args)]
#[command(next_help_heading = "Workspace")]
pub(crate) struct WorkspaceArgs {
    /// Keep the work folder's files under this name, from one sandbox to the next; it is made if missing
    #[arg(long, value_name = "NAME")]
    pub(crate) workspace: Option<String>,
    /// Start a missing workspace from this host folder or git repository
    #[arg(long, value_name = "FOLDER_OR_URL", requires = "workspace")]
    pub(crate) workspace_from: Option<String>,
    /// Give that new workspace the repository's git history too
    #[arg(long, requires = "workspace_from")]
    pub(crate) workspace_history: bool,
}

#[derive(Args)]
pub(crate) struct WorkspacesArgs {
    #[command(subcommand)]
    pub(crate) action: Option<WorkspacesAction>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum WorkspacesAction {
    /// List the workspaces (the default)
    Ls,
    /// Make a workspace, for --workspace on run, create and mcp
    Create {
        /// Its name
        name: String,
        /// Start from a host folder, without what git ignores there, or from a git repository [default: nothing]
        #[arg(long, value_name = "FOLDER_OR_URL")]
        from: Option<String>,
        /// Take this branch, tag or commit of the repository
        #[arg(long, requires = "from")]
        revision: Option<String>,
        /// Include the repository's git history, without its settings, hooks and remotes
        #[arg(long, requires = "from")]
        history: bool,
    },
    /// Bring in the newer files of the folder or repository that a workspace started from
    #[command(after_help = "A file that the workspace has changed too stays as it is, and is named on stderr.")]
    Refresh {
        /// The workspace
        name: String,
    },
    /// Print a workspace's changes as a patch
    Diff {
        /// The workspace
        name: String,
        /// Compare with this version or snapshot [default: what the host's folder was last given]
        #[arg(long, value_name = "VERSION")]
        since: Option<String>,
    },
    /// Show a workspace's changes, ask, and write them to the folder that it started from
    #[command(
        after_help = "Exits with 1 if the answer is no. If the host has changed the same files, nothing is written."
    )]
    Apply {
        /// The workspace
        name: String,
        /// Write to this copy of its first files instead, such as a clone of its repository
        #[arg(long, value_name = "FOLDER")]
        to: Option<PathBuf>,
        /// Leave the host's own at this path, as when you merged it by hand; may be repeated
        #[arg(long, value_name = "PATH")]
        keep: Vec<String>,
        /// Do not ask
        #[arg(short, long)]
        yes: bool,
    },
    /// List a workspace's versions, oldest first
    Versions {
        /// The workspace
        name: String,
    },
    /// Give a workspace the files of an earlier version
    Rollback {
        /// The workspace
        name: String,
        /// A version's number, a snapshot's name, or `start` [default: before the last change to a file that is not ignored]
        version: Option<String>,
    },
    /// Save a workspace from the detached sandbox that has it
    Save {
        /// The workspace
        name: String,
    },
    /// Free a workspace from its detached sandbox, without saving
    Release {
        /// The workspace
        name: String,
    },
    /// Delete workspaces, with all their versions
    Rm {
        /// The workspaces
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}
