//! A handle on a sandbox's files.

mod attributes;
mod entry;
mod host_read;
mod host_write;
pub(crate) mod on_exec;

use std::collections::VecDeque;
use std::path::Path;

use bytes::Bytes;
pub use entry::{Entry, FileKind, Metadata, Transfer, WatchEvent, WatchKind};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use crate::driver::{
    DownloadRequest, Location, MkdirRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, SandboxDriver,
    StatRequest, TreeItem, UploadRequest, WatchRequest, WriteRequest,
};
use crate::{ByteSize, Capability, Error, ErrorKind, GuestPath, Result, Sandbox, Streamed};

/// The guest decides how large a file or a listing is, so what is held in memory has a limit.
const MAX_READ: ByteSize = ByteSize::mib(256);
const MAX_LISTED: usize = 1_000_000;
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// A sandbox's files, which its commands see too. A relative path starts at the work folder.
///
/// Calls act as the sandbox's user, or as the one given to [`as_user`](Self::as_user). Errors
/// carry the path.
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let files = sandbox.files();
/// files.write("notes/today", "done").await?;
/// assert_eq!(files.read_text("/workspace/notes/today").await?, "done");
/// files.download_dir("notes", "./notes").await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Files {
    sandbox: Sandbox,
    user: Option<String>,
}

