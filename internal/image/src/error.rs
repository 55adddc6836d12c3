//! Turns I/O errors into errors about an image or the cache.

use std::io;
use std::path::Path;

use sandkit_core::{Error, ErrorKind};

/// An error in an image's content. [`image_error`] puts the image's name in front of `reason`.
pub(crate) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

/// Returns a function for `map_err` that reports an error in the image `name`.
pub(crate) fn image_error(name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| {
        // The tar reader quotes a corrupt header, which may hold control characters.
        let reason = cause.to_string().replace(char::is_control, "");
        let (kind, fix) = match ErrorKind::from(cause.kind()) {
            ErrorKind::StorageFull => (
                ErrorKind::StorageFull,
                "free some room (`sandkit images prune` may help), or move SANDKIT_HOME",
            ),
            ErrorKind::PermissionDenied => (ErrorKind::PermissionDenied, "make it readable by this user"),
            _ => (
                ErrorKind::InvalidImage,
                "build, save or push it again; a tar may be plain, gzip or zstd",
            ),
        };
        Error::new(kind, format!("cannot use the image `{name}`: {reason}"))
            .with_fix(fix)
            .with_source(cause)
    }
}

/// Returns a function for `map_err` that reports an error in the cache in `folder`.
pub(crate) fn cache_error(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::io(
            format_args!("cannot use the image cache in {}", folder.display()),
            cause,
        )
    }
}

/// Puts `path` in front of the error's message.
pub(crate) fn with_path(path: &Path, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}
