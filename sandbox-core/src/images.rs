//! Pulls, names, saves, lists and removes images, and reports the progress of a pull.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::candidates::SharedDriver;
use crate::driver::{
    ImagesRequest, InspectImageRequest, PruneRequest, PullRequest, RemoveImageRequest, SaveImageRequest,
    TagImageRequest,
};
use crate::{Backend, ByteSize, Capability, ImageDetails, Result};

impl Backend {
    /// Pulls and unpacks `image`, so that no spawn has to wait for it. Unlike `spawn`, this call always asks the
    /// registry which image a tag names.
    ///
    /// # Errors
    ///
    /// [`ImageNotFound`](crate::ErrorKind::ImageNotFound), [`InvalidImage`](crate::ErrorKind::InvalidImage) or
    /// [`Unauthorized`](crate::ErrorKind::Unauthorized).
    pub async fn pull(&self, image: &str) -> Result<ImageInfo> {
        refuse_id_as_image(image).map_err(|error| error.during(self.name(), "pull"))?;
        let pull = |driver: SharedDriver| {
            let mut request = PullRequest::new(image.to_owned());
            request.progress = self.progress();
            async move { driver.pull(request).await }
        };
        self.on_first_capable("pull", Capability::Images, pull).await
    }

    /// Reads an image's id and configuration, after pulling the image if it is missing.
    ///
    /// # Errors
    ///
    /// Those of [`pull`](Self::pull).
    pub async fn inspect_image(&self, image: &str) -> Result<ImageDetails> {
        refuse_id_as_image(image).map_err(|error| error.during(self.name(), "inspect_image"))?;
        let inspect = |driver: SharedDriver| {
            let mut request = InspectImageRequest::new(image.to_owned());
            request.progress = self.progress();
            async move { driver.inspect_image(request).await }
        };
        self.on_first_capable("inspect_image", Capability::Images, inspect)
            .await
    }

    /// Describes the image that a build, a commit or [`tag_image`](Self::tag_image) has named `name`. Asks no registry.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `name` has the form `REPOSITORY[:TAG]`.
    pub async fn named_image(&self, name: &str) -> Result<Option<ImageDetails>> {
        let mut request = InspectImageRequest::new(name.to_owned());
        request.is_named_only = true;
        self.call("named_image", Capability::Commit, async {
            refuse_id_as_image(name)?;
            match self.driver().inspect_image(request).await {
                Err(error) if error.kind() == crate::ErrorKind::ImageNotFound => Ok(None),
                found => found.map(Some),
            }
        })
        .await
    }

    /// Stores any form of `image` under the local `name`, which every local backend then finds before it asks a
    /// registry. An earlier image of that name is replaced.
    ///
    /// # Errors
    ///
    /// Those of [`pull`](Self::pull), and [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `name` has the form
    /// `REPOSITORY[:TAG]`.
    pub async fn tag_image(&self, image: &str, name: &str) -> Result<ImageInfo> {
        let checked = refuse_id_as_image(image).and(refuse_id_as_image(name));
        checked.map_err(|error| error.during(self.name(), "tag_image"))?;
        let tag = |driver: SharedDriver| {
            let mut request = TagImageRequest::new(image.to_owned(), name.to_owned());
            request.progress = self.progress();
            async move { driver.tag_image(request).await }
        };
        self.on_first_capable("tag_image", Capability::Commit, tag).await
    }

    /// Writes `image` to `file`, as an archive that `docker load` takes. The file is replaced whole or not at all.
    ///
    /// # Errors
    ///
    /// Those of [`pull`](Self::pull).
    pub async fn save_image(&self, image: &str, file: impl AsRef<Path>) -> Result<()> {
        refuse_id_as_image(image).map_err(|error| error.during(self.name(), "save_image"))?;
        let file = file.as_ref();
        let save = |driver: SharedDriver| {
            let mut request = SaveImageRequest::new(image.to_owned(), file.to_owned());
            request.progress = self.progress();
            async move { driver.save_image(request).await.map(drop) }
        };
        self.on_first_capable("save_image", Capability::Commit, save).await
    }

    /// Lists the images that can start without a pull.
    pub async fn images(&self) -> Result<Vec<ImageInfo>> {
        let list = |driver: SharedDriver| async move {
            driver
                .images(ImagesRequest::new())
                .await?
                .items
                .try_collect::<Vec<_>>()
                .await
        };
        Ok(self.for_each_driver("images", Capability::Images, list).await?.concat())
    }

    /// Removes sandkit's own copies of images, except those that a sandbox or a snapshot needs.
    pub async fn prune_images(&self) -> Result<PruneReport> {
        let prune = |driver: SharedDriver| async move { driver.prune(PruneRequest::new()).await };
        let reports = self.for_each_driver("prune_images", Capability::Images, prune).await?;
        Ok(PruneReport::new(
            reports.into_iter().flat_map(|report| report.removed).collect(),
        ))
    }

    /// Removes an image that a commit, a build or [`tag_image`](Self::tag_image) named. Its sandboxes and snapshots keep
    /// working, from the backend's own copy.
    ///
    /// # Errors
    ///
    /// [`ImageNotFound`](crate::ErrorKind::ImageNotFound) if no such image has that name.
    pub async fn remove_image(&self, name: &str) -> Result<()> {
        self.send_remove_image(RemoveImageRequest::new(name.to_owned())).await
    }

    /// Like [`remove_image`](Self::remove_image), and also removes the copies that this backend made under that name,
    /// except those that a sandbox or a snapshot needs.
    pub async fn remove_image_and_copies(&self, name: &str) -> Result<()> {
        let mut request = RemoveImageRequest::new(name.to_owned());
        request.removes_copies = true;
        self.send_remove_image(request).await
    }

    async fn send_remove_image(&self, request: RemoveImageRequest) -> Result<()> {
        let remove = async { self.driver().remove_image(request).await.map(drop) };
        self.call("remove_image", Capability::Commit, remove).await
    }
}

/// An image that a backend can start without fetching anything.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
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
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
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
const BUILT_IN_BACKENDS: [&str; 10] = [
    "bubblewrap",
    "docker",
    "gvisor",
    "firecracker",
    "kubernetes",
    "e2b",
    "daytona",
    "vercel",
    "modal",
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
    let is_on_a_service = matches!(backend, "e2b" | "daytona" | "vercel" | "modal");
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

/// Whether `name` can only be an image's name, and never leads to a path outside the current folder.
pub fn is_image_reference(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@".contains(c))
    };
    name.split('/').all(is_part)
}

/// Checks an image's name that a stranger may have written, and returns it with a tag. Blocks.
///
/// A spec takes a name for a path if the current folder has it, and that path may be a link to anywhere.
pub fn checked_image_reference(name: &str) -> Result<String> {
    let with_tag = with_default_tag(name);
    let complaint = if !is_image_reference(name) {
        "is not the name of an image"
    } else if Path::new(&with_tag).symlink_metadata().is_ok() {
        "is also a path in the current folder"
    } else {
        return Ok(with_tag);
    };
    let error = crate::Error::invalid(format!("`{}` {complaint}", crate::internal::escaped(name)));
    Err(error.with_fix("give a file or a folder a name with `sandkit images tag`, and use that"))
}

/// `name`, with the tag `latest` unless it has a tag or a digest.
pub fn with_default_tag(name: &str) -> String {
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if has_tag {
        name.to_owned()
    } else {
        format!("{name}:latest")
    }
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
