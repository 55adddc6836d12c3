//! A handle on a sandbox's files.

mod attributes;
pub(crate) mod bookkeeping;
mod entry;
mod host_read;
mod host_write;
pub(crate) mod transfer;
mod upload_rules;
pub(crate) mod via_exec;

use std::collections::VecDeque;

use bytes::Bytes;
pub use entry::{Entry, FileKind, Metadata, Transfer, WatchEvent, WatchKind};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
pub use upload_rules::Upload;

use crate::driver::{
    Location, MkdirRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, SandboxDriver, StatRequest,
    WatchRequest, WriteRequest,
};
use crate::listing::collect_bounded;
use crate::{ByteSize, Capability, Error, ErrorKind, GuestPath, Result, Sandbox, Streamed};

/// The guest decides how large a file is, so `read` limits what it holds in memory.
const MAX_READ_SIZE: ByteSize = ByteSize::mib(256);
/// The permission bits of a mode, with setuid, setgid and sticky.
pub(crate) const PERMISSION_BITS: u32 = 0o7777;
/// Linux's `MAXSYMLINKS`.
const MAX_SYMLINK_HOPS: usize = 40;

/// A sandbox's files, which its commands see too. A relative path starts at the work folder.
///
/// Calls act as the sandbox's user, or as the user given to [`as_user`](Self::as_user).
///
/// Errors carry the path, and have the same kinds on every backend: [`NotFound`](ErrorKind::NotFound),
/// [`PermissionDenied`](ErrorKind::PermissionDenied), [`NotAFolder`](ErrorKind::NotAFolder),
/// [`IsAFolder`](ErrorKind::IsAFolder), [`AlreadyExists`](ErrorKind::AlreadyExists),
/// [`FolderNotEmpty`](ErrorKind::FolderNotEmpty), [`ReadOnly`](ErrorKind::ReadOnly) and
/// [`StorageFull`](ErrorKind::StorageFull).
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
    is_bookkeeping: bool,
}

#[derive(PartialEq)]
enum Removal {
    Single,
    Recursive,
}

impl Files {
    pub(crate) fn new(sandbox: Sandbox) -> Self {
        Self {
            sandbox,
            user: None,
            is_bookkeeping: false,
        }
    }

