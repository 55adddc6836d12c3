//! Gets a spec's volumes ready to be mounted: creates each, fills it from the image, and opens it to other users.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::store::VolumeFolder;
use super::{HELPER_MOUNT_POINT, Volume};
use crate::driver::TreeItem;
use crate::internal::write_tree_keeping_owners_if_able;
use crate::{Backend, Capability, Command, Entry, ErrorKind, FileKind, Files, GuestPath, Mount, Result, Sandbox, Spec};

const WRITABLE_BY_OTHERS: u32 = 0o002;

/// Gives each of the spec's volumes its folder on the host. `backend` has a single driver.
pub(crate) async fn prepare_volumes(backend: &Backend, mut spec: Spec) -> Result<Spec> {
    for mount in spec.get_mounts().to_vec() {
        // A fork inherits mounts that have their folders.
        let Some(name) = mount.get_volume().filter(|_| mount.host().as_os_str().is_empty()) else {
            continue;
        };
        let folder = VolumeFolder::lock(backend.home()?, name).await?;
        let volume = Volume::new(name);
        let mut description = folder.run_blocking(|folder| folder.create_if_missing(volume)).await?;
        let data = folder.run_blocking(VolumeFolder::real_data_path).await?;
        let mut helper = Spec::new().mount(Mount::volume(name, HELPER_MOUNT_POINT).with_host(&data));
        if let Some(image) = spec.get_image() {
            helper = helper.with_image(image);
        }
        let was_interrupted = description.is_being_filled;
        if was_interrupted {
            empty_through_sandbox(backend, helper.clone()).await?;
        }
        let mut mark_being_filled = async |is_being_filled| {
            description.is_being_filled = is_being_filled;
            let description = description.clone();
            folder.run_blocking(move |folder| folder.write(&description)).await
        };
        if mount.copies_image() && folder.run_blocking(VolumeFolder::is_empty).await? {
            let sandbox = spawn_helper(backend, helper).await?;
            if let Some(top) = find_folder_to_copy(&sandbox.files(), mount.guest()).await? {
                mark_being_filled(true).await?;
                copy_into_volume(&sandbox, top).await?;
                mark_being_filled(false).await?;
            }
            sandbox.teardown().await?;
        }
        if was_interrupted {
            mark_being_filled(false).await?;
        }
        spec.replace_mount(mount.clone().with_host(data));
    }
    Ok(spec)
}

async fn spawn_helper(backend: &Backend, mut spec: Spec) -> Result<Sandbox> {
    if backend.capabilities().supports(Capability::User) {
        spec = spec.user("0:0");
    }
    Ok(Box::pin(backend.spawn(spec.workdir("/"))).await?.internal())
}

/// The image's folder at `target`, with its real path. `None` if copying it would only shut other users out.
async fn find_folder_to_copy(files: &Files, target: &GuestPath) -> Result<Option<Entry>> {
    let path = files.real_path(target).await?;
    let metadata = match files.stat(&path).await {
        Ok(metadata) if metadata.kind == FileKind::Folder => metadata,
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotAFolder) => return Err(error),
        _ => return Ok(None),
    };
    let is_plain_mount_point = (metadata.uid, metadata.gid, metadata.mode) == (0, 0, 0o755)
        && files.list_stream(&path).await?.try_next().await?.is_none();
    Ok((!is_plain_mount_point).then(|| Entry::new(path, metadata)))
}

async fn copy_into_volume(sandbox: &Sandbox, top: Entry) -> Result<()> {
    let volume = GuestPath::from(HELPER_MOUNT_POINT.trim_start_matches('/'));
    let content = sandbox.files().read_tree(&top.path).await?;
    let top = TreeItem::Entry(Entry::new(volume.clone(), top.metadata));
    let content = content.try_filter_map(move |item| {
        std::future::ready(Ok(match item {
            TreeItem::Entry(entry) if entry.metadata.kind == FileKind::Special => None,
            TreeItem::Entry(entry) => Some(TreeItem::Entry(Entry::new(volume.join(entry.path), entry.metadata))),
            data => Some(data),
        }))
    });
    let items = stream::iter([Ok(top)]).chain(content);
    write_tree_keeping_owners_if_able(&sandbox.files(), "/", items).await
}

/// Deletes the files of the volume that `spec` mounts at [`HELPER_MOUNT_POINT`].
pub(super) async fn empty_through_sandbox(backend: &Backend, spec: Spec) -> Result<()> {
    let sandbox = spawn_helper(backend, spec).await?;
    for entry in sandbox.files().list(HELPER_MOUNT_POINT).await? {
        let path = GuestPath::from(HELPER_MOUNT_POINT).join(entry.path);
        sandbox.files().remove_all(path).await?;
    }
    sandbox.teardown().await
}

/// Notes the new sandbox's user and image in each of its volumes, and lets that user use what other users left there.
pub(crate) async fn open_up_shared_volumes(sandbox: &Sandbox) -> Result<()> {
    let info = sandbox.initial_info();
    // Whoever spawns a helper holds the volume's lock, and the helper is no user of the volume.
    for mount in info.mounts.iter().filter(|mount| *mount.guest() != HELPER_MOUNT_POINT) {
        let Some(name) = mount.get_volume() else { continue };
        let folder = VolumeFolder::lock(sandbox.backend().home()?, name).await?;
        let Some(stored) = folder.run_blocking(VolumeFolder::read).await? else {
            continue;
        };
        let mut description = stored.clone();
        description.has_several_users |= *description.first_user.get_or_insert_with(|| info.user.clone()) != info.user;
        description.last_image = Some(info.image.clone());
        let must_open_up = description.is_shared && description.has_several_users && mount.is_writable();
        if description != stored {
            folder.run_blocking(move |folder| folder.write(&description)).await?;
        }
        drop(folder);
        if must_open_up && sandbox.capabilities().supports(Capability::SeveralUsers) {
            open_up(&sandbox.internal(), &mount.guest().join(".")).await?;
        }
    }
    Ok(())
}

async fn open_up(sandbox: &Sandbox, top: &GuestPath) -> Result<()> {
    // A program such as PostgreSQL narrows the mode of its folder, and then refuses files that others may read.
    if sandbox.files().as_user("root").stat(top).await?.mode & WRITABLE_BY_OTHERS == 0 {
        return Ok(());
    }
    let chmod = Command::new("chmod").args(["-R", "a+rwX"]).arg(top);
    let output = sandbox.exec(chmod.user("root")).await?;
    // chmod also fails when another sandbox deletes a file meanwhile, so the spawn goes on.
    if !output.success() {
        tracing::warn!(sandbox = %sandbox.id(), outcome = %output.outcome, "cannot open all of a volume to other users");
    }
    Ok(())
}
