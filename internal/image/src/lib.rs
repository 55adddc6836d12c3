//! Finds, pulls, verifies, unpacks and caches images.
//!
//! This crate is internal to sandkit: any release may change it.
//!
//! [`Source::parse`] tells a path from a registry reference. [`Store::ensure`] then returns the image from the cache,
//! after reading or pulling its layers and unpacking them if need be.
//!
//! | Module | Job |
//! |---|---|
//! | `source` | Parses an image's name |
//! | `store`, `cache`, `entry_builder`, `entry_metadata` | The cache's interface, its folders, new entries, and each entry's description |
//! | `committed`, `transfer` | The images that have local names; inspecting, tagging and saving any image |
//! | `registry`, `credentials`, `mirrors`, `pull` | Pull from a registry; the logins, mirrors, retries and errors that Docker's pulls share |
//! | `local`, `recognise`, `folder` | Read an image that is a path, whatever its form |
//! | `manifest`, `config`, `config_fields`, `digest` | The JSON that describes an image, and content digests |
//! | `layer`, `unpack`, `links` | Read layers, and unpack them without leaving the image's root |
//! | `namespace_runner` | Keeps an image's owners for an ordinary user |
//! | `disk`, `docker_archive` | Write an image as an ext4 disk, or as an archive for `docker load` |
//! | `error` | Turns I/O errors into errors about an image |

#![forbid(unsafe_code)]

mod cache;
mod committed;
mod config;
mod config_fields;
mod credentials;
mod digest;
mod disk;
mod docker_archive;
mod entry_builder;
mod entry_metadata;
mod error;
mod folder;
mod layer;
mod links;
mod local;
mod manifest;
mod mirrors;
mod namespace_runner;
mod pull;
mod recognise;
mod reference;
mod registry;
mod source;
mod store;
mod transfer;
mod unpack;

pub use cache::{Freshness, ImageFormat};
pub use committed::{CommitBase, CommittedImages, LayerSource};
pub use config::{BaseImage, Config, check_base_image};
pub use config_fields::SOURCE_LABEL;
pub use credentials::RegistryCredentials;
pub use disk::DiskTools;
pub use docker_archive::{ArchiveOptions, write_archive_on_top};
pub use links::{find_in_layers, resolve_links};
pub use manifest::own_architecture;
pub use namespace_runner::NamespaceRunner;
pub use pull::{pull_error, pull_from_any};
pub use source::{LocalImage, RegistryImage, Source};
pub use store::{Store, UnpackedImage};
pub use transfer::fetch_config;
