//! A sandbox's deadline. No request to Modal can move one, so the sandbox's main process keeps it.
//!
//! Modal's own timeout is set to the longest lifetime that the sandbox could be given. The main process is a
//! *watchdog*, which exits at the real deadline, and Modal ends a sandbox whose main process has exited.

use std::time::{Duration, SystemTime};

use sandkit_core::Result;
use sandkit_remote::lease::seconds_until;

use crate::processes::{Processes, perl_command};

const WATCHDOG_SCRIPT: &str = include_str!("scripts/watchdog.pl");
const SET_DEADLINE_SCRIPT: &str = include_str!("scripts/set_deadline.pl");
/// The least time that a new sandbox gets to become usable.
const MIN_TIME_TO_LIVE: Duration = Duration::from_secs(60);

/// The main process of a sandbox whose first deadline comes `time_to_live` after its start.
pub(crate) fn command(time_to_live: Duration) -> Vec<String> {
    let seconds = time_to_live.max(MIN_TIME_TO_LIVE).as_secs();
    perl_command(WATCHDOG_SCRIPT, [&seconds.to_string()])
}

/// Sends the time that remains, so that the worker's clock need not agree with the local one.
pub(crate) async fn set_deadline(processes: &Processes, deadline: SystemTime) -> Result<()> {
    let seconds = seconds_until(deadline).to_string();
    processes
        .run_script("move the sandbox's deadline", SET_DEADLINE_SCRIPT, &seconds)
        .await
}
