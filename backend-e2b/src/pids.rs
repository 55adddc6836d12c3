//! The pids of programs whose streams are open. envd's own search by tag stops at the first other tag.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone, Default)]
pub(crate) struct Pids(Arc<Mutex<HashMap<String, u32>>>);

/// Forgets its pid when it is dropped, since nothing then tells when that is used again.
pub(crate) struct Entry(Pids, String);

impl Pids {
    fn all(&self) -> MutexGuard<'_, HashMap<String, u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get(&self, tag: &str) -> Option<u32> {
        self.all().get(tag).copied()
    }

    pub(crate) fn entry(&self, tag: &str) -> Entry {
        Entry(self.clone(), tag.into())
    }
}

impl Entry {
    pub(crate) fn set(&self, pid: Option<u32>) {
        match pid {
            Some(pid) => self.0.all().insert(self.1.clone(), pid),
            None => self.0.all().remove(&self.1),
        };
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.set(None);
    }
}
