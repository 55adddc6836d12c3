//! Turns I/O errors into errors about an image or the cache.

use std::io;
use std::path::Path;

use sandkit_core::{Error, ErrorKind};

/// An error in an image's content. [`image_error`] puts the image's name in front of `reason`.
pub(crate) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

/// Something that is no image, with a fix of its own.
#[derive(Debug)]
struct Refusal {
    reason: &'static str,
    fix: &'static str,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.reason)
    }
}

impl std::error::Error for Refusal {}

/// Like [`invalid`], with the `fix` that [`image_error`] then gives.
pub(crate) fn refuse(reason: &'static str, fix: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, Refusal { reason, fix })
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
        let refusal = cause.get_ref().and_then(|inner| inner.downcast_ref::<Refusal>());
        Error::new(kind, format!("cannot use the image `{name}`: {reason}"))
            .with_fix(refusal.map_or(fix, |refusal| refusal.fix))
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
