//! Reads files on the host that the user named, and converts paths for the host.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::{ByteSize, Error, ErrorKind, GuestPath, Result};

/// Converts a guest's relative path to the host's form.
#[cfg(unix)]
pub fn host_path(path: &GuestPath) -> io::Result<PathBuf> {
    use std::os::unix::ffi::OsStrExt;

    Ok(std::ffi::OsStr::from_bytes(path.as_bytes()).into())
}

/// Converts a guest's relative path to the host's form. Refuses `\` and `:`, with which Windows would read it as
/// another path.
#[cfg(not(unix))]
pub fn host_path(path: &GuestPath) -> io::Result<PathBuf> {
    let text = path.to_str().filter(|text| !text.contains(['\\', ':']));
    text.map(PathBuf::from)
        .ok_or_else(|| io::ErrorKind::InvalidFilename.into())
}

/// The first of the files `names` that `folder` has, or else the first that it has in another letter case. Blocks.
pub fn find_in_any_case(folder: &Path, names: &[&str]) -> Option<PathBuf> {
    if let Some(exact) = names.iter().map(|name| folder.join(name)).find(|path| path.is_file()) {
        return Some(exact);
    }
    let files = folder.read_dir().ok()?.flatten().filter_map(|entry| {
        let rank = names
            .iter()
            .position(|name| entry.file_name().eq_ignore_ascii_case(name))?;
        Some((rank, entry.path())).filter(|(_, path)| path.is_file())
    });
    files.min().map(|(_, path)| path)
}

/// Reads a file of at most `max_size`. The file may be a device or a pipe that never ends. Blocks.
pub fn read_capped(file: &Path, max_size: ByteSize) -> Result<Vec<u8>> {
    let read_error = |cause| Error::io(format_args!("cannot read {}", file.display()), cause);
    let opened = std::fs::File::open(file).map_err(read_error)?;
    let mut bytes = Vec::new();
    opened
        .take(max_size.as_u64() + 1)
        .read_to_end(&mut bytes)
        .map_err(read_error)?;
    if bytes.len() as u64 > max_size.as_u64() {
        let message = format!("{}: it is over the limit of {max_size}", file.display());
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    Ok(bytes)
}

/// Reads a text file that a person wrote. Blocks.
///
/// The file is UTF-8 unless a byte order mark says otherwise: Windows tools add one, and PowerShell's `>` writes
/// UTF-16.
pub fn read_text(file: &Path, max_size: ByteSize) -> Result<String> {
    let bytes = read_capped(file, max_size)?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        // Decoding has put a replacement character in place of each malformed sequence.
        let before_fault = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = before_fault.split('\n').count();
        let message = format!("{}: line {line} is not {} text", file.display(), encoding.name());
        return Err(Error::invalid(message).with_fix("save it as UTF-8"));
    }
    Ok(text.into_owned())
}

/// Like [`read_text`], for a file that is split with [`str::lines`], to which a lone CR ends no line. Blocks.
pub fn read_lines(file: &Path, max_size: ByteSize) -> Result<String> {
    let text = read_text(file, max_size)?;
    if !text.trim_end().contains('\n') && text.trim_end().contains('\r') {
        let message = format!("{}: its lines end in CR alone", file.display());
        return Err(Error::invalid(message).with_fix("save it with LF or CRLF"));
    }
    Ok(text)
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
        let lone_surrogate = read(b"\xff\xfea\0\n\0\0\xd8").unwrap_err();
        assert!(lone_surrogate.message().ends_with("line 2 is not UTF-16LE text"));
        assert!(
            read(&[b'a'; 1025])
                .unwrap_err()
                .message()
                .ends_with("over the limit of 1KiB")
        );
    }
}
