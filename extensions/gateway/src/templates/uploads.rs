//! The files that clients send for their builds' `COPY` steps.
//!
//! ```text
//! uploads-v1/TENANT/HASH/      one upload, unpacked
//!                   HASH.size  the upload's size in bytes. The file's time is when a build last asked for the upload
//! ```
//!
//! The client chooses the hash, and the server cannot check it against the tar. So no tenant gets another's upload.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use axum::body::Body;
use futures_util::TryStreamExt;
use sandkit_core::internal::blocking;
use sandkit_core::{ByteSize, Result};
use sandkit_support::{LogFailure, lock};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::folder_modes::remove_tree;
use super::unpack::unpack;
use crate::failure::{ApiResult, Failure};
use crate::keys::{self, TOKEN_BYTES, Tenant};
use crate::store::{Store, make_folder, state_error};

const LINK_LIFETIME_SECONDS: i64 = 3600;
/// Each upload holds a thread while its body arrives, and the threads are shared by all tenants.
const MAX_CONCURRENT_PER_TENANT: usize = 4;
const UNUSED_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);

pub(crate) struct Uploads {
    folder: PathBuf,
    /// Signs the upload links of this run.
    secret: String,
    /// By the tenant's short name.
    permits: Mutex<HashMap<String, Arc<Semaphore>>>,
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

    /// Also removes the uploads that have gone unused. Blocks.
    pub(crate) fn open(store: &Store) -> Result<Self> {
        let folder = store.subfolder("uploads-v1");
        for tenant_folder in folder.read_dir().into_iter().flatten().flatten() {
            remove_oldest(&tenant_folder.path(), u64::MAX).log_failure("remove old uploads");
        }
        Ok(Self {
            folder,
            secret: keys::random::<TOKEN_BYTES>()?,
            permits: Mutex::default(),
        })
    }

    /// What `path` in the upload `hash` points to, if it is a symbolic link.
    pub(super) async fn link_target(&self, tenant: &Tenant, hash: &str, path: &str) -> Option<String> {
        let upload = self.folder.join(tenant.short_name()).join(hash);
        let path = upload.join(path);
        let read = move || {
            // A link among the parents could lead to the operator's files.
            let is_inside = path
                .parent()?
                .canonicalize()
                .ok()?
                .starts_with(upload.canonicalize().ok()?);
            fs::read_link(path)
                .ok()
                .filter(|_| is_inside)?
                .into_os_string()
                .into_string()
                .ok()
        };
        blocking(move || Ok(read())).await.ok()?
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

    /// Unpacks the tar in `body`, of at most `max_size` after decompression. The tenant keeps twice that in all.
    pub(crate) async fn receive(&self, link: SignedLink, body: Body, max_size: ByteSize) -> ApiResult<()> {
        let expected = self.signature(&link.tenant, &link.hash, link.expires);
        if !keys::constant_time_eq(link.signature.as_bytes(), &expected)
            || link.expires < chrono::Utc::now().timestamp()
        {
            return Err(Failure::forbidden("the upload link is wrong, or has expired"));
        }
        let new_semaphore = || Arc::new(Semaphore::new(MAX_CONCURRENT_PER_TENANT));
        let permits = Arc::clone(
            lock(&self.permits)
                .entry(link.tenant.clone())
                .or_insert_with(new_semaphore),
        );
        let permit = permits.acquire_owned().await;
        let folder = self.folder.join(link.tenant);
        let archive = SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(io::Error::other)));
        let stored = blocking(move || {
            let _permit = permit;
            let partial = make_folder(&folder).and_then(|()| tempfile::tempdir_in(&folder));
            let partial = partial.map_err(state_error(&folder))?;
            let unpacked = partial.path().join("new");
            let size = unpack(archive, &unpacked, max_size)?;
            let target = folder.join(link.hash);
            // A forced upload replaces the earlier one, which goes with the temporary folder.
            fs::rename(&target, partial.path().join("old")).ok();
            match fs::rename(&unpacked, &target) {
                // The same files have just arrived by another request.
                Err(_) if target.is_dir() => {}
                renamed => renamed.map_err(state_error(&target))?,
            }
            fs::write(target.with_extension("size"), size.to_string()).map_err(state_error(&target))?;
            remove_tree(&partial.keep()).log_failure("remove a replaced upload");
            remove_oldest(&folder, max_size.as_u64().saturating_mul(2)).log_failure("remove old uploads");
            Ok(())
        });
        Ok(stored.await?)
    }
}

fn mark_used(upload: &Path) -> io::Result<()> {
    let size_file = fs::OpenOptions::new().write(true).open(upload.with_extension("size"))?;
    size_file.set_modified(SystemTime::now())
}

/// Removes the uploads that have gone unused or are beyond `max_total_bytes`, and old temporary folders.
fn remove_oldest(tenant_folder: &Path, max_total_bytes: u64) -> io::Result<()> {
    let mut uploads = Vec::new();
    for entry in tenant_folder.read_dir()? {
        let path = entry?.path();
        let size_file = path.with_extension("size");
        if let Ok(metadata) = fs::metadata(&size_file).or_else(|_| fs::metadata(&path))
            && path.is_dir()
        {
            let size = fs::read_to_string(&size_file)
                .ok()
                .and_then(|text| text.parse::<u64>().ok());
            uploads.push((metadata.modified()?, size, path));
        }
    }
    uploads.sort();
    let mut total_bytes = 0;
    for (used_at, size, path) in uploads.into_iter().rev() {
        total_bytes += size.unwrap_or(0);
        // A folder with no size is an upload that is still arriving.
        let is_over_limit = size.is_some() && total_bytes > max_total_bytes;
        if is_over_limit || used_at.elapsed().is_ok_and(|age| age > UNUSED_LIFETIME) {
            fs::remove_file(path.with_extension("size")).ok();
            remove_tree(&path)?;
        }
    }
    Ok(())
}
