//! What is peculiar to the virtual backend. The conformance suite runs in `testing/contract`.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod behaviour;
mod common;
#[cfg(target_os = "linux")]
mod differential;
mod limits;
mod stopping;
