//! The lifecycles: each one spawns a sandbox, uses it and ends it, with one injected fault.

use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use sandkit::{Backend, ByteSize, Command, ErrorKind, Filter, Outcome, Sandbox, SnapshotKind, Spec};
use tokio::time::{sleep, timeout};

use crate::{Result, host};

/// A command that is left running in every sandbox. The host can find it by its odd argument, if it outlives its
/// sandbox.
pub(crate) const BACKGROUND_COMMAND: &str = "sleep 86399";

/// What goes wrong in one lifecycle.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    None,
    /// The handle is dropped without a teardown.
    Dropped,
    CancelledSpawn,
    CancelledCall,
    CancelledFork,
    /// A second client process is killed while it spawns or uses a sandbox.
    KilledClient,
    /// The sandbox's keeper or container is killed during a call.
    KilledSandbox,
    /// A second client process is killed while it takes, merges, deletes or collects snapshots.
    KilledSnapshotClient,
    /// A persistent sandbox crashes or has its stop cancelled, and then has a start cancelled.
    InterruptedStop,
    /// A group's member is killed or torn down and then replaced, and the group's teardown is cancelled.
    ReplacedMember,
    CancelledBuild,
    FullDisk,
}

impl Fault {
    /// Every fault but `FullDisk`, which affects all running sandboxes at once and so has its own phase in each round.
    pub(crate) const INDEPENDENT: [Self; 11] = [
        Self::None,
        Self::Dropped,
        Self::CancelledSpawn,
        Self::CancelledCall,
        Self::CancelledFork,
        Self::KilledClient,
        Self::KilledSandbox,
        Self::KilledSnapshotClient,
        Self::InterruptedStop,
        Self::ReplacedMember,
        Self::CancelledBuild,
    ];
}

/// The state that all lifecycles of one run share.
pub(crate) struct Soak {
    pub(crate) backend: Backend,
    /// The value of the `soak` label on this run's sandboxes.
    pub(crate) label: String,
    /// How many lifecycles ended in `StorageFull` while the disk was full.
    pub(crate) storage_full_count: AtomicUsize,
    /// How long the last complete spawn took, in microseconds.
    spawn_micros: AtomicUsize,
}

impl Soak {
    pub(crate) async fn open(backend: &str, label: &str) -> Result<Self> {
        let backend = sandkit::open(backend).await?;
        Ok(Self {
            backend,
            label: label.into(),
            storage_full_count: 0.into(),
            spawn_micros: 0.into(),
        })
    }

    pub(crate) fn filter(&self) -> Filter {
        Filter::all().label("soak", &self.label)
    }

    pub(crate) fn spec(&self) -> Result<Spec> {
        Ok(Spec::image(std::env::var("SANDKIT_TEST_IMAGE")?)
            .memory(ByteSize::mib(256))
            .label("soak", &self.label))
    }

    async fn spawn(&self) -> Result<Sandbox> {
        let start = Instant::now();
        let sandbox = self.backend.spawn(self.spec()?).await?;
        self.spawn_micros
            .store(start.elapsed().as_micros().try_into()?, Ordering::Relaxed);
        Ok(sandbox)
    }

    /// A random delay of up to `max_spawn_times` times the duration of a spawn, so that faults land in every phase on
    /// a host of any speed.
    pub(crate) fn random_delay(&self, random: &mut Rng, max_spawn_times: f64) -> Duration {
        Duration::from_micros(self.spawn_micros.load(Ordering::Relaxed) as u64).mul_f64(random.f64() * max_spawn_times)
    }

    /// Runs one lifecycle with `fault`. `seed` determines its data and delays.
    pub(crate) async fn run_lifecycle(&self, fault: Fault, seed: u64) -> Result {
        let random = &mut Rng::with_seed(seed);
        match fault {
            Fault::None => Ok(self.spawn_and_exercise(random).await?.teardown().await?),
            Fault::Dropped => self.spawn_and_exercise(random).await.map(drop),
            // The sandbox is detached, so that only the cancellation itself can end it, and no dropped handle.
            Fault::CancelledSpawn => {
                match timeout(
                    self.random_delay(random, 1.2),
                    self.backend.spawn(self.spec()?.detached()),
                )
                .await
                {
                    Ok(spawned) => Ok(spawned?.teardown().await?),
                    Err(_) => Ok(()),
                }
            }
            Fault::CancelledCall => self.cancel_calls(random).await,
            Fault::CancelledFork => self.cancel_fork(random).await,
            Fault::KilledClient => self.kill_client(random).await,
            Fault::KilledSandbox => self.kill_sandbox(random).await,
            Fault::KilledSnapshotClient => self.kill_snapshot_client(random).await,
            Fault::InterruptedStop => self.interrupt_stops(random).await,
            Fault::ReplacedMember => self.replace_group_member(random).await,
            Fault::CancelledBuild => self.cancel_build(random).await,
            Fault::FullDisk => self.run_on_full_disk(random).await,
        }
    }

    async fn spawn_and_exercise(&self, random: &mut Rng) -> Result<Sandbox> {
        let sandbox = self.spawn().await?;
        exercise(&sandbox, random).await?;
        Ok(sandbox)
    }

