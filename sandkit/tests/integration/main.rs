//! Uses the library as a program would.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod examples;
mod interpreter;
mod leaks;
mod library;
mod middleware;
mod quota;
mod readme;
mod registry;
mod sessions;
mod tools;
mod workspace_changes;
mod workspace_model;
mod workspace_refresh_model;
