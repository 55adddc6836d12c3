//! Describes a path as envd does.

use std::collections::BTreeMap;

use sandkit_core::{Capability, FileKind, Files, GuestPath, Metadata, Result};
use sandkit_e2b_protocol::filesystem::{Entry, FileType};

use super::UserContext;
use super::accounts::AccountTables;

/// The extended attributes that hold a file's metadata.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";
/// sandkit reports no size for a folder. On E2B's disks, a small folder takes one block.
const FOLDER_SIZE: u64 = 4096;
/// How many symlinks Linux follows in one path.
const MAX_LINKS: usize = 40;

/// Resolves `..` by name alone, as envd does.
pub(super) fn normalize(path: &GuestPath) -> GuestPath {
    let mut names = Vec::new();
    for name in path.components() {
        if name == b".." {
            names.pop();
        } else {
            names.push(name);
        }
    }
    names
        .into_iter()
        .fold(GuestPath::from("/"), |joined, name| joined.join(name))
}

pub(super) fn parent(path: &GuestPath) -> GuestPath {
    normalize(&path.join(".."))
}

pub(super) fn to_text(path: &GuestPath) -> String {
    String::from_utf8_lossy(path.as_bytes()).into_owned()
}

pub(super) fn name(path: &GuestPath) -> String {
    path.file_name().map_or_else(|| "/".into(), |name| to_text(&name))
}

impl UserContext {
    /// File access as root where the backend has several users, because envd runs as root for every client.
    pub(super) fn files(&self) -> Files {
        let sandbox = &self.backend_sandbox.sandbox;
        let can_be_root = sandbox.capabilities().supports(Capability::SeveralUsers);
        sandbox
            .files()
            .as_user(if can_be_root { "root" } else { &self.user.run_as })
    }

    pub(super) async fn entry(&self, path: &GuestPath) -> Result<Entry> {
        let files = self.files();
        let (metadata, tables) = tokio::try_join!(
            files.stat(path),
            self.backend_sandbox.accounts.read(&self.backend_sandbox)
        )?;
        Ok(self.describe(path, metadata, &tables).await)
    }

    /// Describes `path`, whose own metadata is `own`. As in envd, a symlink gets its target's type and mode.
    pub(super) async fn describe(&self, path: &GuestPath, own: Metadata, tables: &AccountTables) -> Entry {
        let is_symlink = own.kind == FileKind::Symlink;
        let followed = if is_symlink {
            self.canonicalize(path).await
        } else {
            Some((path.clone(), own.clone()))
        };
        let kind = match followed.as_ref().map(|(_, target)| target.kind) {
            Some(FileKind::File) => FileType::File,
            Some(FileKind::Folder) => FileType::Directory,
            _ => FileType::Other,
        };
        let (owner, group) = tables.names(own.uid, own.gid);
        Entry {
            name: name(path),
            kind,
            path: to_text(path),
            size: match &own.link_target {
                Some(target) => target.as_bytes().len() as u64,
                None if own.kind == FileKind::Folder => FOLDER_SIZE,
                None => own.size,
            },
            mode: followed.as_ref().map_or(0, |(_, target)| target.mode & 0o777),
            permissions: permissions(&own),
            owner,
            group,
            modified_time: timestamp(own.modified),
            symlink_target: is_symlink.then(|| to_text(followed.as_ref().map_or(path, |(target, _)| target))),
            is_symlink,
            metadata: if kind == FileType::Other {
                BTreeMap::new()
            } else {
                self.metadata(path).await
            },
        }
    }

    /// E2B's metadata for a file. It is empty on a backend that has no extended attributes.
    pub(super) async fn metadata(&self, path: &GuestPath) -> BTreeMap<String, String> {
        let attributes = self.files().attributes(path).await.unwrap_or_default();
        let own = |(name, value): (String, Vec<u8>)| {
            Some((
                name.strip_prefix(METADATA_PREFIX)?.to_owned(),
                String::from_utf8_lossy(&value).into_owned(),
            ))
        };
        attributes.into_iter().filter_map(own).collect()
    }

    /// Resolves every symlink in `path`, as `realpath` does. `None` if the path leads nowhere, or into a loop.
    pub(super) async fn canonicalize(&self, path: &GuestPath) -> Option<(GuestPath, Metadata)> {
        let reversed = |path: &GuestPath| Vec::from_iter(path.components().map(<[u8]>::to_vec)).into_iter().rev();
        let mut resolved = GuestPath::from("/");
        let mut remaining = Vec::from_iter(reversed(path));
        let mut links = 0;
        while let Some(name) = remaining.pop() {
            let next = normalize(&resolved.join(name));
            match self.files().stat(&next).await.ok()?.link_target {
                None => resolved = next,
                Some(_) if links == MAX_LINKS => return None,
                Some(target) => {
                    links += 1;
                    remaining.extend(reversed(&target));
                    if target.is_absolute() {
                        resolved = "/".into();
                    }
                }
            }
        }
        self.files()
            .stat(&resolved)
            .await
            .ok()
            .map(|metadata| (resolved, metadata))
    }
}

/// A workload can set any time, and Protobuf carries only the years 1 to 9999.
fn timestamp(time: std::time::SystemTime) -> chrono::DateTime<chrono::Utc> {
    const END_OF_YEAR_9999: std::time::Duration = std::time::Duration::from_secs(253_402_300_799);
    let latest = std::time::UNIX_EPOCH + END_OF_YEAR_9999;
    time.clamp(std::time::UNIX_EPOCH, latest).into()
}

fn permissions(metadata: &Metadata) -> String {
    let kind = match metadata.kind {
        FileKind::File => '-',
        FileKind::Folder => 'd',
        FileKind::Symlink => 'L',
        _ => '?',
    };
    let bits = "rwxrwxrwx".char_indices().map(|(index, letter)| {
        if metadata.mode & (0o400 >> index) == 0 {
            '-'
        } else {
            letter
        }
    });
    [kind].into_iter().chain(bits).collect()
}
