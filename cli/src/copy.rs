//! `cp`, `--copy-in` and `--copy-out`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use sandkit::{Error, ErrorKind, Files, GuestPath, Result, SandboxId, Transfer};

use crate::args::CpArgs;
use crate::lifecycle::Choice;
use crate::{checkout, print, streams};

enum Side {
    Stream,
    Host(PathBuf),
    Guest(SandboxId, GuestPath),
}

impl Side {
    fn parse(text: &OsStr) -> Self {
        let mut parts = text.as_bytes().splitn(2, |byte| *byte == b':');
        let id = parts.next().and_then(|id| std::str::from_utf8(id).ok()?.parse().ok());
        match id.zip(parts.next()) {
            Some((id, b"")) => Self::Guest(id, ".".into()),
            Some((id, path)) => Self::Guest(id, path.into()),
            None if text == "-" => Self::Stream,
            None => Self::Host(text.into()),
        }
    }
}

pub(crate) async fn cp(backend: &Choice, args: CpArgs) -> Result<u8> {
    match (Side::parse(&args.source), Side::parse(&args.target)) {
        (Side::Host(host), Side::Guest(id, guest)) => {
            let sandbox = backend.connect(&id).await?;
            upload(&sandbox.files(), &host, guest).await?;
            checkout::save(&sandbox).await?;
        }
        (Side::Stream, Side::Guest(id, guest)) => {
            let sandbox = backend.connect(&id).await?;
            sandbox.files().write_stream(guest, streams::stdin_chunks()).await?;
            checkout::save(&sandbox).await?;
        }
        (Side::Guest(id, guest), Side::Host(host)) => {
            download(&backend.connect(&id).await?.files(), guest, &host).await?
        }
        (Side::Guest(id, guest), Side::Stream) => return show(&backend.connect(&id).await?.files(), guest).await,
        _ => {
            return Err(Error::new(ErrorKind::InvalidInput, "exactly one side must be ID:PATH")
                .with_fix("`sandkit ls` lists the ids; start a host path that holds a colon with ./"));
        }
    }
    Ok(0)
}

async fn show(files: &Files, guest: GuestPath) -> Result<u8> {
    let mut chunks = files.read_stream(guest).await?;
    while let Some(chunk) = chunks.try_next().await? {
        if print::code_after(streams::write(std::io::stdout(), chunk).await)? != 0 {
            return Ok(print::BROKEN_PIPE);
        }
    }
    Ok(0)
}

/// As with `cp`, a file goes inside a target that is a folder or ends in a slash.
pub(crate) async fn upload(files: &Files, host: &Path, guest: GuestPath) -> Result<()> {
    if host.is_dir() {
        return files.upload_dir(host, guest).await.map(report_skipped);
    }
    let inside = guest.as_bytes().ends_with(b"/") || is_folder(files, &guest).await?;
    let name = host.file_name().filter(|_| inside).map_or(&[][..], OsStr::as_bytes);
    files.upload_file(host, guest.join(name)).await
}

pub(crate) async fn download(files: &Files, guest: GuestPath, host: &Path) -> Result<()> {
    if is_folder(files, &guest).await? {
        return files.download_dir(guest, host).await.map(report_skipped);
    }
    let inside = host.as_os_str().as_bytes().ends_with(b"/") || host.is_dir();
    match guest.file_name().filter(|_| inside) {
        Some(name) => {
            files
                .download_file(guest, host.join(OsStr::from_bytes(name.as_bytes())))
                .await
        }
        None => files.download_file(guest, host).await,
    }
}

async fn is_folder(files: &Files, path: &GuestPath) -> Result<bool> {
    files.exists(path.join(".")).await
}

fn report_skipped(transfer: Transfer) {
    for path in transfer.skipped {
        print::note(format_args!(
            "{path} was not copied: it is a socket, a pipe or a device"
        ));
    }
}
