//! What sandkit assumes of a service's deadlines, firewall, pauses and snapshots. The last step ends the sandbox.

use std::time::{Duration, SystemTime};

use sandkit_core::{Command, ErrorKind, Network, SnapshotKind};

use super::{LIFETIME, Step, Trial, steps};
use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Stop, fail};
use crate::workload::{read_until, run_shell, shell_succeeds};

pub(super) const OUTLASTS_ITS_LEASE: Step = Step {
    name: "a_silent_command_outlasts_the_lease",
    needs: &[],
    run: |trial| Box::pin(a_silent_command_outlasts_the_lease(trial)),
};

pub(super) const STEPS: &[Step] = steps! {
    the_lifetime_can_be_extended [Lifetime],
    only_an_allowed_host_is_reached [AllowList],
    a_pause_keeps_the_processes [Pause, Processes, Stdin],
    a_snapshot_keeps_the_files [FilesSnapshot],
    a_teardown_is_final,
};

/// Shows that renewals work, and that no proxy of the service gives up on a stream that carries nothing.
async fn a_silent_command_outlasts_the_lease(trial: &Trial) -> Checked {
    let lease = trial.options.lease();
    if lease.is_zero() {
        return Err(Stop::Skipped("the backend has no leases".into()));
    }
    let line = format!("sleep {}; echo awake", lease.as_secs() + 5);
    ensure_eq(run_shell(&trial.sandbox, &line).await?, "awake\n")
}

async fn the_lifetime_can_be_extended(trial: &Trial) -> Checked {
    let remaining = LIFETIME + Duration::from_secs(60);
    let least_expiry = SystemTime::now() + remaining - Duration::from_secs(5);
    trial.sandbox.extend_lifetime(remaining).await?;
    let expires_at = trial.sandbox.info().await?.expires_at;
    ensure(expires_at >= least_expiry, "the sandbox still ends too early")
}

async fn only_an_allowed_host_is_reached(trial: &Trial) -> Checked {
    let sandbox = &trial.sandbox;
    let Some(url) = &trial.options.url else {
        return Err(Stop::Skipped("no URL to reach was given".into()));
    };
    if !shell_succeeds(sandbox, "command -v curl").await? {
        return Err(Stop::Skipped("the image has no `curl`".into()));
    }
    // The URL is left out of each reason, since it may hold a token.
    let host = host_of(url).ok_or_else(|| fail("the URL to reach is not of the form https://HOST/PATH"))?;
    let curl = async || {
        let arguments = ["--silent", "--max-time", "10", "--output", "/dev/null", "--", url];
        Checked::Ok(sandbox.exec(Command::new("curl").args(arguments)).await?.outcome)
    };
    ensure(!curl().await?.success(), "the host answered while it was not allowed")?;
    sandbox.set_network(Network::allow([host])).await?;
    let while_allowed = curl().await;
    sandbox.set_network(Network::None).await?;
    let outcome = while_allowed?;
    ensure(outcome.success(), format!("the host was allowed, and curl {outcome}"))?;
    ensure(
        !curl().await?.success(),
        "the host answered after the network was closed",
    )
}

/// The host's name, without any port, since no service can limit a rule to a port.
fn host_of(url: &str) -> Option<&str> {
    let (_scheme, rest) = url.split_once("://")?;
    let authority = rest.split(['/', '?', '#']).next()?;
    let host_and_port = authority.rsplit('@').next()?;
    host_and_port.split(':').next().filter(|host| !host.is_empty())
}

async fn a_pause_keeps_the_processes(trial: &Trial) -> Checked {
    let sandbox = &trial.sandbox;
    let process = sandbox.start(Command::new("cat").open_stdin()).await?;
    sandbox.pause().await?;
    let while_paused = sandbox.exec(Command::shell("true")).await;
    sandbox.resume().await?;
    expect_error(while_paused, ErrorKind::Paused)?;
    process.write("still here\n").await?;
    read_until(&mut process.output(), "still here\n").await?;
    Ok(process.kill().await?)
}

async fn a_snapshot_keeps_the_files(trial: &Trial) -> Checked {
    if !trial.options.takes_snapshot {
        return Err(Stop::Skipped("no snapshot was asked for".into()));
    }
    run_shell(&trial.sandbox, "echo work >saved; echo temporary >/tmp/saved").await?;
    let snapshot = trial.cx.snapshot(&trial.sandbox, SnapshotKind::Files).await?;
    ensure_eq(run_shell(&trial.sandbox, "echo running").await?, "running\n")?;
    let copy = trial.cx.restore(&snapshot).await?;
    // A fork deletes its snapshot while the clones run. A service may refuse that, but the clones must not suffer.
    match trial.cx.backend().delete_snapshot(&snapshot.id).await {
        Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error.into()),
        _ => {}
    }
    let content = run_shell(&copy, "cat saved /tmp/saved").await;
    copy.teardown().await?;
    ensure_eq(content?, "work\ntemporary\n")
}

async fn a_teardown_is_final(trial: &Trial) -> Checked {
    trial.sandbox.teardown().await?;
    expect_error(trial.sandbox.exec(Command::shell("true")).await, ErrorKind::Gone)?;
    if !trial.cx.supports(sandkit_core::Capability::Labels) {
        return Ok(());
    }
    let is_unlisted = || async { Ok(trial.cx.list_sandboxes().await?.is_empty()) };
    trial.cx.wait_until("the sandbox to leave the list", is_unlisted).await
}
