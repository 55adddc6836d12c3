//! Lists the mount points that the agent sees.

use std::{fs, io};

use sandkit_protocol::wire::ByteString;

/// The index of the mount point in a line of `mountinfo`.
const MOUNT_POINT_FIELD: usize = 4;

/// Every mount point except the root.
pub(crate) fn mount_points() -> io::Result<Vec<ByteString>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let points = table
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.split(|byte| *byte == b' ').nth(MOUNT_POINT_FIELD));
    Ok(points.filter(|point| *point != b"/").map(unescape).collect())
}

/// Whether `path`, which must exist, leads to a mount other than the root.
pub(crate) fn is_in_a_mount(path: &std::path::Path) -> io::Result<bool> {
    let real_path = path.canonicalize()?;
    Ok(mount_points()?
        .iter()
        .any(|point| real_path.starts_with(point.as_path())))
}

/// The kernel writes a space, and a few other bytes, as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> ByteString {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = text {
        if *first == b'\\'
            && let Some((digits, after_digits)) = rest.split_at_checked(3)
            && let Some(byte) = parse_octal(digits)
        {
            bytes.push(byte);
            text = after_digits;
        } else {
            bytes.push(*first);
            text = rest;
        }
    }
    ByteString(bytes)
}

fn parse_octal(digits: &[u8]) -> Option<u8> {
    u8::from_str_radix(std::str::from_utf8(digits).ok()?, 8).ok()
}
