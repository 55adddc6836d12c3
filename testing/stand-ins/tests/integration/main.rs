//! The backends for hosted services, against their mock servers.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod e2b_faults;
mod e2b_requests;
mod hosted_clients;
mod hosted_faults;
mod hosted_workspaces;
