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

/// The backends whose ids cannot be the name of an image.
const BUILT_IN_BACKENDS: [&str; 9] = [
    "bubblewrap",
    "docker",
    "gvisor",
    "firecracker",
    "kubernetes",
    "e2b",
    "daytona",
    "vercel",
    "virtual",
];
/// How many hex digits the random part of a local backend's id has.
const RANDOM_ID_DIGITS: usize = 16;

/// Refuses the id of a snapshot or a sandbox in place of an image, since a registry would be asked for that name.
///
/// `docker-snap-builder` has the form of an id too, so only a name whose end is plainly generated counts as one.
pub(crate) fn refuse_id_as_image(image: &str) -> crate::Result<()> {
    let Some((backend, local)) = image.split_once('-') else {
        return Ok(());
    };
    let is_random = |text: &str| text.len() == RANDOM_ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_on_a_service = matches!(backend, "e2b" | "daytona" | "vercel");
    let (what, fix) = match local.strip_prefix("snap-") {
        _ if !BUILT_IN_BACKENDS.contains(&backend) => return Ok(()),
        Some(name) if is_random(name) || is_on_a_service => {
            ("snapshot", "start from it with `--from` or `Spec::snapshot`")
        }
        None if is_random(local) => (
            "sandbox",
            "fork it, or take a snapshot and start from that with `--from`",
        ),
        _ => return Ok(()),
    };
    Err(crate::Error::invalid(format!("`{image}` is the id of a {what}, and not an image")).with_fix(fix))
}

#[cfg(test)]
mod id_tests {
    use super::*;

    #[test]
    fn only_a_generated_id_is_refused_as_an_image() {
        for id in [
            "gvisor-snap-0123456789abcdef",
            "docker-0123456789abcdef",
            "vercel-snap-x1",
        ] {
            assert!(refuse_id_as_image(id).is_err(), "{id}");
        }
        for name in ["docker-snap-builder", "my-0123456789abcdef", "docker-compose", "python"] {
            assert!(refuse_id_as_image(name).is_ok(), "{name}");
        }
    }
}
