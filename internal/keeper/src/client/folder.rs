//! Requests to a keeper that is known only by its folder. They keep no connection open, and no sandbox alive.

use std::path::{Path, PathBuf};

use sandkit_core::Result;
use sandkit_protocol::plan::{KeeperRequest, Status};
use tokio::net::UnixStream;

use super::connection::{KeeperConnection, means_no_keeper, unreachable_error};

/// The folder of one keeper. Each request returns `None` if that keeper has exited.
#[derive(Debug, Clone)]
pub struct KeeperFolder(PathBuf);

impl KeeperFolder {
    /// The keeper whose folder is `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes a request that the keeper answers with the sandbox's status.
    pub async fn request(&self, request: &KeeperRequest) -> Result<Option<Status>> {
        let answer = KeeperConnection::request_status(&self.0, request).await?;
        Ok(answer.map(|(_, status)| status))
    }

    /// Opens a byte stream to the agent.
    pub async fn connect_to_agent(&self) -> Result<Option<UnixStream>> {
        let opened = KeeperConnection::open(&self.0, &KeeperRequest::Channel).await;
        match opened.and_then(|connection| connection.stream()) {
            Ok(stream) => Ok(Some(stream)),
            Err(cause) if means_no_keeper(&cause) => Ok(None),
            Err(cause) => Err(unreachable_error(cause)),
        }
    }

    /// Waits until the keeper announces the sandbox's end, or exits.
    pub async fn wait_for_end(&self) {
        if let Ok(mut connection) = KeeperConnection::open(&self.0, &KeeperRequest::Watch).await {
            // The first answer is the status.
            connection.receive().await.ok();
            connection.receive().await.ok();
        }
    }
}
