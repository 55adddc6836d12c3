//! Writes an archive's file. Everything here blocks.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::format::{CHECKSUMS_MEMBER, FILES_MEMBER, MANIFEST_MEMBER, TAR_BLOCK, checksum_lines, tar_padding};
use crate::driver::Section;
use crate::internal::Home;
use crate::{ByteSize, Error, Result};

/// Where an archive is written.
pub(crate) enum ArchiveTarget {
    File(PathBuf),
    /// An unnamed file, which disappears with its last handle.
    Temporary,
}

/// Streams `files.tar` into an archive, and then adds the other members.
pub(super) struct ArchiveWriter {
    file: File,
    /// `None` for a temporary archive.
    rename: Option<PendingRename>,
    /// How errors name the archive.
    display_name: String,
    files_hasher: Sha256,
    files_size: u64,
}

/// An archive is written under a temporary name, so that its target is replaced only by a complete archive.
struct PendingRename {
    from: TempPath,
    to: PathBuf,
}

impl ArchiveWriter {
    pub(super) fn create(target: ArchiveTarget) -> Result<Self> {
        match target {
            ArchiveTarget::Temporary => {
                let folder = Home::from_env()?.cache_folder("scratch")?;
                let display_name = format!("in {}", folder.display());
                let file = tempfile::tempfile_in(folder).map_err(write_error(&display_name))?;
                Self::start(file, None, display_name)
            }
            ArchiveTarget::File(path) => {
                let display_name = path.display().to_string();
                let (file, temp_path) = create_temp_file_beside(&path).map_err(write_error(&display_name))?;
                Self::start(
                    file,
                    Some(PendingRename {
                        from: temp_path,
                        to: path,
                    }),
                    display_name,
                )
            }
        }
    }

    fn start(mut file: File, rename: Option<PendingRename>, display_name: String) -> Result<Self> {
        // The size is not known yet, so `finish` writes this header again.
        file.write_all(member_header(FILES_MEMBER, 0).as_bytes())
            .map_err(write_error(&display_name))?;
        Ok(Self {
            file,
            rename,
            display_name,
            files_hasher: Sha256::new(),
            files_size: 0,
        })
    }

    /// Appends `data` to `files.tar`.
    pub(super) fn append(&mut self, data: &[u8]) -> Result<()> {
        self.files_hasher.update(data);
        self.files_size += data.len() as u64;
        self.file.write_all(data).map_err(write_error(&self.display_name))
    }

    /// Completes the archive. Returns its `files.tar`, and the size of the whole archive.
    pub(super) fn finish(self, manifest: &[u8]) -> Result<(Section, ByteSize)> {
        let display_name = self.display_name.clone();
        self.write_remaining_members(manifest)
            .map_err(write_error(&display_name))
    }

    fn write_remaining_members(mut self, manifest: &[u8]) -> io::Result<(Section, ByteSize)> {
        let checksums = checksum_lines(self.files_hasher, manifest)
            .map(|(_, line)| line)
            .concat();
        self.file.write_all(tar_padding(self.files_size))?;
        let mut tar = tar::Builder::new(&self.file);
        tar.append(&member_header(MANIFEST_MEMBER, manifest.len() as u64), manifest)?;
        tar.append(
            &member_header(CHECKSUMS_MEMBER, checksums.len() as u64),
            checksums.as_bytes(),
        )?;
        let archive_size = tar.into_inner()?.stream_position()?;

        self.file.rewind()?;
        self.file
            .write_all(member_header(FILES_MEMBER, self.files_size).as_bytes())?;
        if let Some(PendingRename { from, to }) = self.rename {
            self.file.sync_all()?;
            from.persist(to)?;
        }
        let files = Section::new(self.file.into(), TAR_BLOCK, self.files_size);
        Ok((files, ByteSize::bytes(archive_size)))
    }
}

fn create_temp_file_beside(target: &Path) -> io::Result<(File, TempPath)> {
    match target.symlink_metadata() {
        Ok(existing) if existing.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        // A device such as /dev/null must not be replaced.
        Ok(existing) if !existing.is_file() => {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is a link, a device or a pipe",
            ));
        }
        _ => {}
    }
    let folder = target
        .parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."));
    // For a missing folder, `tempfile`'s own error would quote the random name.
    folder.metadata()?;
    Ok(tempfile::Builder::new()
        .prefix(".sandkit-")
        .tempfile_in(folder)?
        .into_parts())
}

fn write_error(display_name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot write the archive {display_name}"), cause)
}

fn member_header(name: &str, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(size);
    header.set_cksum();
    header
}
