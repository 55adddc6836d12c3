//! The client's side of a checkpoint: the keeper saves the runtime, waits for the client, and restores the runtime.

use std::fmt;
use std::path::{Path, PathBuf};

use sandkit_core::{Error, ErrorKind};
use sandkit_protocol::plan::{CHECKPOINT_FOLDER, KeeperRequest, KeeperResponse, Transport};

use super::connection::{KeeperConnection, unreachable_error};
use super::error::KeeperError;

/// How runsc, Firecracker and the C library all word ENOSPC, in lower case.
const DISK_FULL_PHRASE: &str = "no space left";

/// A runtime's saved memory, which the keeper keeps until this value is released or dropped.
pub struct OpenCheckpoint {
    /// The folder that holds the runtime's files.
    pub folder: PathBuf,
    /// How the keeper reached the agent when the memory was saved.
    pub transport: Transport,
    connection: KeeperConnection,
}

impl OpenCheckpoint {
    /// Returns `None` if the keeper exits without an answer.
    pub(super) async fn request(sandbox_folder: &Path) -> Result<Option<Self>, KeeperError> {
        let opened = KeeperConnection::open(sandbox_folder, &KeeperRequest::Checkpoint).await;
        let mut connection = opened.map_err(unreachable_error)?;
        match connection.receive().await.map_err(unreachable_error)? {
            Some(KeeperResponse::CheckpointSaved(transport)) => Ok(Some(Self {
                folder: sandbox_folder.join(CHECKPOINT_FOLDER),
                transport,
                connection,
            })),
            None => Ok(None),
            other => Err(checkpoint_error(other)),
        }
    }

    /// Lets the keeper remove the files, and waits until the sandbox runs again.
    pub async fn release(mut self) -> Result<(), KeeperError> {
        // Any byte releases the checkpoint. If the keeper has exited, the missing answer says so.
        self.connection.send(&()).await.ok();
        match self.connection.receive().await.map_err(unreachable_error)? {
            Some(KeeperResponse::Restored) => Ok(()),
            other => Err(checkpoint_error(other)),
        }
    }
}

fn checkpoint_error(answer: Option<KeeperResponse>) -> KeeperError {
    let Some(KeeperResponse::CheckpointFailed { report, restarted }) = answer else {
        return KeeperError::ENDED;
    };
    let report = report.replace(char::is_control, " ");
    let kind = if report.to_lowercase().contains(DISK_FULL_PHRASE) {
        ErrorKind::StorageFull
    } else {
        ErrorKind::Other
    };
    let consequence = if restarted {
        "The sandbox has its files, and has lost its processes"
    } else {
        "The sandbox goes on"
    };
    let message = format!("the runtime could not save its memory: {report}. {consequence}");
    Error::new(kind, message).with_fix("choose the kind `files`").into()
}

impl fmt::Debug for OpenCheckpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpenCheckpoint").field(&self.folder).finish()
    }
}
