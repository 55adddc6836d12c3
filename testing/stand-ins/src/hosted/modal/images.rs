//! Images and their published names. Every image that can be pulled is the test image.

use std::collections::BTreeMap;

use futures_util::{Stream, stream};
use sandkit_modal_protocol::images::*;

use super::account::{BUILDER_VERSION, environment};
use super::grpc::{Code, Outcome, Status, require};
use super::{ModalMock, page_after};

const IN_THE_REGISTRY: [&str; 2] = ["debian:bookworm-slim", "python:3.12"];
const MAX_NAME_PART: usize = 64;

#[derive(Default)]
pub(super) struct Images {
    pub(super) by_id: BTreeMap<String, MockImage>,
    /// The id of each published image, by its environment and its `NAME:TAG`.
    id_by_name: BTreeMap<(String, String), String>,
}

#[derive(Clone)]
pub(super) struct MockImage {
    /// Empty for a snapshot, whose files the fleet keeps under the image's id.
    pub(super) dockerfile: Vec<String>,
    pub(super) entrypoint: Vec<String>,
    pub(super) is_built: bool,
}

impl MockImage {
    pub(super) fn result(&self) -> Option<GenericResult> {
        let name = self.dockerfile.first().and_then(|line| line.strip_prefix("FROM "));
        let mut result = GenericResult::default();
        if name.is_none_or(|name| IN_THE_REGISTRY.contains(&name)) {
            result.set_status(GenericStatus::Success);
        } else {
            result.set_status(GenericStatus::Failure);
            result.exception = "manifest unknown".into();
        }
        self.is_built.then_some(result)
    }
}

fn no_such_image() -> Status {
    Status::new(Code::NotFound, "no such image")
}

pub(super) async fn get_or_create(
    mock: &ModalMock,
    request: ImageGetOrCreateRequest,
) -> Outcome<ImageGetOrCreateResponse> {
    let is_complete = request.builder_version == BUILDER_VERSION
        && request.app_id.starts_with("ap-")
        && request.namespace() == DeploymentNamespace::Workspace;
    require(is_complete, Code::InvalidArgument, "a wrong builder, app or namespace")?;
    let dockerfile = request.image.unwrap_or_default().dockerfile_commands;
    require(!dockerfile.is_empty(), Code::InvalidArgument, "an empty Dockerfile")?;

    let images = &mut mock.images.lock().unwrap().by_id;
    if let Some((id, image)) = images.iter().find(|(_, image)| image.dockerfile == dockerfile) {
        return Ok(ImageGetOrCreateResponse {
            image_id: id.clone(),
            result: image.result(),
        });
    }
    let is_cleared = dockerfile.iter().any(|line| line == "ENTRYPOINT []");
    let image = MockImage {
        dockerfile,
        entrypoint: if is_cleared { vec![] } else { vec!["false".into()] },
        is_built: false,
    };
    let image_id = mock.fleet.new_id("im-");
    images.insert(image_id.clone(), image);
    Ok(ImageGetOrCreateResponse { image_id, result: None })
}

/// The first stream has one log entry, and ends before the build does.
pub(super) async fn follow_build(
    mock: &ModalMock,
    request: ImageJoinStreamingRequest,
) -> Outcome<impl Stream<Item = ImageJoinStreamingResponse> + use<>> {
    let images = &mut mock.images.lock().unwrap().by_id;
    let image = images.get_mut(&request.image_id).ok_or_else(no_such_image)?;
    image.is_built |= request.last_entry_id == "1";
    Ok(stream::iter([ImageJoinStreamingResponse {
        result: image.result(),
        entry_id: "1".into(),
    }]))
}

/// Splits `[ENVIRONMENT/]NAME:TAG` into the environment and the rest.
fn parse_name(text: &str) -> Outcome<(String, String)> {
    let (environment_name, name) = text.split_once('/').unwrap_or(("", text));
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_valid = |part: &str| (1..=MAX_NAME_PART).contains(&part.len()) && part.bytes().all(is_allowed);
    let parts = name.split_once(':');
    let is_well_formed = parts.is_some_and(|(name, tag)| is_valid(name) && is_valid(tag));
    require(is_well_formed, Code::InvalidArgument, "a malformed image name")?;
    Ok((environment(environment_name)?.into(), name.into()))
}

pub(super) async fn publish(mock: &ModalMock, request: ImagePublishRequest) -> Outcome<ImagePublishResponse> {
    let ImagePublishRequest { image_id, tag } = request;
    let mut images = mock.images.lock().unwrap();
    images.by_id.get(&image_id).ok_or_else(no_such_image)?;
    images.id_by_name.insert(parse_name(&tag)?, image_id.clone());
    Ok(ImagePublishResponse { image_id })
}

pub(super) async fn list_names(mock: &ModalMock, request: ImageListTagsRequest) -> Outcome<ImageListTagsResponse> {
    let wanted_environment = environment(&request.environment_name)?;
    let mut matching = Vec::new();
    for ((environment, tag), image_id) in mock.images.lock().unwrap().id_by_name.clone() {
        if environment == wanted_environment && tag.starts_with(&request.tag_prefix) {
            matching.push((tag.clone(), ImageListTagsItem { tag, image_id }));
        }
    }
    let (items, next_page_token) = page_after(&request.page_token, matching);
    Ok(ImageListTagsResponse { items, next_page_token })
}

pub(super) async fn delete_name(mock: &ModalMock, request: ImageNameDeleteRequest) -> Outcome<()> {
    let name = parse_name(&request.tag)?;
    let removed = mock.images.lock().unwrap().id_by_name.remove(&name);
    removed.map(drop).ok_or_else(no_such_image)
}

pub(super) async fn delete(mock: &ModalMock, ImageDeleteRequest { image_id }: ImageDeleteRequest) -> Outcome<()> {
    let _guard = mock.image_deletion.write().await;
    let removed = mock.images.lock().unwrap().by_id.remove(&image_id);
    removed.ok_or_else(no_such_image)?;
    let sandboxes = mock.sandboxes.lock().unwrap().clone();
    for sandbox in sandboxes.values() {
        if sandbox.state().definition.image_id == image_id {
            sandbox.end(&mock.fleet, "platform_error", None).await;
        }
    }
    mock.fleet.delete_snapshot(&image_id).await;
    Ok(())
}
