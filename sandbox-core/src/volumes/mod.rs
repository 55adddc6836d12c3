//! Named volumes: folders that sandkit keeps on the host, and mounts in any number of sandboxes.
//!
//! `store` has the folders on disk, and `mounting` gets a volume ready for a new sandbox.

mod mounting;
mod store;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

pub(crate) use self::mounting::{open_up_shared_volumes, prepare_volumes};
use self::store::VolumeFolder;
use serde::{Deserialize, Serialize};

use crate::group::is_name_made_of;
use crate::internal::blocking;
use crate::{Backend, Capability, Error, ErrorKind, Filter, Mount, Result, Spec};

/// Where a helper sandbox mounts a volume, to fill it or to empty it.
pub const HELPER_MOUNT_POINT: &str = "/.sandkit-volume";
const MAX_NAME_LENGTH: usize = 200;

/// Describes a named volume to create. [`Mount::volume`] creates one too, with these defaults.
///
/// A volume outlives its sandboxes, and every local backend with the same `SANDKIT_HOME` finds it.
///
/// ```no_run
/// # use sandkit_core::*;
/// # async fn example(backend: Backend) -> Result<()> {
/// let spec = Spec::image("python:3.12").mount(Mount::volume("pip", "/cache"));
/// backend.spawn(spec.env("PIP_CACHE_DIR", "/cache")).await?.teardown().await?;
/// backend.remove_volume("pip").await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Volume {
    name: String,
    labels: BTreeMap<String, String>,
    is_shared: bool,
}

impl Volume {
    /// A volume that every user can write. Once sandboxes of two users have mounted it, each new sandbox also makes the
    /// files in it readable and writable by all, unless the mode of the top folder has been narrowed.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            labels: BTreeMap::new(),
            is_shared: true,
        }
    }

    /// Makes the volume as Docker does: its top folder has the mode 755, and no file's mode is ever changed.
    #[must_use]
    pub fn unshared(mut self) -> Self {
        self.is_shared = false;
        self
    }

    /// Adds a label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }
}

/// A named volume that exists.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// The volume's name.
    pub name: String,
    /// The labels with which the volume was created.
    pub labels: BTreeMap<String, String>,
    /// When the volume was created.
    #[serde(with = "crate::serialized::timestamp")]
    pub created_at: SystemTime,
    /// The folder on the host that has the volume's files.
    pub path: PathBuf,
}

impl Backend {
    /// Creates a volume. If one has that name already, it is left as it is and returned.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a malformed name, and [`Unsupported`](ErrorKind::Unsupported)
    /// without [`Capability::Mounts`].
    pub async fn create_volume(&self, volume: Volume) -> Result<VolumeInfo> {
        self.call("create_volume", Capability::Mounts, async {
            let folder = VolumeFolder::lock(self.home()?, &volume.name).await?;
            blocking(move || Ok(folder.info(folder.create_if_missing(volume)?))).await
        })
        .await
    }

    /// Lists the volumes, by name.
    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        self.call("volumes", Capability::Mounts, async {
            let home = self.home()?;
            blocking(move || store::list(&home)).await
        })
        .await
    }

    /// Deletes a volume with all its files.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is no such volume, and [`InUse`](ErrorKind::InUse) while a running or
    /// stopped sandbox of this backend has it. With `auto`, that covers every local backend.
    pub async fn remove_volume(&self, name: &str) -> Result<()> {
        self.call("remove_volume", Capability::Mounts, async {
            let folder = VolumeFolder::lock(self.home()?, name).await?;
            let Some(description) = folder.run_blocking(VolumeFolder::read).await? else {
                return Err(Error::new(ErrorKind::NotFound, format!("there is no volume `{name}`")));
            };
            let data = folder.run_blocking(VolumeFolder::real_data_path).await?;
            let sandboxes = self.list(Filter::all()).await?;
            let has_volume = |mounts: &[Mount]| mounts.iter().any(|mount| mount.host() == data);
            if let Some(user) = sandboxes.iter().find(|info| has_volume(&info.mounts)) {
                let message = format!("the volume `{name}` is mounted in {}", user.id);
                return Err(Error::new(ErrorKind::InUse, message).with_fix("tear that sandbox down first"));
            }
            match folder.run_blocking(VolumeFolder::remove).await {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                removed => return removed,
            }
            // The files belong to a sandbox's users, so only root in such a sandbox may delete them.
            let mut spec = Spec::new().mount(Mount::volume(name, HELPER_MOUNT_POINT).with_host(data));
            if let Some(image) = description.last_image.filter(|_| self.name() != "bubblewrap") {
                spec = spec.with_image(image);
            }
            mounting::empty_through_sandbox(self, spec).await?;
            folder.run_blocking(VolumeFolder::remove).await
        })
        .await
    }
}

pub(crate) fn validate_volume_name(name: &str) -> Result<()> {
    if is_name_made_of(name, MAX_NAME_LENGTH, |c| {
        c.is_ascii_alphanumeric() || "-_.".contains(c)
    }) {
        return Ok(());
    }
    let fix = format!("use up to {MAX_NAME_LENGTH} letters and digits, with `-`, `_` or `.` between them");
    Err(Error::invalid(format!("{name:?} cannot be the name of a volume")).with_fix(fix))
}
