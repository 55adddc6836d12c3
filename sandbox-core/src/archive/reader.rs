//! Opens an archive, and verifies every byte of it. Everything here blocks.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::format::{
    CHECKSUMS_MEMBER, FILES_MEMBER, FORMAT_NAME, MANIFEST_MEMBER, Manifest, TAR_BLOCK, TAR_TRAILER, VERSION,
    checksum_lines,
};
use crate::driver::Section;
use crate::{Error, ErrorKind, Result};

/// How much of the manifest or the checksums is read into memory.
const MAX_TEXT_MEMBER_BYTES: u64 = 64 << 20;
const HASH_BUFFER_BYTES: usize = 1 << 20;

enum ReadFailure {
    Io(io::Error),
    NotAnArchive,
    Truncated,
    Corrupt(String),
    NewerVersion(u64),
}

impl From<io::Error> for ReadFailure {
    fn from(cause: io::Error) -> Self {
        Self::Io(cause)
    }
}

/// Checks every byte of an archive, and returns its manifest and its `files.tar`.
pub(super) fn read_verified(path: &Path) -> Result<(Manifest, Section)> {
    let invalid_data = |reason: &str, fix: &str| {
        Error::new(
            ErrorKind::InvalidData,
            format!("the archive {} {reason}", path.display()),
        )
        .with_fix(fix)
    };
    verify(path).map_err(|failure| match failure {
        ReadFailure::Io(cause) => Error::io(format_args!("cannot read the archive {}", path.display()), cause),
        ReadFailure::NotAnArchive => invalid_data(
            "is not one of sandkit's",
            "name a file from `sandkit export`, after undoing any compression",
        ),
        ReadFailure::Truncated => invalid_data("is cut short", "copy or export it again"),
        ReadFailure::Corrupt(reason) => invalid_data(&format!("is corrupt: {reason}"), "copy or export it again"),
        ReadFailure::NewerVersion(version) => invalid_data(
            &format!("is of a newer version, {version}, and this sandkit reads up to {VERSION}"),
            "upgrade sandkit",
        ),
    })
}

fn verify(path: &Path) -> Result<(Manifest, Section), ReadFailure> {
    let members = index_members(&Arc::new(open_regular_file(path)?))?;
    let member = |name: &str| {
        members
            .get(name)
            .cloned()
            .ok_or_else(|| ReadFailure::Corrupt(format!("it lacks {name}")))
    };
    let manifest_json = read_text_member(member(MANIFEST_MEMBER)?)?;
    // The version is checked first, because a later version may change all the rest.
    match serde_json::from_slice(&manifest_json) {
        Ok(FormatHeader { format, version }) if format == FORMAT_NAME => {
            if version > VERSION.into() {
                return Err(ReadFailure::NewerVersion(version));
            }
        }
        _ if !members.contains_key(FILES_MEMBER) => return Err(ReadFailure::NotAnArchive),
        _ => return Err(ReadFailure::Corrupt(format!("its {MANIFEST_MEMBER} is malformed"))),
    }

    let files_hasher = hash(member(FILES_MEMBER)?)?;
    let stored_checksums = read_text_member(member(CHECKSUMS_MEMBER)?)?;
    let stored_checksums = String::from_utf8_lossy(&stored_checksums);
    for (name, line) in checksum_lines(files_hasher, &manifest_json) {
        if !stored_checksums.contains(&line) {
            return Err(ReadFailure::Corrupt(format!("{name} does not match its checksum")));
        }
    }
    let manifest = serde_json::from_slice(&manifest_json)
        .map_err(|cause| ReadFailure::Corrupt(format!("its {MANIFEST_MEMBER} is malformed: {cause}")))?;
    Ok((manifest, member(FILES_MEMBER)?))
}

/// The fields that every version's manifest has.
#[derive(Deserialize)]
struct FormatHeader {
    format: String,
    version: u64,
}

/// Checks the file's type first, because opening a pipe could wait for ever.
fn open_regular_file(path: &Path) -> io::Result<File> {
    let metadata = path.metadata()?;
    if metadata.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    if !metadata.is_file() {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "it is a pipe or a device, not a file",
        ));
    }
    File::open(path)
}

fn read_text_member(member: Section) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    member.take(MAX_TEXT_MEMBER_BYTES).read_to_end(&mut text)?;
    Ok(text)
}

fn hash(mut member: Section) -> io::Result<Sha256> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; HASH_BUFFER_BYTES];
    while let length @ 1.. = member.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(hasher)
}

/// Finds the archive's members by name, and checks that nothing but zeros lies between and after them.
fn index_members(file: &Arc<File>) -> Result<HashMap<String, Section>, ReadFailure> {
    let file_size = file.metadata()?.len();
    let mut members = HashMap::new();
    // The end of the last member's padding, where the next header starts.
    let mut end = 0;
    let require_zeros = |offset: u64, length: u64| {
        let mut bytes = io::BufReader::new(Section::new(Arc::clone(file), offset, length)).bytes();
        match bytes.find(|byte| !matches!(byte, Ok(0))).transpose()? {
            Some(_) => Err(ReadFailure::Corrupt(format!(
                "there are stray bytes after byte {offset}"
            ))),
            None => Ok(()),
        }
    };
    for entry in tar::Archive::new(&**file).entries_with_seek()? {
        let entry = entry.map_err(|cause| match cause.raw_os_error() {
            Some(_) => ReadFailure::Io(cause),
            None if members.is_empty() && !starts_with_files_member(file) => ReadFailure::NotAnArchive,
            None if file_size < end + TAR_BLOCK => ReadFailure::Truncated,
            None => ReadFailure::Corrupt(format!("the header at byte {end} is damaged")),
        })?;
        let offset = entry.raw_file_position();
        let size = entry.size();
        let name = String::from_utf8_lossy(&entry.path_bytes())
            .trim_start_matches("./")
            .to_owned();
        end = offset
            .checked_add(size)
            .filter(|end| *end <= file_size)
            .ok_or(ReadFailure::Truncated)?
            .next_multiple_of(TAR_BLOCK);
        require_zeros(offset + size, end.min(file_size) - offset - size)?;
        if [FILES_MEMBER, MANIFEST_MEMBER, CHECKSUMS_MEMBER].contains(&&*name) {
            members.insert(name, Section::new(Arc::clone(file), offset, size));
        }
    }
    if members.is_empty() && file_size > 0 {
        return Err(ReadFailure::NotAnArchive);
    }
    let trailer = file_size
        .checked_sub(end)
        .filter(|trailer| *trailer >= TAR_TRAILER.len() as u64)
        .ok_or(ReadFailure::Truncated)?;
    require_zeros(end, trailer)?;
    Ok(members)
}

fn starts_with_files_member(file: &Arc<File>) -> bool {
    let mut start = [0; FILES_MEMBER.len()];
    Section::new(Arc::clone(file), 0, TAR_BLOCK)
        .read_exact(&mut start)
        .is_ok()
        && start == FILES_MEMBER.as_bytes()
}