    async fn cancel_fork(&self, random: &mut Rng) -> Result {
        let sandbox = self.spawn_and_exercise(random).await?;
        if let Ok(clones) = timeout(self.random_delay(random, 4.0), sandbox.fork(1)).await {
            for clone in clones? {
                exercise(&clone, random).await?;
            }
        }
        exercise(&sandbox, random).await?;
        Ok(sandbox.teardown().await?)
    }

    async fn kill_client(&self, random: &mut Rng) -> Result {
        let mut client = tokio::process::Command::new(std::env::current_exe()?)
            .args(["client", self.backend.name(), &self.label])
            .stdin(Stdio::null())
            .spawn()?;
        sleep(self.random_delay(random, 4.0)).await;
        match client.try_wait()? {
            Some(status) => Err(format!("the client ended by itself: {status}").into()),
            None => Ok(client.kill().await?),
        }
    }

    /// The main function of the client that `kill_client` starts. It uses a sandbox for longer than it takes to be
    /// killed.
    pub(crate) async fn run_as_client(&self) -> Result {
        let sandbox = self.spawn().await?;
        let random = &mut Rng::new();
        for _ in 0..100 {
            exercise(&sandbox, random).await?;
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    async fn cancel_calls(&self, random: &mut Rng) -> Result {
        let sandbox = self.spawn().await?;
        let new_content = random_bytes(random, 4 << 20);
        let files = sandbox.files();
        files.write("file", "old").await?;
        timeout(self.random_delay(random, 0.5), files.write("file", &new_content))
            .await
            .unwrap_or(Ok(()))?;
        let content = files.read("file").await?;
        if content != b"old" && content != new_content {
            return Err(format!(
                "a cancelled write left {} bytes of {}",
                content.len(),
                new_content.len()
            )
            .into());
        }
        if let Ok(ended) = timeout(
            self.random_delay(random, 1.0),
            sandbox.exec(Command::shell("setsid yes & yes")),
        )
        .await
        {
            return Err(format!("an endless command ended: {:?}", ended.map(|output| output.outcome)).into());
        }
        exercise(&sandbox, random).await?;
        timeout(self.random_delay(random, 0.5), sandbox.teardown())
            .await
            .unwrap_or(Ok(()))?;
        Ok(sandbox.teardown().await?)
    }

    async fn kill_sandbox(&self, random: &mut Rng) -> Result {
        let sandbox = self.spawn_and_exercise(random).await?;
        let delay = self.random_delay(random, 1.0);
        let kill = async {
            sleep(delay).await;
            host::kill_from_outside(sandbox.id()).await
        };
        let (interrupted_call, killed) = tokio::join!(sandbox.exec(Command::shell("sleep 600")), kill);
        killed?;
        match interrupted_call {
            Err(error) if error.kind() == ErrorKind::Gone => Ok(sandbox.teardown().await?),
            other => Err(format!("a call on a killed sandbox gave {other:?}").into()),
        }
    }

    /// Snapshots and restores a sandbox while the disk is full. Any step may fail as `StorageFull`, but none may give
    /// a wrong result.
    async fn run_on_full_disk(&self, random: &mut Rng) -> Result {
        let result = async {
            let sandbox = self.spawn_and_exercise(random).await?;
            let content = sandbox.files().read("data").await?;
            let snapshot = sandbox.snapshot(SnapshotKind::Files).await?.id;
            let restored = self
                .backend
                .spawn(Spec::snapshot(snapshot.clone()).label("soak", &self.label))
                .await;
            self.backend.delete_snapshot(&snapshot).await?;
            if restored?.files().read("data").await? == content {
                <Result>::Ok(())
            } else {
                Err("a snapshot changed a file".into())
            }
        };
        match result.await {
            Err(error) if error.downcast_ref().map(sandkit::Error::kind) == Some(ErrorKind::StorageFull) => {
                self.storage_full_count.fetch_add(1, Ordering::Relaxed);
                Ok(())
            }
            result => result,
        }
    }

    /// Waits for the sandboxes that are ending by themselves, and then runs `gc` for what killed ones left.
    pub(crate) async fn settle(&self) -> Result {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.backend.list(self.filter()).await?.is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(self.backend.gc().await.map(drop)?)
    }
}

pub(crate) fn random_bytes(random: &mut Rng, max_length: usize) -> Vec<u8> {
    let mut bytes = vec![0; random.usize(..max_length)];
    random.fill(&mut bytes);
    bytes
}

/// Writes a file with a file call, reads it back with a command, and leaves a process running.
pub(crate) async fn exercise(sandbox: &Sandbox, random: &mut Rng) -> Result {
    let content = random_bytes(random, 256 << 10);
    let code = random.i32(0..100);
    sandbox.files().write("data", &content).await?;
    let output = sandbox
        .exec(Command::shell(format!(
            "setsid {BACKGROUND_COMMAND} & cat data; exit {code}"
        )))
        .await?;
    if (output.outcome, &output.stdout) != (Outcome::Exited(code), &content) {
        let outcome = output.outcome;
        let length = output.stdout.len();
        let stderr = output.stderr_text();
        return Err(format!(
            "a command {outcome} with {length} bytes, not {code} with {}: {stderr}",
            content.len()
        )
        .into());
    }
    Ok(())
}
