//! The archive's file: a plain tar of `files.tar`, `manifest.json` and `SHA256SUMS`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::{Destination, Manifest};
use crate::driver::Section;
use crate::internal::Home;
use crate::{Error, ErrorKind, Result};

pub(super) const FORMAT: &str = "sandkit-archive";
pub(super) const VERSION: u32 = 1;

const FILES: &str = "files.tar";
const MANIFEST: &str = "manifest.json";
const SUMS: &str = "SHA256SUMS";
pub(super) const BLOCK: u64 = 512;
const MAX_TEXT: u64 = 64 << 20;

pub(super) fn padding(size: u64) -> &'static [u8] {
    &[0; 512][..usize::try_from(size.next_multiple_of(BLOCK) - size).unwrap_or(0)]
}

pub(super) struct Writer {
    file: File,
    /// Its name for now, and its name once it is whole.
    names: Option<(TempPath, PathBuf)>,
    shown: String,
    hasher: Sha256,
    size: u64,
}

impl Writer {
    pub(super) fn create(destination: Destination) -> Result<Self> {
        let (shown, made) = match destination {
            Destination::Nowhere => {
                let folder = Home::from_env()?.cache_folder("scratch")?;
                (
                    format!("in {}", folder.display()),
                    tempfile::tempfile_in(folder).map(|file| (file, None)),
                )
            }
            Destination::File(path) => (path.display().to_string(), beside(path)),
        };
        let (mut file, names) = made.map_err(unwritable(&shown))?;
        file.write_all(header(FILES, 0).as_bytes())
            .map_err(unwritable(&shown))?;
        Ok(Self {
            file,
            names,
            shown,
            hasher: Sha256::new(),
            size: 0,
        })
    }

    pub(super) fn append(&mut self, data: &[u8]) -> Result<()> {
        self.hasher.update(data);
        self.size += data.len() as u64;
        self.file.write_all(data).map_err(unwritable(&self.shown))
    }

    /// Returns its `files.tar`, and its whole size.
    pub(super) fn finish(self, manifest: &[u8]) -> Result<(Section, u64)> {
        let Self {
            mut file,
            names,
            shown,
            hasher,
            size,
        } = self;
        let sums = sums(hasher, manifest);
        let finish = || {
            file.write_all(padding(size))?;
            let mut rest = tar::Builder::new(&file);
            rest.append(&header(MANIFEST, manifest.len() as u64), manifest)?;
            rest.append(&header(SUMS, sums.len() as u64), sums.as_bytes())?;
            let whole = rest.into_inner()?.stream_position()?;
            file.rewind()?;
            file.write_all(header(FILES, size).as_bytes())?;
            if let Some((scratch, path)) = names {
                file.sync_all()?;
                scratch.persist(path)?;
            }
            Ok((Section::new(file.into(), BLOCK, size), whole))
        };
        finish().map_err(unwritable(&shown))
    }
}

type Scratch = (File, Option<(TempPath, PathBuf)>);

fn beside(path: PathBuf) -> io::Result<Scratch> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        // A device such as /dev/null must not be replaced.
        Ok(found) if !found.is_file() => {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is a link, a device or a pipe",
            ));
        }
        _ => {}
    }
    let folder = path
        .parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."));
    folder.metadata()?;
    let (file, scratch) = tempfile::Builder::new()
        .prefix(".sandkit-")
        .tempfile_in(folder)?
        .into_parts();
    Ok((file, Some((scratch, path))))
}

fn unwritable(shown: &str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot write the archive {shown}"), cause)
}

fn header(name: &str, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    header
}

/// As `sha256sum` prints them.
fn sums(files: Sha256, manifest: &[u8]) -> String {
    format!(
        "{}  {FILES}\n{}  {MANIFEST}\n",
        hex::encode(files.finalize()),
        hex::encode(Sha256::digest(manifest))
    )
}

enum Flaw {
    Unreadable(io::Error),
    Foreign,
    CutShort,
    Corrupt(String),
    Newer(u64),
}

impl From<io::Error> for Flaw {
    fn from(cause: io::Error) -> Self {
        Self::Unreadable(cause)
    }
}

/// Checks every byte of an archive, and returns its manifest and its `files.tar`.
pub(super) fn read(path: &Path) -> Result<(Manifest, Section)> {
    let refuse = |reason: &str, fix: &str| {
        Error::new(
            ErrorKind::InvalidData,
            format!("the archive {} {reason}", path.display()),
        )
        .with_fix(fix)
    };
    verify(path).map_err(|flaw| match flaw {
        Flaw::Unreadable(cause) => Error::io(format_args!("cannot read the archive {}", path.display()), cause),
        Flaw::Foreign => refuse(
            "is not one of sandkit's",
            "name a file from `sandkit export`, after undoing any compression",
        ),
        Flaw::CutShort => refuse("is cut short", "copy or export it again"),
        Flaw::Corrupt(reason) => refuse(&format!("is corrupt: {reason}"), "copy or export it again"),
        Flaw::Newer(version) => refuse(
            &format!("is of a newer version, {version}, and this sandkit reads up to {VERSION}"),
            "upgrade sandkit",
        ),
    })
}

