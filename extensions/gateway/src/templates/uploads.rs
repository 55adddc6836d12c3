//! The files that clients send for their builds' `COPY` steps.
//!
//! ```text
//! uploads-v1/TENANT/HASH/      one upload, unpacked
//!                   HASH.used  rewritten whenever a build asks for the upload
//! ```
//!
//! The client chooses the hash, and the server cannot check it against the tar. So no tenant gets another's upload.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::body::Body;
use futures_util::TryStreamExt;
use sandkit_core::internal::blocking;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use sandkit_support::LogFailure;
use serde::Deserialize;
use tar::EntryType;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::failure::{ApiResult, Failure};
use crate::keys::{self, TOKEN_BYTES, Tenant};
use crate::store::{Store, make_folder, state_error};

const LINK_LIFETIME_SECONDS: i64 = 3600;
const UNUSED_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_ENTRIES: usize = 1_000_000;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

pub(crate) struct Uploads {
    folder: PathBuf,
    /// Signs the upload links of this run.
    secret: String,
}

/// The query of an upload link. The SDK sends no key with an upload, so the link itself is the permission.
#[derive(Deserialize)]
pub(crate) struct SignedLink {
    tenant: String,
    hash: String,
    expires: i64,
    signature: String,
}

pub(super) fn is_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Uploads {
    pub(crate) const PATH: &str = "/template-files";

    pub(crate) fn new(store: &Store) -> Result<Self> {
        Ok(Self {
            folder: store.subfolder("uploads-v1"),
            secret: keys::random::<TOKEN_BYTES>()?,
        })
    }

    /// The folder of all the tenant's uploads, which is made if missing.
    pub(super) async fn folder_of(&self, tenant: &Tenant) -> Result<PathBuf> {
        let folder = self.folder.join(tenant.short_name());
        blocking(move || {
            make_folder(&folder)
                .map_err(state_error(&folder))
                .map(|()| folder.clone())
        })
        .await
    }

    /// Whether the tenant has sent `hash`. If so, the upload is kept for another week.
    pub(crate) async fn has(&self, tenant: &Tenant, hash: &str) -> ApiResult<bool> {
        if !is_hash(hash) {
            return Err(Failure::invalid("the hash of a step's files is 64 hexadecimal digits"));
        }
        let path = self.folder.join(tenant.short_name()).join(hash);
        Ok(blocking(move || Ok(path.is_dir() && mark_used(&path).is_ok())).await?)
    }

    /// The path and the query at which the tenant can send `hash`, for an hour.
    pub(crate) fn link(&self, tenant: &Tenant, hash: &str) -> String {
        let tenant = tenant.short_name();
        let expires = chrono::Utc::now().timestamp() + LINK_LIFETIME_SECONDS;
        let signature = self.signature(tenant, hash, expires);
        format!(
            "{}?tenant={tenant}&hash={hash}&expires={expires}&signature={signature}",
            Self::PATH
        )
    }

    fn signature(&self, tenant: &str, hash: &str, expires: i64) -> String {
        keys::derive(&self.secret, &format!("{tenant}:{hash}:{expires}"))
    }

    /// Unpacks the tar in `body`, of at most `max_size` after decompression.
    pub(crate) async fn receive(&self, link: SignedLink, body: Body, max_size: ByteSize) -> ApiResult<()> {
        let expected = self.signature(&link.tenant, &link.hash, link.expires);
        if !keys::constant_time_eq(link.signature.as_bytes(), &expected)
            || link.expires < chrono::Utc::now().timestamp()
        {
            return Err(Failure::forbidden("the upload link is wrong, or has expired"));
        }
        let folder = self.folder.join(link.tenant);
        let archive = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
        let stored = blocking(move || {
            let partial = make_folder(&folder).and_then(|()| tempfile::tempdir_in(&folder));
            let partial = partial.map_err(state_error(&folder))?;
            let unpacked = partial.path().join("new");
            unpack(archive, &unpacked, max_size)?;
            let target = folder.join(link.hash);
            // A forced upload replaces the earlier one, which goes with the temporary folder.
            fs::rename(&target, partial.path().join("old")).ok();
            match fs::rename(&unpacked, &target) {
                // The same files have just arrived by another request.
                Err(_) if target.is_dir() => {}
                renamed => renamed.map_err(state_error(&target))?,
            }
            mark_used(&target).map_err(state_error(&target))?;
            remove_unused(&folder).log_failure("remove old uploads");
            Ok(())
        });
        Ok(stored.await?)
    }
}

