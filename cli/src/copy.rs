//! `cp`, `--copy-in` and `--copy-out`: copy files between the host and a sandbox.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use sandkit::{Error, ErrorKind, Files, GuestPath, Result, SandboxId, Transfer, Upload};

use crate::args::{CpArgs, ExcludeArgs};
use crate::backends::BackendChoice;
use crate::resolve::SandboxFinder;
use crate::{checkout, features, print, streams};

/// The source or the target of `cp`.
enum Location {
    /// `-`, for stdin or stdout.
    Stdio,
    Host(PathBuf),
    Guest(SandboxId, GuestPath),
}

impl Location {
    /// Parses and resolves the source and the target.
    async fn find_both(choice: &BackendChoice, texts: [&OsStr; 2]) -> Result<(Self, Self)> {
        let [source, target] = texts;
        // If both sides have a colon, one may be a host path such as `backup:monday`.
        let may_be_host_path = texts.iter().all(|text| split_sandbox(text).is_some());
        let mut finder = SandboxFinder::new(choice);
        let mut find = async |text: &OsStr| match split_sandbox(text) {
            Some((sandbox, path)) => match finder.find(sandbox).await {
                Err(error) if error.kind() == ErrorKind::NotFound && may_be_host_path => Ok(Self::Host(text.into())),
                found => found.map(|id| Self::Guest(id, path)),
            },
            None if text == "-" => Ok(Self::Stdio),
            None => Ok(Self::Host(text.into())),
        };
        Ok((find(source).await?, find(target).await?))
    }
}

/// Splits `ID:PATH`. As in Docker, what starts with `.` or has a `/` before its colon is a host path.
fn split_sandbox(text: &OsStr) -> Option<(&str, GuestPath)> {
    let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':');
    let sandbox = std::str::from_utf8(parts.next()?).ok()?;
    let path = parts.next()?;
    if sandbox.starts_with('.') || sandbox.contains('/') {
        return None;
    }
    Some((sandbox, if path.is_empty() { ".".into() } else { path.into() }))
}

/// The ignore rules in the flags. Refuses any if the command uploads nothing from the host.
pub(crate) fn exclusions(args: ExcludeArgs, uploads: bool) -> Result<Upload> {
    let has_rules = args.gitignore || !args.exclude.is_empty() || !args.exclude_from.is_empty();
    if has_rules && !uploads {
        let message = "--exclude, --exclude-from and --gitignore apply only to what is copied into a sandbox";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let mut upload = Upload::new();
    for file in args.exclude_from {
        upload = upload.exclude_from(file);
    }
    for pattern in args.exclude {
        upload = upload.exclude(pattern);
    }
    Ok(if args.gitignore { upload.gitignore() } else { upload })
}

pub(crate) async fn cp(choice: &BackendChoice, args: CpArgs) -> Result<u8> {
    features::require_workspaces_if_any_exist()?;
    let call = format!("cp: {}", args.source.display());
    let (source, target) = Location::find_both(choice, [&args.source, &args.target]).await?;
    let exclusions = exclusions(args.exclusions, matches!(source, Location::Host(_)))?;
    match (source, target) {
        (Location::Host(host), Location::Guest(id, guest)) => {
            let sandbox = choice.connect(&id).await?;
            upload(&sandbox.files(), &host, guest, exclusions).await?;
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
pub(crate) async fn upload(files: &Files, host: &Path, guest: GuestPath, exclusions: Upload) -> Result<()> {
    if host.is_dir() {
        let transfer = files.upload_dir_with(host, &guest, exclusions).await?;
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
