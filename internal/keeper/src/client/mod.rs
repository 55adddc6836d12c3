//! The keeper's client, which runs in the user's process.
//!
//! [`Keepers`] starts, finds and sweeps the keepers of one backend. A [`KeeperHandle`] makes
//! requests of one keeper. An owner calls [`Keepers::start`], [`Keepers::assign`],
//! [`KeeperHandle::send_plan`] and, once the agent answers, [`KeeperHandle::publish`].

#![forbid(unsafe_code)]

mod checkpoint;
mod connection;
mod error;
mod folder;
mod groups;
mod handle;
mod program;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use sandkit_core::internal::blocking;
use sandkit_core::{Error, Result, SandboxId};
use sandkit_protocol::plan::{KeeperRequest, Status};

pub use self::checkpoint::OpenCheckpoint;
use self::connection::{KeeperConnection, unreachable_error};
pub use self::connection::{connect_in_folder, means_no_keeper};
pub use self::error::KeeperError;
pub use self::folder::KeeperFolder;
pub use self::groups::GroupRegistry;
pub use self::handle::KeeperHandle;
use self::program::Program;
pub use self::program::spawn_when_not_busy;

/// How many keepers a listing asks at a time.
const LIST_CONCURRENCY: usize = 16;
/// How many folders go on one sweep's command line.
const SWEEP_BATCH_SIZE: usize = 256;

/// The keepers of one backend's sandboxes. Each keeper has a folder that is named by its sandbox's id.
#[derive(Debug, Clone)]
pub struct Keepers {
    program: Program,
    /// The parent of the sandboxes' folders. It has the backend's name.
    state_folder: Arc<Path>,
}

/// A keeper that has no sandbox yet.
pub struct IdleKeeper {
    owner_socket: KeeperConnection,
}

impl std::fmt::Debug for IdleKeeper {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("IdleKeeper").finish_non_exhaustive()
    }
}

impl Keepers {
    /// The keepers that run the static `program`, and have their folders in the existing `state_folder`.
    pub fn new(program: PathBuf, state_folder: PathBuf) -> Self {
        Self {
            program: Program { path: program.into() },
            state_folder: state_folder.into(),
        }
    }

    /// The path of the static program, which is also the agent.
    pub fn program(&self) -> &Path {
        &self.program.path
    }

    /// The folder that the keeper of `id` creates.
    pub fn folder_of(&self, id: &SandboxId) -> PathBuf {
        self.state_folder.join(id.as_str())
    }

    /// Starts a keeper, which waits for its launch plan, or exits if the result is dropped.
    pub async fn start(&self) -> Result<IdleKeeper> {
        let (owner_end, keeper_end) = StdUnixStream::pair().map_err(unreachable_error)?;
        let owner_socket = KeeperConnection::new(owner_end).map_err(unreachable_error)?;
        self.program.start_keeper(OwnedFd::from(keeper_end).into()).await?;
        Ok(IdleKeeper { owner_socket })
    }

    /// Makes `keeper` that of the sandbox `id`. The handle holds the owner socket.
    pub fn assign(&self, keeper: IdleKeeper, id: &SandboxId) -> KeeperHandle {
        KeeperHandle::new(self.program.clone(), self.folder_of(id), keeper.owner_socket)
    }

    /// Connects to the keeper of `id`, if one runs.
    pub async fn connect(&self, id: &SandboxId) -> Result<Option<(KeeperHandle, Status)>> {
        let folder = self.folder_of(id);
        let Some((connection, status)) = KeeperConnection::request_status(&folder, &KeeperRequest::Watch).await? else {
            return Ok(None);
        };
        Ok(Some((
            KeeperHandle::new(self.program.clone(), folder, connection),
            status,
        )))
    }

    /// A handle for the sandbox `id`, whose keeper has exited. The handle reaches any later keeper of that sandbox.
    pub fn handle_while_stopped(&self, id: &SandboxId) -> Result<KeeperHandle> {
        let (closed, _) = StdUnixStream::pair().map_err(unreachable_error)?;
        let connection = KeeperConnection::new(closed).map_err(unreachable_error)?;
        Ok(KeeperHandle::new(self.program.clone(), self.folder_of(id), connection))
    }

    /// Each sandbox's folder, with the status of its keeper if that runs.
    pub async fn list(&self) -> Result<impl Stream<Item = Result<(PathBuf, Option<Status>)>> + Send + use<>> {
        let ask = |folder: PathBuf| async move {
            let status = KeeperFolder::new(&folder).request(&KeeperRequest::Status).await?;
            Ok((folder, status))
        };
        Ok(stream::iter(self.sandbox_folders().await?)
            .map(ask)
            .buffered(LIST_CONCURRENCY))
    }

    /// Removes what dead keepers left, and returns the ids of their sandboxes.
    pub async fn sweep(&self) -> Result<Vec<SandboxId>> {
        let mut removed = Vec::new();
        for folders in self.sandbox_folders().await?.chunks(SWEEP_BATCH_SIZE) {
            removed.extend(self.program.sweep(folders).await?);
        }
        Ok(removed)
    }

    /// The folders that are named like this backend's ids. No other folder may ever be swept.
    pub async fn sandbox_folders(&self) -> Result<Vec<PathBuf>> {
        let state_folder = Arc::clone(&self.state_folder);
        blocking(move || {
            let cannot_list = |cause| Error::io(format_args!("cannot list {}", state_folder.display()), cause);
            let mut folders = Vec::new();
            for entry in state_folder.read_dir().map_err(cannot_list)?.flatten() {
                let id = entry
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse::<SandboxId>().ok());
                if id.is_some_and(|id| state_folder.ends_with(id.backend())) {
                    folders.push(entry.path());
                }
            }
            Ok(folders)
        })
        .await
    }
}