impl Files {
    pub(crate) fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, user: None }
    }

    /// The same files with the permissions of `user`, who also owns what is made.
    #[must_use]
    pub fn as_user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Reads a file of up to 256 MiB. For more, use [`read_stream`](Self::read_stream).
    pub async fn read(&self, path: impl Into<GuestPath>) -> Result<Vec<u8>> {
        self.call("read", path.into(), async |at| {
            let mut chunks = self.driver().read(ReadRequest::new(at)).await?.items;
            let mut content = Vec::new();
            while let Some(chunk) = chunks.try_next().await? {
                if (content.len() + chunk.len()) as u64 > MAX_READ.as_u64() {
                    return Err(Error::new(
                        ErrorKind::LimitExceeded,
                        format!("`read` holds at most {MAX_READ} in memory"),
                    )
                    .with_fix("use `read_stream` or `download_file`"));
                }
                content.extend_from_slice(&chunk);
            }
            Ok(content)
        })
        .await
    }

    /// Reads a file that must be UTF-8.
    pub async fn read_text(&self, path: impl Into<GuestPath>) -> Result<String> {
        self.call("read", path.into(), async |at| {
            String::from_utf8(self.read(at.path).await?)
                .map_err(|cause| Error::invalid(format!("it is not UTF-8: {cause}")).with_fix("use `read`"))
        })
        .await
    }

    /// Reads a file of any size in bounded memory.
    pub async fn read_stream(&self, path: impl Into<GuestPath>) -> Result<Streamed<Bytes>> {
        self.call_stream("read", path.into(), async |at| {
            Ok(self.driver().read(ReadRequest::new(at)).await?.items)
        })
        .await
    }

    /// Replaces a file's content at once, making missing parents. An existing file keeps its mode
    /// and owner; a new one gets mode 644. If the call fails or is dropped, the old content stays.
    pub async fn write(&self, path: impl Into<GuestPath>, content: impl AsRef<[u8]>) -> Result<()> {
        self.write_from(path.into(), one_chunk(content.as_ref()), None).await
    }

    /// Like [`write`](Self::write), and sets the permission bits.
    pub async fn write_with_mode(
        &self,
        path: impl Into<GuestPath>,
        content: impl AsRef<[u8]>,
        mode: u32,
    ) -> Result<()> {
        self.write_from(path.into(), one_chunk(content.as_ref()), Some(mode))
            .await
    }

    /// Like [`write`](Self::write), for content of any size. An error in `content` cancels the write.
    pub async fn write_stream<E: Into<Box<dyn std::error::Error + Send + Sync>>>(
        &self,
        path: impl Into<GuestPath>,
        content: impl Stream<Item = Result<Bytes, E>> + Send + 'static,
    ) -> Result<()> {
        let content = content.map_err(|cause| {
            let cause = cause.into().downcast().map_or_else(std::io::Error::other, |own| *own);
            Error::io("cannot read the content to write", cause)
        });
        self.write_from(path.into(), content.boxed(), None).await
    }

    async fn write_from(&self, path: GuestPath, content: Streamed<Bytes>, mode: Option<u32>) -> Result<()> {
        self.call("write", path, async |at| {
            if let Some(mode) = mode.filter(|mode| *mode > 0o7777) {
                return Err(Error::invalid(format!("{mode:#o} is not a set of permission bits")));
            }
            let mut request = WriteRequest::new(at, content);
            request.mode = mode;
            self.driver().write(request).await.map(drop)
        })
        .await
    }

    /// Describes a path. A link is described, not followed; end the path with `/.` to follow one
    /// to a folder.
    pub async fn stat(&self, path: impl Into<GuestPath>) -> Result<Metadata> {
        self.call("stat", path.into(), async |at| {
            self.driver().stat(StatRequest::new(at)).await
        })
        .await
    }

    /// Whether anything, even a dangling link, is at `path`.
    pub async fn exists(&self, path: impl Into<GuestPath>) -> Result<bool> {
        match self.stat(path).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotAFolder) => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Where `path` leads, with no link and no `..` left in it. What does not exist is taken as it is named.
    pub async fn real_path(&self, path: impl Into<GuestPath>) -> Result<GuestPath> {
        let names = |path: &GuestPath| path.components().map(GuestPath::from).collect::<VecDeque<_>>();
        self.call("real_path", path.into(), async |at| {
            let (mut real, mut ahead, mut hops) = (GuestPath::from("/"), names(&at.path), 0..MAX_LINKS);
            while let Some(name) = ahead.pop_front() {
                let next = if name == ".." {
                    real.split_last().0
                } else {
                    real.join(name)
                };
                let target = match self.stat(&next).await {
                    Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotAFolder) => None,
                    found => found?.link_target,
                };
                let Some(target) = target else {
                    real = next;
                    continue;
                };
                hops.next()
                    .ok_or_else(|| Error::invalid("it leads through too many links"))?;
                ahead = names(&target).into_iter().chain(ahead).collect();
                real = if target.is_absolute() { "/".into() } else { real };
            }
            Ok(real)
        })
        .await
    }

    /// A folder's entries, sorted by name. For over a million, use [`list_stream`](Self::list_stream).
    pub async fn list(&self, path: impl Into<GuestPath>) -> Result<Vec<Entry>> {
        self.call("list", path.into(), async |at| {
            let listing = self.driver().read_dir(ReadDirRequest::new(at)).await?;
            let mut entries: Vec<Entry> = bounded(listing.items).try_collect().await?;
            entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
            Ok(entries)
        })
        .await
    }

    /// A folder's entries in any order, in bounded memory.
    pub async fn list_stream(&self, path: impl Into<GuestPath>) -> Result<Streamed<Entry>> {
        self.call_stream("list", path.into(), async |at| {
            Ok(self.driver().read_dir(ReadDirRequest::new(at)).await?.items)
        })
        .await
    }

    /// Makes a folder and its parents. One that exists is fine.
    pub async fn mkdir(&self, path: impl Into<GuestPath>) -> Result<()> {
        self.call("mkdir", path.into(), async |at| {
            self.driver().mkdir(MkdirRequest::new(at)).await.map(drop)
        })
        .await
    }

    /// Moves a file or folder, even across file systems. It replaces a file or an empty folder at `to`.
    pub async fn rename(&self, from: impl Into<GuestPath>, to: impl Into<GuestPath>) -> Result<()> {
        let to = to.into();
        self.call("rename", from.into(), async |at| {
            self.driver()
                .rename(RenameRequest::new(at, self.sandbox.resolve(to)?))
                .await
                .map(drop)
        })
        .await
    }

    /// Removes a file, a link or an empty folder.
    pub async fn remove(&self, path: impl Into<GuestPath>) -> Result<()> {
        self.remove_with(path.into(), false).await
    }

    /// Removes a path and all under it, following no link. A missing one is fine.
    pub async fn remove_all(&self, path: impl Into<GuestPath>) -> Result<()> {
        match self.remove_with(path.into(), true).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            done => done,
        }
    }

    async fn remove_with(&self, path: GuestPath, recursive: bool) -> Result<()> {
        self.call("remove", path, async |at| {
            let mut request = RemoveRequest::new(at);
            request.at.path = removable(&request.at.path)?;
            request.recursive = recursive;
            self.driver().remove(request).await.map(drop)
        })
        .await
    }

    /// Reports each change under a folder, at any depth, from the moment this returns.
    pub async fn watch(&self, path: impl Into<GuestPath>) -> Result<Streamed<WatchEvent>> {
        self.call_stream("watch", path.into(), async |at| {
            self.sandbox.capabilities().require(Capability::Watch, "`watch`")?;
            Ok(self
                .driver()
                .watch(WatchRequest::new(Location::new(tidy(&at.path), at.user)))
                .await?
                .items)
        })
        .await
    }

    /// Copies a host file in, with its mode.
    pub async fn upload_file(&self, host: impl AsRef<Path>, guest: impl Into<GuestPath>) -> Result<()> {
        let (host, guest) = (host.as_ref().to_owned(), guest.into());
        self.sandbox
            .call("upload", async {
                let (content, mode) = host_read::file(host).await?;
                self.write_from(guest, content, Some(mode)).await
            })
            .await
    }

    /// Copies a file out, with its mode less setuid and setgid. The host's file is replaced at
    /// once; a link or a device there is refused.
    pub async fn download_file(&self, guest: impl Into<GuestPath>, host: impl AsRef<Path>) -> Result<()> {
        let host = host.as_ref().to_owned();
        self.call("download", guest.into(), async |at| {
            let content = self.driver().read(ReadRequest::new(at.clone())).await?.items;
            host_write::file(host, self.stat_through_links(at.path).await?, content).await
        })
        .await
    }

    async fn stat_through_links(&self, mut path: GuestPath) -> Result<Metadata> {
        for _ in 0..MAX_LINKS {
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
    pub async fn upload_dir(&self, host: impl AsRef<Path>, guest: impl Into<GuestPath>) -> Result<Transfer> {
        let host = host.as_ref().to_owned();
        let guest = guest.into();
        self.sandbox
            .call("upload", async {
                let (items, summary) = host_read::tree(host).await?;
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
    pub async fn download_dir(&self, guest: impl Into<GuestPath>, host: impl AsRef<Path>) -> Result<Transfer> {
        let host = host.as_ref().to_owned();
        self.call("download", guest.into(), async |at| {
            host_write::tree(host, self.driver().download(DownloadRequest::new(at)).await?.items).await
        })
        .await
    }

    /// The tree under a guest folder, in bounded memory. The guest chooses the names and their
    /// order, so check them before they reach a file system.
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

    fn driver(&self) -> &dyn SandboxDriver {
        self.sandbox.driver()
    }

    async fn call<T>(
        &self,
        operation: &'static str,
        path: GuestPath,
        work: impl AsyncFnOnce(Location) -> Result<T>,
    ) -> Result<T> {
        self.sandbox
            .call(operation, async {
                let at = Location::new(self.sandbox.resolve(path)?, self.sandbox.other_user(self.user.clone())?);
                let path = at.path.clone();
                work(at).await.map_err(|error| named(error, &path))
            })
            .await
    }

    /// Like `call`, and labels the errors that come later. The stream keeps the sandbox alive.
    async fn call_stream<T: 'static>(
        &self,
        operation: &'static str,
        path: GuestPath,
        work: impl AsyncFnOnce(Location) -> Result<Streamed<T>>,
    ) -> Result<Streamed<T>> {
        let sandbox = self.sandbox.clone();
        self.call(operation, path, async |at| {
            let path = at.path.clone();
            let items = work(at).await?;
            Ok(items
                .map_err(move |error| named(error, &path).during(sandbox.id().backend(), operation))
                .boxed())
        })
        .await
    }
}

fn named(error: Error, path: &GuestPath) -> Error {
    if error.path().is_some() {
        error
    } else {
        error.with_path(path)
    }
}

fn one_chunk(content: &[u8]) -> Streamed<Bytes> {
    stream::iter([Ok(Bytes::copy_from_slice(content))]).boxed()
}

/// `path` without the trailing `/` or `/.` that would make a removal follow a link.
fn removable(path: &GuestPath) -> Result<GuestPath> {
    if path.file_name().is_none() {
        return Err(Error::invalid(
            "the root, or a path that ends in `..`, cannot be removed",
        ));
    }
    Ok(tidy(path))
}

/// An absolute path without `.` and spare slashes.
pub(crate) fn tidy(path: &GuestPath) -> GuestPath {
    path.components()
        .fold(GuestPath::from("/"), |joined, name| joined.join(name))
}

/// Fails once `items` has more than is safe to collect.
pub(crate) fn bounded<T: Send + 'static>(items: Streamed<T>) -> impl Stream<Item = Result<T>> {
    items.enumerate().map(|(index, item)| {
        if index < MAX_LISTED {
            return item;
        }
        Err(Error::new(
            ErrorKind::LimitExceeded,
            format!("the listing has over {MAX_LISTED} entries"),
        )
        .with_fix("stream it"))
    })
}
