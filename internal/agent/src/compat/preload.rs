//! Makes `ls`, `stat` and `setsid` work on gVisor from before November 2023.
//!
//! Those versions refuse `AT_NO_AUTOMOUNT`, which coreutils 9.1 always passes. A preloaded library drops the flag.
//! The library's source is this crate's `preload/stat.rs`.

use std::fs;
use std::io::{self, Read};

use rustix::fs::{AtFlags, CWD, statat};
use rustix::io::Errno;
use sandkit_linux::open_regular;
use sandkit_protocol::config::{PRELOAD_LIBRARY, PRELOAD_LIST};

const LIBRARY_BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stat.so"));
const MAX_LIST_SIZE: u64 = 4096;

/// Installs the library if this kernel needs it, unless the image has a preload list of its own.
pub(crate) fn install_if_needed() -> io::Result<()> {
    let list = open_regular(PRELOAD_LIST.as_ref()).and_then(|file| io::read_to_string(file.take(MAX_LIST_SIZE)));
    let is_needed = statat(CWD, "/", AtFlags::NO_AUTOMOUNT).is_err_and(|cause| cause == Errno::INVAL);
    if is_needed {
        fs::write(PRELOAD_LIBRARY, LIBRARY_BYTES)?;
    }
    match list {
        Err(cause) if is_needed && cause.kind() == io::ErrorKind::NotFound => fs::write(PRELOAD_LIST, PRELOAD_LIBRARY),
        // The list came with the files of a memory snapshot from an old gVisor.
        Ok(list) if !is_needed && list == PRELOAD_LIBRARY => fs::remove_file(PRELOAD_LIST),
        _ => Ok(()),
    }
}
