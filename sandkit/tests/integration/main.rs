//! Uses the library as a program would.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod examples;
mod interpreter;
mod leaks;
mod quota;
mod readme;
mod registry;
mod tools;
mod workspace_changes;
mod workspace_model;
mod workspace_refresh_model;
