//! Lists how a sandbox's files differ from its image or from a snapshot.

use serde::{Deserialize, Serialize};

use crate::driver::DiffRequest;
use crate::listing::collect_bounded;
use crate::{Capability, GuestPath, Result, Sandbox, SnapshotId};

impl Sandbox {
    /// Lists the paths added, changed and deleted since the image, sorted by path.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Diff`], and
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) for over a million paths.
    pub async fn diff(&self) -> Result<Vec<Difference>> {
        self.differences(None).await
    }

    /// Like [`diff`](Self::diff), but compares with a snapshot of any sandbox of the same image.
    pub async fn diff_since(&self, snapshot: &SnapshotId) -> Result<Vec<Difference>> {
        self.differences(Some(snapshot.clone())).await
    }

    async fn differences(&self, since: Option<SnapshotId>) -> Result<Vec<Difference>> {
        self.call("diff", async {
            self.capabilities().require(Capability::Diff, "`diff`")?;
            let mut request = DiffRequest::new();
            request.since = since;
            let mut differences = collect_bounded(self.driver().diff(request).await?.items).await?;
            differences.sort_unstable_by(|a, b| a.path.components().cmp(b.path.components()));
            Ok(differences)
        })
        .await
    }
}
/// How a path differs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DifferenceKind {
    /// The path is new. Each path in a new folder is listed too.
    Added,
    /// The path's content, kind, mode, owner or link target differs. A new modification time alone is no change.
    Changed,
    /// The path is gone. The contents of a deleted folder are not listed.
    Deleted,
}

/// One line of [`Sandbox::diff`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Difference {
    /// How the path differs.
    pub kind: DifferenceKind,
    /// What differs: an absolute path in a sandbox, and a relative one in a workspace.
    pub path: GuestPath,
}

impl Difference {
    /// A difference of this `kind` at `path`.
    pub fn new(kind: DifferenceKind, path: GuestPath) -> Self {
        Self { kind, path }
    }
}
