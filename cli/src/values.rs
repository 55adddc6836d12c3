//! Parses the values of flags.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit::{Error, ErrorKind, Mount, Result, SnapshotId, Tmpfs};

use crate::resolve;

/// The value of `--timeout`.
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

/// The value of `--from`.
#[derive(Debug, Clone)]
pub(crate) enum SnapshotOrArchive {
    /// A snapshot's id, the start of one, or else the name of a missing file.
    Snapshot(String),
    Archive(PathBuf),
}

pub(crate) fn snapshot_or_archive(text: OsString) -> Result<SnapshotOrArchive> {
    // An existing file wins over an id, since a likely file name such as `my-snap-1` also parses as an id.
    if !Path::new(&text).is_file()
        && let Some(id) = text.to_str()
    {
        if let Some(sandbox) = resolve::as_id(id) {
            let message = "that is a sandbox's id, and no snapshot or file";
            let fix = format!("copy it with `sandkit fork {sandbox}`");
            return Err(Error::new(ErrorKind::InvalidInput, message).with_fix(fix));
        }
        if id.parse::<SnapshotId>().is_ok() || (!Path::new(id).exists() && !id.contains(['/', '.'])) {
            return Ok(SnapshotOrArchive::Snapshot(id.to_owned()));
        }
    }
    Ok(SnapshotOrArchive::Archive(text.into()))
}

pub(crate) fn key_and_value(text: &str) -> Result<(String, String)> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err(malformed("KEY=VALUE")),
    }
}

/// As in Docker, a key alone gets an empty value.
pub(crate) fn label(text: &str) -> Result<(String, String)> {
    if text.is_empty() || text.contains('=') {
        return key_and_value(text);
    }
    Ok((text.to_owned(), String::new()))
}

pub(crate) fn backend_and_price(text: &str) -> Result<(String, f64)> {
    let parsed = text
        .split_once('=')
        .and_then(|(backend, price)| Some((backend.into(), price.trim().parse().ok()?)));
    parsed.ok_or_else(|| malformed("BACKEND=NUMBER, as in e2b=0.000028"))
}

/// The value of `--copy-in` or `--copy-out`.
///
/// Only the host path may hold colons, since the user cannot always choose that path.
#[derive(Debug, Clone)]
pub(crate) struct CopyPaths {
    pub(crate) host: PathBuf,
    pub(crate) guest: String,
}

pub(crate) fn host_and_guest(text: &str) -> Result<CopyPaths> {
    let (host, guest) = text
        .rsplit_once(':')
        .filter(has_both_parts)
        .ok_or_else(|| malformed("HOST:GUEST"))?;
    Ok(CopyPaths {
        host: host.into(),
        guest: guest.into(),
    })
}

pub(crate) fn guest_and_host(text: &str) -> Result<CopyPaths> {
    let (guest, host) = text
        .split_once(':')
        .filter(has_both_parts)
        .ok_or_else(|| malformed("GUEST:HOST"))?;
    Ok(CopyPaths {
        host: host.into(),
        guest: guest.into(),
    })
}

pub(crate) fn mount(text: &str) -> Result<Mount> {
    let is_writable = text.ends_with(":rw");
    let paths = text.strip_suffix(":rw").or(text.strip_suffix(":ro")).unwrap_or(text);
    let (host, guest) = paths
        .rsplit_once(':')
        .filter(|(host, guest)| !host.is_empty() && guest.starts_with('/'))
        .ok_or_else(|| malformed("HOST:/GUEST or HOST:/GUEST:rw"))?;
    if is_writable {
        Ok(Mount::writable(host, guest))
    } else {
        Ok(Mount::read_only(host, guest))
    }
}

pub(crate) fn volume(text: &str) -> Result<Mount> {
    let paths = text.strip_suffix(":rw").or(text.strip_suffix(":ro")).unwrap_or(text);
    // An option of Docker's such as `:z` must not become a part of the path.
    let (name, guest) = paths
        .split_once(':')
        .filter(|(name, guest)| !name.is_empty() && guest.starts_with('/') && !guest.contains(':'))
        .ok_or_else(|| malformed("SOURCE:/PATH or SOURCE:/PATH:ro"))?;
    let mount = if name.starts_with(['/', '.']) {
        Mount::writable(name, guest)
    } else if name.starts_with('~') || name.contains('/') {
        let error = Error::new(
            ErrorKind::InvalidInput,
            "that is neither a volume's name nor a host path",
        );
        return Err(error.with_fix("start a host path with / or ./"));
    } else {
        Mount::volume(name, guest)
    };
    Ok(if text.ends_with(":ro") {
        mount.into_read_only()
    } else {
        mount
    })
}

pub(crate) fn tmpfs(text: &str) -> Result<Mount> {
    Ok(match text.split_once(':') {
        Some((guest, size)) => Mount::tmpfs(guest, Tmpfs::new().size(size.trim_start_matches("size=").parse()?)),
        None => Mount::tmpfs(text, Tmpfs::new()),
    })
}

/// `KEY=VALUE`, or `KEY` for the value of this process's variable.
pub(crate) fn given_or_inherited(text: &str) -> Result<(String, String)> {
    if text.is_empty() || text.contains('=') {
        return key_and_value(text);
    }
    let not_set = |_| {
        Error::new(
            ErrorKind::InvalidInput,
            format!("the variable {} is not set to text", text.escape_debug()),
        )
    };
    Ok((text.to_owned(), std::env::var(text).map_err(not_set)?))
}

/// The value of `--forward`.
#[derive(Debug, Clone)]
pub(crate) struct PortForward {
    pub(crate) guest_port: u16,
    /// `HOST:PORT`.
    pub(crate) target: String,
}

pub(crate) fn port_forward(text: &str) -> Result<PortForward> {
    if let Some((guest_port, target)) = text.split_once(':')
        && let Ok(guest_port) = guest_port.parse()
        && target.contains(':')
    {
        let target = target.to_owned();
        return Ok(PortForward { guest_port, target });
    }
    Err(malformed("5432:db.example.com:5432"))
}

/// The value of `expose --listen`.
pub(crate) fn listen_address(text: &str) -> Result<SocketAddr> {
    let port_on_loopback = text.strip_prefix("localhost:").unwrap_or(text);
    match port_on_loopback.parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text
            .parse()
            .map_err(|_| malformed("8080, 127.0.0.1:8080 or [::1]:8080")),
    }
}

fn has_both_parts((left, right): &(&str, &str)) -> bool {
    !left.is_empty() && !right.is_empty()
}

fn malformed(expected_form: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("write it as {expected_form}"))
}
