//! Switches network interfaces on and off.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};

use super::context;

const LOOPBACK: &str = "lo";
/// `IFF_UP`, in the type of an interface's flags.
const UP: libc::c_short = 1;
/// `IFF_NOARP`.
const NO_ARP: libc::c_short = 0x80;

/// Brings the loopback interface up.
pub fn enable_loopback() -> io::Result<()> {
    set_flags(LOOPBACK, UP)
}

/// Brings an interface up without ARP, so that it sends every packet to its own hardware address.
pub(crate) fn enable_without_arp(name: &str) -> io::Result<()> {
    set_flags(name, UP | NO_ARP)
}

/// Takes down every interface except the loopback.
pub fn disable_all() -> io::Result<()> {
    for name in list_enabled()? {
        let flags = get_flags(&name)?;
        set_flags(&name, flags & !UP).map_err(context(format!("cannot take {name} down")))?;
    }
    Ok(())
}

/// The names of the interfaces that are up, except the loopback.
pub fn list_enabled() -> io::Result<Vec<String>> {
    let table = std::fs::read_to_string("/proc/net/dev").map_err(context("cannot list the interfaces"))?;
    let mut enabled = Vec::new();
    for name in table.lines().filter_map(|row| Some(row.split_once(':')?.0.trim())) {
        if name != LOOPBACK && get_flags(name)? & UP != 0 {
            enabled.push(name.to_owned());
        }
    }
    Ok(enabled)
}

fn get_flags(name: &str) -> io::Result<libc::c_short> {
    flags_ioctl(name, None)
}

fn set_flags(name: &str, flags: libc::c_short) -> io::Result<()> {
    flags_ioctl(name, Some(flags)).map(drop)
}

/// Sets an interface's flags if `new_flags` is given, and returns the flags.
fn flags_ioctl(name: &str, new_flags: Option<libc::c_short>) -> io::Result<libc::c_short> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    let mut request = request_for(name, new_flags.unwrap_or(0));
    let call = if new_flags.is_some() {
        libc::SIOCSIFFLAGS
    } else {
        libc::SIOCGIFFLAGS
    };
    // SAFETY: both ioctls take an `ifreq`, which outlives the call, and both leave flags in its union.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), call as _, &raw mut request) {
            0 => Ok(request.ifr_ifru.ifru_flags),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// The argument of an ioctl about the interface `name`.
pub(crate) fn request_for(name: &str, flags: libc::c_short) -> libc::ifreq {
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    request.ifr_ifru.ifru_flags = flags;
    request
}
