//! `SupervisedDriver` and its Perl scripts, run by the real `perl` under bubblewrap.

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod bubblewrap;
mod commands;
mod files;
mod first_release;
mod mirror;
mod output;
mod payloads;
mod ports;
mod prepare;
mod sandbox;
mod transport;
