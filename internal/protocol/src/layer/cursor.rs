//! How a capture tells, without reading a file, that an earlier capture has the file already.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

/// The coarsest file systems round a time to this many seconds.
const MAX_ROUNDING_SECONDS: i64 = 2;

/// Identifies one version of a file. No workload can set a file's ctime.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp {
    /// The inode's number.
    pub inode: u64,
    /// The ctime.
    pub changed: Time,
}

impl Stamp {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.split(' ');
        Some(Self {
            inode: numbers.next()?.parse().ok()?,
            changed: (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?),
        })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, nanos) = self.changed;
        write!(f, "{} {seconds} {nanos}", self.inode)
    }
}

/// What the next capture needs to know of a capture.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cursor {
    /// The file system's clock when the capture began.
    pub time: Time,
    /// The files that had a shared, writable mapping then. A write through such a mapping may leave the ctime alone.
    pub mapped_inodes: Vec<u64>,
}

impl Cursor {
    /// Whether the file is as that capture found it.
    ///
    /// A file that changed in the very tick of the capture does not count, since a later write in that tick would
    /// have given it the same ctime.
    pub fn has_seen(&self, stamp: Stamp) -> bool {
        let latest_change = match stamp.changed {
            (seconds, 0) => (seconds.saturating_add(MAX_ROUNDING_SECONDS), 0),
            exact => exact,
        };
        latest_change < self.time && !self.mapped_inodes.contains(&stamp.inode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_cannot_have_changed_unseen_has_been_seen() {
        let cursor = Cursor {
            time: (10, 500),
            mapped_inodes: vec![2],
        };
        let has_seen = |inode, changed| cursor.has_seen(Stamp { inode, changed });
        assert!(has_seen(1, (10, 499)) && has_seen(1, (8, 0)));
        assert!(!has_seen(1, (10, 500)) && !has_seen(1, (9, 0)) && !has_seen(2, (1, 1)));
    }
}
