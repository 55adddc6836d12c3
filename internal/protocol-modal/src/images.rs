//! Building, naming and deleting images. A files snapshot is an image too.

use prost::{Enumeration, Message};

rpcs! {
    "modal.client.ModalClient":
    ImageDelete(ImageDeleteRequest) -> ();
    ImageGetOrCreate(ImageGetOrCreateRequest) -> ImageGetOrCreateResponse;
    ImageJoinStreaming(ImageJoinStreamingRequest) -> ImageJoinStreamingResponse;
    ImageListTags(ImageListTagsRequest) -> ImageListTagsResponse;
    ImageNameDelete(ImageNameDeleteRequest) -> ();
    ImagePublish(ImagePublishRequest) -> ImagePublishResponse;
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageGetOrCreateRequest {
    #[prost(message, optional, tag = "2")]
    pub image: Option<Image>,
    #[prost(string, tag = "4")]
    pub app_id: String,
    #[prost(enumeration = "DeploymentNamespace", tag = "8")]
    pub namespace: i32,
    #[prost(string, tag = "9")]
    pub builder_version: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum DeploymentNamespace {
    Unspecified = 0,
    Workspace = 1,
}

#[derive(Clone, PartialEq, Message)]
pub struct Image {
    #[prost(string, repeated, tag = "6")]
    pub dockerfile_commands: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageGetOrCreateResponse {
    #[prost(string, tag = "1")]
    pub image_id: String,
    #[prost(message, optional, tag = "2")]
    pub result: Option<GenericResult>,
}

#[derive(Clone, PartialEq, Message)]
pub struct GenericResult {
    #[prost(enumeration = "GenericStatus", tag = "1")]
    pub status: i32,
    #[prost(string, tag = "2")]
    pub exception: String,
}

/// `Unspecified` means that the build has not ended. Modal has more kinds of failure than this.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum GenericStatus {
    Unspecified = 0,
    Success = 1,
    Failure = 2,
}

/// The stream ends after `timeout` seconds, whether or not the build has.
#[derive(Clone, PartialEq, Message)]
pub struct ImageJoinStreamingRequest {
    #[prost(string, tag = "1")]
    pub image_id: String,
    #[prost(float, tag = "2")]
    pub timeout: f32,
    #[prost(string, tag = "3")]
    pub last_entry_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageJoinStreamingResponse {
    #[prost(message, optional, tag = "1")]
    pub result: Option<GenericResult>,
    #[prost(string, tag = "3")]
    pub entry_id: String,
}

/// `tag` is `[ENVIRONMENT/]NAME:TAG`.
#[derive(Clone, PartialEq, Message)]
pub struct ImagePublishRequest {
    #[prost(string, tag = "1")]
    pub image_id: String,
    #[prost(string, tag = "2")]
    pub tag: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImagePublishResponse {
    #[prost(string, tag = "1")]
    pub image_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageListTagsRequest {
    #[prost(string, tag = "1")]
    pub environment_name: String,
    #[prost(string, tag = "2")]
    pub tag_prefix: String,
    #[prost(string, tag = "4")]
    pub page_token: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageListTagsResponse {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<ImageListTagsItem>,
    #[prost(string, tag = "2")]
    pub next_page_token: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageListTagsItem {
    #[prost(string, tag = "1")]
    pub tag: String,
    #[prost(string, tag = "2")]
    pub image_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageNameDeleteRequest {
    #[prost(string, tag = "1")]
    pub tag: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageDeleteRequest {
    #[prost(string, tag = "1")]
    pub image_id: String,
}
