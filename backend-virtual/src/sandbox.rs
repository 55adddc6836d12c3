//! The driver of one sandbox, which hands each call to the module that implements it.

use std::sync::Arc;

use bytes::Bytes;
use sandkit_core::driver::{
    Control, ControlRequest, DiffRequest, Done, DownloadRequest, ExecRequest, Execution, ExtendRequest, Extended,
    InfoRequest, Listing, MkdirRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, SandboxDriver,
    SnapshotRequest, StatRequest, TeardownRequest, TreeItem, UploadRequest, WriteRequest, async_trait,
};
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, EndCause, Entry, Error, ErrorKind, Metadata, Result, SandboxInfo, SnapshotInfo};

use crate::state::SandboxState;
use crate::{diff, files, image, shell, snapshots};

/// A sandbox's driver. Dropping the driver ends the sandbox.
pub(crate) struct VirtualSandbox {
    pub(crate) state: Arc<SandboxState>,
}

impl Drop for VirtualSandbox {
    fn drop(&mut self) {
        self.state.end(EndCause::OwnerGone);
    }
}

#[async_trait]
impl SandboxDriver for VirtualSandbox {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        shell::start(&self.state, request)
    }

    /// Without the `Processes` capability, the only actions that reach this driver are writing and closing stdin.
    async fn control(&self, request: ControlRequest) -> Result<Done> {
        match request.action {
            Control::CloseStdin => Ok(Done::new()),
            _ => Err(Error::new(
                ErrorKind::StdinClosed,
                "the command's standard input is closed",
            )),
        }
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        self.state.end(EndCause::TornDown);
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        self.state.info()
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.state.extend_lifetime(request.remaining).map(Extended::new)
    }

    async fn snapshot(&self, _: SnapshotRequest) -> Result<SnapshotInfo> {
        snapshots::save(self.state.info()?, self.state.with_tree(|tree| tree.clone())?)
    }

    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        let old = match &request.since {
            Some(id) => snapshots::find(id)?.tree,
            None => {
                let mut fresh = image::base_tree().map_err(files::file_error)?;
                // Every spawn makes the work folder, so that folder is no difference. Making it can fail for a
                // restored sandbox, whose work folder may be where the base image has a file.
                fresh.make_folders(self.state.info()?.workdir.as_bytes()).ok();
                fresh
            }
        };
        let new = self.state.with_tree(|tree| tree.clone())?;
        blocking(move || Ok(Listing::of(diff::between(&old, &new)))).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        files::read(&self.state, &request.at.path)
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        files::write(&self.state, request).await.map(|()| Done::new())
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        files::stat(&self.state, &request.at.path)
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        files::list(&self.state, &request.at.path).map(Listing::of)
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        files::mkdir(&self.state, &request.at.path).map(|()| Done::new())
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        files::rename(&self.state, &request).map(|()| Done::new())
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        files::remove(&self.state, &request).map(|()| Done::new())
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        files::upload(&self.state, &request.at.path, request.items)
            .await
            .map(|()| Done::new())
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        files::download(&self.state, &request.at.path)
    }
}
