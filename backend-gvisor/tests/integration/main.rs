//! What is peculiar to gVisor. The conformance suite runs in `testing/contract`.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod common;
mod memory_snapshots;
mod runtime;
