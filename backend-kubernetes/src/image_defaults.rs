//! Chooses how a pod finds its image's `USER` and `WORKDIR`, which only the node can read.
//!
//! The kubelet starts at most one init container a second. So a pod goes without the describe container where it can:
//! the sandbox's container starts as the image's user, which is usually the root that the agent needs.

use std::collections::HashSet;
use std::sync::Mutex;

use sandkit_core::Spec;
use sandkit_support::lock;

/// Bounds the memory of a client that runs ever new images.
const MAX_REMEMBERED_IMAGES: usize = 4096;

/// Where a pod's image defaults come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum DefaultsSource {
    /// The spec sets both the user and the working directory.
    Spec,
    /// The sandbox's own container. The pod is of no use if that container turns out not to run as root.
    SandboxContainer,
    /// An init container, which works for every image.
    DescribeContainer,
}

/// The images that have been seen to start as another user than root. An entry that is out of date only costs time.
#[derive(Default)]
pub(crate) struct NonRootImages(Mutex<HashSet<String>>);

impl NonRootImages {
    pub(crate) fn insert(&self, image: &str) {
        let mut images = lock(&self.0);
        if images.len() >= MAX_REMEMBERED_IMAGES {
            images.clear();
        }
        images.insert(image.into());
    }

    /// The quickest source that may work.
    pub(crate) fn source_for(&self, image: &str, spec: &Spec) -> DefaultsSource {
        match (spec.get_user(), spec.get_workdir()) {
            (Some(_), Some(_)) => DefaultsSource::Spec,
            (None, _) if lock(&self.0).contains(image) => DefaultsSource::DescribeContainer,
            _ => DefaultsSource::SandboxContainer,
        }
    }
}
