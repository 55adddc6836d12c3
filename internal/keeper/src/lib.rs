//! The keeper: a host process that starts and removes one sandbox, and the client that talks to the keeper.
//!
//! The keeper creates the sandbox's folder and cgroups, starts the runtime, connects clients to the
//! agent, and removes everything at the end. A client that dies at any moment therefore leaves nothing.
//!
//! | Module | Feature | Runs in | Job |
//! |---|---|---|---|
//! | `server` | `program` | The static program | Is the keeper |
//! | `client` | `client` | The user's process | Starts, finds, asks and sweeps keepers |
//! | `log_tail` | Either | Both | Quotes the end of `keeper.log` in errors |
//!
//! The two sides exchange the messages of [`sandkit_protocol::plan`].
//!
//! This crate is internal to sandkit: any release may change it.

#![cfg(all(target_os = "linux", any(feature = "client", feature = "program")))]

#[cfg(feature = "client")]
pub mod client;
pub mod log_tail;
#[cfg(feature = "program")]
pub mod server;
