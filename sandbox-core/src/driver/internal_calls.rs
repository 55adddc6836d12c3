//! The wrapper around a sandbox's driver that marks each command and file call as sandkit's own.

use std::sync::Arc;

use super::{
    Attributes, AttributesRequest, Done, DownloadRequest, ExecRequest, Execution, InfoRequest, Listing, MkdirRequest,
    ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, SandboxDriver, SetAttributeRequest, StatRequest,
    TeardownRequest, TreeItem, UploadRequest, WatchRequest, WriteRequest, async_trait,
};
use crate::{Bytes, Entry, Metadata, Result, SandboxInfo, WatchEvent};

pub(crate) struct InternalCalls(pub(crate) Arc<dyn SandboxDriver>);

/// The macro holds the whole `impl`, because `async_trait` does not look into a macro's call.
macro_rules! mark_file_calls {
    ($($method:ident($request:ty) -> $reply:ty,)+) => {
        #[async_trait]
        impl SandboxDriver for InternalCalls {
            fn inner(&self) -> Option<&dyn SandboxDriver> {
                Some(&*self.0)
            }

            async fn exec(&self, mut request: ExecRequest) -> Result<Execution> {
                request.is_internal = true;
                self.0.exec(request).await
            }

            async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
                self.0.teardown(request).await
            }

            async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
                self.0.info(request).await
            }

            $(async fn $method(&self, mut request: $request) -> Result<$reply> {
                request.at.is_internal = true;
                self.0.$method(request).await
            })+
        }
    };
}

mark_file_calls! {
    read(ReadRequest) -> Listing<Bytes>,
    write(WriteRequest) -> Done,
    stat(StatRequest) -> Metadata,
    read_dir(ReadDirRequest) -> Listing<Entry>,
    mkdir(MkdirRequest) -> Done,
    rename(RenameRequest) -> Done,
    remove(RemoveRequest) -> Done,
    upload(UploadRequest) -> Done,
    download(DownloadRequest) -> Listing<TreeItem>,
    watch(WatchRequest) -> Listing<WatchEvent>,
    attributes(AttributesRequest) -> Attributes,
    set_attribute(SetAttributeRequest) -> Done,
}