fn mark_used(upload: &Path) -> io::Result<()> {
    fs::write(upload.with_extension("used"), "\n")
}

/// Also removes the temporary folders that a crash has left.
fn remove_unused(tenant_folder: &Path) -> io::Result<()> {
    for entry in tenant_folder.read_dir()? {
        let path = entry?.path();
        let marker = path.with_extension("used");
        let modified = fs::metadata(&marker)
            .or_else(|_| fs::metadata(&path))
            .and_then(|found| found.modified());
        if path.is_dir() && modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > UNUSED_LIFETIME)) {
            fs::remove_dir_all(&path)?;
            fs::remove_file(marker).ok();
        }
    }
    Ok(())
}

/// Unpacks a tar, which may be gzipped. The `tar` crate writes nothing outside `folder`, and drops setuid bits.
fn unpack(archive: impl Read, folder: &Path, max_size: ByteSize) -> Result<()> {
    let malformed = |cause| Error::new(ErrorKind::InvalidInput, format!("cannot unpack the upload: {cause}"));
    let too_large = |what| {
        Error::new(
            ErrorKind::LimitExceeded,
            format!("the upload is over the limit of {what}"),
        )
    };
    let mut archive = BufReader::new(archive);
    let plain: Box<dyn Read> = if archive.fill_buf().map_err(malformed)?.starts_with(GZIP_MAGIC) {
        Box::new(flate2::bufread::GzDecoder::new(archive))
    } else {
        Box::new(archive)
    };
    let mut limited = plain.take(max_size.as_u64().saturating_add(1));
    let unpacked = unpack_entries(&mut limited, folder);
    // Reading to the end checks gzip's checksum.
    let unpacked = unpacked.and_then(|is_whole| io::copy(&mut limited, &mut io::sink()).map(|_| is_whole));
    match unpacked {
        _ if limited.limit() == 0 => Err(too_large(max_size.to_string())),
        Ok(true) => Ok(()),
        Ok(false) => Err(too_large(format!("{MAX_ENTRIES} files"))),
        Err(cause) => Err(malformed(cause)),
    }
}

/// Returns `false` if there are too many entries. No error names `folder`, which is the operator's business.
fn unpack_entries(plain: impl Read, folder: &Path) -> io::Result<bool> {
    fs::create_dir(folder)?;
    for (index, entry) in tar::Archive::new(plain).entries()?.enumerate() {
        if index == MAX_ENTRIES {
            return Ok(false);
        }
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let refusal = |why: &str| io::Error::other(format!("{path:?} {why}"));
        match entry.header().entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::Regular | EntryType::Directory | EntryType::Symlink | EntryType::Link => {}
            _ => return Err(refusal("is not a file, a folder or a link")),
        }
        match entry.unpack_in(folder) {
            Ok(true) => {}
            Ok(false) => return Err(refusal("leads out of the build's context")),
            Err(cause) => return Err(refusal(&format!("cannot be written: {}", cause.kind()))),
        }
        #[cfg(unix)]
        if entry.header().entry_type().is_dir() {
            // An ordinary user could neither fill nor remove a folder that is read-only.
            let relative = path.strip_prefix("/").unwrap_or(&path);
            keep_writable(&folder.join(relative))?;
        }
    }
    Ok(true)
}

#[cfg(unix)]
fn keep_writable(folder: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;

    let metadata = fs::symlink_metadata(folder)?;
    if !metadata.is_dir() {
        return Ok(());
    }
    fs::set_permissions(
        folder,
        fs::Permissions::from_mode(metadata.permissions().mode() | 0o700),
    )
}
