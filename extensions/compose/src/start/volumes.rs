//! Makes a project's volumes and missing host folders, and keeps the project from other projects' volumes.

use sandkit_core::internal::escaped;
use sandkit_core::{Backend, Capability, Error, ErrorKind, Mount, Result, Volume, VolumeInfo};

use crate::model::{Model, MountSource, Service, ServiceMount};
use crate::{Compose, ComposeEvent, labels};

pub(super) async fn check_access(compose: &Compose, backend: &Backend, model: &Model) -> Result<()> {
    if !backend.capabilities().supports(Capability::Mounts) {
        return Ok(());
    }
    let existing = backend.volumes().await?;
    for settings in model.volumes.values() {
        let checked = match existing.iter().find(|volume| volume.name == settings.name) {
            Some(volume) => require_own(compose, model, volume),
            None if settings.is_external => {
                let message = format!("the external volume `{}` does not exist", escaped(&settings.name));
                Err(Error::new(ErrorKind::NotFound, message).with_fix("make it with `sandkit volumes create`"))
            }
            None if settings.name.starts_with(&format!("{}_", model.group)) => Ok(()),
            // The file could fill a volume that the user will later make for something else.
            None => require_grant(compose, &settings.name, "is named outside this project"),
        };
        checked.map_err(|error| settings.place.blame(error))?;
    }
    // `down --volumes` goes by the group, so two projects must not share one by chance.
    let is_of_other_project = |volume: &&VolumeInfo| {
        volume.labels.get(labels::VOLUME_GROUP) == Some(&model.group) && require_own(compose, model, volume).is_err()
    };
    if let Some(volume) = existing.iter().find(is_of_other_project) {
        let message = format!(
            "the group `{}` has the volume `{}` of a project in another folder",
            model.group, volume.name
        );
        return Err(Error::new(ErrorKind::AlreadyExists, message).with_fix("choose a group with --group"));
    }
    Ok(())
}

/// A file chooses its own `name`, so that alone is no proof that a volume is the file's.
fn require_own(compose: &Compose, model: &Model, volume: &VolumeInfo) -> Result<()> {
    let label = |key| volume.labels.get(key).map(String::as_str);
    let is_from_this_folder = label(labels::VOLUME_FOLDER) == Some(&model.folder.to_string_lossy());
    let is_of_chosen_group = compose.group.is_some() && label(labels::VOLUME_GROUP) == compose.group.as_deref();
    if is_from_this_folder || is_of_chosen_group {
        return Ok(());
    }
    require_grant(
        compose,
        &volume.name,
        "was not made by this project, which another --group would keep apart",
    )
}

fn require_grant(compose: &Compose, name: &str, complaint: &str) -> Result<()> {
    if compose.allowed_volumes.contains(name) {
        return Ok(());
    }
    let name = escaped(name);
    let error = Error::new(ErrorKind::PermissionDenied, format!("the volume `{name}` {complaint}"));
    Err(error.with_fix(format!(
        "if you trust the file with it, grant it with --allow-volume {name}"
    )))
}

pub(super) async fn prepare_mounts(
    compose: &Compose,
    backend: &Backend,
    model: &Model,
    service: &Service,
) -> Result<Vec<Mount>> {
    let mut mounts = Vec::new();
    for (index, mount) in service.mounts.iter().enumerate() {
        if !backend.capabilities().supports(Capability::Mounts) && can_stay_in_sandbox(model, mount) {
            let notice = format!(
                "{}: {} has no volumes, so {} ends with its service",
                mount.place,
                backend.name(),
                escaped(&mount.target)
            );
            compose.report(ComposeEvent::Notice(&notice));
            continue;
        }
        let prepared = prepare(
            compose,
            backend,
            model,
            mount,
            model.anonymous_volume_name(service, index),
        )
        .await
        .map_err(|error| mount.place.blame(error.with_context("`volumes`")))?;
        mounts.push(mount.with_options(prepared));
    }
    Ok(mounts)
}

/// Whether the service would see the same with a folder of its own in place of the volume.
fn can_stay_in_sandbox(model: &Model, mount: &ServiceMount) -> bool {
    let is_private = match &mount.source {
        MountSource::Volume(key) => {
            let uses = model
                .services
                .iter()
                .flat_map(Service::volume_names)
                .filter(|name| name == key);
            uses.count() == 1 && !model.volumes[key].is_external
        }
        source => matches!(source, MountSource::AnonymousVolume),
    };
    is_private && !mount.is_read_only && mount.copies_image
}

async fn prepare(
    compose: &Compose,
    backend: &Backend,
    model: &Model,
    mount: &ServiceMount,
    anonymous_name: String,
) -> Result<Mount> {
    let volume = match &mount.source {
        MountSource::Tmpfs(options) => return Ok(Mount::tmpfs(&mount.target, options.clone())),
        MountSource::Host {
            path,
            is_made_if_missing,
        } => {
            backend.capabilities().require(Capability::Mounts, "a host path")?;
            if *is_made_if_missing && tokio::fs::symlink_metadata(path).await.is_err() {
                let made = tokio::fs::create_dir_all(path).await;
                made.map_err(|cause| {
                    Error::io(format_args!("cannot make {}", escaped(&path.to_string_lossy())), cause)
                })?;
            }
            return Ok(Mount::writable(path, &mount.target));
        }
        MountSource::Volume(key) => {
            let settings = &model.volumes[key];
            settings
                .labels
                .iter()
                .fold(Volume::new(&settings.name), |volume, (key, value)| {
                    volume.label(key, value)
                })
        }
        MountSource::AnonymousVolume => Volume::new(anonymous_name).label(labels::VOLUME_IS_ANONYMOUS, "true"),
    };
    backend
        .capabilities()
        .require(Capability::Mounts, "a volume that is shared or read-only")?;
    let volume = volume
        .unshared()
        .label(labels::VOLUME_GROUP, &model.group)
        .label(labels::VOLUME_FOLDER, model.folder.to_string_lossy());
    let volume = backend.create_volume(volume).await?;
    require_own(compose, model, &volume)?;
    Ok(Mount::volume(volume.name, &mount.target))
}
