//! Tells a path from a registry reference.

use std::path::{Path, PathBuf};

use oci_client::Reference;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result};

use crate::failure::unusable;

const FORMS: &str = "name a registry reference such as python:3.12, or the path of a root file system, a `docker save` archive or an OCI layout";

/// Where an image comes from.
#[derive(Debug, Clone)]
pub enum Source {
    /// A file or folder.
    Local(Local),
    /// A registry.
    Remote(Remote),
}

/// An image on the client's disk.
#[derive(Debug, Clone)]
pub struct Local {
    pub(crate) name: String,
    /// Its absolute path.
    pub path: PathBuf,
    /// Changes whenever it does.
    pub key: String,
}

/// An image in a registry.
#[derive(Debug, Clone)]
pub struct Remote {
    pub(crate) name: String,
    pub(crate) reference: Reference,
}

impl Remote {
    /// The repository with its registry, and the digest or else the tag.
    pub fn parts(&self) -> (String, &str) {
        let version = self.reference.digest().or(self.reference.tag()).unwrap_or("latest");
        (
            format!("{}/{}", self.reference.registry(), self.reference.repository()),
            version,
        )
    }
}

impl Source {
    /// `name` is a path if it is written as one, ends as an archive does, or is plainly an image
    /// on disk. So a project's folder named `python` does not hide the image of that name.
    pub async fn parse(name: &str) -> Result<Self> {
        let name = name.to_owned();
        blocking(move || {
            let path = Path::new(&name);
            let is_archive = [".tar", ".tgz", ".gz", ".zst"]
                .iter()
                .any(|ending| name.ends_with(ending))
                && !name.contains(':');
            let is_written_as_path = name.starts_with(['.', '/', '~']) || name.ends_with('/');
            let is_path = is_archive || is_written_as_path || crate::layout::looks_like_image(path);
            match (!is_path).then(|| Reference::try_from(name.as_str())) {
                Some(Ok(reference)) => Ok(Self::Remote(Remote { name, reference })),
                Some(Err(cause)) if !path.exists() => Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("`{name}` is not an image's name: {cause}"),
                )
                .with_fix(FORMS)),
                _ => {
                    let path = path.canonicalize().map_err(|cause| {
                        Error::new(
                            ErrorKind::ImageNotFound,
                            format!("cannot find the image `{name}`: {cause}"),
                        )
                        .with_fix(FORMS)
                    })?;
                    let key = crate::folder::fingerprint(&path).map_err(unusable(&name))?;
                    Ok(Self::Local(Local { name, path, key }))
                }
            }
        })
        .await
    }
}
