//! Switches network interfaces on and off.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};

use super::context;

const LOOPBACK: &str = "lo";
const UP: libc::c_short = 1;

pub fn raise_loopback() -> io::Result<()> {
    flags(LOOPBACK, Some(UP)).map(drop)
}

/// Takes down every interface but the loopback.
pub fn lower_all() -> io::Result<()> {
    for name in raised()? {
        flags(&name, Some(flags(&name, None)? & !UP)).map_err(context(format!("cannot take {name} down")))?;
    }
    Ok(())
}

/// The interfaces that are up, but for the loopback.
pub fn raised() -> io::Result<Vec<String>> {
    let table = std::fs::read_to_string("/proc/net/dev").map_err(context("cannot list the interfaces"))?;
    let mut raised = Vec::new();
    for name in table.lines().filter_map(|row| Some(row.split_once(':')?.0.trim())) {
        if name != LOOPBACK && flags(name, None)? & UP != 0 {
            raised.push(name.to_owned());
        }
    }
    Ok(raised)
}

/// Reads an interface's flags, or sets them.
fn flags(name: &str, wanted: Option<libc::c_short>) -> io::Result<libc::c_short> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, letter) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *place = libc::c_char::from_ne_bytes([letter]);
    }
    request.ifr_ifru.ifru_flags = wanted.unwrap_or(0);
    let call = if wanted.is_some() {
        libc::SIOCSIFFLAGS
    } else {
        libc::SIOCGIFFLAGS
    };
    // SAFETY: the request is of the kind that both calls take, and outlives them. Both leave flags in its union.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), call as _, &raw mut request) {
            0 => Ok(request.ifr_ifru.ifru_flags),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
