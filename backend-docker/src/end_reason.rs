//! Finds out why a container ended. The engine removes an ended container at once, so it cannot be asked.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::query_parameters::EventsOptions;
use futures_util::StreamExt;
use sandkit_core::SandboxId;
use sandkit_core::internal::blocking;
use sandkit_protocol::config::{EXIT_EXPIRED, EXIT_OWNER_GONE};
use sandkit_protocol::plan::EndReason;
use sandkit_protocol::tombstone::Tombstone;
use tokio::time::timeout;

use crate::container_config::ID_LABEL;
use crate::state::BackendState;

/// How long to wait for each event.
const EVENT_TIMEOUT: Duration = Duration::from_secs(2);
/// 128 + SIGKILL.
const KILLED_EXIT_CODE: i32 = 137;

/// Whether the event of the container's exit may be yet to come.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    JustNow,
    Earlier,
}

fn tombstone(backend: &BackendState, id: &SandboxId) -> Tombstone {
    Tombstone::of(&backend.home.state_path(crate::NAME).join(id.as_str()))
}

/// Notes the end for later clients, since the engine keeps only its latest few hundred events.
pub(crate) async fn note(backend: &BackendState, id: &SandboxId, reason: EndReason) {
    let (tombstone, home) = (tombstone(backend, id), backend.home.clone());
    blocking(move || home.state_folder("").map(|_| tombstone.write(&reason)))
        .await
        .ok();
}

/// `stderr` is the start of the agent's, if this client has it.
pub(crate) async fn find(backend: &BackendState, id: &SandboxId, ending: Ending, stderr: Vec<u8>) -> Option<EndReason> {
    let tombstone = tombstone(backend, id);
    match blocking(move || Ok(tombstone.read())).await.ok()? {
        Some(reason @ (EndReason::TornDown | EndReason::Expired)) => Some(reason),
        // A keeper only knows that the agent hung up.
        noted => from_events(backend, id, ending, &stderr).await.or(noted),
    }
}

async fn from_events(backend: &BackendState, id: &SandboxId, ending: Ending, stderr: &[u8]) -> Option<EndReason> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut events = backend.engine.api.events(Some(EventsOptions {
        // A Unix time, early enough to get every event that the engine still has.
        since: Some("1".into()),
        until: matches!(ending, Ending::Earlier).then(|| format!("{}.{:09}", now.as_secs(), now.subsec_nanos())),
        filters: Some(HashMap::from([("label".to_owned(), vec![format!("{ID_LABEL}={id}")])])),
    }));
    let mut history = EventHistory::default();
    loop {
        let Ok(Some(Ok(event))) = timeout(EVENT_TIMEOUT, events.next()).await else {
            return None;
        };
        match event.action.as_deref() {
            Some("kill") => history.was_killed = true,
            Some("oom") => history.ran_out_of_memory = true,
            Some("die" | "died") => {
                let exit_code = event.actor?.attributes?.get("exitCode")?.parse().ok()?;
                return Some(history.end_reason(exit_code, stderr));
            }
            _ => {}
        }
    }
}

/// What the engine's events said of a container before its exit.
#[derive(Default)]
struct EventHistory {
    was_killed: bool,
    ran_out_of_memory: bool,
}

impl EventHistory {
    fn end_reason(&self, exit_code: i32, stderr: &[u8]) -> EndReason {
        match exit_code {
            EXIT_EXPIRED => EndReason::Expired,
            _ if self.was_killed => EndReason::TornDown,
            EXIT_OWNER_GONE => EndReason::OwnerGone,
            KILLED_EXIT_CODE if self.ran_out_of_memory => EndReason::OutOfMemory,
            _ => {
                let stderr = String::from_utf8_lossy(stderr.trim_ascii());
                EndReason::Failed {
                    report: format!("the sandbox crashed: its agent ended with code {exit_code} {stderr}"),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_reason_comes_from_the_exit_code_and_the_events() {
        let quiet = EventHistory::default();
        let killed = EventHistory {
            was_killed: true,
            ran_out_of_memory: true,
        };
        let oom = EventHistory {
            was_killed: false,
            ran_out_of_memory: true,
        };
        assert!(matches!(killed.end_reason(EXIT_EXPIRED, b""), EndReason::Expired));
        assert!(matches!(killed.end_reason(KILLED_EXIT_CODE, b""), EndReason::TornDown));
        assert!(matches!(oom.end_reason(KILLED_EXIT_CODE, b""), EndReason::OutOfMemory));
        assert!(matches!(oom.end_reason(EXIT_OWNER_GONE, b""), EndReason::OwnerGone));
        assert!(matches!(
            quiet.end_reason(KILLED_EXIT_CODE, b" oops\n"),
            EndReason::Failed { report } if report == "the sandbox crashed: its agent ended with code 137 oops"
        ));
    }
}
