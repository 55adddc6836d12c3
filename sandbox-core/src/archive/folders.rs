//! Validates and restores the chosen folders of an archive. This needs only the file calls that every backend has.

use futures_util::{StreamExt, TryStreamExt, future};

use super::unpack::unpack_folder;
use crate::driver::{Location, Section, TreeItem, UploadRequest};
use crate::internal::mixed_owners;
use crate::{Capability, Entry, Error, ErrorKind, Files, GuestPath, Mount, Result, Sandbox};

/// Makes `folders` absolute, validates and sorts them, and drops each folder that lies inside another.
pub(super) fn resolve_folders(sandbox: &Sandbox, folders: Vec<GuestPath>) -> Result<Vec<GuestPath>> {
    let mut resolved = Vec::new();
    for folder in folders {
        resolved.push(sandbox.resolve(folder)?.normalized());
    }
    resolved.iter().try_for_each(validate_folder)?;
    resolved.sort_by(|a, b| a.components().cmp(b.components()));
    resolved.dedup_by(|later, earlier| later.starts_with(earlier));
    Ok(resolved)
}

fn validate_folder(folder: &GuestPath) -> Result<()> {
    let is_root_or_system_folder = matches!(folder.components().next(), None | Some(b"proc" | b"sys" | b"dev"));
    if is_root_or_system_folder || !folder.is_absolute() || folder.components().any(|name| name == b"..") {
        let message = "an archived folder cannot be the root, be in /proc, /sys or /dev, or hold `..`";
        return Err(Error::invalid(message).with_path(folder));
    }
    Ok(())
}

/// A restore deletes the folder's contents, so no link and no mount may lead from `folder` to the host's files.
async fn validate_restore_target(files: &Files, folder: &GuestPath, mounts: &[Mount]) -> Result<()> {
    validate_folder(folder)?;
    let real_folder = files.real_path(folder).await?;
    validate_folder(&real_folder)?;
    for mount in mounts {
        let mount_point = files.real_path(mount.guest()).await?;
        let overlaps = mount_point.starts_with(&real_folder) || real_folder.starts_with(&mount_point);
        if overlaps || folder.starts_with(mount.guest()) {
            let message = format!("the archive replaces {folder}, so nothing can be mounted in it or over it");
            return Err(Error::invalid(message)
                .with_path(mount.guest())
                .with_fix("mount it somewhere else"));
        }
    }
    Ok(())
}

/// The user with which file calls reach every file: root, or `None` if the sandbox's user is root or cannot switch.
pub(super) fn root_override(sandbox: &Sandbox) -> Result<Option<String>> {
    if !sandbox.capabilities().supports(Capability::SeveralUsers) {
        return Ok(None);
    }
    sandbox.user_override(Some("root".into()))
}

pub(super) fn files_as(sandbox: &Sandbox, user: Option<&str>) -> Files {
    match user {
        Some(user) => sandbox.files().as_user(user),
        None => sandbox.files(),
    }
}

/// Makes each of `folders` hold what `tar` has there, and nothing else.
pub(crate) async fn restore_folders(
    sandbox: &Sandbox,
    tar: Section,
    folders: &[GuestPath],
    flatten_owners: bool,
) -> Result<()> {
    let user = root_override(sandbox)?;
    let files = files_as(sandbox, user.as_deref());
    let has_several_users = sandbox.capabilities().supports(Capability::SeveralUsers);
    let sandbox_user = sandbox_user_ids(sandbox).await?;
    let owners = if flatten_owners {
        OwnerPolicy::ReplaceWith(sandbox_user)
    } else if has_several_users {
        OwnerPolicy::Keep
    } else {
        OwnerPolicy::Require(sandbox_user)
    };
    for folder in folders {
        validate_restore_target(&files, folder, &sandbox.initial_info().mounts).await?;
        clear_folder(&files, folder).await?;
        // The upload goes into the parent, so that the folder's own entry sets its mode, owner and time.
        let (parent, name) = folder.split_last();
        let folder_depth = parent.components().count() + 1;
        let items = unpack_folder(tar.clone(), folder.clone()).and_then(move |mut item| {
            if let TreeItem::Entry(entry) = &mut item {
                if let Err(error) = owners.apply(entry) {
                    return future::err(error);
                }
                let names_below = entry.path.components().skip(folder_depth);
                entry.path = names_below.fold(name.clone(), |path, name| path.join(name));
            }
            future::ok(item)
        });
        let mut request = UploadRequest::new(Location::new(parent, user.clone()), items.boxed());
        request.keep_owners = has_several_users;
        sandbox.driver().upload(request).await?;
    }
    Ok(())
}

/// Removes the contents of `folder`, or else whatever is at that path in place of a folder.
async fn clear_folder(files: &Files, folder: &GuestPath) -> Result<()> {
    let entries = match files.list(folder).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotAFolder) => {
            return files.remove_all(folder).await;
        }
        entries => entries?,
    };
    for entry in entries {
        files.remove_all(folder.join(entry.path)).await?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct UserIds {
    uid: u32,
    gid: u32,
}

/// What a restore does with the owner that the archive names for each file.
#[derive(Clone, Copy)]
enum OwnerPolicy {
    Keep,
    ReplaceWith(UserIds),
    /// Refuses any other owner, which a backend with one user could not keep.
    Require(UserIds),
}

impl OwnerPolicy {
    fn apply(self, Entry { path, metadata }: &mut Entry) -> Result<()> {
        match self {
            Self::Keep => {}
            Self::ReplaceWith(UserIds { uid, gid }) => {
                metadata.uid = uid;
                metadata.gid = gid;
            }
            Self::Require(UserIds { uid, gid }) => {
                if metadata.uid != uid || metadata.gid != gid {
                    let owner = format!("{}:{}", metadata.uid, metadata.gid);
                    let reason = format!("it belongs to {owner}, and the sandbox's one user is {uid}:{gid}");
                    return Err(mixed_owners(&reason).with_path(&*path));
                }
            }
        }
        Ok(())
    }
}

/// Finds the ids of the sandbox's user by creating a file, which works on every backend.
async fn sandbox_user_ids(sandbox: &Sandbox) -> Result<UserIds> {
    let files = sandbox.files();
    let probe = format!("/tmp/.sandkit-{}", crate::id::random_name()?);
    files.write(&probe, "").await?;
    let metadata = files.stat(&probe).await?;
    files.remove(&probe).await?;
    Ok(UserIds {
        uid: metadata.uid,
        gid: metadata.gid,
    })
}
