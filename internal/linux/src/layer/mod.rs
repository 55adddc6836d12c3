//! Finds a sandbox's file changes, packs them as an OCI layer, and applies such a layer.

mod apply;
mod pack;
mod role;
mod survey;

pub use {apply::apply, pack::Packer, role::run, survey::survey};
