//! Reads the layer that a sandbox is restored from.

use std::fs::File;
use std::io::{self, Read, Take};
use std::os::unix::fs::FileExt;

use sandkit_protocol::layer::RestoreOptions;

/// Reads with `pread` from its own offset, because other keepers may share the open file and its position.
pub(super) struct LayerReader {
    file: File,
    offset: u64,
}

impl LayerReader {
    /// Reads the range of `file` that `restore` names.
    pub(super) fn new(file: File, restore: &RestoreOptions) -> Take<Self> {
        let offset = restore.offset;
        Self { file, offset }.take(restore.length)
    }
}

impl Read for LayerReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
