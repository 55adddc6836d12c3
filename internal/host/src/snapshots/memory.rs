//! A runtime's saved memory, as a snapshot or a stopped sandbox keeps it.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandkit_core::SandboxInfo;
use sandkit_protocol::plan::Transport;
use serde::{Deserialize, Serialize};

use crate::MemorySnapshotConfig;

/// The unit of `st_blocks`.
const STAT_BLOCK_BYTES: u64 = 512;

/// The memory that a runtime has just saved.
pub(crate) struct MemoryFiles {
    /// The folder that holds the runtime's files.
    pub(crate) folder: PathBuf,
    /// The agent's program, if a restore needs the very one that ran.
    pub(crate) agent_program: Option<PathBuf>,
    pub(crate) config: MemorySnapshotConfig,
    pub(crate) transport: Transport,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct MemoryManifest {
    #[serde(flatten)]
    config: MemorySnapshotConfig,
    transport: Transport,
    /// Each file's name and size.
    files: Vec<(String, u64)>,
    /// What the files take on disk, without their holes.
    #[serde(rename = "room")]
    pub(super) disk_usage: u64,
}

/// Saved memory that is ready to restore.
#[derive(Debug, Clone)]
pub struct SavedMemory {
    /// The sandbox whose memory this is.
    pub source: SandboxInfo,
    /// What a restore of the memory needs.
    pub config: MemorySnapshotConfig,
    /// How the source's keeper reached the agent.
    pub transport: Transport,
    /// The runtime's files and the agent's program, by name.
    pub files: Vec<(String, PathBuf)>,
}

impl MemoryFiles {
    /// Creates `folder`, and puts the files there, by hard link where possible. Blocks.
    pub(crate) fn store(self, folder: &Path) -> io::Result<MemoryManifest> {
        fs::create_dir(folder)?;
        let mut sources = Vec::new();
        for entry in self.folder.read_dir()? {
            sources.push(entry?.path());
        }
        sources.extend(self.agent_program);

        let mut files = Vec::new();
        let mut disk_usage = 0;
        for source in sources {
            let name = source.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if fs::hard_link(&source, folder.join(&name)).is_err() {
                fs::copy(&source, folder.join(&name))?;
            }
            let metadata = source.metadata()?;
            disk_usage += metadata.len().min(metadata.blocks() * STAT_BLOCK_BYTES);
            files.push((name, metadata.len()));
        }
        Ok(MemoryManifest {
            config: self.config,
            transport: self.transport,
            files,
            disk_usage,
        })
    }
}

impl MemoryManifest {
    /// Finds the files in `folder`. The error says which is damaged. Blocks.
    pub(crate) fn open(self, folder: &Path, source: SandboxInfo) -> Result<SavedMemory, String> {
        let find = |(name, size): (String, u64)| Ok((name.clone(), require_size(folder.join(name), size)?));
        Ok(SavedMemory {
            source,
            config: self.config,
            transport: self.transport,
            files: self.files.into_iter().map(find).collect::<Result<_, String>>()?,
        })
    }
}

/// Returns `path` if its file has this `size`. Blocks.
pub(super) fn require_size(path: PathBuf, size: u64) -> Result<PathBuf, String> {
    match path.metadata() {
        Ok(metadata) if metadata.len() == size => Ok(path),
        _ => Err(format!("{} is missing or cut short", path.display())),
    }
}
