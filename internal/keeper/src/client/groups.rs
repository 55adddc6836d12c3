//! The registry in which the members of a group find each other's keepers, whichever local backend runs them.
//!
//! A member's entry is the symbolic link `HOSTNAME@GROUP` to its keeper's folder. That folder has a link back, by which
//! the keeper or a sweep removes the entry. Whoever changes an entry holds a `flock` on the registry's folder.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::{Path, PathBuf};

use sandkit_core::internal::{Home, blocking, hostname_taken, is_valid_hostname};
use sandkit_core::{Error, Result};
use sandkit_protocol::plan::{KEEPER_SOCKET, KeeperRequest, MEMBER_LINK};
use sandkit_protocol::wire::Key;
use serde::Deserialize;
use tokio::net::UnixStream;

use super::connection::means_no_keeper;
use super::folder::KeeperFolder;

/// The name carries the format's version.
const REGISTRY_FOLDER: &str = "groups-v1";

/// The groups under one home.
#[derive(Debug, Clone)]
pub struct GroupRegistry {
    folder: PathBuf,
}

/// The part of a sandbox's descriptor that another member needs.
#[derive(Deserialize)]
struct Member {
    key: Key,
    group: Option<String>,
}

impl GroupRegistry {
    /// The registry that has `keeper`'s sandbox, whose folder is `STATE/BACKEND/ID`.
    pub fn beside(keeper: &KeeperFolder) -> Self {
        let backend_folder = keeper.path().parent().unwrap_or(keeper.path());
        Self {
            folder: backend_folder.with_file_name(REGISTRY_FOLDER),
        }
    }

    /// Gives the name `hostname` in `group` to the sandbox whose keeper has created `keeper_folder` under `home`.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if a running member has that name.
    pub async fn join(home: &Home, group: &str, hostname: &str, keeper_folder: &Path) -> Result<()> {
        let home = home.clone();
        let entry_name = entry_name(group, hostname);
        let keeper_folder = keeper_folder.to_owned();
        let has_joined = blocking(move || {
            let registry = home.state_folder(REGISTRY_FOLDER)?;
            add_entry(&registry, &entry_name, &keeper_folder).map_err(|cause| Error::io("cannot join the group", cause))
        });
        if has_joined.await? {
            Ok(())
        } else {
            Err(hostname_taken(group, hostname))
        }
    }

    /// Opens a byte stream to the agent of a member, and returns it with the agent's key.
    pub async fn connect(&self, group: &str, hostname: &str) -> Result<Option<(UnixStream, Key)>> {
        // The workload chooses the name, which must not lead to another path.
        if !is_valid_hostname(hostname) {
            return Ok(None);
        }
        let keeper = KeeperFolder::new(self.folder.join(entry_name(group, hostname)));
        let status = keeper.request(&KeeperRequest::Status).await?;
        let member = status
            .and_then(|status| serde_json::from_str::<Member>(&status.descriptor?).ok())
            // A file system may ignore the case of a group's name.
            .filter(|member| member.group.as_deref() == Some(group));
        let Some(Member { key, .. }) = member else {
            return Ok(None);
        };
        Ok(keeper.connect_to_agent().await?.map(|stream| (stream, key)))
    }
}

fn entry_name(group: &str, hostname: &str) -> String {
    format!("{hostname}@{group}")
}

/// Returns false if a live keeper has the entry. Blocks.
fn add_entry(registry: &Path, name: &str, keeper_folder: &Path) -> io::Result<bool> {
    let registry_lock = File::open(registry)?;
    registry_lock.lock()?;
    let entry = registry.join(name);
    if is_listening(&entry) {
        return Ok(false);
    }
    fs::remove_file(&entry).ok();
    symlink(&entry, keeper_folder.join(MEMBER_LINK))?;
    symlink(keeper_folder, &entry)?;
    Ok(true)
}

/// A keeper listens before its sandbox joins a group, and stops listening at the moment when no listing shows that
/// sandbox any more. The keeper's lock on its folder would not do, since that lasts until all processes have died.
fn is_listening(keeper_folder: &Path) -> bool {
    // The folder is named by file descriptor, because a socket's path may have only 107 bytes.
    let connect =
        |folder: File| StdUnixStream::connect(format!("/proc/self/fd/{}/{KEEPER_SOCKET}", folder.as_raw_fd()));
    !File::open(keeper_folder)
        .and_then(connect)
        .is_err_and(|cause| means_no_keeper(&cause))
}
