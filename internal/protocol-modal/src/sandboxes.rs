//! Creating, finding and ending sandboxes, of the kind that Modal calls V2.

use prost::{Enumeration, Message};

use crate::network::{NetworkAccess, OutboundPolicy};

rpcs! {
    "modal.client.ModalClient":
    SandboxCreateV2(SandboxCreateV2Request) -> SandboxCreateV2Response;
    SandboxGetCommandRouterAccess(SandboxGetCommandRouterAccessRequest) -> SandboxGetCommandRouterAccessResponse;
    SandboxGetStatus(SandboxGetStatusRequest) -> SandboxGetStatusResponse;
    SandboxGetTaskIdV2(SandboxGetTaskIdRequest) -> SandboxGetTaskIdResponse;
    SandboxListPage(SandboxListPageRequest) -> SandboxListPageResponse;
    SandboxTagsGetV2(SandboxTagsGetRequest) -> SandboxTagsGetResponse;
    SandboxTagsSetV2(SandboxTagsSetRequest) -> ();
    SandboxTerminateV2(SandboxTerminateRequest) -> SandboxTerminateResponse;
}

opaque_debug!(SandboxGetCommandRouterAccessResponse);

#[derive(Clone, PartialEq, Message)]
pub struct SandboxCreateV2Request {
    #[prost(string, tag = "1")]
    pub app_id: String,
    #[prost(message, optional, tag = "2")]
    pub definition: Option<Sandbox>,
    #[prost(message, repeated, tag = "4")]
    pub tags: Vec<SandboxTag>,
}

/// `entrypoint_args` are appended to the image's `ENTRYPOINT`. The sandbox ends when that process exits.
#[derive(Clone, PartialEq, Message)]
pub struct Sandbox {
    #[prost(string, repeated, tag = "1")]
    pub entrypoint_args: Vec<String>,
    #[prost(string, tag = "3")]
    pub image_id: String,
    #[prost(message, optional, tag = "5")]
    pub resources: Option<Resources>,
    #[prost(uint32, tag = "7")]
    pub timeout_secs: u32,
    #[prost(string, optional, tag = "8")]
    pub workdir: Option<String>,
    #[prost(message, optional, tag = "22")]
    pub network_access: Option<NetworkAccess>,
    #[prost(string, optional, tag = "30")]
    pub name: Option<String>,
    #[prost(message, optional, tag = "44")]
    pub outbound_policy: Option<OutboundPolicy>,
}

/// What is reserved, and the caps. Memory is in MiB, and 0 leaves a value to Modal.
#[derive(Clone, PartialEq, Message)]
pub struct Resources {
    #[prost(uint32, tag = "2")]
    pub memory_mb: u32,
    #[prost(uint32, tag = "3")]
    pub milli_cpu: u32,
    #[prost(uint32, tag = "5")]
    pub memory_mb_max: u32,
    #[prost(uint32, tag = "7")]
    pub milli_cpu_max: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxTag {
    #[prost(string, tag = "1")]
    pub tag_name: String,
    #[prost(string, tag = "2")]
    pub tag_value: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxCreateV2Response {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxGetStatusRequest {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxGetStatusResponse {
    #[prost(message, optional, tag = "1")]
    pub status: Option<SandboxStatus>,
}

/// `state_fallbacks` holds older states that stand for a `state` which the client does not know.
#[derive(Clone, PartialEq, Message)]
pub struct SandboxStatus {
    #[prost(enumeration = "State", tag = "1")]
    pub state: i32,
    #[prost(enumeration = "State", repeated, tag = "3")]
    pub state_fallbacks: Vec<i32>,
    #[prost(string, tag = "5")]
    pub termination_reason_str: String,
    #[prost(int32, optional, tag = "7")]
    pub exit_code: Option<i32>,
    #[prost(string, optional, tag = "8")]
    pub message: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum State {
    Unspecified = 0,
    Created = 1,
    Scheduled = 2,
    Starting = 3,
    Ready = 4,
    Terminating = 5,
    Terminated = 6,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxGetTaskIdRequest {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
}

/// A sandbox has a task once it is scheduled on a worker.
#[derive(Clone, PartialEq, Message)]
pub struct SandboxGetTaskIdResponse {
    #[prost(string, optional, tag = "1")]
    pub task_id: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxGetCommandRouterAccessRequest {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct SandboxGetCommandRouterAccessResponse {
    #[prost(string, tag = "1")]
    pub jwt: String,
    #[prost(string, tag = "2")]
    pub url: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxTagsGetRequest {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxTagsGetResponse {
    #[prost(message, repeated, tag = "1")]
    pub tags: Vec<SandboxTag>,
}

/// Replaces all of the sandbox's tags.
#[derive(Clone, PartialEq, Message)]
pub struct SandboxTagsSetRequest {
    #[prost(string, tag = "2")]
    pub sandbox_id: String,
    #[prost(message, repeated, tag = "3")]
    pub tags: Vec<SandboxTag>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxListPageRequest {
    #[prost(string, tag = "1")]
    pub app_id: String,
    #[prost(string, tag = "4")]
    pub page_token: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxListPageResponse {
    #[prost(message, repeated, tag = "1")]
    pub sandboxes: Vec<SandboxEntry>,
    #[prost(string, tag = "2")]
    pub next_page_token: String,
}

/// `sandbox` is absent for a persistent sandbox, which sandkit never creates.
#[derive(Clone, PartialEq, Message)]
pub struct SandboxEntry {
    #[prost(message, optional, tag = "1")]
    pub sandbox: Option<SandboxInfo>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxInfo {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, repeated, tag = "6")]
    pub tags: Vec<SandboxTag>,
    #[prost(string, tag = "7")]
    pub name: String,
    #[prost(string, tag = "8")]
    pub image_id: String,
    #[prost(message, optional, tag = "17")]
    pub status: Option<SandboxStatus>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxTerminateRequest {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxTerminateResponse {}
