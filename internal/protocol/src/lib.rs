//! What sandkit's client, keeper and agent say to each other, and the format of a layer.
//!
//! This crate is internal to sandkit: any release may change it.

pub mod accounts;
pub mod boot;
pub mod layer;
pub mod machine;
#[cfg(target_os = "linux")]
pub mod parcel;
pub mod plan;
pub mod pod;
mod role;
pub mod wire;

pub use role::Role;
