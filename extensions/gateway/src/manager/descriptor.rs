//! A sandbox's descriptor, which the gateway stores, and how its deadline is calculated.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use sandkit_core::{Limits, Network, SandboxId, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::envd::CommandDescriptor;
use crate::keys::{self, Tenant};
use crate::store::Stored;
use crate::templates::TemplateTraits;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SandboxDescriptor {
    /// The id that clients know, which differs from the backend's id.
    pub(crate) id: String,
    #[serde(rename = "owner")]
    pub(crate) tenant: Tenant,
    #[serde(rename = "place")]
    pub(crate) backing: Backing,
    /// The token that envd's routes need.
    pub(crate) access_token: String,
    /// The token that the sandbox's ports need, if they are private.
    pub(crate) traffic_token: Option<String>,
    pub(crate) started_at: DateTime<Utc>,
    /// When the sandbox times out. While it is paused, the time from which its retention counts.
    pub(crate) end_at: DateTime<Utc>,
    pub(crate) paused: bool,
    pub(crate) limits: Limits,
    pub(crate) network: Network,
    pub(crate) template: String,
    pub(crate) metadata: BTreeMap<String, String>,
    /// The `Host` header that servers in the sandbox see, in which `${PORT}` stands for the port.
    pub(crate) masked_host: Option<String>,
    pub(crate) lifecycle: Lifecycle,
    /// The commands that were still running when the gateway last shut down.
    pub(crate) commands: Vec<CommandDescriptor>,
    #[serde(default, skip_serializing_if = "TemplateTraits::is_empty")]
    pub(crate) traits: TemplateTraits,
}

/// What represents the sandbox on the backend.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Backing {
    Sandbox(SandboxId),
    /// The sandbox was paused without its memory, so only a snapshot of its files exists.
    Snapshot(SnapshotId),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Lifecycle {
    pub(crate) on_timeout: OnTimeout,
    /// Whether a request to the paused sandbox resumes it.
    pub(crate) auto_resume: bool,
    /// The last timeout that was set, in seconds. An automatic resume grants that time again.
    pub(crate) timeout: u32,
    /// For how many seconds the sandbox may stay paused before it is deleted.
    pub(crate) retention: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnTimeout {
    Kill,
    Pause,
    PauseWithoutMemory,
}

impl SandboxDescriptor {
    /// The traffic token that clients are given. Where the ports are public, it guards only the interpreter's contexts.
    pub(crate) fn issued_traffic_token(&self) -> Option<String> {
        let for_contexts = || keys::derive(&self.access_token, "contexts");
        (self.traffic_token.clone()).or_else(|| self.traits.has_interpreter.then(for_contexts))
    }

    /// When the sandbox times out, or is deleted for having been paused too long.
    pub(crate) fn deadline(&self) -> Option<DateTime<Utc>> {
        if self.paused {
            self.lifecycle
                .retention
                .map(|seconds| self.end_at + TimeDelta::seconds(seconds.into()))
        } else {
            Some(self.end_at)
        }
    }
}

impl Stored for SandboxDescriptor {
    const FOLDER: &str = "sandboxes";

    fn file_name(&self) -> &str {
        &self.id
    }
}

/// The time in whole microseconds, which is as precise as a client can send a time back in a filter.
pub(crate) fn now() -> DateTime<Utc> {
    chrono::SubsecRound::trunc_subsecs(Utc::now(), 6)
}

pub(crate) fn seconds_from_now(seconds: u32) -> DateTime<Utc> {
    now() + TimeDelta::seconds(seconds.into())
}
