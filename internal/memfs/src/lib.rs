//! The in-memory file system that the virtual backend and the fake share. This crate is no part of sandkit's API, and
//! any release may change it.

#![forbid(unsafe_code)]

pub mod diff;
pub mod files;
pub mod tree;
