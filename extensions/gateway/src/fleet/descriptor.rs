//! What is stored of a sandbox.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use sandkit_core::{Limits, Network, SandboxId, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::envd::Started;
use crate::keys::Owner;
use crate::store::Stored;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    /// As clients know it.
    pub(crate) id: String,
    pub(crate) owner: Owner,
    pub(crate) place: Place,
    pub(crate) access_token: String,
    /// Set if its ports are private.
    pub(crate) traffic_token: Option<String>,
    pub(crate) started_at: DateTime<Utc>,
    /// When it times out, or while it is paused, when it was.
    pub(crate) end_at: DateTime<Utc>,
    pub(crate) paused: bool,
    pub(crate) limits: Limits,
    pub(crate) network: Network,
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) masked_host: Option<String>,
    pub(crate) lifecycle: Lifecycle,
    /// The commands that ran at the last shutdown.
    pub(crate) commands: Vec<Started>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Place {
    Sandbox(SandboxId),
    /// It was paused without its memory.
    Snapshot(SnapshotId),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Lifecycle {
    pub(crate) on_timeout: OnTimeout,
    /// Whether traffic wakes it.
    pub(crate) auto_resume: bool,
    /// How many seconds it was last given, which traffic gives it again.
    pub(crate) timeout: u32,
    /// For how many seconds it may stay paused.
    pub(crate) retention: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTimeout {
    Kill,
    Pause,
    PauseWithoutMemory,
}

impl Record {
    /// When it times out, or is deleted for having been paused too long.
    pub(crate) fn due_at(&self) -> Option<DateTime<Utc>> {
        if self.paused {
            self.lifecycle
                .retention
                .map(|seconds| self.end_at + TimeDelta::seconds(seconds.into()))
        } else {
            Some(self.end_at)
        }
    }
}

impl Stored for Record {
    const FOLDER: &str = "sandboxes";

    fn file_name(&self) -> &str {
        &self.id
    }
}

/// Now, in no finer steps than a client can give back.
pub(crate) fn now() -> DateTime<Utc> {
    chrono::SubsecRound::trunc_subsecs(Utc::now(), 6)
}

pub(crate) fn in_seconds(seconds: u32) -> DateTime<Utc> {
    now() + TimeDelta::seconds(seconds.into())
}
