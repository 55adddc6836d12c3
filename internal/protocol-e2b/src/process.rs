//! envd's `process.Process` service.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Base64;
use crate::connect::Empty;
use crate::proto_json::is_zero;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub cwd: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub process: Config,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pty: Option<Pty>,
    #[serde(skip_serializing_if = "is_zero")]
    pub tag: Option<String>,
    /// Open unless it is `false`.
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

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum StreamInput {
    Start(Select),
    Data { input: Input },
    Keepalive(Empty),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SendSignal {
    pub process: Selector,
    #[serde(default)]
    pub signal: String,
}

#[derive(Debug, Deserialize)]
pub struct Update {
    pub process: Selector,
    pub pty: Option<Pty>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    pub processes: Vec<Info>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub config: Config,
    pub pid: u32,
    #[serde(skip_serializing_if = "is_zero")]
    pub tag: Option<String>,
}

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

/// After a signal, the code is -1 and `exited` is false.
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
