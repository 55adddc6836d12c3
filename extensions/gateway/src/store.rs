//! The state folder: a file of JSON for each sandbox, snapshot and built template.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::LogFailure;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::keys;

const FORMAT_VERSION: u32 = 1;

/// A descriptor that is kept as the file `FOLDER/FILE_NAME.json`.
pub(crate) trait Stored: Serialize + DeserializeOwned {
    const FOLDER: &str;

    /// Unique in its folder, and chosen by the gateway.
    fn file_name(&self) -> &str;
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    descriptor: T,
}

pub(crate) struct Store {
    folder: PathBuf,
    lock: File,
}

impl Store {
    /// Creates the folder if it is missing, and locks it against other gateways. Blocks.
    pub(crate) fn open(folder: PathBuf) -> Result<Self> {
        let lock = make_folder(&folder)
            .and_then(|()| File::create(folder.join("lock")))
            .map_err(state_error(&folder))?;
        lock.try_lock().map_err(|_| {
            Error::new(
                ErrorKind::AlreadyExists,
                format!("another gateway keeps its state in {}", folder.display()),
            )
            .with_fix("stop that one, or give this one a folder of its own with `--state`")
        })?;
        Ok(Self { folder, lock })
    }

    /// Unlocks the folder for the next gateway. Dropping the store would be too late, because connections that
    /// outlast a shutdown still refer to it.
    pub(crate) fn release(&self) {
        self.lock.unlock().log_failure("unlock the gateway's state folder");
    }

    /// The API key to use when the operator gave none. The key is made once and stored, so that a restart does
    /// not orphan its sandboxes. Blocks.
    pub(crate) fn default_api_key(&self) -> Result<String> {
        let path = self.folder.join("key");
        match fs::read_to_string(&path) {
            Ok(key) if !key.trim().is_empty() => Ok(key.trim().to_owned()),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(state_error(&path)(cause)),
            _ => {
                // The form that older SDKs insist on.
                let key = format!("e2b_{}", keys::random::<20>()?);
                write_atomically(&path, key.as_bytes())
                    .map(|()| key)
                    .map_err(state_error(&path))
            }
        }
    }

    /// The path of the subfolder `name`, which may not exist yet.
    pub(crate) fn subfolder(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Reads every stored `T`. Blocks.
    pub(crate) fn load<T: Stored>(&self) -> Result<Vec<T>> {
        let folder = self.folder.join(T::FOLDER);
        let listed = make_folder(&folder).and_then(|()| fs::read_dir(&folder)?.collect::<io::Result<Vec<_>>>());
        let paths = listed
            .map_err(state_error(&folder))?
            .into_iter()
            .map(|entry| entry.path());
        paths
            .filter(|path| path.extension().is_some_and(|ending| ending == "json"))
            .map(|path| read(&path))
            .collect()
    }

    pub(crate) async fn save<T: Stored>(&self, descriptor: &T) -> Result<()> {
        let path = self.path_of(descriptor);
        let json = serde_json::to_vec(&Versioned {
            version: FORMAT_VERSION,
            descriptor,
        });
        blocking(move || {
            json.map_err(io::Error::from)
                .and_then(|json| write_atomically(&path, &json))
                .map_err(state_error(&path))
        })
        .await
    }

    pub(crate) async fn remove<T: Stored>(&self, descriptor: &T) -> Result<()> {
        let path = self.path_of(descriptor);
        blocking(move || match fs::remove_file(&path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(state_error(&path)(cause)),
            _ => Ok(()),
        })
        .await
    }

    fn path_of<T: Stored>(&self, descriptor: &T) -> PathBuf {
        self.folder
            .join(T::FOLDER)
            .join(format!("{}.json", descriptor.file_name()))
    }
}

fn read<T: Stored>(path: &Path) -> Result<T> {
    #[derive(Deserialize)]
    struct IgnoredFields {}
    let json = fs::read(path).map_err(state_error(path))?;
    let unusable =
        |why: String, fix| Error::new(ErrorKind::InvalidData, format!("{} {why}", path.display())).with_fix(fix);
    let corrupt = |cause| {
        unusable(
            format!("is corrupt: {cause}"),
            "remove it, which forgets what it describes",
        )
    };
    let header: Versioned<IgnoredFields> = serde_json::from_slice(&json).map_err(corrupt)?;
    if header.version > FORMAT_VERSION {
        return Err(unusable("is from a newer version of sandkit".into(), "upgrade sandkit"));
    }
    Ok(serde_json::from_slice::<Versioned<T>>(&json)
        .map_err(corrupt)?
        .descriptor)
}

/// The file gets the mode 0600, since descriptors hold tokens.
fn write_atomically(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file().sync_data()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

pub(crate) fn make_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// The kind is always `Other`, so that a client cannot mistake the error for one about its own sandbox or file.
pub(crate) fn state_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::new(
            ErrorKind::Other,
            format!("cannot keep the gateway's state in {}: {cause}", path.display()),
        )
    }
}
