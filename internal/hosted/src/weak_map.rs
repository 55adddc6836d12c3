//! Values that are shared by key, and forgotten once nothing uses them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use sandkit_support::lock;

/// Gives all current users of a key the same value, such as one lock for each process.
#[derive(Debug)]
pub struct WeakMap<T> {
    values: Mutex<HashMap<String, Weak<T>>>,
}

impl<T> Default for WeakMap<T> {
    fn default() -> Self {
        Self {
            values: Mutex::default(),
        }
    }
}

impl<T> WeakMap<T> {
    /// The value that is in use for `key`, or else a new one from `create`.
    pub fn get_or_create(&self, key: &str, create: impl FnOnce() -> T) -> Arc<T> {
        let mut values = lock(&self.values);
        if let Some(value) = values.get(key).and_then(Weak::upgrade) {
            return value;
        }
        values.retain(|_, value| value.strong_count() > 0);
        let value = Arc::new(create());
        values.insert(key.into(), Arc::downgrade(&value));
        value
    }
}
