//! The images that a backend has stored, and the progress of a pull.

use std::fmt;
use std::sync::Arc;

use crate::ByteSize;

/// An image that a backend can start without fetching anything.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageInfo {
    /// The backend that holds the image.
    pub backend: String,
    /// The reference or path that the image came from.
    pub name: String,
    /// The size of the image's files.
    pub size: ByteSize,
}

impl ImageInfo {
    /// The image `name`, of `size`, on `backend`.
    pub fn new(backend: impl Into<String>, name: impl Into<String>, size: ByteSize) -> Self {
        Self {
            backend: backend.into(),
            name: name.into(),
            size,
        }
    }
}

/// What [`Backend::prune_images`](crate::Backend::prune_images) did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct PruneReport {
    /// The images that were removed.
    pub removed: Vec<ImageInfo>,
}

impl PruneReport {
    /// A report that `removed` are gone.
    pub fn new(removed: Vec<ImageInfo>) -> Self {
        Self { removed }
    }
}

/// The progress of a slow step, such as pulling or unpacking an image.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The step, in words. The text stays the same throughout a step.
    pub step: String,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all, when that is known.
    pub total: Option<u64>,
}

/// The listener to which a backend sends its [`Progress`]. The default discards all reports.
#[derive(Clone, Default)]
pub struct Reporter(Option<Arc<Listener>>);

type Listener = dyn Fn(&Progress) + Send + Sync;

impl Reporter {
    pub(crate) fn new(listener: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    /// Tells the caller how far `step` has come.
    pub fn report(&self, step: impl fmt::Display, done: u64, total: Option<u64>) {
        if let Some(listener) = &self.0 {
            listener(&Progress {
                step: step.to_string(),
                done,
                total,
            });
        }
    }
}

impl fmt::Debug for Reporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reporter").finish_non_exhaustive()
    }
}
