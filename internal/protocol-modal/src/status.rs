//! The details that an error may carry, in the trailer `grpc-status-details-bin`.

use bytes::Bytes;
use prost::{Enumeration, Message};

#[derive(Clone, PartialEq, Message)]
pub struct RpcStatus {
    #[prost(message, repeated, tag = "3")]
    pub details: Vec<Any>,
}

/// `value` is an encoded message, whose full name is the last part of `type_url`.
#[derive(Clone, PartialEq, Message)]
pub struct Any {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// The request was throttled, and may be sent again after this delay.
#[derive(Clone, PartialEq, Message)]
pub struct RpcRetryPolicy {
    #[prost(float, tag = "1")]
    pub retry_after_secs: f32,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskErrorDetail {
    #[prost(enumeration = "RequestProgress", tag = "2")]
    pub request_progress: i32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum RequestProgress {
    Unspecified = 0,
    NotStarted = 1,
}

/// A message that an [`RpcStatus`] can carry.
pub trait Detail: Message + Default {
    const FULL_NAME: &'static str;
}

impl Detail for RpcRetryPolicy {
    const FULL_NAME: &'static str = "modal.client.RPCRetryPolicy";
}

impl Detail for TaskErrorDetail {
    const FULL_NAME: &'static str = "modal.task_command_router.TaskErrorDetail";
}

/// The detail of type `D` in an encoded [`RpcStatus`], if it has one that is well formed.
pub fn find_detail<D: Detail>(encoded_status: &[u8]) -> Option<D> {
    let status = RpcStatus::decode(encoded_status).ok()?;
    let is_wanted = |detail: &Any| detail.type_url.rsplit('/').next() == Some(D::FULL_NAME);
    D::decode(status.details.into_iter().find(is_wanted)?.value).ok()
}
