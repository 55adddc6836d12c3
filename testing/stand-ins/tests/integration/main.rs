//! The backends for hosted services, against their mock servers.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod e2b_faults;
mod e2b_requests;
mod e2b_service;
mod hosted_clients;
mod hosted_faults;
mod hosted_plans;
mod hosted_workspaces;
mod modal_client;
mod modal_connections;
mod modal_faults;
mod modal_sandboxes;
mod vercel_service;
