//! Words what went wrong with an image.

use std::io;

use sandkit_core::{Error, ErrorKind};

pub(crate) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

pub(crate) fn unusable(name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| {
        // Control characters come from the tar reader quoting a header that is not one.
        let message = format!(
            "cannot use the image `{name}`: {}",
            cause.to_string().replace(char::is_control, "")
        );
        match ErrorKind::from(cause.kind()) {
            ErrorKind::StorageFull => Error::new(ErrorKind::StorageFull, message)
                .with_fix("free some room (`sandkit images prune` may help), or move SANDKIT_HOME"),
            ErrorKind::PermissionDenied => {
                Error::new(ErrorKind::PermissionDenied, message).with_fix("make it readable by this user")
            }
            _ => Error::new(ErrorKind::InvalidImage, message)
                .with_fix("build, save or push it again; a tar may be plain, gzip or zstd"),
        }
        .with_source(cause)
    }
}
