//! Tells a user who typed one of Docker's forms that sandkit lacks what to type instead.

use clap::error::{ContextKind, ErrorKind};

/// The advice to print after `error`, if its cause is a habit from Docker.
pub(crate) fn hint_for(error: &clap::Error) -> Option<&'static str> {
    if error.kind() != ErrorKind::UnknownArgument {
        return None;
    }
    let argument = error.get(ContextKind::InvalidArg)?.to_string();
    // The usage reads `Usage: sandkit COMMAND …`.
    let usage = error.get(ContextKind::Usage)?.to_string();
    let command = usage.split_whitespace().nth(2)?;
    let is_flag = argument.starts_with('-');
    match (command, argument.as_str()) {
        ("run", "-d" | "--detach") => {
            Some("`sandkit create` starts a sandbox that stays, and `sandkit exec -d` a command in it")
        }
        ("run" | "create", "-p" | "--publish") => Some("`sandkit expose ID PORT` publishes a sandbox's port"),
        ("create", "-i" | "-t") => Some("a sandbox stays up without a terminal; `sandkit exec -it ID sh` opens one"),
        ("run", _) if !is_flag => Some("write it as `sandkit run --image IMAGE -- PROGRAM ARG…`"),
        ("create", _) if !is_flag => Some("write it as `sandkit create --image IMAGE`"),
        _ => None,
    }
}
