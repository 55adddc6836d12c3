//! A layer's file.
//!
//! ```text
//! DATA     the files' data, without holes and without blocks of zeros
//! INDEX    JSON: the format's version, and each path's entry
//! LENGTH   the index's length, as a little-endian 64-bit number
//! ```
//!
//! The layer's name is the SHA-256 of the index, and the index has a digest of each file. So the name covers it all.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandkit_protocol::layer::content::EXTENT_ALIGNMENT;
use sandkit_protocol::wire::MAX_DATA;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use super::changes::{Changes, Entry, LayerPath, Node};
use super::damage;

const VERSION: u32 = 1;
const LENGTH_BYTES: u64 = 8;
#[allow(clippy::cast_possible_truncation, reason = "the constant is small")]
const ZERO_BLOCK: [u8; EXTENT_ALIGNMENT as usize] = [0; _];

/// Is called with the offset and the bytes of each chunk of a file.
pub(crate) type ChunkVisitor<'a> = &'a mut dyn FnMut(u64, &[u8]) -> io::Result<()>;

#[derive(Serialize, Deserialize)]
struct Index<Entries> {
    version: u32,
    entries: Entries,
}

/// An open layer, which stays readable if its snapshot is deleted.
#[derive(Debug)]
pub(crate) struct LayerFile {
    pub(super) file: File,
    pub(super) path: PathBuf,
}

impl LayerFile {
    /// Reads the index, and fails unless it has the digest `name`.
    pub(super) fn read_index(self: &Arc<Self>, name: &str) -> io::Result<Changes> {
        let damaged = || {
            damage(format!(
                "the index of {} does not match its digest",
                self.path.display()
            ))
        };
        let length_offset = self
            .file
            .metadata()?
            .len()
            .checked_sub(LENGTH_BYTES)
            .ok_or_else(damaged)?;
        let mut length = [0; _];
        self.file.read_exact_at(&mut length, length_offset)?;
        let length = u64::from_le_bytes(length);
        let offset = length_offset.checked_sub(length).ok_or_else(damaged)?;
        let mut json = vec![0; length.try_into().map_err(|_| damaged())?];
        self.file.read_exact_at(&mut json, offset)?;
        if hex::encode(Sha256::digest(&json)) != name {
            return Err(damaged());
        }
        let Index::<Vec<(LayerPath, Entry)>> { mut entries, .. } = serde_json::from_slice(&json)?;
        for (_, entry) in &mut entries {
            if let Node::File(file) = &mut entry.node {
                file.content.layer = Some(Arc::clone(self));
            }
        }
        Ok(Changes(entries.into_iter().collect()))
    }
}

/// A regular file's bytes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Content {
    pub(crate) size: u64,
    /// The SHA-256 of each block that is not all zeros, after that block's offset. Holes thus cost no time.
    #[serde(with = "hex")]
    digest: [u8; 32],
    /// Where the data starts in the layer.
    offset: u64,
    /// The offset and the length of each part of the file that is stored. The rest is zeros.
    pub(crate) extents: Vec<(u64, u64)>,
    /// `None` if the content was only hashed.
    #[serde(skip)]
    layer: Option<Arc<LayerFile>>,
}

impl Content {
    pub(crate) fn equals(&self, other: &Self) -> bool {
        (self.size, self.digest) == (other.size, other.digest)
    }

    pub(crate) fn stored_size(&self) -> u64 {
        self.extents.iter().map(|(_, length)| length).sum()
    }

    /// The same for all names of one file. Two files that are both empty may have the same too.
    pub(crate) fn location(&self) -> (Option<*const LayerFile>, u64, u64) {
        (self.layer.as_ref().map(Arc::as_ptr), self.offset, self.stored_size())
    }

    /// Visits the stored chunks. Damage shows only at the end, so the caller must then discard what it got.
    pub(crate) fn read(&self, visit: ChunkVisitor) -> io::Result<u64> {
        let layer = self.layer.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let mut hasher = Sha256::new();
        let mut position = self.offset;
        let mut chunk = Vec::new();
        for &(start, length) in &self.extents {
            for offset in (start..start + length).step_by(MAX_DATA) {
                chunk.resize(
                    usize::try_from(start + length - offset).map_or(MAX_DATA, |rest| rest.min(MAX_DATA)),
                    0,
                );
                layer.file.read_exact_at(&mut chunk, position)?;
                position += chunk.len() as u64;
                blocks(offset, &chunk).for_each(|block| hash_block(&mut hasher, block));
                visit(offset, &chunk)?;
            }
        }
        if hasher.finalize()[..] != self.digest {
            return Err(damage(format!(
                "a file in {} does not match its digest",
                layer.path.display()
            )));
        }
        Ok(self.size)
    }
}

