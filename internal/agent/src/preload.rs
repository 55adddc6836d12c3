//! Makes `ls` and `stat` work on gVisor from before November 2023.
//!
//! That refuses `AT_NO_AUTOMOUNT`, which coreutils 9.1 always passes. A preloaded library drops the flag.

use std::fs;
use std::io::{self, Read};

use rustix::fs::{AtFlags, CWD, statat};
use rustix::io::Errno;

use sandkit_protocol::boot::PRELOAD;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stat.so"));

/// Installs the library where it is needed, unless the image preloads others.
pub(super) fn settle() -> io::Result<()> {
    let (list, text) = PRELOAD;
    let listed = sandkit_linux::open_regular(list.as_ref()).and_then(|file| io::read_to_string(file.take(4096)));
    let is_needed = statat(CWD, "/", AtFlags::NO_AUTOMOUNT).is_err_and(|cause| cause == Errno::INVAL);
    if is_needed {
        fs::write(text, LIBRARY)?;
    }
    match listed {
        Err(cause) if is_needed && cause.kind() == io::ErrorKind::NotFound => fs::write(list, text),
        // It came with the files of a memory snapshot.
        Ok(listed) if !is_needed && listed == text => fs::remove_file(list),
        _ => Ok(()),
    }
}
