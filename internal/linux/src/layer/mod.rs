//! Finds a sandbox's file changes, packs them as an OCI layer, and applies such a layer.
//!
//! [`find_candidates`] lists the paths that may differ from the image, and a [`Packer`] turns them into a tar.
//! The agent calls both directly. On the host, [`run`] does the same in a process of its own.

mod apply;
mod candidates;
mod file_content;
mod pack;
mod role;
mod tree;

pub use apply::{Applier, apply};
pub use candidates::{OpaqueMarks, Walk, find_candidates, walk_candidates, walk_subtrees};
pub use pack::{Format, Packer};
pub use role::run;
