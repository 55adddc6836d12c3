//! Gives a service that has no health check the time in which a bad start shows.
//!
//! A fixed delay would be too long for `sleep` and too short for an interpreter under gVisor. So the wait lasts until the
//! service has stopped using the processor.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use sandkit_core::internal::not_ready_with_log;
use sandkit_core::{ImageConfig, ProcessId, Result, Sandbox};

use crate::model::Service;

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const QUIET_PERIOD: Duration = Duration::from_millis(150);
/// A service that is still busy after this long counts as started.
const MAX_WAIT: Duration = Duration::from_secs(3);
/// A service that has started this often within that time counts as failing.
const MAX_STARTS: usize = 3;

/// The usual commands of a service that only stays up to be given commands.
const IDLE_COMMANDS: [&str; 2] = ["sleep infinity", "tail -f /dev/null"];
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The one of [`IDLE_COMMANDS`] that the entry point and the command amount to, directly or through a shell.
fn idle_command(config: &ImageConfig) -> Option<&'static str> {
    let argv = [&config.entrypoint[..], &config.command].concat();
    let line = match &argv[..] {
        [shell, flag, line] if matches!(shell.rsplit('/').next(), Some("sh" | "bash")) && flag == "-c" => line.clone(),
        _ => argv.join(" "),
    };
    IDLE_COMMANDS.into_iter().find(|idle| *idle == line)
}

/// Whether the service's own keys have it only wait.
pub(super) fn has_idle_command(service: &Service) -> bool {
    let mut config = ImageConfig::default();
    service.apply_to(&mut config);
    idle_command(&config).is_some() && config.health_command().is_none()
}

pub(super) async fn wait(sandbox: &Sandbox, config: &ImageConfig) -> Result<()> {
    let idle_command = idle_command(config);
    let started = Instant::now();
    let mut main_pids = BTreeSet::new();
    let mut last_change = (started, Vec::new());
    loop {
        let processes = sandbox.processes().await?;
        let Some(entrypoint) = processes.iter().find(|process| process.id == ProcessId::entrypoint()) else {
            return Ok(());
        };
        match &entrypoint.exit {
            Some(exit) if exit.outcome.success() => return Ok(()),
            Some(exit) => return Err(not_ready_with_log(sandbox, format!("it {}", exit.outcome)).await),
            None => main_pids.extend(entrypoint.pid),
        }
        let running = sandbox.usage().await?.processes;
        // Such a program has nothing to load, so it is up as soon as it runs.
        if running.iter().any(|process| Some(&*process.command) == idle_command) {
            return Ok(());
        }
        let activity = Vec::from_iter(running.iter().map(|process| (process.pid, process.cpu)));
        // Between two starts there is no main process.
        let is_restarting = entrypoint.pid.is_none();
        if activity != last_change.1 || is_restarting {
            last_change = (Instant::now(), activity);
        } else if last_change.0.elapsed() >= QUIET_PERIOD {
            return Ok(());
        }
        if started.elapsed() >= MAX_WAIT {
            if is_restarting || main_pids.len() >= MAX_STARTS {
                return Err(not_ready_with_log(sandbox, "it keeps exiting and restarting".into()).await);
            }
            return Ok(());
        }
        tokio::time::sleep(idle_command.map_or(POLL_INTERVAL, |_| IDLE_POLL_INTERVAL)).await;
    }
}
