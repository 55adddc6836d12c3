//! `--workspace`, and the saves that other commands owe a sandbox that has one.

use clap::Args;
use sandkit::tools::{Checkout, Saved, Seed, Workspace, Workspaces};
use sandkit::{Error, ErrorKind, Result, Sandbox, SandboxId, Spec};

use crate::lifecycle::Choice;
use crate::{log, print};

#[derive(Debug, Args)]
#[command(next_help_heading = "Workspace")]
pub(crate) struct WorkspaceArgs {
    /// Keep the work folder's files under this name, from one sandbox to the next; it is made if missing
    #[arg(long, value_name = "NAME")]
    workspace: Option<String>,
    /// Start a missing workspace from this host folder or git repository
    #[arg(long, value_name = "FOLDER_OR_URL", requires = "workspace")]
    workspace_from: Option<String>,
}

/// A URL is a repository, and so is anything with a revision.
pub(crate) fn seed(from: String, revision: Option<String>) -> Seed {
    let path = std::path::Path::new(&from);
    let is_bare = path.join("HEAD").is_file() && path.join("objects").is_dir() && path.join("refs").is_dir();
    match revision {
        Some(revision) => Seed::git_at(from, revision),
        None if is_bare || (from.contains(':') && !path.exists()) => Seed::git(from),
        None => Seed::folder(from),
    }
}

/// A new sandbox, with its workspace if it has one.
pub(crate) struct Started {
    pub(crate) sandbox: Sandbox,
    pub(crate) checkout: Option<Checkout>,
}

impl Started {
    pub(crate) async fn spawn(choice: &Choice, spec: Spec, args: WorkspaceArgs) -> Result<Self> {
        let backend = log::recorded(choice.open().await?)?;
        let Some(name) = args.workspace else {
            return Ok(Self {
                sandbox: backend.spawn(spec).await?,
                checkout: None,
            });
        };
        let workspaces = Workspaces::from_env()?;
        let workspace = match (args.workspace_from, workspaces.open(&name).await) {
            (Some(from), _) => workspaces.open_or_create(&name, seed(from, None)).await?,
            (None, Err(error)) if error.kind() == ErrorKind::NotFound => {
                print::note(format_args!("starting a new workspace, `{name}`"));
                workspaces.open_or_create(&name, Seed::empty()).await?
            }
            (None, opened) => opened?,
        };
        release_if_ended(choice, &workspace).await?;
        let checkout = workspace.spawn(&backend, spec).await?;
        Ok(Self {
            sandbox: checkout.sandbox().clone(),
            checkout: Some(checkout),
        })
    }

    /// Saves, and tears the sandbox down even if that fails. `code` is what the work in it came to.
    pub(crate) async fn end_after(started: Option<Self>, code: Result<u8>) -> Result<u8> {
        let Some(Self { sandbox, checkout }) = started else {
            return code;
        };
        let saved = match checkout {
            Some(checkout) => checkout
                .close()
                .await
                .map(report_left_out)
                .map_err(|error| unsaved(&error)),
            None => Ok(()),
        };
        match (code, saved.and(sandbox.teardown().await)) {
            (Err(first), Err(second)) => {
                print::note(first);
                Err(second)
            }
            (code, ended) => ended.and(code),
        }
    }
}

/// Frees a workspace whose detached sandbox is known to have ended, on whichever backend that was.
pub(crate) async fn release_if_ended(choice: &Choice, workspace: &Workspace) -> Result<()> {
    let Some(holder) = workspace.holder().await? else {
        return Ok(());
    };
    if choice
        .connect(&holder)
        .await
        .is_err_and(|error| error.kind() == ErrorKind::Gone)
    {
        print::note(format_args!(
            "{holder} has ended, so the workspace `{}` is as it was last saved",
            workspace.name()
        ));
        workspace.release(&holder).await?;
    }
    Ok(())
}

/// Saves the workspace that a detached sandbox has, if it has one.
pub(crate) async fn save(sandbox: &Sandbox) -> Result<()> {
    let Some(workspace) = held_by(sandbox.id()).await? else {
        return Ok(());
    };
    let saved = async { workspace.connect(sandbox).await?.save_quickly().await };
    saved.await.map(drop).map_err(|error| unsaved(&error))
}

/// Tears a sandbox down, unless that would lose its workspace's changes.
pub(crate) async fn remove(choice: &Choice, id: &SandboxId) -> Result<()> {
    let Some(workspace) = held_by(id).await? else {
        return choice.connect(id).await?.teardown().await;
    };
    release_if_ended(choice, &workspace).await?;
    let sandbox = choice.connect(id).await?;
    if sandbox.info().await?.paused {
        sandbox.resume().await?;
    }
    workspace
        .connect(&sandbox)
        .await?
        .close()
        .await
        .map(report_left_out)
        .map_err(|error| {
            unsaved(&error).with_fix(format!(
                "mend that, or give its changes up with `sandkit workspaces release {}`",
                workspace.name()
            ))
        })
}

async fn held_by(id: &SandboxId) -> Result<Option<Workspace>> {
    // With no home there are no workspaces, and a service's sandbox needs none.
    let Ok(workspaces) = Workspaces::from_env() else {
        return Ok(None);
    };
    workspaces.held_by(id).await
}

fn unsaved(error: &Error) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("the workspace is as it was last saved, since this save failed: {error}"),
    )
}

pub(crate) fn report_left_out(saved: Saved) {
    for path in saved.left_out {
        print::note(format_args!(
            "{path} was not saved: it is unreadable, too large, a socket, a pipe or a device"
        ));
    }
}
