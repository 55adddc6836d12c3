//! Files snapshots. Modal saves one as an image, which has only an id, so sandkit publishes the image under a name.
//!
//! A published name has the form `NAME:TAG`. The last `-` of sandkit's name for a snapshot becomes that `:`.
//!
//! Modal loads an image's files as they are read, and says that no sandbox can use a deleted image. So deleting a
//! snapshot only renames its image to `sandkit1.deleted.APP_ID:IMAGE_ID`, and the image goes once no sandbox of that
//! app runs from it. Names belong to a whole environment, while a list of sandboxes has only one app's.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, future};
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{ErrorKind, Result, Streamed};
use sandkit_modal_protocol::images::{
    ImageDeleteRequest, ImageListTagsItem, ImageListTagsRequest, ImageNameDeleteRequest, ImagePublishRequest,
};
use sandkit_modal_protocol::router::TaskSnapshotFilesystemRequest;
use sandkit_remote::snapshots::{NAME_PREFIX, StoredSnapshot};
use sandkit_support::{LogFailure, lock};

use crate::control::Control;
use crate::grpc::{CallOptions, random_uuid, required};
use crate::router::Router;
use crate::sandboxes;
use crate::tags::Tags;

/// Modal's client keeps a snapshot for 30 days. sandkit's last until they are deleted.
const NO_EXPIRY: i64 = -1;

/// The image of each sandbox that this client has started from a snapshot, by the sandbox's id. Modal's list may not
/// show a new sandbox yet.
#[derive(Default)]
pub(crate) struct OwnClones(Mutex<HashMap<String, String>>);

impl OwnClones {
    pub(crate) fn add(&self, sandbox_id: &str, image_id: &str) {
        lock(&self.0).insert(sandbox_id.into(), image_id.into());
    }

    pub(crate) fn forget(&self, sandbox_id: &str) {
        lock(&self.0).remove(sandbox_id);
    }

    async fn any_runs_from(&self, control: &Control, image_id: &str) -> Result<bool> {
        let clones = lock(&self.0).clone();
        for (sandbox_id, _) in clones.iter().filter(|(_, image)| *image == image_id) {
            let status = sandboxes::get_status(control, sandbox_id).await?;
            if status.is_some_and(|status| !sandboxes::is_ending(&status)) {
                return Ok(true);
            }
            self.forget(sandbox_id);
        }
        Ok(false)
    }
}

/// Saves the files of a running sandbox, which goes on running.
pub(crate) async fn save(router: &Router, name: &str) -> Result<()> {
    let control = &router.control;
    let request = TaskSnapshotFilesystemRequest {
        task_id: router.task_id().await?,
        snapshot_id: random_uuid()?,
        ttl_seconds: Some(NO_EXPIRY),
    };
    let ask = || router.call_with(request.clone(), CallOptions::repeatable(control.long_timeout()));
    let reply = match ask().await {
        // Modal may finish the snapshot anyway, and only a reply has the id by which its image can be named or deleted.
        Err(error) if error.kind() == ErrorKind::Unreachable => ask().await?,
        reply => reply?,
    };
    let image_id = required(reply.image_id, "image id")?;
    let published = publish(control, &image_id, &published_name(name)).await;
    if published.is_err() {
        // Without its name, nothing could find the image again.
        let deleted = control.call(ImageDeleteRequest { image_id }).await;
        deleted.log_failure("delete the image of the unfinished snapshot");
    }
    published
}

pub(crate) fn list(control: &Arc<Control>, name_hint: Option<String>) -> Streamed<StoredSnapshot> {
    let prefix = name_hint.map_or_else(|| NAME_PREFIX.into(), |name| published_name(&name));
    let snapshots = list_names(control, prefix).map_ok(|item| StoredSnapshot {
        name: item.tag.replace(':', "-"),
        service_id: item.image_id,
    });
    snapshots.boxed()
}

/// Returns whether the snapshot existed.
pub(crate) async fn delete(control: &Arc<Control>, clones: &OwnClones, snapshot: &StoredSnapshot) -> Result<bool> {
    let image_id = &snapshot.service_id;
    let prefix = deleted_prefix(&control.ensure_app().await?);
    none_if_not_found(publish(control, image_id, &format!("{prefix}{image_id}")).await)?;
    let existed = unpublish(control, &published_name(&snapshot.name)).await?;
    let swept = delete_unused_images(control, clones).await;
    swept.log_failure("delete the images of deleted snapshots");
    Ok(existed)
}

/// Deletes the images of the snapshots that were deleted in this app, except those from which a sandbox still runs.
pub(crate) async fn delete_unused_images(control: &Arc<Control>, clones: &OwnClones) -> Result<()> {
    let Some(app_id) = control.find_app().await? else {
        return Ok(());
    };
    let candidates: Vec<_> = list_names(control, deleted_prefix(&app_id)).try_collect().await?;
    if candidates.is_empty() {
        return Ok(());
    }
    let running = sandboxes::list(control).try_filter(|sandbox| future::ready(!sandboxes::has_ended(sandbox)));
    // Nothing shows that Modal's list has a sandbox's image, so sandkit's own tag comes first.
    let images = running.map_ok(|sandbox| match Tags::decode(sandbox.tags).record() {
        Ok(record) => record.image_id,
        Err(_) => sandbox.image_id,
    });
    let in_use: HashSet<_> = images.try_collect().await?;
    let is_any_unknown = in_use.contains("");
    for ImageListTagsItem { tag, image_id } in candidates {
        if !is_any_unknown && !in_use.contains(&image_id) && !clones.any_runs_from(control, &image_id).await? {
            none_if_not_found(control.call(ImageDeleteRequest { image_id }).await)?;
            unpublish(control, &tag).await?;
        }
    }
    Ok(())
}

fn deleted_prefix(app_id: &str) -> String {
    format!("sandkit1.deleted.{app_id}:")
}

/// Each of the two parts may have 64 characters, and the whole name may be longer than that.
fn published_name(name: &str) -> String {
    match name.rsplit_once('-') {
        Some((start, end)) => format!("{start}:{end}"),
        None => name.into(),
    }
}

fn in_environment(control: &Control, name: &str) -> String {
    match control.profile().environment.as_str() {
        "" => name.into(),
        environment => format!("{environment}/{name}"),
    }
}

async fn publish(control: &Control, image_id: &str, name: &str) -> Result<()> {
    let request = ImagePublishRequest {
        image_id: image_id.into(),
        tag: in_environment(control, name),
    };
    control.call(request).await?;
    Ok(())
}

/// Returns whether the name existed.
async fn unpublish(control: &Control, name: &str) -> Result<bool> {
    let tag = in_environment(control, name);
    Ok(none_if_not_found(control.call(ImageNameDeleteRequest { tag }).await)?.is_some())
}

fn list_names(control: &Arc<Control>, prefix: String) -> Streamed<ImageListTagsItem> {
    let environment = control.profile().environment.clone();
    let request_for = move |page_token| ImageListTagsRequest {
        environment_name: environment.clone(),
        tag_prefix: prefix.clone(),
        page_token,
    };
    control.pages(request_for, |page| (page.items, page.next_page_token))
}