fn blocks(offset: u64, chunk: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    (offset..).step_by(ZERO_BLOCK.len()).zip(chunk.chunks(ZERO_BLOCK.len()))
}

fn hash_block(hasher: &mut Sha256, (offset, block): (u64, &[u8])) {
    hasher.update(offset.to_le_bytes());
    hasher.update(block);
}

/// Writes a new layer. Dropping the writer removes an unfinished file, whose contents stay readable.
#[derive(Debug, Default)]
pub(crate) struct LayerWriter {
    /// `None` for a writer that only hashes.
    layer: Option<Arc<LayerFile>>,
    partial_path: Option<TempPath>,
    length: u64,
    unwritten: Vec<u8>,
}

impl LayerWriter {
    /// A writer whose layer can be [finished](Self::finish) in `folder`.
    pub(crate) fn create(folder: &Path) -> io::Result<Self> {
        let (file, partial_path) = tempfile::NamedTempFile::new_in(folder)?.into_parts();
        let mut writer = Self::of_file(file, &partial_path);
        writer.partial_path = Some(partial_path);
        Ok(writer)
    }

    /// A writer whose file has no name, so that not even SIGKILL leaves anything in `folder`.
    pub(crate) fn scratch(folder: &Path) -> io::Result<Self> {
        Ok(Self::of_file(tempfile::tempfile_in(folder)?, folder))
    }

    fn of_file(file: File, path: &Path) -> Self {
        let path = path.to_owned();
        Self {
            layer: Some(Arc::new(LayerFile { file, path })),
            ..Self::default()
        }
    }

    /// Stores the chunks that `read` visits, which returns the file's size.
    pub(crate) fn append(&mut self, read: impl FnOnce(ChunkVisitor) -> io::Result<u64>) -> io::Result<Content> {
        let start = self.length;
        let mut hasher = Sha256::new();
        let mut extents: Vec<(u64, u64)> = Vec::new();
        let size = read(&mut |offset, chunk| {
            self.unwritten.clear();
            for (offset, block) in blocks(offset, chunk).filter(|(_, block)| !ZERO_BLOCK.starts_with(block)) {
                hash_block(&mut hasher, (offset, block));
                self.unwritten.extend_from_slice(block);
                match extents.last_mut() {
                    Some((start, length)) if *start + *length == offset => *length += block.len() as u64,
                    _ => extents.push((offset, block.len() as u64)),
                }
            }
            if let Some(layer) = &self.layer {
                layer.file.write_all_at(&self.unwritten, self.length)?;
            }
            self.length += self.unwritten.len() as u64;
            Ok(())
        })?;
        Ok(Content {
            size,
            digest: hasher.finalize().into(),
            offset: start,
            extents,
            layer: self.layer.clone(),
        })
    }

    /// Takes back the latest [`append`](Self::append).
    pub(crate) fn discard(&mut self, content: Content) {
        self.length = content.offset;
    }

    /// Makes the layer `changes`, with a copy of whatever content they have in other layers. Returns its name and file.
    pub(super) fn finish(mut self, mut changes: Changes) -> io::Result<(String, Arc<LayerFile>, TempPath)> {
        let (Some(layer), Some(partial_path)) = (self.layer.clone(), self.partial_path.take()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let mut copied_offsets = HashMap::new();
        for entry in changes.0.values_mut() {
            if let Node::File(file) = &mut entry.node
                && !file
                    .content
                    .layer
                    .as_ref()
                    .is_some_and(|source| Arc::ptr_eq(source, &layer))
            {
                let location = file.content.location();
                let offset = match copied_offsets.get(&location) {
                    Some(offset) => *offset,
                    None => self.append(|visit| file.content.read(visit))?.offset,
                };
                copied_offsets.insert(location, offset);
                file.content.offset = offset;
            }
        }
        let mut index = serde_json::to_vec(&Index {
            version: VERSION,
            entries: Vec::from_iter(&changes.0),
        })?;
        let name = hex::encode(Sha256::digest(&index));
        index.extend((index.len() as u64).to_le_bytes());
        layer.file.write_all_at(&index, self.length)?;
        layer.file.set_len(self.length + index.len() as u64)?;
        Ok((name, layer, partial_path))
    }
}
