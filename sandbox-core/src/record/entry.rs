//! One line of a record.

use std::collections::BTreeMap;
use std::ops::Not;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::truncate::truncate;
use crate::{DifferenceKind, Network, ProcessId, Secret};

pub(super) const VERSION: u32 = 1;

/// One line of a record. It serialises as that line, and displays with control characters escaped.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    pub(super) version: u32,
    /// When the host recorded the entry.
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// Who observed the activity, and so how far the entry can be trusted.
    pub witness: Witness,
    /// What happened.
    #[serde(flatten)]
    pub activity: Activity,
}

/// Who observed an entry's activity.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Witness {
    /// The host requested or saw the activity, whatever the sandbox says. A call's `error` is still the sandbox's
    /// answer.
    Host,
    /// The sandbox reported the activity, so a workload that took over the sandbox could have made it up.
    Guest,
}

/// What happened in a sandbox. Texts are cut to 4 KiB, and bytes that are not UTF-8 are escaped.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Activity {
    /// The sandbox started, fresh or `from` a snapshot or an archive.
    #[non_exhaustive]
    Spawned {
        image: String,
        from: Option<String>,
        network: Network,
        secrets: Vec<Secret>,
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        labels: BTreeMap<String, String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        lifetime_ms: Option<u64>,
        /// Names the process with which the sandbox ends. A detached sandbox has none.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
        /// The value of [`Records::keep_output`](super::Records::keep_output), which later clients follow.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        output_cap: Option<u64>,
        /// The value of [`Records::diff_after_commands`](super::Records::diff_after_commands), likewise.
        #[serde(default, skip_serializing_if = "Not::not")]
        diff_after_commands: bool,
    },
    /// A `call` on the whole sandbox, such as `pause`, `snapshot`, `set_network` or `forward`.
    #[non_exhaustive]
    Lifecycle {
        call: String,
        detail: String,
        error: Option<String>,
    },
    /// The sandbox ended, in the way that `cause` says.
    #[non_exhaustive]
    Ended {
        cause: String,
        /// The name of a [`RecordOutcome`](super::RecordOutcome).
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outcome: Option<String>,
    },
    /// A command was sent. It has no `process` if sending it failed.
    #[non_exhaustive]
    Command {
        process: Option<ProcessId>,
        argv: Vec<String>,
        cwd: String,
        user: Option<String>,
        error: Option<String>,
        /// The line that a session was given. `argv` then has the script that runs the line.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        line: Option<String>,
        /// The session's name, if it has one.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        session: Option<String>,
        /// Whether [`Sandbox::start`](crate::Sandbox::start) sent the command.
        #[serde(default, skip_serializing_if = "Not::not")]
        background: bool,
        /// Whether sandkit sent the command for its own work, such as a pool's check.
        #[serde(default, skip_serializing_if = "Not::not")]
        internal: bool,
    },
    /// A command's `outcome`: `exited`, `signalled`, `timed_out`, `out_of_memory` or `not_started`;
    /// or `cancelled` by its caller, or `unknown` after a fault.
    #[non_exhaustive]
    Exit {
        process: ProcessId,
        outcome: String,
        code: Option<i32>,
        signal: Option<i32>,
        duration_ms: u64,
    },
    /// A file `call`, such as `read` or `rename`. What commands do to files shows only as `Changed`.
    #[non_exhaustive]
    File {
        call: String,
        path: String,
        to: Option<String>,
        user: Option<String>,
        error: Option<String>,
    },
    /// A connection was allowed. `address` is the one connected to, unless the host's own proxy chose it.
    #[non_exhaustive]
    Allowed {
        host: String,
        port: u16,
        address: Option<String>,
    },
    /// A connection closed, after the sandbox had `sent` and `received` these numbers of bytes.
    #[non_exhaustive]
    Closed {
        host: String,
        port: u16,
        sent: u64,
        received: u64,
        duration_ms: u64,
    },
    /// A connection or a request was refused, or could not be made. For the lookup of a name, `port` is 0.
    #[non_exhaustive]
    Refused { host: String, port: u16, reason: String },
    /// The host connected to a `port` inside, as for a preview.
    #[non_exhaustive]
    Inbound { port: u16 },
    /// A path differed from the image at the teardown, or began to differ `after` a command.
    #[non_exhaustive]
    Changed {
        kind: DifferenceKind,
        path: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        after: Option<ProcessId>,
    },
    /// What the sandbox had used, and what still ran, at the teardown.
    #[non_exhaustive]
    Usage {
        cpu_ms: u64,
        memory: u64,
        processes: Vec<String>,
    },
    /// The record lacks a `part`: `connections`, `refusals`, `commands`, `files`, `reads`, `output`, `diff`,
    /// `changes` (a diff after a command), `usage` or `entries`.
    #[non_exhaustive]
    Missing { part: String, reason: String },
    /// What a command wrote to a `stream`, which is `stdout` or `stderr`. Past the cap of
    /// [`Records::keep_output`](super::Records::keep_output), `text` says in its middle that `dropped` bytes are left out.
    #[non_exhaustive]
    Output {
        process: ProcessId,
        stream: String,
        text: String,
        dropped: u64,
    },
    /// Something that a later release writes.
    #[serde(other)]
    Unknown,
}

/// Constructors for the activities that a backend's proxy reports.
impl Activity {
    /// Makes an [`Allowed`](Self::Allowed) activity.
    pub fn allowed(host: String, port: u16, address: Option<std::net::IpAddr>) -> Self {
        Self::Allowed {
            host,
            port,
            address: address.map(|address| address.to_string()),
        }
    }

    /// Makes a [`Closed`](Self::Closed) activity.
    pub fn closed(host: String, port: u16, sent: u64, received: u64, duration: std::time::Duration) -> Self {
        Self::Closed {
            host,
            port,
            sent,
            received,
            duration_ms: millis(duration),
        }
    }

    /// Makes a [`Refused`](Self::Refused) activity.
    pub fn refused(host: String, port: u16, reason: String) -> Self {
        Self::Refused { host, port, reason }
    }

    pub(super) fn missing(part: &str, reason: impl AsRef<str>) -> Self {
        Self::Missing {
            part: part.into(),
            reason: truncate(reason.as_ref()),
        }
    }
}

impl Entry {
    pub(super) fn now(activity: Activity) -> Self {
        Self::new(activity, SystemTime::now())
    }

    pub(super) fn new(activity: Activity, time: SystemTime) -> Self {
        let is_from_guest = matches!(
            activity,
            Activity::Exit { .. } | Activity::Output { .. } | Activity::Changed { .. } | Activity::Usage { .. }
        );
        let witness = if is_from_guest { Witness::Guest } else { Witness::Host };
        Self {
            version: VERSION,
            time,
            witness,
            activity,
        }
    }
}

pub(super) fn millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

pub(super) mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(in crate::record) fn serialize<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&humantime::format_rfc3339_millis(*time))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}
