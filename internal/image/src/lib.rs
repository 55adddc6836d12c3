//! Finds, pulls, verifies, unpacks and caches images.
//!
//! This crate is internal to sandkit: any release may change it.

mod config;
mod credentials;
mod digest;
mod disk;
mod failure;
mod folder;
mod layer;
mod layout;
mod links;
mod manifest;
mod registry;
mod save;
mod source;
mod store;
mod unpack;

pub use config::{Config, require_base};
pub use credentials::Login;
pub use disk::DiskTools;
pub use links::resolve_links;
pub use manifest::own_architecture;
pub use registry::{refusal, with_retries};
pub use source::{Local, Remote, Source};
pub use store::{Form, Freshness, Root, Store};
