//! Parses an image's name, which is either a path or a registry reference.

use std::path::{Path, PathBuf};

use oci_client::Reference;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result};

use crate::error::image_error;
use crate::{folder, local, recognise, reference};

const NAME_FIX: &str = "name a registry reference such as python:3.12, or the path of a root file system, a `docker save` archive or an OCI layout";
const ARCHIVE_EXTENSIONS: [&str; 4] = [".tar", ".tgz", ".gz", ".zst"];

/// Where an image comes from.
#[derive(Debug, Clone)]
pub enum Source {
    /// A file or folder on the client's disk.
    Local(LocalImage),
    /// A registry.
    Remote(RegistryImage),
}

/// An image on the client's disk.
#[derive(Debug, Clone)]
pub struct LocalImage {
    /// The name as the user wrote it.
    pub(crate) name: String,
    /// The name under which the image is listed: its absolute path, or the name that a commit gave it.
    pub listed_name: String,
    /// The image's absolute path.
    pub path: PathBuf,
    /// A hash that changes whenever the image's files do.
    pub fingerprint: String,
}

/// An image in a registry.
#[derive(Debug, Clone)]
pub struct RegistryImage {
    /// The name as the user wrote it.
    pub(crate) name: String,
    pub(crate) reference: Reference,
    /// `https` or `http`, if a mirror's URL has chosen one.
    pub(crate) scheme: Option<&'static str>,
}

impl RegistryImage {
    /// The repository with its registry, such as `docker.io/library/python`.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.reference.registry(), self.reference.repository())
    }

    /// The image in the same repository whose manifest has the digest with these hex digits.
    pub(crate) fn pinned_to(&self, hex: &str) -> Self {
        Self {
            reference: self.reference.clone_with_digest(format!("sha256:{hex}")),
            ..self.clone()
        }
    }

    /// Whether the reference has a digest.
    pub fn is_pinned(&self) -> bool {
        self.reference.digest().is_some()
    }

    /// The [repository](Self::repository) with the [digest or tag](Self::digest_or_tag).
    pub fn full_name(&self) -> String {
        let separator = if self.is_pinned() { '@' } else { ':' };
        format!("{}{separator}{}", self.repository(), self.digest_or_tag())
    }

    /// The digest if the reference has one, or else the tag.
    pub fn digest_or_tag(&self) -> &str {
        self.reference.digest().or(self.reference.tag()).unwrap_or("latest")
    }
}

impl Source {
    /// Decides whether `name` is a path or a registry reference.
    ///
    /// `name` is a path if it is written as one, has an archive's extension, or names a file or folder that is
    /// plainly meant as an image. So a project's folder named `python` does not hide the image of that name.
    pub async fn parse(name: &str) -> Result<Self> {
        let name = name.to_owned();
        blocking(move || Self::parse_blocking(name)).await
    }

    /// Whether `name` has the form of a registry reference, whatever the current folder holds.
    pub fn could_be_reference(name: &str) -> bool {
        !is_written_as_path(name) && reference::parse(name).is_ok()
    }

    fn parse_blocking(name: String) -> Result<Self> {
        let path = Path::new(&name);
        if !is_written_as_path(&name) && !local::looks_like_image(path) {
            match reference::parse(&name) {
                Ok(reference) => {
                    return Ok(Self::Remote(RegistryImage {
                        name,
                        reference,
                        scheme: None,
                    }));
                }
                Err(_) if path.exists() => {}
                Err(cause) => {
                    let message = format!("`{name}` is not an image's name: {cause}");
                    return Err(Error::new(ErrorKind::InvalidInput, message).with_fix(NAME_FIX));
                }
            }
        }
        let path = path.canonicalize().map_err(|cause| {
            Error::new(
                ErrorKind::ImageNotFound,
                format!("cannot find the image `{name}`: {cause}"),
            )
            .with_fix(NAME_FIX)
        })?;
        if path.is_dir() {
            // A refusal comes first, since a project's folder can be too large to fingerprint.
            recognise::folder(&path).map_err(image_error(&name))?;
        } else if !path.is_file() {
            let message = format!("the image `{name}` is a pipe or a device, which cannot be read twice");
            return Err(Error::new(ErrorKind::InvalidImage, message).with_fix("save it as a file"));
        }
        let fingerprint = folder::fingerprint(&path).map_err(image_error(&name))?;
        Ok(Self::Local(LocalImage {
            name,
            listed_name: path.display().to_string(),
            path,
            fingerprint,
        }))
    }
}

fn is_written_as_path(name: &str) -> bool {
    // With a colon, the extension could be the end of a tag.
    let is_archive = ARCHIVE_EXTENSIONS.iter().any(|extension| name.ends_with(extension)) && !name.contains(':');
    is_archive || name.starts_with(['.', '/', '~']) || name.ends_with('/')
}
