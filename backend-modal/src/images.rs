//! Has Modal pull an image from a registry.

use std::sync::Mutex;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_modal_protocol::account::EnvironmentGetOrCreateRequest;
use sandkit_modal_protocol::images::{
    DeploymentNamespace, GenericResult, GenericStatus, Image, ImageGetOrCreateRequest, ImageJoinStreamingRequest,
};
use sandkit_remote::http::poll_until;
use sandkit_support::lock;

use crate::control::Control;
use crate::grpc::required;

/// The id of Modal's copy of the image `name`. Modal pulls a name once, and answers later calls from its cache.
pub(crate) async fn pull(control: &Control, app_id: &str, name: &str) -> Result<String> {
    check_name(name)?;
    let request = ImageGetOrCreateRequest {
        image: Some(Image {
            // Modal would pass the watchdog's command to the image's entry point as arguments.
            dockerfile_commands: vec![format!("FROM {name}"), "ENTRYPOINT []".into()],
        }),
        app_id: app_id.into(),
        namespace: DeploymentNamespace::Workspace.into(),
        builder_version: builder_version(control).await?,
    };
    let reply = control.call(request).await?;
    let image_id = required(reply.image_id, "image id")?;
    let result = match reply.result.filter(has_ended) {
        Some(result) => result,
        None => wait_for_build(control, &image_id).await?,
    };
    let kind = match result.status() {
        GenericStatus::Success => return Ok(image_id),
        // The build has no step that could fail but the pull.
        GenericStatus::Failure => ErrorKind::ImageNotFound,
        GenericStatus::Unspecified => ErrorKind::Other,
    };
    let message = format!("Modal could not pull `{name}`: {}", control.sanitize(&result.exception));
    let fix = format!("name a public image for linux/amd64. `modal image logs {image_id}` has the details");
    Err(Error::new(kind, message).with_fix(fix))
}

/// The name becomes a line of a Dockerfile, so it must be one word. Modal cannot read a path on this machine.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/:@".contains(&byte);
    let is_reference = name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.bytes().all(is_allowed);
    // `host` is the local backends' name for this machine's own files.
    if is_reference && name != "host" {
        return Ok(());
    }
    let message = format!("Modal runs only images from a registry, and {name:?} does not name one");
    Err(Error::new(ErrorKind::ImageNotFound, message).with_fix("push the image to a registry, and use that name"))
}

async fn builder_version(control: &Control) -> Result<String> {
    let profile = control.profile();
    if let Some(version) = &profile.image_builder_version {
        return Ok(version.clone());
    }
    let request = EnvironmentGetOrCreateRequest {
        deployment_name: profile.environment.clone(),
    };
    let metadata = control.call(request).await?.metadata.unwrap_or_default();
    let version = metadata.settings.unwrap_or_default().image_builder_version;
    required(version, "version of the image builder")
}

/// Compares the number, since the accessor would also give `Unspecified` for a failure that this crate does not know.
fn has_ended(result: &GenericResult) -> bool {
    result.status != i32::from(GenericStatus::Unspecified)
}

async fn wait_for_build(control: &Control, image_id: &str) -> Result<GenericResult> {
    // Without this position, each stream would repeat the build's whole log.
    let last_entry_id = Mutex::new(String::new());
    let follow_log = || async {
        let request = ImageJoinStreamingRequest {
            image_id: image_id.into(),
            timeout: control.timeout.as_secs_f32() / 2.0,
            last_entry_id: lock(&last_entry_id).clone(),
        };
        let mut entries = control.stream(request).await?;
        loop {
            let entry = match entries.next().await {
                Ok(Some(entry)) => entry,
                Err(error) if error.kind() != ErrorKind::Unreachable => return Err(error),
                // The stream timed out or was cut, and the build goes on.
                Ok(None) | Err(_) => return Ok(None),
            };
            if let Some(result) = entry.result.filter(has_ended) {
                return Ok(Some(result));
            }
            if !entry.entry_id.is_empty() {
                *lock(&last_entry_id) = entry.entry_id;
            }
        }
    };
    poll_until("Modal to pull the image", control.long_timeout(), follow_log).await
}
