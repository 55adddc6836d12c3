//! The wrapper around a sandbox's driver that gives each command and file call to middleware.

use std::sync::{Arc, Mutex};

use futures_util::{FutureExt, StreamExt, TryStreamExt, future};
use tokio::sync::oneshot;

use super::call::Action;
use super::{Call, FileCall, FileOperation, Handler, command, not_run_error};
use crate::driver::scan::{ScanItem, ScanRequest};
use crate::driver::{
    Attributes, AttributesRequest, Done, DownloadRequest, ExecRequest, Execution, InfoRequest, Listing, Location,
    MkdirRequest, Opened, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, SandboxDriver,
    SetAttributeRequest, StatRequest, TeardownRequest, TreeItem, UploadRequest, WatchRequest, WriteRequest,
    async_trait,
};
use crate::{Backend, Bytes, Entry, Error, GuestPath, Metadata, Result, Sandbox, SandboxInfo, WatchEvent};

/// Each file call goes to the same call of `inner`, so a backend that builds file calls on `exec` does so beneath the
/// middleware. `find` is not forwarded: a search then reads each file by a call of its own, which a rule can deny.
pub(super) struct InterceptedSandbox {
    inner: Arc<dyn SandboxDriver>,
    /// A handle on `inner`.
    sandbox: Sandbox,
    handler: Handler,
}

impl InterceptedSandbox {
    pub(super) fn new(opened: Opened, backend: Backend, handler: Handler) -> Self {
        Self {
            inner: Arc::clone(&opened.driver),
            sandbox: Sandbox::new(opened, backend),
            handler,
        }
    }

    /// Gives a file call to the middleware. `work` makes the call, if the middleware runs it.
    async fn intercept<T, F>(
        &self,
        operation: FileOperation,
        at: Location,
        target: Option<GuestPath>,
        work: impl FnOnce(Arc<dyn SandboxDriver>) -> F,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let work = work(Arc::clone(&self.inner));
        if at.is_internal {
            return work.await;
        }
        let file = FileCall::new(&self.sandbox, operation, at, target).await?;
        let (sender, mut receiver) = oneshot::channel();
        let work = async move {
            // The send fails only if the caller has left.
            sender.send(work.await?).ok();
            Ok(())
        };
        let action = Action::File(file, Mutex::new(work.boxed()));
        (self.handler)(Call::new(self.sandbox.clone(), action)).await?;
        receiver.try_recv().map_err(|_| not_run_error())
    }
}

/// Middleware judges an upload by its folder, so no entry may name a path outside that folder.
fn refuse_escape(item: TreeItem) -> Result<TreeItem> {
    if let TreeItem::Entry(Entry { path, .. }) = &item
        && (path.is_absolute() || path.components().any(|name| name == b".."))
    {
        return Err(Error::invalid("an entry of a tree must lie inside the tree").with_path(path));
    }
    Ok(item)
}

#[async_trait]
impl SandboxDriver for InterceptedSandbox {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.inner)
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        if request.is_internal {
            return self.inner.exec(request).await;
        }
        command::intercept(&self.handler, &self.sandbox, request).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        self.inner.teardown(request).await
    }

    /// A workspace's save is sandkit's own work, like a snapshot, and would otherwise read every file each time.
    async fn scan(&self, request: ScanRequest) -> Result<Listing<ScanItem>> {
        self.inner.scan(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.inner.info(request).await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        let at = request.at.clone();
        self.intercept(FileOperation::Read, at, None, async move |inner| {
            inner.read(request).await
        })
        .await
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        let at = request.at.clone();
        self.intercept(FileOperation::Write, at, None, async move |inner| {
            inner.write(request).await
        })
        .await
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        let at = request.at.clone();
        self.intercept(FileOperation::Stat, at, None, async move |inner| {
            inner.stat(request).await
        })
        .await
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        let at = request.at.clone();
        self.intercept(FileOperation::List, at, None, async move |inner| {
            inner.read_dir(request).await
        })
        .await
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        let at = request.at.clone();
        self.intercept(FileOperation::Mkdir, at, None, async move |inner| {
            inner.mkdir(request).await
        })
        .await
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        let target = Some(request.to.clone());
        let at = request.at.clone();
        self.intercept(FileOperation::Rename, at, target, async move |inner| {
            inner.rename(request).await
        })
        .await
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        let operation = if request.recursive {
            FileOperation::RemoveAll
        } else {
            FileOperation::Remove
        };
        let at = request.at.clone();
        self.intercept(operation, at, None, async move |inner| inner.remove(request).await)
            .await
    }

    async fn upload(&self, mut request: UploadRequest) -> Result<Done> {
        request.items = request
            .items
            .and_then(|item| future::ready(refuse_escape(item)))
            .boxed();
        let at = request.at.clone();
        self.intercept(FileOperation::Upload, at, None, async move |inner| {
            inner.upload(request).await
        })
        .await
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        let at = request.at.clone();
        self.intercept(FileOperation::Download, at, None, async move |inner| {
            inner.download(request).await
        })
        .await
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        let at = request.at.clone();
        self.intercept(FileOperation::Watch, at, None, async move |inner| {
            inner.watch(request).await
        })
        .await
    }

    async fn attributes(&self, request: AttributesRequest) -> Result<Attributes> {
        let at = request.at.clone();
        self.intercept(FileOperation::Attributes, at, None, async move |inner| {
            inner.attributes(request).await
        })
        .await
    }

    async fn set_attribute(&self, request: SetAttributeRequest) -> Result<Done> {
        let at = request.at.clone();
        self.intercept(FileOperation::SetAttribute, at, None, async move |inner| {
            inner.set_attribute(request).await
        })
        .await
    }
}
