//! Kills a client while it takes, merges, deletes and collects snapshots, and checks the snapshots that remain.

use std::process::Stdio;

use fastrand::Rng;
use sandkit::{Command, ErrorKind, Sandbox, SandboxId, Snapshot, SnapshotId, SnapshotKind, Spec};
use tokio::time::sleep;

use crate::Result;
use crate::lifecycles::Soak;

/// Each step's file is all that changes, and its number is also the label of the step's snapshot.
const STEP_LABEL: &str = "step";
/// The client starts at a random depth of up to this many layers, so that some of its snapshots merge layers.
const MAX_FIRST_STEP: u32 = 36;
/// How many of the remaining snapshots are restored: the oldest, and the rest from the newest.
const CHECKED_SNAPSHOTS: usize = 3;

async fn take_step(sandbox: &Sandbox, step: u32) -> Result<SnapshotId> {
    sandbox.files().write(format!("steps/{step}"), step.to_string()).await?;
    let request = Snapshot::new(SnapshotKind::Files).label(STEP_LABEL, step.to_string());
    Ok(sandbox.snapshot_with(request).await?.id)
}

impl Soak {
    pub(crate) async fn kill_snapshot_client(&self, random: &mut Rng) -> Result {
        let sandbox = self.backend.spawn(self.spec()?.detached()).await?;
        // On Docker each step takes as long as a spawn, so most runs stay shallow.
        let first_step = if random.u8(..8) == 0 {
            random.u32(28..MAX_FIRST_STEP)
        } else {
            1
        };
        for step in 0..first_step {
            take_step(&sandbox, step).await?;
        }
        let mut client = tokio::process::Command::new(std::env::current_exe()?)
            .args(["snapshots", &sandbox.id().to_string(), &first_step.to_string()])
            .stdin(Stdio::null())
            .spawn()?;
        sleep(self.random_delay(random, 8.0)).await;
        if let Some(status) = client.try_wait()? {
            return Err(format!("the client ended by itself: {status}").into());
        }
        client.kill().await?;
        sandbox.teardown().await?;
        self.check_and_delete_snapshots(sandbox.id()).await
    }

    /// The main function of the client that `kill_snapshot_client` starts.
    pub(crate) async fn take_snapshots_for_ever(&self, id: &SandboxId, first_step: u32) -> Result {
        let sandbox = self.backend.connect(id).await?;
        for step in first_step.. {
            let snapshot = take_step(&sandbox, step).await?;
            if fastrand::bool() {
                self.backend.delete_snapshot(&snapshot).await?;
                self.backend.gc().await?;
            }
        }
        Ok(())
    }

    /// Takes a series of snapshots until the full disk refuses one. Those that were taken must be whole.
    pub(crate) async fn take_steps_until_refused(&self, sandbox: &Sandbox) -> Result {
        let take_steps = async {
            for step in 1..MAX_FIRST_STEP {
                take_step(sandbox, step).await?;
            }
            <Result>::Ok(())
        };
        match take_steps.await {
            Err(error) if error.downcast_ref().map(sandkit::Error::kind) == Some(ErrorKind::StorageFull) => Ok(()),
            outcome => outcome,
        }
    }

    pub(crate) async fn check_and_delete_snapshots(&self, source: &SandboxId) -> Result {
        let mut steps = Vec::new();
        for snapshot in self.backend.snapshots().await? {
            if snapshot.source.id == *source {
                steps.push((snapshot.labels[STEP_LABEL].parse::<u32>()?, snapshot.id));
            }
        }
        steps.sort_by_key(|(step, _)| *step);
        if steps.is_empty() {
            return Err("even the first snapshot is lost".into());
        }
        let count = steps.len();
        for (index, (step, id)) in steps.into_iter().enumerate() {
            if index == 0 || count - index < CHECKED_SNAPSHOTS {
                let copy = self
                    .backend
                    .spawn(Spec::snapshot(id.clone()).label("soak", &self.label))
                    .await?;
                let seen = copy.exec(Command::shell("cd steps; cat $(ls | sort -n)")).await?;
                copy.teardown().await?;
                if seen.stdout_text() != (0..=step).map(|step| step.to_string()).collect::<String>() {
                    return Err(format!("the snapshot of step {step} gave {seen:?}").into());
                }
            }
            self.backend.delete_snapshot(&id).await?;
        }
        Ok(())
    }

    /// A sandbox with one snapshot, for [`take_steps_until_refused`](Self::take_steps_until_refused).
    pub(crate) async fn spawn_with_snapshot(&self) -> Result<Sandbox> {
        let sandbox = self.backend.spawn(self.spec()?).await?;
        take_step(&sandbox, 0).await?;
        Ok(sandbox)
    }
}
