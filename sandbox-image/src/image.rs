//! An image that has been found.

use std::io;
use std::path::Path;

use sandkit_core::{Error, ErrorKind, Result};

use crate::layer::Layer;

/// An image's identity and layers.
#[derive(Debug, Clone)]
pub struct Image {
    pub(crate) name: String,
    /// Differs whenever the content does.
    pub(crate) key: String,
    pub(crate) layers: Vec<Layer>,
}

impl Image {
    /// Finds the root file system, a folder or a tar, at the path `name`. Blocks.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name).canonicalize().map_err(|cause| {
            Error::new(ErrorKind::ImageNotFound, format!("cannot find the image `{name}`: {cause}"))
                .with_fix("name `host`, or the path of a root file system: a folder or a tar")
        })?;
        let key = crate::folder::fingerprint(&path).map_err(|cause| unusable(name, cause))?;
        let layer = if path.is_dir() { Layer::Folder(path) } else { Layer::Tar(path) };
        Ok(Self { name: name.to_owned(), key, layers: vec![layer] })
    }
}

pub(crate) fn unusable(name: &str, cause: io::Error) -> Error {
    // Control characters come from the tar reader quoting a header that is not one.
    let message = format!("cannot use the image `{name}`: {}", cause.to_string().replace(char::is_control, ""));
    match ErrorKind::from(cause.kind()) {
        ErrorKind::StorageFull => {
            Error::new(ErrorKind::StorageFull, message).with_fix("free some room, or move SANDKIT_HOME")
        }
        ErrorKind::PermissionDenied => {
            Error::new(ErrorKind::PermissionDenied, message).with_fix("make it readable by this user")
        }
        _ => Error::new(ErrorKind::InvalidImage, message)
            .with_fix("make or fetch it again; a tar may be plain, gzip or zstd"),
    }
    .with_source(cause)
}
