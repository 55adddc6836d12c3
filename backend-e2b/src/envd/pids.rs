//! Remembers the pid of each program whose stream is open.
//!
//! Requests name a program by its pid, because envd's own search by tag stops at the first process with another tag.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandkit_support::lock;

#[derive(Clone, Default)]
pub(super) struct PidCache {
    pid_by_tag: Arc<Mutex<HashMap<String, u32>>>,
}

impl PidCache {
    pub(super) fn get(&self, tag: &str) -> Option<u32> {
        lock(&self.pid_by_tag).get(tag).copied()
    }

    pub(super) fn entry(&self, tag: &str) -> PidEntry {
        PidEntry {
            cache: self.clone(),
            tag: tag.into(),
        }
    }
}

/// One program's entry, which its stream owns. Dropping the entry clears it, since without the stream nothing would
/// report that the program has exited and its pid may be reused.
pub(super) struct PidEntry {
    cache: PidCache,
    tag: String,
}

impl PidEntry {
    pub(super) fn set(&self, pid: u32) {
        lock(&self.cache.pid_by_tag).insert(self.tag.clone(), pid);
    }

    pub(super) fn clear(&self) {
        lock(&self.cache.pid_by_tag).remove(&self.tag);
    }
}

impl Drop for PidEntry {
    fn drop(&mut self) {
        self.clear();
    }
}
