//! Makes `localhost` and the sandbox's own name resolve, whatever the image's `/etc/hosts` holds.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sandkit_linux::open_regular;
use sandkit_protocol::config::{ADDED_HOSTS, DEFAULT_HOSTS, HOSTNAME_FILE, HOSTNAME_TEXT, HOSTS_FILE};

use crate::mounts::is_in_a_mount;

const OWN_NAMES: [&[u8]; 2] = [b"localhost", b"sandbox"];
/// How much of the file is searched for the names.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;

pub(crate) fn ensure_own_names() -> io::Result<()> {
    let mut text = Vec::new();
    match open_regular(Path::new(HOSTS_FILE)) {
        Ok(file) => drop(file.take(MAX_SEARCHED_BYTES).read_to_end(&mut text)?),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => fs::create_dir_all("/etc")?,
        Err(cause) => return Err(cause),
    }
    if text.is_empty() {
        return fs::write(HOSTS_FILE, DEFAULT_HOSTS);
    }
    // A mounted file is the user's own or the container engine's.
    if OWN_NAMES.iter().all(|name| has_name(&text, name)) || is_in_a_mount(Path::new(HOSTS_FILE))? {
        return Ok(());
    }
    File::options()
        .append(true)
        .open(HOSTS_FILE)?
        .write_all(ADDED_HOSTS.as_bytes())
}

/// Writes `/etc/hostname` if the image has none, unless `/etc` is a mount.
pub(crate) fn ensure_hostname_file() -> io::Result<()> {
    if fs::exists(HOSTNAME_FILE)? || fs::metadata("/etc")?.dev() != fs::metadata("/")?.dev() {
        return Ok(());
    }
    File::create_new(HOSTNAME_FILE)?.write_all(HOSTNAME_TEXT.as_bytes())
}

/// The addresses that the sandbox's own `/etc/hosts` gives to `name`.
pub(crate) fn addresses_of(name: &str) -> Vec<IpAddr> {
    let mut text = Vec::new();
    if let Ok(file) = open_regular(Path::new(HOSTS_FILE)) {
        file.take(MAX_SEARCHED_BYTES).read_to_end(&mut text).ok();
    }
    lines_with_name(&text, name.as_bytes())
        .filter_map(|line| str::from_utf8(line).ok()?.split_whitespace().next()?.parse().ok())
        .collect()
}

fn has_name(hosts: &[u8], name: &[u8]) -> bool {
    lines_with_name(hosts, name).next().is_some()
}

/// The lines that have `name`, without their comments.
fn lines_with_name<'a>(hosts: &'a [u8], name: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    hosts
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.split(|byte| *byte == b'#').next())
        .filter(|line| {
            line.split(u8::is_ascii_whitespace)
                .any(|word| word.eq_ignore_ascii_case(name))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_word_outside_a_comment_is_a_name() {
        assert!(has_name(b"::1 a\n127.0.0.1\tb sandbox\r\n", b"sandbox"));
        assert!(!has_name(b"127.0.0.1 sandbox.test # sandbox\n", b"sandbox"));
    }
}
