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
