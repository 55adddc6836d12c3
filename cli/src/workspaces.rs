//! `workspaces`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::{Args, Subcommand};
use sandkit::tools::{Apply, Patch, Seed, Version, Workspace, WorkspaceInfo, Workspaces};
use sandkit::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::checkout::{self, release_if_ended};
use crate::lifecycle::{Choice, remove_each};
use crate::{print, streams};

#[derive(Debug, Args)]
pub(crate) struct WorkspacesArgs {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Action {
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
        /// A version's number, a snapshot's name, or `start` [default: the version before the last]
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

pub(crate) async fn workspaces(choice: &Choice, WorkspacesArgs { action, json }: WorkspacesArgs) -> Result<u8> {
    let store = Workspaces::from_env()?;
    let open = async |name: &str| {
        let workspace = store.open(name).await?;
        release_if_ended(choice, &workspace).await.map(|()| workspace)
    };
    let print_version = |version: Version| {
        if json {
            print::line(describe_version(&version))
        } else {
            print::line(version.number)
        }
    };
    match action.unwrap_or(Action::Ls) {
        Action::Ls => ls(&store, json).await,
        Action::Create { name, from, revision } => {
            let info = store
                .create(&name, from.map_or(Seed::empty(), |from| checkout::seed(from, revision)))
                .await?
                .info()
                .await?;
            if json {
                print::line(describe(&info))
            } else {
                print::line(info.name)
            }
        }
        Action::Diff { name, since } => {
            let workspace = store.open(&name).await?;
            let patch = if let Some(since) = since {
                workspace.diff_since(&since).await
            } else {
                workspace.diff().await
            }?;
            if json {
                return print::line(describe_patch(&patch));
            }
            if patch
                .as_bytes()
                .split(|byte| *byte == b'\n')
                .any(|line| line.starts_with(b"Binary files "))
            {
                print::note("the patch only names its binary files, so `git apply` needs --exclude for them");
            }
            let text = if io::stdout().is_terminal() {
                patch.to_string().into()
            } else {
                patch.as_bytes().to_vec()
            };
            print::code_after(streams::write_now(io::stdout(), &text))
        }
        Action::Apply { name, to, keep, yes } => {
            apply(prepare(&store.open(&name).await?, to, keep).await?, yes, json).await
        }
        Action::Versions { name } => {
            let versions = store.open(&name).await?.info().await?.versions;
            if json {
                return print::line(versions.iter().map(describe_version).collect::<Value>());
            }
            let row = |Version {
                           number,
                           saved_at,
                           added,
                           changed,
                           deleted,
                           names,
                           ..
                       }: &Version| {
                let [number, added, changed, deleted] = [number, added, changed, deleted].map(u64::to_string);
                [number, print::time(*saved_at), added, changed, deleted, names.join(",")]
            };
            let heading = ["VERSION", "SAVED", "ADDED", "CHANGED", "DELETED", "NAMES"].map(String::from);
            let rows = [heading].into_iter().chain(versions.iter().map(row));
            print::line(print::table(&rows.collect::<Vec<_>>()))
        }
        Action::Rollback { name, version } => print_version(rollback(choice, &open(&name).await?, version).await?),
        Action::Save { name } => {
            let workspace = open(&name).await?;
            let holder = workspace.holder().await?.ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidInput,
                    format!("no detached sandbox has the workspace `{name}`"),
                )
                .with_fix("`run` and `mcp` save by themselves")
            })?;
            let saved = workspace.connect(&choice.connect(&holder).await?).await?.save().await?;
            checkout::report_left_out(saved.clone());
            print_version(saved.version)
        }
        Action::Release { name } => {
            let workspace = store.open(&name).await?;
            match workspace.holder().await? {
                Some(holder) => workspace.release(&holder).await?,
                None => print::note(format_args!("no detached sandbox has the workspace `{name}`")),
            }
            Ok(0)
        }
        Action::Rm { names } => {
            let remove = async |name: &String| {
                // One that is too damaged to open can still be removed.
                open(name).await.ok();
                store.remove(name).await
            };
            Ok(remove_each(&names, remove, (ErrorKind::NotFound, "is no workspace")).await)
        }
    }
}

