//! Both ends of the protocol, over pipes in memory.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod resumable_stream;
mod wire;