    /// Makes the calls act with the permissions of `user`, who also owns the files that they create.
    #[must_use]
    pub fn as_user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Reads a whole file, following links.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`IsAFolder`](ErrorKind::IsAFolder) or
    /// [`PermissionDenied`](ErrorKind::PermissionDenied). A file of over 256 MiB is
    /// [`LimitExceeded`](ErrorKind::LimitExceeded): use [`read_stream`](Self::read_stream).
    pub async fn read(&self, path: impl Into<GuestPath>) -> Result<Vec<u8>> {
        self.call("read", path.into(), async |at| {
            let mut chunks = self.driver().read(ReadRequest::new(at)).await?.items;
            let mut content = Vec::new();
            while let Some(chunk) = chunks.try_next().await? {
                if (content.len() + chunk.len()) as u64 > MAX_READ_SIZE.as_u64() {
                    return Err(Error::new(
                        ErrorKind::LimitExceeded,
                        format!("`read` holds at most {MAX_READ_SIZE} in memory"),
                    )
                    .with_fix("use `read_stream` or `download_file`"));
                }
                content.extend_from_slice(&chunk);
            }
            Ok(content)
        })
        .await
    }

    /// Like [`read`](Self::read), for text. A file that is not UTF-8 is [`InvalidInput`](ErrorKind::InvalidInput).
    pub async fn read_text(&self, path: impl Into<GuestPath>) -> Result<String> {
        self.call("read", path.into(), async |at| {
            String::from_utf8(self.read(at.path).await?)
                .map_err(|cause| Error::invalid(format!("it is not UTF-8: {cause}")).with_fix("use `read`"))
        })
        .await
    }

    /// Reads a file of any size in bounded memory.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`IsAFolder`](ErrorKind::IsAFolder) or
    /// [`PermissionDenied`](ErrorKind::PermissionDenied).
    pub async fn read_stream(&self, path: impl Into<GuestPath>) -> Result<Streamed<Bytes>> {
        self.call_stream("read", path.into(), async |at| {
            Ok(self.driver().read(ReadRequest::new(at)).await?.items)
        })
        .await
    }

    /// Replaces a file's content atomically, and creates missing parents. An existing file keeps its mode and owner,
    /// and a new file gets mode 644. If the call fails or is dropped, the old content stays.
    ///
    /// # Errors
    ///
    /// [`IsAFolder`](ErrorKind::IsAFolder), [`NotAFolder`](ErrorKind::NotAFolder),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), [`ReadOnly`](ErrorKind::ReadOnly) or
    /// [`StorageFull`](ErrorKind::StorageFull).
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
            let cause = cause
                .into()
                .downcast()
                .map_or_else(std::io::Error::other, |io_error| *io_error);
            Error::io("cannot read the content to write", cause)
        });
        self.write_from(path.into(), content.boxed(), None).await
    }

    async fn write_from(&self, path: GuestPath, content: Streamed<Bytes>, mode: Option<u32>) -> Result<()> {
        self.call("write", path, async |at| {
            if let Some(mode) = mode
                && mode > PERMISSION_BITS
            {
                return Err(Error::invalid(format!("{mode:#o} is not a set of permission bits")));
            }
            let mut request = WriteRequest::new(at, content);
            request.mode = mode;
            self.driver().write(request).await.map(drop)
        })
        .await
    }

    /// Returns a path's metadata. A symbolic link is not followed; to follow a link to a folder, end the path with
    /// `/.`.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`NotAFolder`](ErrorKind::NotAFolder) if a parent is a file, or
    /// [`PermissionDenied`](ErrorKind::PermissionDenied).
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

    /// Resolves every symbolic link and `..` in `path`. Names that do not exist are kept as they are.
    pub async fn real_path(&self, path: impl Into<GuestPath>) -> Result<GuestPath> {
        let names = |path: &GuestPath| path.components().map(GuestPath::from).collect::<VecDeque<_>>();
        self.call("real_path", path.into(), async |at| {
            let mut real = GuestPath::from("/");
            let mut unresolved = names(&at.path);
            let mut hops = 0;
            while let Some(name) = unresolved.pop_front() {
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
                hops += 1;
                if hops > MAX_SYMLINK_HOPS {
                    return Err(Error::invalid("it leads through too many links"));
                }
                unresolved = names(&target).into_iter().chain(unresolved).collect();
                if target.is_absolute() {
                    real = "/".into();
                }
            }
            Ok(real)
        })
        .await
    }

    /// Lists a folder's entries, sorted by name. For over a million, use [`list_stream`](Self::list_stream).
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// for entry in sandbox.files().list(".").await? {
    ///     println!("{} has {} bytes", entry.path, entry.metadata.size);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`NotAFolder`](ErrorKind::NotAFolder),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied), or [`LimitExceeded`](ErrorKind::LimitExceeded) for over a
    /// million entries.
    pub async fn list(&self, path: impl Into<GuestPath>) -> Result<Vec<Entry>> {
        self.call("list", path.into(), async |at| {
            let listing = self.driver().read_dir(ReadDirRequest::new(at)).await?;
            let mut entries = collect_bounded(listing.items).await?;
            entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
            Ok(entries)
        })
        .await
    }

    /// Streams a folder's entries in any order, in bounded memory.
    pub async fn list_stream(&self, path: impl Into<GuestPath>) -> Result<Streamed<Entry>> {
        self.call_stream("list", path.into(), async |at| {
            Ok(self.driver().read_dir(ReadDirRequest::new(at)).await?.items)
        })
        .await
    }

    /// Creates a folder and its parents. A folder that already exists is a success.
    ///
    /// # Errors
    ///
    /// [`AlreadyExists`](ErrorKind::AlreadyExists) or [`NotAFolder`](ErrorKind::NotAFolder) if a file is in the way,
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) or [`ReadOnly`](ErrorKind::ReadOnly).
    pub async fn mkdir(&self, path: impl Into<GuestPath>) -> Result<()> {
        self.call("mkdir", path.into(), async |at| {
            self.driver().mkdir(MkdirRequest::new(at)).await.map(drop)
        })
        .await
    }

    /// Moves a file or folder, even across file systems. A file or an empty folder at `to` is replaced.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if `from` is missing, [`FolderNotEmpty`](ErrorKind::FolderNotEmpty) if `to`
    /// has entries, [`PermissionDenied`](ErrorKind::PermissionDenied) or [`ReadOnly`](ErrorKind::ReadOnly).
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
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound), [`FolderNotEmpty`](ErrorKind::FolderNotEmpty),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) or [`ReadOnly`](ErrorKind::ReadOnly).
    pub async fn remove(&self, path: impl Into<GuestPath>) -> Result<()> {
        self.remove_path(path.into(), Removal::Single).await
    }

    /// Removes a path and everything under it, following no link. A missing path is a success.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for the root, [`PermissionDenied`](ErrorKind::PermissionDenied) or
    /// [`ReadOnly`](ErrorKind::ReadOnly).
    pub async fn remove_all(&self, path: impl Into<GuestPath>) -> Result<()> {
        match self.remove_path(path.into(), Removal::Recursive).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            done => done,
        }
    }

    async fn remove_path(&self, path: GuestPath, removal: Removal) -> Result<()> {
        self.call("remove", path, async |at| {
            let mut request = RemoveRequest::new(at);
            request.at.path = removal_path(&request.at.path)?;
            request.recursive = removal == Removal::Recursive;
            self.driver().remove(request).await.map(drop)
        })
        .await
    }

    /// Reports each change under a folder, at any depth, from the moment this returns.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// use futures_util::TryStreamExt;
    /// let mut changes = sandbox.files().watch("out").await?;
    /// while let Some(change) = changes.try_next().await? {
    ///     println!("{:?}: {}", change.kind, change.path);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Capability::Watch`], or [`NotFound`](ErrorKind::NotFound).
    pub async fn watch(&self, path: impl Into<GuestPath>) -> Result<Streamed<WatchEvent>> {
        self.call_stream("watch", path.into(), async |at| {
            self.sandbox.capabilities().require(Capability::Watch, "`watch`")?;
            let request = WatchRequest::new(Location::new(at.path.normalized(), at.user));
            Ok(self.driver().watch(request).await?.items)
        })
        .await
    }

    fn driver(&self) -> &dyn SandboxDriver {
        self.sandbox.driver()
    }

    /// Resolves `path` and the user, runs `work`, and adds the path and the operation to any error.
    async fn call<T>(
        &self,
        operation: &'static str,
        path: GuestPath,
        work: impl AsyncFnOnce(Location) -> Result<T>,
    ) -> Result<T> {
        self.sandbox
            .call(operation, async {
                let mut at = Location::new(
                    self.sandbox.resolve(path)?,
                    self.sandbox.user_override(self.user.clone())?,
                );
                at.is_bookkeeping = self.is_bookkeeping;
                let path = at.path.clone();
                work(at).await.map_err(|error| with_default_path(error, &path))
            })
            .await
    }

    /// Like `call`, and does the same for errors in the stream. The stream keeps the sandbox alive.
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
                .map_err(move |error| with_default_path(error, &path).during(sandbox.id().backend(), operation))
                .boxed())
        })
        .await
    }
}

fn with_default_path(error: Error, path: &GuestPath) -> Error {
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
fn removal_path(path: &GuestPath) -> Result<GuestPath> {
    if path.file_name().is_none() {
        return Err(Error::invalid(
            "the root, or a path that ends in `..`, cannot be removed",
        ));
    }
    Ok(path.normalized())
}