async fn ls(store: &Workspaces, json: bool) -> Result<u8> {
    let (mut infos, mut code) = (Vec::new(), 0);
    for workspace in store.list().await? {
        match workspace.info().await {
            Ok(info) => infos.push(info),
            Err(error) => {
                print::note(format_args!("{}: {error}", workspace.name()));
                code = crate::OWN_FAILURE;
            }
        }
    }
    let row = |info: &WorkspaceInfo| {
        let from = info
            .folder
            .as_ref()
            .map(|folder| folder.display().to_string())
            .or(info.repository.clone());
        [
            info.name.clone(),
            info.files.to_string(),
            print::megabytes(info.size.as_u64()),
            info.versions
                .last()
                .map(|latest| print::time(latest.saved_at))
                .unwrap_or_default(),
            from.unwrap_or_else(|| "-".into()),
            info.holder.as_ref().map(ToString::to_string).unwrap_or_default(),
        ]
    };
    let rows = [["NAME", "FILES", "SIZE", "SAVED", "FROM", "SANDBOX"].map(String::from)]
        .into_iter()
        .chain(infos.iter().map(row));
    let text = if json {
        infos.iter().map(describe).collect::<Value>().to_string()
    } else {
        print::table(&rows.collect::<Vec<_>>())
    };
    print::line(text).map(|printed| printed.max(code))
}

async fn rollback(choice: &Choice, workspace: &Workspace, version: Option<String>) -> Result<Version> {
    let checkout = match workspace.holder().await? {
        Some(holder) => Some(workspace.connect(&choice.connect(&holder).await?).await?),
        None => None,
    };
    let version = match version {
        Some(version) => version,
        None => {
            if let Some(checkout) = &checkout {
                checkout.save().await?;
            }
            workspace
                .info()
                .await?
                .versions
                .iter()
                .rev()
                .nth(1)
                .map_or(0, |before| before.number)
                .to_string()
        }
    };
    match checkout {
        Some(checkout) => Ok(checkout.rollback(&version).await?.version),
        None => workspace.rollback(&version).await,
    }
}

async fn prepare(workspace: &Workspace, to: Option<PathBuf>, keep: Vec<String>) -> Result<Apply> {
    let mut apply = match to {
        Some(folder) => workspace.prepare_apply_to(folder).await?,
        None => workspace.prepare_apply().await.map_err(|error| {
            if error.kind() == ErrorKind::InvalidInput {
                error.with_fix("name one with --to")
            } else {
                error
            }
        })?,
    };
    for path in keep {
        apply = apply.keep(path).await?;
    }
    Ok(apply)
}

async fn apply(apply: Apply, yes: bool, json: bool) -> Result<u8> {
    let (patch, folder) = (apply.patch(), apply.folder().display().to_string());
    let shown = if json {
        format!("{}\n", describe_patch(patch))
    } else {
        patch.to_string()
    };
    // Nobody has seen a patch whose reader left.
    if print::code_after(streams::write_now(io::stdout(), shown.as_bytes()))? != 0 {
        return Ok(print::BROKEN_PIPE);
    }
    if let Some(first) = patch.left_out().first() {
        print::note(format_args!(
            "{} left out as ignored or in .git, such as {first}",
            count(patch.left_out().len(), "path")
        ));
    }
    apply.check()?;
    let changes = count(patch.changes().len(), "change");
    if patch.is_empty() {
        print::note(format_args!("{folder} has every change already"));
        return apply.commit().await.map(|()| 0);
    }
    if !yes && !agrees(&format!("Apply {changes} to {folder}? [y/N] ")).await? {
        print::note("nothing was applied");
        return Ok(1);
    }
    apply.commit().await?;
    print::note(format_args!("applied {changes} to {folder}"));
    Ok(0)
}

async fn agrees(question: &str) -> Result<bool> {
    streams::write_now(io::stderr(), question.as_bytes()).ok();
    let answer = sandkit::internal::blocking(|| {
        let mut answer = String::new();
        io::stdin()
            .read_line(&mut answer)
            .map(|_| answer)
            .map_err(|cause| Error::io("cannot read the answer", cause))
    });
    match answer.await? {
        answer if answer.is_empty() => {
            streams::write_now(io::stderr(), b"\n").ok();
            Err(Error::new(ErrorKind::InvalidInput, "nothing was applied, since no answer came").with_fix("pass --yes"))
        }
        answer => Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn describe(info: &WorkspaceInfo) -> Value {
    json!({
        "name": info.name,
        "folder": info.folder,
        "repository": info.repository,
        "commit": info.commit,
        "version": info.versions.last().map(describe_version),
        "files": info.files,
        "size": info.size.as_u64(),
        "sandbox": info.holder,
    })
}

fn describe_version(version: &Version) -> Value {
    json!({ "number": version.number, "names": version.names, "saved_at": print::time(version.saved_at), "added": version.added, "changed": version.changed, "deleted": version.deleted })
}

fn describe_patch(patch: &Patch) -> Value {
    json!({ "changes": patch.changes(), "left_out": patch.left_out(), "patch": String::from_utf8_lossy(patch.as_bytes()) })
}
