//! Finds, verifies, unpacks and caches images.
//!
//! This crate is internal to sandkit: any release may change it.

mod cache;
mod folder;
mod image;
mod layer;
mod links;
mod unpack;

pub use cache::Store;
pub use image::Image;
pub use links::resolve_links;
