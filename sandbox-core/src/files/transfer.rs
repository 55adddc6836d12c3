//! Copies files and folder trees between the host and a sandbox.

use std::path::Path;

use futures_util::{Stream, StreamExt};

use super::{Files, MAX_SYMLINK_HOPS, Upload, host_read, host_write};
use crate::driver::{DownloadRequest, ReadRequest, TreeItem, UploadRequest};
use crate::{Capability, Error, ErrorKind, GuestPath, Metadata, Result, Streamed, Transfer};

impl Files {
    /// Copies a host file into the sandbox, with its mode.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) or [`IsAFolder`](ErrorKind::IsAFolder) for the host's file, and those of
    /// [`write`](Self::write).
    pub async fn upload_file(&self, host: impl AsRef<Path>, guest: impl Into<GuestPath>) -> Result<()> {
        let host = host.as_ref().to_owned();
        let guest = guest.into();
        self.sandbox
            .call("upload", async {
                let (content, mode) = host_read::stream_file(host).await?;
                self.write_from(guest, content, Some(mode)).await
            })
            .await
    }

    /// Copies a file to the host, with its mode but without setuid and setgid. The host's file is replaced atomically.
    /// A link or a device at `host` is refused.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`IsAFolder`](ErrorKind::IsAFolder) or
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), on either side.
    pub async fn download_file(&self, guest: impl Into<GuestPath>, host: impl AsRef<Path>) -> Result<()> {
        let host = host.as_ref().to_owned();
        self.call("download", guest.into(), async |at| {
            let content = self.driver().read(ReadRequest::new(at.clone())).await?.items;
            host_write::write_file(host, self.stat_through_links(at.path).await?, content).await
        })
        .await
    }

    async fn stat_through_links(&self, mut path: GuestPath) -> Result<Metadata> {
        for _ in 0..MAX_SYMLINK_HOPS {
            let metadata = self.stat(&path).await?;
            let Some(target) = &metadata.link_target else {
                return Ok(metadata);
            };
            path = path.split_last().0.join(target);
        }
        Err(Error::new(ErrorKind::Other, "too many levels of symbolic links"))
    }

    /// Copies the content of a host folder into `guest`, which is made if missing. Modes, times,
    /// symbolic links and empty folders are kept, and nothing is deleted.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`NotAFolder`](ErrorKind::NotAFolder) or
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) on either side, and those of [`write`](Self::write). What was
    /// copied before the failure stays.
    pub async fn upload_dir(&self, host: impl AsRef<Path>, guest: impl Into<GuestPath>) -> Result<Transfer> {
        self.upload_dir_with(host, guest, Upload::new()).await
    }

    /// Like [`upload_dir`](Self::upload_dir), without the paths that `options` leaves out.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let options = Upload::new().gitignore().exclude(".git").exclude("*.mp4");
    /// let transfer = sandbox.files().upload_dir_with("./my-project", ".", options).await?;
    /// println!("{} copied, {} left out", transfer.entries, transfer.ignored);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `upload_dir`, also for a file of rules that cannot be read. [`InvalidInput`](ErrorKind::InvalidInput)
    /// for a malformed pattern, and [`LimitExceeded`](ErrorKind::LimitExceeded) for a file of rules over 1 MiB.
    pub async fn upload_dir_with(
        &self,
        host: impl AsRef<Path>,
        guest: impl Into<GuestPath>,
        options: Upload,
    ) -> Result<Transfer> {
        let host = host.as_ref().to_owned();
        let guest = guest.into();
        self.sandbox
            .call("upload", async {
                let (items, summary) = host_read::stream_tree(host, options).await?;
                self.call("upload", guest, async |at| {
                    self.driver().upload(UploadRequest::new(at, items)).await
                })
                .await?;
                summary.await
            })
            .await
    }

    /// Copies the content of a guest folder into `host`, as [`upload_dir`](Self::upload_dir) does.
    ///
    /// Nothing is written outside `host`, whatever links or names the guest made, and setuid and
    /// setgid bits are dropped.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let transfer = sandbox.files().download_dir("out", "./results").await?;
    /// println!("{} bytes", transfer.bytes);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`NotAFolder`](ErrorKind::NotAFolder) or
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), on either side.
    pub async fn download_dir(&self, guest: impl Into<GuestPath>, host: impl AsRef<Path>) -> Result<Transfer> {
        let host = host.as_ref().to_owned();
        self.call("download", guest.into(), async |at| {
            host_write::write_tree(host, self.driver().download(DownloadRequest::new(at)).await?.items).await
        })
        .await
    }

    /// Streams the tree under a guest folder, in bounded memory. The guest chooses the names and their order, so
    /// validate them before they reach a file system.
    pub async fn read_tree(&self, guest: impl Into<GuestPath>) -> Result<Streamed<TreeItem>> {
        self.call_stream("download", guest.into(), async |at| {
            Ok(self.driver().download(DownloadRequest::new(at)).await?.items)
        })
        .await
    }

    /// Like [`upload_dir`](Self::upload_dir), for a tree that is not a folder on the host.
    pub async fn write_tree(
        &self,
        guest: impl Into<GuestPath>,
        items: impl Stream<Item = Result<TreeItem>> + Send + 'static,
    ) -> Result<()> {
        self.call("upload", guest.into(), async |at| {
            self.driver()
                .upload(UploadRequest::new(at, items.boxed()))
                .await
                .map(drop)
        })
        .await
    }

    /// Like [`write_tree`](Self::write_tree), as root, and gives each entry the owner that its metadata names.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Capability::SeveralUsers`].
    pub async fn write_tree_with_owners(
        &self,
        guest: impl Into<GuestPath>,
        items: impl Stream<Item = Result<TreeItem>> + Send + 'static,
    ) -> Result<()> {
        let as_root = self.clone().as_user("root");
        let upload = async |at| {
            self.sandbox
                .capabilities()
                .require(Capability::SeveralUsers, "keeping owners")?;
            let mut request = UploadRequest::new(at, items.boxed());
            request.keep_owners = true;
            self.driver().upload(request).await.map(drop)
        };
        as_root.call("upload", guest.into(), upload).await
    }
}

/// Keeps the entries' owners if the sandbox has several users. With a single user, every file is that user's.
pub async fn write_tree_keeping_owners_if_able(
    files: &Files,
    guest: impl Into<GuestPath>,
    items: impl Stream<Item = Result<TreeItem>> + Send + 'static,
) -> Result<()> {
    if files.sandbox.capabilities().supports(Capability::SeveralUsers) {
        files.write_tree_with_owners(guest, items).await
    } else {
        files.write_tree(guest, items).await
    }
}
