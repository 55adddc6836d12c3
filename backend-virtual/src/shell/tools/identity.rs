//! Tools that tell of the system, in a sandbox whose one user is root.

use super::call::{Call, Context, Result, error, unsupported};
use crate::shell::HOST_NAME;
use crate::tree::LastLink;

pub(super) async fn id(call: &mut Call<'_>) -> Result {
    if let Some(user) = call.operands.iter().find(|user| !matches!(user.as_str(), "root" | "0")) {
        return error(format!("'{user}': no such user"));
    }
    match call.last_of(&["u", "g", "G"]) {
        Some(_) => call.print(if call.has("n") { "root\n" } else { "0\n" }),
        None if call.has("n") || call.has("r") => error("cannot print only names or real IDs in default format"),
        None => call.print("uid=0(root) gid=0(root) groups=0(root)\n"),
    }
}

/// `chown` and `chgrp`. Every file is root's already, and can be no one else's.
pub(super) async fn chown(call: &mut Call<'_>) -> Result {
    let mut names = call.required_operands()?;
    let owner = names.remove(0);
    let is_root = |name| matches!(name, "root" | "0");
    let stays_root = match owner.split_once(':').filter(|_| call.context.name == "chown") {
        Some(("root", "")) => true,
        Some((user, group)) => (user.is_empty() || is_root(user)) && is_root(group),
        None => is_root(&owner),
    };
    if !stays_root {
        return unsupported(format!("the owner '{owner}': the one user is root"));
    } else if names.is_empty() {
        return error(format!("missing operand after '{owner}'"));
    }
    let last_link = if call.has("R") || call.has("h") {
        LastLink::Keep
    } else {
        LastLink::Follow
    };
    call.for_each(names, |call, name| {
        let root = call.entry(name, last_link).about(format!("cannot access '{name}'"))?;
        let entries = if call.has("R") {
            call.walk(root, LastLink::Keep, |_| true)?
        } else {
            vec![root]
        };
        // Linux clears setuid, and the setgid of a program, even if the owner stays.
        for entry in entries.iter().filter(|entry| !entry.node.is_folder()) {
            let cleared = if entry.node.mode & 0o010 == 0 { 0o4000 } else { 0o6000 };
            if entry.node.mode & cleared != 0 {
                call.at(&entry.path, |tree, path| {
                    tree.set_mode(path, entry.node.mode & !cleared)
                })?;
            }
        }
        Ok(())
    })
}

pub(super) async fn hostname(call: &mut Call<'_>) -> Result {
    if call.operands.is_empty() {
        call.print(format!("{HOST_NAME}\n"))
    } else {
        unsupported("setting the host name")
    }
}

/// No write is ever pending, so `sync` only checks that its files exist.
pub(super) async fn sync(call: &mut Call<'_>) -> Result {
    call.for_each(call.operands.clone(), |call, name| {
        call.entry(name, LastLink::Follow).map(drop).about(name)
    })
}
