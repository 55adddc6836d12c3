//! The volumes' folders on the host.
//!
//! ```text
//! volumes-v1/NAME/volume.json   the description; without it there is no volume
//!            NAME/data/         what sandboxes mount
//!            .locks/NAME.lock   held by whoever creates, fills or removes the volume
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Volume, VolumeInfo, validate_volume_name};
use crate::internal::{Home, blocking, lock_beside};
use crate::{Error, ErrorKind, Result};

/// The name carries the format's version.
const FOLDER: &str = "volumes-v1";
const DESCRIPTION_FILE: &str = "volume.json";
const DATA_FOLDER: &str = "data";

/// A volume's `volume.json`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Description {
    labels: BTreeMap<String, String>,
    created_at: SystemTime,
    pub(super) is_shared: bool,
    /// Whether an image's files were being copied in, and may be there only in part.
    #[serde(default)]
    pub(super) is_being_filled: bool,
    /// The user of the first sandbox that mounted the volume.
    pub(super) first_user: Option<String>,
    #[serde(default)]
    pub(super) has_several_users: bool,
    /// An image with which a helper sandbox can reach the files.
    pub(super) last_image: Option<String>,
}

/// One volume's folder, locked while any clone of this value lives. The folder need not exist.
#[derive(Clone)]
pub(super) struct VolumeFolder {
    name: String,
    path: PathBuf,
    _lock: Arc<File>,
}

impl VolumeFolder {
    pub(super) async fn lock(home: Home, name: &str) -> Result<Self> {
        validate_volume_name(name)?;
        let path = home.state_path(FOLDER).join(name);
        let locks = blocking(move || home.state_folder(&format!("{FOLDER}/.locks"))).await?;
        let lock = lock_beside(&locks.join(format!("{name}.lock"))).await;
        Ok(Self {
            name: name.to_owned(),
            _lock: lock.map_err(volume_error(name))?.into(),
            path,
        })
    }

    /// Runs one of the other methods, all of which block.
    pub(super) async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.clone();
        blocking(move || work(&folder)).await
    }

    pub(super) fn read(&self) -> Result<Option<Description>> {
        read_description(&self.path, &self.name)
    }

    pub(super) fn write(&self, description: &Description) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.path)?;
            serde_json::to_writer(&mut file, description)?;
            // An empty description after a power failure would hide the volume's files.
            file.as_file().sync_all()?;
            file.persist(self.path.join(DESCRIPTION_FILE))?;
            Ok(())
        };
        write().map_err(volume_error(&self.name))
    }

    pub(super) fn create_if_missing(&self, volume: Volume) -> Result<Description> {
        if let Some(description) = self.read()? {
            return Ok(description);
        }
        let data = self.path.join(DATA_FOLDER);
        fs::create_dir_all(&data).map_err(volume_error(&self.name))?;
        #[cfg(unix)]
        {
            let mode = if volume.is_shared { 0o777 } else { 0o755 };
            fs::set_permissions(&data, std::os::unix::fs::PermissionsExt::from_mode(mode))
                .map_err(volume_error(&self.name))?;
        }
        let description = Description {
            labels: volume.labels,
            created_at: SystemTime::now(),
            is_shared: volume.is_shared,
            is_being_filled: false,
            first_user: None,
            has_several_users: false,
            last_image: None,
        };
        self.write(&description)?;
        Ok(description)
    }

    /// The folder to mount, as a backend resolves it.
    pub(super) fn real_data_path(&self) -> Result<PathBuf> {
        let folder = self.path.canonicalize().map_err(volume_error(&self.name))?;
        Ok(folder.join(DATA_FOLDER))
    }

    /// A folder that this user cannot list has been used, and so counts as not empty.
    pub(super) fn is_empty(&self) -> Result<bool> {
        let entries = self.path.join(DATA_FOLDER).read_dir();
        Ok(entries.is_ok_and(|mut entries| entries.next().is_none()))
    }

    /// The description goes last, so that a removal which fails can be repeated.
    pub(super) fn remove(&self) -> Result<()> {
        let data = self.path.join(DATA_FOLDER);
        // An empty folder can be removed even if it cannot be listed.
        if data.exists() && fs::remove_dir(&data).is_err() {
            fs::remove_dir_all(&data).map_err(volume_error(&self.name))?;
        }
        fs::remove_dir_all(&self.path).map_err(volume_error(&self.name))
    }

    pub(super) fn info(&self, description: Description) -> VolumeInfo {
        info(&self.path, self.name.clone(), description)
    }
}

/// Blocks.
pub(super) fn list(home: &Home) -> Result<Vec<VolumeInfo>> {
    let mut volumes = Vec::new();
    for entry in home.state_path(FOLDER).read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(description) = read_description(&entry.path(), &name)? {
            volumes.push(info(&entry.path(), name, description));
        }
    }
    volumes.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(volumes)
}

fn read_description(folder: &Path, name: &str) -> Result<Option<Description>> {
    let path = folder.join(DESCRIPTION_FILE);
    let json = match fs::read(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(volume_error(name))?,
    };
    serde_json::from_slice(&json).map_err(|cause| {
        let message = format!("the description of the volume `{name}` is damaged: {cause}");
        Error::new(ErrorKind::InvalidData, message).with_fix(format!("delete {}; the files stay", path.display()))
    })
}

fn info(folder: &Path, name: String, description: Description) -> VolumeInfo {
    VolumeInfo {
        name,
        labels: description.labels,
        created_at: description.created_at,
        path: folder.join(DATA_FOLDER),
    }
}

fn volume_error(name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot use the volume `{name}`"), cause)
}
