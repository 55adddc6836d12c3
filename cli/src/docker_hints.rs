//! Tells a user who typed one of Docker's forms that sandkit lacks what to type instead.

use clap::error::{ContextKind, ErrorKind};

/// The advice to print after `error`, if its cause is a habit from Docker.
pub(crate) fn hint_for(error: &clap::Error) -> Option<&'static str> {
    // The usage reads `Usage: sandkit COMMAND …`, or `Usage: sandkit [OPTIONS] …` if no command was recognised.
    let usage = error.get(ContextKind::Usage)?.to_string();
    let command = usage.split_whitespace().nth(2)?;
    match error.kind() {
        ErrorKind::UnknownArgument => hint_for_argument(command, &error.get(ContextKind::InvalidArg)?.to_string()),
        ErrorKind::InvalidSubcommand if command == "[OPTIONS]" => {
            hint_for_command(&error.get(ContextKind::InvalidSubcommand)?.to_string())
        }
        _ => None,
    }
}

fn hint_for_command(command: &str) -> Option<&'static str> {
    match command {
        "rmi" => Some("`sandkit images rm NAME` deletes an image"),
        "pull" => Some("`sandkit images pull IMAGE` pulls an image"),
        "kill" => Some("`sandkit rm ID` tears a sandbox down"),
        "inspect" => Some("`sandkit ls --json` describes each sandbox"),
        "logs" => Some("`sandkit log ID` prints a sandbox's record, and with --entrypoint its entry point's output"),
        "stats" | "top" => Some("`sandkit log ID --usage` prints a sandbox's processes and what they use"),
        _ => None,
    }
}

fn hint_for_argument(command: &str, argument: &str) -> Option<&'static str> {
    let is_flag = argument.starts_with('-');
    match (command, argument) {
        ("ls" | "rm", "--filter") => Some("`--label KEY=VALUE` chooses sandboxes by a label"),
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
