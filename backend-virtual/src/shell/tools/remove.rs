//! `rm`, `rmdir` and `unlink`.

use std::io::ErrorKind;

use super::call::{Call, Context, Result, error};
use super::files::{Entry, Input, base_name, folder_name};
use crate::tree::{LastLink, Tree, linux_error};

pub(super) async fn rm(call: &mut Call<'_>) -> Result {
    let mut answers = call.open("-").await?;
    let is_forced = call.last_of(&["f", "i", "I"]) == Some("f");
    let asks_once = call.last_of(&["f", "i", "I"]) == Some("I") && (call.has("r") || call.operands.len() > 3);
    if asks_once
        && !call
            .confirm(&mut answers, &format!("remove {} arguments", call.operands.len()))
            .await?
    {
        return Ok(());
    }
    for name in if is_forced {
        call.operands.clone()
    } else {
        call.required_operands()?
    } {
        let result = match call.entry(&name, LastLink::Keep) {
            Err(super::Failure::Error(_)) if is_forced => Ok(()),
            Ok(entry) if entry.node.is_folder() && !call.has("r") && !call.has("d") => error("Is a directory"),
            Ok(_) if matches!(base_name(&name), "." | "..") => error("refusing to remove '.' or '..' directory"),
            Ok(_) if base_name(&name) == "/" => error("it is dangerous to operate recursively on '/'"),
            Ok(entry) => remove(call, &entry, &mut answers).await.map(drop),
            Err(failure) => Err(failure),
        };
        call.recover(result.about(format!("cannot remove '{name}'")))?;
    }
    Ok(())
}

/// Removes one operand or something below it, and returns whether it is gone.
async fn remove(call: &mut Call<'_>, entry: &Entry, answers: &mut Input) -> Result<bool> {
    let asks = call.last_of(&["f", "i", "I"]) == Some("i");
    let name = &entry.path;
    // With a final slash, a symlink names the folder that it points to. That is emptied, and neither is removed.
    let is_through_link =
        entry.node.is_folder() && !call.entry(name.trim_end_matches('/'), LastLink::Keep)?.node.is_folder();
    if call.has("r") && !asks && !call.has("v") && !is_through_link {
        return call.at(name, Tree::remove_all).map(|()| true);
    }
    let children = if call.has("r") {
        call.children(entry)?
    } else {
        Vec::new()
    };
    if asks
        && !children.is_empty()
        && !call
            .confirm(answers, &format!("descend into directory '{name}'"))
            .await?
    {
        return Ok(false);
    }
    for child in children {
        Box::pin(remove(call, &child, answers)).await?;
    }
    if is_through_link {
        return if call.has("f") {
            Ok(false)
        } else {
            error("Not a directory")
        };
    }
    let kind = if entry.node.is_folder() { "directory " } else { "" };
    if asks && !call.confirm(answers, &format!("remove {kind}'{name}'")).await? {
        return Ok(false);
    }
    call.at(name, Tree::remove)?;
    if call.has("v") {
        call.print(format!("removed {kind}'{name}'\n"))?;
    }
    Ok(true)
}

pub(super) async fn rmdir(call: &mut Call<'_>) -> Result {
    call.for_each(call.required_operands()?, |call, mut name| {
        loop {
            if call.has("v") {
                call.print(format!("rmdir: removing directory, '{name}'\n"))?;
            }
            let removed = call.at(name.trim_end_matches('/'), |tree, path| {
                if !tree.get(path, LastLink::Keep)?.names()?.is_empty() && call.has("ignore-fail-on-non-empty") {
                    return Ok(false);
                }
                tree.remove(path).map(|()| true)
            });
            if !removed.about(format!("failed to remove '{name}'"))?
                || !call.has("p")
                || !name.trim_end_matches('/').contains('/')
            {
                return Ok(());
            }
            name = folder_name(name);
        }
    })
}

pub(super) async fn unlink(call: &mut Call<'_>) -> Result {
    let [name] = &call.operands[..] else {
        return error("expected one operand");
    };
    let removed = call.at(name, |tree, path| {
        if tree.get(path, LastLink::Keep)?.is_folder() {
            Err(linux_error(ErrorKind::IsADirectory))
        } else {
            tree.remove(path)
        }
    });
    removed.about(format!("cannot unlink '{name}'"))
}
