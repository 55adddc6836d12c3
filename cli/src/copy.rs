//! `cp`, `--copy-in` and `--copy-out`: copy files between the host and a sandbox.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use sandkit::{Error, ErrorKind, Files, GuestPath, Result, SandboxId, Transfer};

use crate::args::CpArgs;
use crate::backends::BackendChoice;
use crate::{checkout, features, print, streams};

/// The source or the target of `cp`.
enum Location {
    /// `-`, for stdin or stdout.
    Stdio,
    Host(PathBuf),
    Guest(SandboxId, GuestPath),
}

impl Location {
    fn parse(text: &OsStr) -> Self {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':');
        let id = parts.next().and_then(|id| std::str::from_utf8(id).ok()?.parse().ok());
        match id.zip(parts.next()) {
            Some((id, b"")) => Self::Guest(id, ".".into()),
            Some((id, path)) => Self::Guest(id, path.into()),
            None if text == "-" => Self::Stdio,
            None => Self::Host(text.into()),
        }
    }
}

pub(crate) async fn cp(choice: &BackendChoice, args: CpArgs) -> Result<u8> {
    features::require_workspaces_if_any_exist()?;
    let call = format!("cp: {}", args.source.display());
    match (Location::parse(&args.source), Location::parse(&args.target)) {
        (Location::Host(host), Location::Guest(id, guest)) => {
            let sandbox = choice.connect(&id).await?;
            upload(&sandbox.files(), &host, guest).await?;
            checkout::save(&sandbox, &call).await?;
            Ok(0)
        }
        (Location::Stdio, Location::Guest(id, guest)) => {
            let sandbox = choice.connect(&id).await?;
            sandbox.files().write_stream(guest, streams::stdin_chunks()).await?;
            checkout::save(&sandbox, &call).await?;
            Ok(0)
        }
        (Location::Guest(id, guest), Location::Host(host)) => {
            let sandbox = choice.connect(&id).await?;
            download(&sandbox.files(), guest, &host).await?;
            Ok(0)
        }
        (Location::Guest(id, guest), Location::Stdio) => {
            let sandbox = choice.connect(&id).await?;
            copy_to_stdout(&sandbox.files(), guest).await
        }
        _ => Err(Error::new(ErrorKind::InvalidInput, "exactly one side must be ID:PATH")
            .with_fix("`sandkit ls` lists the ids; start a host path that holds a colon with ./")),
    }
}

async fn copy_to_stdout(files: &Files, guest: GuestPath) -> Result<u8> {
    let mut chunks = files.read_stream(guest).await?;
    while let Some(chunk) = chunks.try_next().await? {
        let written = streams::write(std::io::stdout(), chunk).await;
        if print::code_after(written)? == print::BROKEN_PIPE {
            return Ok(print::BROKEN_PIPE);
        }
    }
    Ok(0)
}

/// Copies a file or a folder's contents in. As with `cp`, a file goes inside a target that is a folder or ends in `/`.
pub(crate) async fn upload(files: &Files, host: &Path, guest: GuestPath) -> Result<()> {
    if host.is_dir() {
        let transfer = files.upload_dir(host, &guest).await?;
        for git_file in &transfer.orphaned_git_files {
            print::note(format_args!(
                "git will not work in the copied worktree or submodule, since {} names its repository by a path that the \
                 sandbox lacks; copy a clone instead",
                guest.join(git_file)
            ));
        }
        report_skipped(transfer);
        return Ok(());
    }
    let is_target_folder = guest.as_bytes().ends_with(b"/") || is_guest_folder(files, &guest).await?;
    let name_in_folder = match host.file_name() {
        Some(name) if is_target_folder => name.as_bytes(),
        _ => b"",
    };
    files.upload_file(host, guest.join(name_in_folder)).await
}

/// Copies a file or a folder's contents out. As with `cp`, a file goes inside a target that is a folder or ends in `/`.
pub(crate) async fn download(files: &Files, guest: GuestPath, host: &Path) -> Result<()> {
    if is_guest_folder(files, &guest).await? {
        return files.download_dir(guest, host).await.map(report_skipped);
    }
    let is_target_folder = host.as_os_str().as_bytes().ends_with(b"/") || host.is_dir();
    let target = match guest.file_name() {
        Some(name) if is_target_folder => host.join(OsStr::from_bytes(name.as_bytes())),
        _ => host.to_owned(),
    };
    files.download_file(guest, target).await
}

/// `PATH/.` exists only for a folder, or for a symbolic link to one.
async fn is_guest_folder(files: &Files, path: &GuestPath) -> Result<bool> {
    files.exists(path.join(".")).await
}

fn report_skipped(transfer: Transfer) {
    for path in transfer.skipped {
        print::note(format_args!(
            "{path} was not copied: it is a socket, a pipe or a device"
        ));
    }
}
