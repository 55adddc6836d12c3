//! Small mechanisms that several of sandkit's crates need, each written once.
//!
//! This crate is internal to sandkit: any release may change it.

#![forbid(unsafe_code)]

mod backoff;
mod cleanup;
mod escaped_path;
pub mod invocation;
mod setting;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use backoff::Backoff;
pub use cleanup::{CleanupGuard, LogFailure};
pub use escaped_path::EscapedPath;
pub use setting::{InvalidValue, Setting, parse_duration};

/// Locks `mutex`, even if a thread panicked while holding it.
///
/// No mutex in sandkit guards data that a panic could leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
