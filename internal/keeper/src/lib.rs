//! The keeper: a host process that owns one sandbox, and the client that talks to the keeper.
//!
//! This crate is internal to sandkit: any release may change it.

#![cfg(target_os = "linux")]

#[cfg(feature = "program")]
pub mod server;
