//! What is peculiar to bubblewrap. The conformance suite runs in `testing/contract`.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod common;
mod host;
