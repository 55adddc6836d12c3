//! Points the C library's resolver at the link's DNS server.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use sandkit_linux::open_regular;
use sandkit_protocol::config::{ADDED_NAMESERVER, RESOLVER_FILE};

use crate::mounts::is_in_a_mount;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Puts the DNS server before the image's own settings, which a layer then keeps without that addition.
pub(crate) fn add_nameserver() -> io::Result<()> {
    let path = Path::new(RESOLVER_FILE);
    if is_in_a_mount(Path::new("/etc"))? {
        return Ok(());
    }
    // Images often have a link to a file that only a running systemd would write.
    if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
        fs::remove_file(path).ok();
        return File::create_new(path)?.write_all(ADDED_NAMESERVER.as_bytes());
    }
    let mut settings = Vec::new();
    // A container engine's file has the host's or the cluster's search domains, which mean nothing here.
    if !is_in_a_mount(path)? {
        open_regular(path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut settings)?;
    }
    if settings.len() as u64 > MAX_FILE_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    if settings.starts_with(ADDED_NAMESERVER.as_bytes()) {
        return Ok(());
    }
    fs::write(path, [ADDED_NAMESERVER.as_bytes(), &settings].concat())
}

/// Whether `path` is the resolver's file, and holds nothing but what the agent wrote.
pub(crate) fn is_as_written(path: &Path) -> bool {
    path == Path::new(RESOLVER_FILE)
        && path
            .metadata()
            .is_ok_and(|metadata| metadata.len() == ADDED_NAMESERVER.len() as u64)
        && fs::read(path).is_ok_and(|text| text == ADDED_NAMESERVER.as_bytes())
}
