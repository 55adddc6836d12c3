//! The calls on one sandbox.

use std::sync::Arc;

use bytes::Bytes;
use sandkit_core::driver::{
    Control, ControlRequest, DiffRequest, Done, DownloadRequest, ExecRequest, Execution, ExtendRequest, Extended,
    InfoRequest, Listing, MkdirRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, SandboxDriver,
    SnapshotRequest, StatRequest, TeardownRequest, TreeItem, UploadRequest, WriteRequest, async_trait,
};
use sandkit_core::internal::blocking;
use sandkit_core::{Difference, EndCause, Entry, Error, ErrorKind, Metadata, Result, SandboxInfo, SnapshotInfo};

use crate::machine::Machine;
use crate::{backend, diff, files, image, shell};

pub(crate) struct VirtualSandbox(pub(crate) Arc<Machine>);

impl Drop for VirtualSandbox {
    fn drop(&mut self) {
        self.0.end(EndCause::OwnerGone);
    }
}

#[async_trait]
impl SandboxDriver for VirtualSandbox {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        shell::start(&self.0, request)
    }

    /// Only a write to standard input, or its end, can arrive here.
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
        self.0.end(EndCause::TornDown);
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        self.0.info()
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.0.extend(request.remaining).map(Extended::new)
    }

    async fn snapshot(&self, _: SnapshotRequest) -> Result<SnapshotInfo> {
        backend::keep_snapshot(self.0.info()?, self.0.with_tree(|tree| tree.clone())?)
    }

    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        let old = match &request.since {
            Some(id) => backend::find(id)?.1,
            None => {
                let mut fresh = image::fresh().map_err(files::file_error)?;
                // Making the work folder is part of starting. A restored one may have had no place in the image.
                fresh.make_folders(self.0.info()?.workdir.as_bytes()).ok();
                fresh
            }
        };
        let new = self.0.with_tree(|tree| tree.clone())?;
        blocking(move || Ok(Listing::of(diff::between(&old, &new)))).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        files::read(&self.0, &request.at.path)
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        files::write(&self.0, request).await.map(|()| Done::new())
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        files::stat(&self.0, &request.at.path)
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        files::list(&self.0, &request.at.path).map(Listing::of)
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        files::call(&self.0, |tree| tree.make_folders(request.at.path.as_bytes())).map(|()| Done::new())
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        files::call(&self.0, |tree| {
            tree.rename(request.at.path.as_bytes(), request.to.as_bytes())
        })
        .map(|()| Done::new())
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        files::call(&self.0, |tree| {
            tree.remove(request.at.path.as_bytes(), request.recursive)
        })
        .map(|()| Done::new())
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        files::upload(&self.0, &request.at.path, request.items)
            .await
            .map(|()| Done::new())
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        files::download(&self.0, &request.at.path)
    }
}
