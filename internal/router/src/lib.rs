//! The *router*: a host process that runs a detached sandbox's egress proxy, so that no client has to stay.
//!
//! A client starts the router once the sandbox has a network or a group. The router is then the only one to take
//! connections from the agent, and exits with the sandbox's keeper. Secrets' values reach the router over its socket,
//! and stay in its memory.
//!
//! The router is a static program of its own. Its TLS and DNS code would make the agent, which every sandbox maps,
//! several times larger.
//!
//! | Module | Runs in | Job |
//! |---|---|---|
//! | `messages` | Both | What a client and the router say to each other |
//! | `client` | The user's process | Starts the router, and makes requests of it |
//! | `server`, `environment`, `reports` | The router | Serve clients; give the proxy its policy and group; record its activity |
//!
//! This crate is internal to sandkit: any release may change it. Its serialised names do not change, because a
//! detached sandbox keeps the router of the release that started it.

#![cfg(target_os = "linux")]

mod client;
#[cfg(feature = "program")]
mod environment;
mod messages;
#[cfg(feature = "program")]
mod reports;
#[cfg(feature = "program")]
mod server;

pub use client::{ActivityStream, RouterHandle, RouterWatch};
pub use messages::{RouterRequest, RouterSetup, SecretValue};
#[cfg(feature = "program")]
pub use server::main;