fn verify(path: &Path) -> Result<(Manifest, Section), Flaw> {
    #[derive(Deserialize)]
    struct Label {
        format: String,
        version: u64,
    }

    // Opening a pipe could wait for ever.
    match path.metadata()? {
        found if found.is_dir() => return Err(io::Error::from(io::ErrorKind::IsADirectory).into()),
        found if !found.is_file() => {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is a pipe or a device, not a file").into());
        }
        _ => {}
    }
    let members = members(&File::open(path)?.into())?;
    let member = |name: &str| {
        members
            .get(name)
            .cloned()
            .ok_or_else(|| Flaw::Corrupt(format!("it lacks {name}")))
    };
    let text = |name: &str| {
        let mut text = Vec::new();
        member(name)?.take(MAX_TEXT).read_to_end(&mut text)?;
        Ok::<_, Flaw>(text)
    };
    let json = text(MANIFEST)?;
    // The version comes first, since a later one may change all the rest.
    match serde_json::from_slice(&json) {
        Ok(Label { format, version }) if format == FORMAT && version > VERSION.into() => {
            return Err(Flaw::Newer(version));
        }
        Ok(Label { format, .. }) if format == FORMAT => {}
        _ if !members.contains_key(FILES) => return Err(Flaw::Foreign),
        _ => return Err(Flaw::Corrupt(format!("its {MANIFEST} is malformed"))),
    }
    let (mut files, mut hasher, mut buffer) = (member(FILES)?, Sha256::new(), vec![0; 1 << 20]);
    while let length @ 1.. = files.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    let listed = String::from_utf8_lossy(&text(SUMS)?).into_owned();
    if let Some(line) = sums(hasher, &json)
        .split_inclusive('\n')
        .find(|line| !listed.contains(line))
    {
        return Err(Flaw::Corrupt(format!(
            "{} does not match its checksum",
            line.trim_end().rsplit(' ').next().unwrap_or(line)
        )));
    }
    let manifest = serde_json::from_slice(&json)
        .map_err(|cause| Flaw::Corrupt(format!("its {MANIFEST} is malformed: {cause}")))?;
    Ok((manifest, member(FILES)?))
}

/// Reads the headers, and checks that nothing but zeros lies between and after the members.
fn members(file: &Arc<File>) -> Result<HashMap<String, Section>, Flaw> {
    let (whole, mut members, mut end) = (file.metadata()?.len(), HashMap::new(), 0);
    let require_zeros = |offset: u64, length: u64| {
        let mut bytes = io::BufReader::new(Section::new(Arc::clone(file), offset, length)).bytes();
        match bytes.find(|byte| !matches!(byte, Ok(0))).transpose()? {
            Some(_) => Err(Flaw::Corrupt(format!("there are stray bytes after byte {offset}"))),
            None => Ok(()),
        }
    };
    for entry in tar::Archive::new(&**file).entries_with_seek()? {
        let entry = entry.map_err(|cause| match cause.raw_os_error() {
            Some(_) => Flaw::Unreadable(cause),
            None if members.is_empty() && !starts_as_ours(file) => Flaw::Foreign,
            None if whole < end + BLOCK => Flaw::CutShort,
            None => Flaw::Corrupt(format!("the header at byte {end} is damaged")),
        })?;
        let (name, offset, size) = (entry.path_bytes(), entry.raw_file_position(), entry.size());
        let name = String::from_utf8_lossy(&name).trim_start_matches("./").to_owned();
        end = offset
            .checked_add(size)
            .filter(|end| *end <= whole)
            .ok_or(Flaw::CutShort)?
            .next_multiple_of(BLOCK);
        require_zeros(offset + size, end.min(whole) - offset - size)?;
        if [FILES, MANIFEST, SUMS].contains(&&*name) {
            members.insert(name, Section::new(Arc::clone(file), offset, size));
        }
    }
    if members.is_empty() && whole > 0 {
        return Err(Flaw::Foreign);
    }
    let trailer = whole
        .checked_sub(end)
        .filter(|trailer| *trailer >= 2 * BLOCK)
        .ok_or(Flaw::CutShort)?;
    require_zeros(end, trailer).map(|()| members)
}

fn starts_as_ours(file: &Arc<File>) -> bool {
    let mut start = [0; FILES.len()];
    Section::new(Arc::clone(file), 0, BLOCK).read_exact(&mut start).is_ok() && start == FILES.as_bytes()
}
