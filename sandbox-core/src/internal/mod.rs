//! What sandkit's own crates share. It is no part of the API, and any release may change it.

mod paging;
pub mod settings;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use paging::{Page, pages};

pub use crate::files::on_exec::script_failure;
pub use crate::home::Home;
pub use crate::record::display::escaped;
pub use crate::restore::Unclaimed;
use crate::{ByteSize, Error, ErrorKind, GuestPath, Result};

/// Runs host file work, or anything else that blocks, off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|cause| Error::io("a background step was interrupted", cause.into()))?
}

/// Runs `work` even if the caller leaves. Its result is then dropped, with any clean-up guard in it.
pub async fn to_the_end<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    tokio::spawn(work)
        .await
        .map_err(|cause| Error::io("a background step was interrupted", cause.into()))?
}

/// `None` for something that is not there.
pub fn unless_missing<T>(reply: Result<T>) -> Result<Option<T>> {
    reply.map(Some).or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(None)
        } else {
            Err(error)
        }
    })
}

/// Bytes from the system's generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Other, format!("the system gave no random bytes: {cause}")))?;
    Ok(bytes)
}

/// The same relative path on the host.
#[cfg(unix)]
pub fn host_path(path: &GuestPath) -> io::Result<PathBuf> {
    Ok(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path.as_bytes()).into())
}

/// The same relative path on the host, unless Windows would read it as another.
#[cfg(not(unix))]
pub fn host_path(path: &GuestPath) -> io::Result<PathBuf> {
    let text = path.to_str().filter(|text| !text.contains(['\\', ':']));
    text.map(PathBuf::from)
        .ok_or_else(|| io::ErrorKind::InvalidFilename.into())
}

/// How a backend with one user refuses a restored file that belongs to another. `reason` says to whom.
pub fn mixed_owners(reason: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("{reason}; keeping owners needs the capability `several_users`"),
    )
    .with_fix("set `flatten_owners` to give every file to that user")
}

/// Reads a file that the user named, which may be anything. Blocks.
pub fn read_capped(file: &Path, most: ByteSize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|opened| opened.take(most.as_u64() + 1).read_to_end(&mut bytes));
    let length = read.map_err(|cause| Error::io(format_args!("cannot read {}", file.display()), cause))?;
    if length as u64 > most.as_u64() {
        return Err(Error::new(
            ErrorKind::LimitExceeded,
            format!("{}: it is over the limit of {most}", file.display()),
        ));
    }
    Ok(bytes)
}

/// Reads a file that a person wrote. Windows tools add a byte order mark, and PowerShell's `>` writes UTF-16. Blocks.
pub fn read_text(file: &Path, most: ByteSize) -> Result<String> {
    let bytes = read_capped(file, most)?;
    let refusal = |why: &str| Error::invalid(format!("{}: {why}", file.display()));
    let wide = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
            .map_err(|_| refusal("its UTF-16 is damaged"))
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(String::from).map_err(|cause| {
            let line = rest[..cause.valid_up_to()].split(|byte| *byte == b'\n').count();
            refusal(&format!("line {line} is not UTF-8 text")).with_fix("save it as UTF-8")
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_text(file.path(), ByteSize::kib(1))
    }

    #[test]
    fn text_is_read_as_editors_save_it() {
        for bytes in [
            "é\n".as_bytes(),
            b"\xef\xbb\xbf\xc3\xa9\n",
            b"\xff\xfe\xe9\0\n\0",
            b"\xfe\xff\0\xe9\0\n",
        ] {
            assert_eq!(read(bytes).unwrap(), "é\n");
        }
        assert!(
            read(b"a\n\xe9")
                .unwrap_err()
                .message()
                .ends_with("line 2 is not UTF-8 text")
        );
        assert!(
            read(&[b'a'; 1025])
                .unwrap_err()
                .message()
                .ends_with("over the limit of 1KiB")
        );
    }
}
