//! The command `workspaces` and its subcommands.

use std::collections::HashSet;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use sandkit::tools::{Apply, Patch, Refreshed, Seed, Version, Workspace, WorkspaceInfo, WorkspaceManager, Workspaces};
use sandkit::{Difference, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::{WorkspacesAction, WorkspacesArgs};
use crate::backends::BackendChoice;
use crate::checkout::require_complete;
use crate::lifecycle::remove_each;
use crate::{print, streams};

#[derive(Clone, Copy, PartialEq)]
enum OutputFormat {
    Text,
    Json,
}

/// Whether `apply` asks before it writes.
#[derive(Clone, Copy, PartialEq)]
enum Confirmation {
    Ask,
    AssumeYes,
}

pub(crate) async fn workspaces(choice: &BackendChoice, args: WorkspacesArgs) -> Result<u8> {
    let store = Workspaces::from_env()?;
    let manager = WorkspaceManager::new(store.clone(), choice);
    let format = if args.json {
        OutputFormat::Json
    } else {
        OutputFormat::Text
    };
    match args.action.unwrap_or(WorkspacesAction::Ls) {
        WorkspacesAction::Ls => list(&store, format).await,
        WorkspacesAction::Create {
            name,
            from,
            revision,
            history,
        } => {
            let seed = match from {
                Some(location) if history => Seed::from_location(location, revision).with_history(),
                Some(location) => Seed::from_location(location, revision),
                None => Seed::empty(),
            };
            let info = store.create(&name, seed).await?.info().await?;
            match format {
                OutputFormat::Json => print::line(info_json(&info)),
                OutputFormat::Text => print::line(info.name),
            }
        }
        WorkspacesAction::Refresh { name } => match manager.refresh(&name).await? {
            Some(refreshed) => print_refreshed(&refreshed, format),
            None => {
                print::note(format_args!(
                    "another process has `{name}` open, so the refresh waits for its next tool call or the next sandbox"
                ));
                match format {
                    OutputFormat::Json => print::line(json!({ "pending": true })),
                    OutputFormat::Text => Ok(0),
                }
            }
        },
        WorkspacesAction::Diff { name, since } => {
            let workspace = store.open(&name).await?;
            let patch = match since {
                Some(version) => workspace.diff_since(&version).await?,
                None => {
                    let patch = workspace.diff().await?;
                    warn_of_changes_to_apply_again(&workspace, &patch).await;
                    patch
                }
            };
            print_patch(&patch, format)
        }
        WorkspacesAction::Apply { name, to, keep, yes } => {
            let prepared = prepare_apply(&store.open(&name).await?, to, keep).await?;
            let confirmation = if yes {
                Confirmation::AssumeYes
            } else {
                Confirmation::Ask
            };
            apply(prepared, confirmation, format).await
        }
        WorkspacesAction::Versions { name } => {
            let info = store.open(&name).await?.info().await?;
            print_versions(&info.versions, format)
        }
        WorkspacesAction::Rollback { name, version } => {
            let new_version = manager.rollback(&name, version.as_deref()).await?;
            print_version(&new_version, format)
        }
        WorkspacesAction::Save { name } => {
            let saved = manager.save(&name).await?;
            let code = print_version(&saved.version, format)?;
            require_complete(&saved).map(|()| code)
        }
        WorkspacesAction::Release { name } => {
            let workspace = store.open(&name).await?;
            match workspace.holder().await? {
                Some(holder) => workspace.release(&holder).await?,
                None => print::note(format_args!("no detached sandbox has the workspace `{name}`")),
            }
            Ok(0)
        }
        WorkspacesAction::Rm { names } => {
            let remove = async |name: &String| manager.remove(name).await;
            Ok(remove_each(&names, remove, (ErrorKind::NotFound, "is no workspace")).await)
        }
    }
}

/// Lists the readable workspaces. A damaged one is reported on stderr and in the exit code.
async fn list(store: &Workspaces, format: OutputFormat) -> Result<u8> {
    let mut infos = Vec::new();
    let mut code = 0;
    for workspace in store.list().await? {
        match workspace.info().await {
            Ok(info) => infos.push(info),
            Err(error) => {
                print::note(format_args!("{}: {error}", workspace.name()));
                code = crate::OWN_FAILURE;
            }
        }
    }
    let text = match format {
        OutputFormat::Json => infos.iter().map(info_json).collect::<Value>().to_string(),
        OutputFormat::Text => {
            let mut rows = vec![["NAME", "FILES", "SIZE", "SAVED", "FROM", "SANDBOX"].map(String::from)];
            rows.extend(infos.iter().map(info_row));
            print::table(&rows)
        }
    };
    Ok(print::line(text)?.max(code))
}

fn info_row(info: &WorkspaceInfo) -> [String; 6] {
    let origin = match (&info.folder, &info.repository) {
        (Some(folder), _) => folder.display().to_string(),
        (None, Some(repository)) => repository.clone(),
        (None, None) => "-".into(),
    };
    let saved_at = info.versions.last().map(|latest| print::time(latest.saved_at));
    [
        info.name.clone(),
        info.files.to_string(),
        print::megabytes(info.size.as_u64()),
        saved_at.unwrap_or_default(),
        origin,
        info.holder.as_ref().map(ToString::to_string).unwrap_or_default(),
    ]
}

fn print_version(version: &Version, format: OutputFormat) -> Result<u8> {
    match format {
        OutputFormat::Json => print::line(version_json(version)),
        OutputFormat::Text => print::line(version.number),
    }
}

fn print_versions(versions: &[Version], format: OutputFormat) -> Result<u8> {
    if format == OutputFormat::Json {
        return print::line(versions.iter().map(version_json).collect::<Value>());
    }
    let mut rows = vec![["VERSION", "SAVED", "ADDED", "CHANGED", "DELETED", "NAMES", "CALL"].map(String::from)];
    for version in versions {
        rows.push([
            version.number.to_string(),
            print::time(version.saved_at),
            version.added.to_string(),
            version.changed.to_string(),
            version.deleted.to_string(),
            version.names.join(","),
            version.call.clone().unwrap_or_default(),
        ]);
    }
    print::line(print::table(&rows))
}

fn print_refreshed(
    Refreshed {
        version, updated, kept, ..
    }: &Refreshed,
    format: OutputFormat,
) -> Result<u8> {
    for path in kept {
        let fix = if *path == ".git" {
            "in the sandbox, git knows the host's commit as `host`: run `git reset host`, or commit and `git rebase host`"
        } else {
            "merge it by hand on the host, apply with `--keep PATH`, and refresh again"
        };
        print::note(format_args!(
            "{path} has changed on both sides, and stays as the workspace has it\n  fix: {fix}"
        ));
    }
    if format == OutputFormat::Json {
        return print::line(
            json!({ "pending": false, "version": version_json(version), "updated": updated, "kept": kept }),
        );
    }
    if updated.is_empty() {
        print::note("no file was brought in");
    } else {
        print::note(format_args!(
            "brought in {} as version {}",
            count(updated.len(), "change"),
            version.number
        ));
    }
    print::differences(updated)
}

fn print_patch(patch: &Patch, format: OutputFormat) -> Result<u8> {
    if format == OutputFormat::Json {
        return print::line(patch_json(patch));
    }
    if patch.has_binary_files() {
        print::note("the patch only names its binary files, so `git apply` needs --exclude for them");
    }
    // A terminal gets control characters escaped, and a pipe gets the exact bytes for `git apply`.
    let text = if io::stdout().is_terminal() {
        patch.to_string().into()
    } else {
        patch.as_bytes().to_vec()
    };
    print::code_after(streams::write_now(io::stdout(), &text))
}

/// An apply writes more than `patch` if the host has gone back on an earlier apply.
async fn warn_of_changes_to_apply_again(workspace: &Workspace, patch: &Patch) {
    // The patch does not need the host's folder, which may be gone.
    let Ok(apply) = workspace.prepare_apply().await else {
        return;
    };
    let shown: HashSet<_> = patch.changes().iter().map(|change| &change.path).collect();
    for Difference { path, .. } in apply
        .patch()
        .changes()
        .iter()
        .filter(|change| !shown.contains(&change.path))
    {
        print::note(format_args!(
            "`apply` would also write {path} again, since the host has undone that change; `--keep {path}` rejects it"
        ));
    }
}

async fn prepare_apply(workspace: &Workspace, to: Option<PathBuf>, keep: Vec<String>) -> Result<Apply> {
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

async fn apply(apply: Apply, confirmation: Confirmation, format: OutputFormat) -> Result<u8> {
    let patch = apply.patch();
    let folder = apply.folder().display().to_string();
    let shown = if format == OutputFormat::Json {
        format!("{}\n", patch_json(patch))
    } else {
        patch.to_string()
    };
    // If stdout is a closed pipe, the user has not seen the patch, so nothing may be applied.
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
    for path in apply.changes_owner() {
        print::note(format_args!("{path} belongs to another user, and will be yours"));
    }
    let changes = count(patch.changes().len(), "change");
    if patch.is_empty() {
        print::note(format_args!("{folder} has every change already"));
        return apply.commit().await.map(|()| 0);
    }
    if confirmation == Confirmation::Ask && !confirm(&format!("Apply {changes} to {folder}? [y/N] ")).await? {
        print::note("nothing was applied");
        return Ok(1);
    }
    apply.commit().await?;
    print::note(format_args!("applied {changes} to {folder}"));
    Ok(0)
}

async fn confirm(question: &str) -> Result<bool> {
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

fn info_json(info: &WorkspaceInfo) -> Value {
    json!({
        "name": info.name,
        "folder": info.folder,
        "repository": info.repository,
        "commit": info.commit,
        "version": info.versions.last().map(version_json),
        "files": info.files,
        "size": info.size.as_u64(),
        "sandbox": info.holder,
    })
}

fn version_json(version: &Version) -> Value {
    json!({ "number": version.number, "names": version.names, "saved_at": print::time(version.saved_at), "added": version.added, "changed": version.changed, "deleted": version.deleted, "call": version.call })
}

fn patch_json(patch: &Patch) -> Value {
    json!({ "changes": patch.changes(), "left_out": patch.left_out(), "patch": String::from_utf8_lossy(patch.as_bytes()) })
}
