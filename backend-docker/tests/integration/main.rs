//! What is peculiar to Docker. The conformance suite runs in `testing/contract`.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod channel;
mod common;
mod disguise;
mod engine;
mod leaks;
mod other_engines;
