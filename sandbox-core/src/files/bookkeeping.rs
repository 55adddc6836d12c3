//! The file calls that sandkit makes for its own purposes.

use bytes::Bytes;

use super::Files;
use crate::driver::scan::{FindRequest, ScanItem, ScanRequest};
use crate::{GuestPath, Result, Sandbox, Streamed};

/// A handle on the sandbox's files whose reads stay out of the record. Its changes are still recorded.
pub fn bookkeeping_files(sandbox: &Sandbox) -> Files {
    Files {
        is_bookkeeping: true,
        ..sandbox.files()
    }
}

/// A handle for the files that hold sandkit's own state in the sandbox. Its calls skip middleware, so never give it a
/// path that a caller chose.
pub fn own_files(sandbox: &Sandbox) -> Files {
    sandbox.internal().files()
}

/// Asks what has changed under `folder`. `Unsupported` means that the caller must walk the folder itself.
pub async fn scan(
    files: &Files,
    folder: &GuestPath,
    set_options: impl FnOnce(&mut ScanRequest),
) -> Result<Streamed<ScanItem>> {
    files
        .call_stream("scan", folder.clone(), async |at| {
            let mut request = ScanRequest::new(at);
            set_options(&mut request);
            Ok(files.driver().scan(request).await?.items)
        })
        .await
}

/// Has the sandbox run a query that starts at `root`. `Unsupported` means that the caller must run the query itself.
pub async fn find(files: &Files, root: &GuestPath, query: String) -> Result<Streamed<Bytes>> {
    files
        .call_stream("find", root.clone(), async |mut at| {
            let root = std::mem::replace(&mut at.path, files.sandbox.workdir().clone());
            Ok(files.driver().find(FindRequest::new(at, root, query)).await?.items)
        })
        .await
}
