//! The store of layers: immutable files, each of which holds what one snapshot changed.
//!
//! | Module | Job |
//! |---|---|
//! | `changes` | What a layer, or several together, have at each path |
//! | `file` | The stored format, and its digests |
//! | `stack` | The layers of one snapshot, and when they are merged |
//! | `capture`, `tar_reader` | Turn the tar that a sandbox sends into changes |
//! | `tar_writer` | Turns changes into a tar |
//! | `for_engine` | Shapes changes into an image's layers |
//! | `diff` | Compares two states of a sandbox's files |
//! | `cache` | The unpacked layers that sandboxes mount, and their removal |
//!
//! Every snapshot and every sandbox has hard links to its layers in its own folder. So deleting one never harms
//! another, and the file system frees a layer with its last link.

mod cache;
mod capture;
mod changes;
mod diff;
mod file;
mod for_engine;
mod stack;
mod tar_reader;
mod tar_writer;

use std::{fmt, io};

use sandkit_core::{Error, ErrorKind};

pub use self::cache::LayerCache;
pub(crate) use self::capture::{Capture, CaptureOptions, is_unknown_stamp};
pub(crate) use self::changes::{Changes, LayerPath};
pub(crate) use self::diff::Comparison;
pub(crate) use self::file::LayerWriter;
pub use self::for_engine::EngineLayer;
pub(crate) use self::stack::{ACCOUNT_FILES, OpenStack};
pub use self::stack::{LayerRef, Stack};
pub(crate) use self::tar_reader::for_each_member;
pub(crate) use self::tar_writer::Dialect;

/// Says that a stored layer is not as it was written.
#[derive(Debug)]
struct Damage(String);

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Damage {}

fn damage(reason: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Damage(reason))
}

/// Turns a failure to read or write layers into sandkit's error.
pub fn layer_error(cause: io::Error) -> Error {
    let text = cause.to_string().replace(char::is_control, " ");
    if cause.get_ref().is_some_and(|inner| inner.is::<Damage>()) {
        Error::new(ErrorKind::InvalidData, format!("the snapshot is damaged: {text}"))
            .with_fix("use another snapshot, and delete this one with `sandkit snapshots rm`")
    } else if cause.kind() == io::ErrorKind::OutOfMemory {
        Error::new(
            ErrorKind::LimitExceeded,
            "too many paths have changed to save or compare them",
        )
    } else if cause.raw_os_error().is_some() {
        Error::io("cannot use the snapshots in SANDKIT_HOME", cause)
    } else {
        Error::new(ErrorKind::Protocol, format!("the layer is damaged: {text}")).with_source(cause)
    }
}
