//! Commands and snapshots. Modal calls a command an *exec*, and the running sandbox a *task*.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::{Enumeration, Message};

rpcs! {
    "modal.task_command_router.TaskCommandRouter":
    TaskExecPoll(TaskExecPollRequest) -> TaskExecPollResponse;
    TaskExecStart(TaskExecStartRequest) -> TaskExecStartResponse;
    TaskExecStdinStatus(TaskExecStdinStatusRequest) -> TaskExecStdinStatusResponse;
    TaskExecStdinWrite(TaskExecStdinWriteRequest) -> TaskExecStdinWriteResponse;
    TaskExecStdioRead(TaskExecStdioReadRequest) -> TaskExecStdioReadResponse;
    TaskExecWait(TaskExecWaitRequest) -> TaskExecWaitResponse;
    TaskSnapshotFilesystem(TaskSnapshotFilesystemRequest) -> TaskSnapshotFilesystemResponse;
}

opaque_debug!(
    TaskExecStartRequest,
    StringMap,
    TaskExecStdioReadResponse,
    TaskExecStdinWriteRequest
);

/// The client chooses `exec_id`, and a second request with the same id starts nothing.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct TaskExecStartRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub exec_id: String,
    #[prost(string, repeated, tag = "3")]
    pub command_args: Vec<String>,
    #[prost(enumeration = "TaskExecStdoutConfig", tag = "4")]
    pub stdout_config: i32,
    #[prost(enumeration = "TaskExecStderrConfig", tag = "5")]
    pub stderr_config: i32,
    #[prost(string, optional, tag = "7")]
    pub workdir: Option<String>,
    #[prost(message, repeated, tag = "13")]
    pub secret_sources: Vec<SecretSource>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum TaskExecStdoutConfig {
    Devnull = 0,
    Pipe = 1,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum TaskExecStderrConfig {
    Devnull = 0,
    Pipe = 1,
}

#[derive(Clone, PartialEq, Message)]
pub struct SecretSource {
    #[prost(message, optional, tag = "2")]
    pub env: Option<StringMap>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct StringMap {
    #[prost(btree_map = "string, string", tag = "1")]
    pub contents: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecStartResponse {}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecStdioReadRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub exec_id: String,
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    #[prost(enumeration = "TaskExecStdioFileDescriptor", tag = "4")]
    pub file_descriptor: i32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum TaskExecStdioFileDescriptor {
    Stdout = 0,
    Stderr = 1,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct TaskExecStdioReadResponse {
    #[prost(bytes = "bytes", tag = "1")]
    pub data: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecStdinStatusRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub exec_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecStdinStatusResponse {
    #[prost(uint64, tag = "1")]
    pub num_bytes_written: u64,
    #[prost(bool, tag = "2")]
    pub closed: bool,
}

/// `offset` counts the bytes that came before `data`, so that a request can be sent twice.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct TaskExecStdinWriteRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub exec_id: String,
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    #[prost(bytes = "bytes", tag = "4")]
    pub data: Bytes,
    #[prost(bool, tag = "5")]
    pub eof: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecStdinWriteResponse {}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecWaitRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub exec_id: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecWaitResponse {
    #[prost(int32, optional, tag = "1")]
    pub code: Option<i32>,
    #[prost(int32, optional, tag = "2")]
    pub signal: Option<i32>,
    #[prost(enumeration = "TaskExecStopReason", tag = "3")]
    pub stop_reason: i32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum TaskExecStopReason {
    Unspecified = 0,
    TaskShutdown = 1,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskExecPollRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub exec_id: String,
}

/// Has neither field while the command runs.
#[derive(Clone, PartialEq, Message)]
pub struct TaskExecPollResponse {
    #[prost(int32, optional, tag = "1")]
    pub code: Option<i32>,
    #[prost(int32, optional, tag = "2")]
    pub signal: Option<i32>,
}

/// The client chooses `snapshot_id`. `ttl_seconds` is required, and -1 keeps the image until it is deleted.
#[derive(Clone, PartialEq, Message)]
pub struct TaskSnapshotFilesystemRequest {
    #[prost(string, tag = "1")]
    pub task_id: String,
    #[prost(string, tag = "2")]
    pub snapshot_id: String,
    #[prost(int64, optional, tag = "3")]
    pub ttl_seconds: Option<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TaskSnapshotFilesystemResponse {
    #[prost(string, tag = "1")]
    pub image_id: String,
}
