//! Parses the values of flags.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit::{Error, ErrorKind, Mount, Result, SandboxId, SnapshotId};

#[derive(Debug, Clone, Copy)]
pub(crate) enum Timeout {
    After(Duration),
    Never,
}

pub(crate) fn timeout(text: &str) -> Result<Timeout> {
    if text.eq_ignore_ascii_case("none") {
        Ok(Timeout::Never)
    } else {
        sandkit::parse_duration(text).map(Timeout::After)
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Saved {
    Snapshot(SnapshotId),
    Archive(PathBuf),
}

/// A file wins over an id, since `my-snap-1` is a likely name for one.
pub(crate) fn saved(text: OsString) -> Result<Saved> {
    let id = text
        .to_str()
        .filter(|text| !Path::new(text).is_file())
        .unwrap_or_default();
    match (id.parse(), id.parse::<SandboxId>()) {
        (Ok(snapshot), _) => Ok(Saved::Snapshot(snapshot)),
        (_, Ok(sandbox)) if sandkit::registry().names().any(|name| name == sandbox.backend()) => Err(Error::new(
            ErrorKind::InvalidInput,
            "that is a sandbox's id, and no snapshot or file",
        )
        .with_fix(format!("copy it with `sandkit fork {sandbox}`"))),
        _ => Ok(Saved::Archive(text.into())),
    }
}

pub(crate) fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text
        .split_once('=')
        .filter(|(key, _)| !key.is_empty())
        .ok_or_else(|| malformed("KEY=VALUE"))?;
    Ok((key.to_owned(), value.to_owned()))
}

/// The host's side may hold colons, since the user cannot always choose it.
pub(crate) fn host_and_guest(text: &str) -> Result<(PathBuf, String)> {
    let (host, guest) = both(text.rsplit_once(':')).ok_or_else(|| malformed("HOST:GUEST"))?;
    Ok((host.into(), guest.into()))
}

pub(crate) fn guest_and_host(text: &str) -> Result<(String, PathBuf)> {
    let (guest, host) = both(text.split_once(':')).ok_or_else(|| malformed("GUEST:HOST"))?;
    Ok((guest.into(), host.into()))
}

pub(crate) fn mount(text: &str) -> Result<Mount> {
    let writable = text.strip_suffix(":rw");
    let paths = both(writable.or(text.strip_suffix(":ro")).unwrap_or(text).rsplit_once(':'));
    let (host, guest) = paths
        .filter(|(_, guest)| guest.starts_with('/'))
        .ok_or_else(|| malformed("HOST:/GUEST or HOST:/GUEST:rw"))?;
    Ok(if writable.is_some() {
        Mount::writable(host, guest)
    } else {
        Mount::read_only(host, guest)
    })
}

pub(crate) fn forward(text: &str) -> Result<(u16, String)> {
    let parts = text
        .split_once(':')
        .and_then(|(port, target)| Some((port.parse().ok()?, target.to_owned())));
    parts
        .filter(|(_, target)| target.contains(':'))
        .ok_or_else(|| malformed("5432:db.example.com:5432"))
}

fn both<'a>(parts: Option<(&'a str, &'a str)>) -> Option<(&'a str, &'a str)> {
    parts.filter(|(first, second)| !first.is_empty() && !second.is_empty())
}

fn malformed(form: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("write it as {form}"))
}
