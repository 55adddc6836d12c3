//! The messages of envd's `process.Process` service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Base64;
use crate::connect::Empty;
use crate::proto_json::is_zero;

/// The program that a process runs.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub cwd: Option<String>,
}

/// Hides the arguments and the variables.
impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config").field("cmd", &self.cmd).finish_non_exhaustive()
    }
}

/// The request of `Start`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub process: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
    #[serde(skip_serializing_if = "is_zero")]
    pub tag: Option<String>,
    /// Whether stdin stays open for `SendInput`. The default is `true`.
    pub stdin: Option<bool>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Pty {
    pub size: Size,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

/// Names a running process.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// The request of `Connect` and of `CloseStdin`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Select {
    pub process: Selector,
}

/// The request of `SendInput`.
#[derive(Debug, Serialize, Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Input,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Input {
    Stdin(Base64),
    Pty(Base64),
}

/// One message in the request of `StreamInput`.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start(Select),
    Data { input: Input },
    Keepalive(Empty),
}

/// The request of `SendSignal`.
#[derive(Debug, Serialize, Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    #[serde(default)]
    pub signal: String,
}

/// The request of `Update`, which resizes a terminal.
#[derive(Debug, Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

/// The response of `List`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListResponse {
    pub processes: Vec<Info>,
}

/// One running process.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub config: Config,
    pub pid: u32,
    #[serde(skip_serializing_if = "is_zero")]
    pub tag: Option<String>,
}

/// One message in the response of `Start` or `Connect`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reply {
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Event {
    Start { pid: u32 },
    Data(Output),
    End(End),
    Keepalive(Empty),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Output {
    Stdout(Base64),
    Stderr(Base64),
    Pty(Base64),
}

/// How a process ended. After a signal, `exit_code` is -1 and `exited` is false.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct End {
    #[serde(skip_serializing_if = "is_zero")]
    pub exit_code: i32,
    #[serde(skip_serializing_if = "is_zero")]
    pub exited: bool,
    pub status: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub error: Option<String>,
}
