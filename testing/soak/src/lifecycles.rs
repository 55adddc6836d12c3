//! One sandbox's life, with one thing going wrong in it.

use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use sandkit::{Backend, ByteSize, Command, ErrorKind, Filter, Outcome, Sandbox, SnapshotKind, Spec};
use tokio::time::{sleep, timeout};

use crate::{Result, host};

/// Left running in every sandbox, where the host can see it.
pub(crate) const LINGERER: &str = "sleep 86399";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    None,
    Dropped,
    CancelledSpawn,
    CancelledCall,
    CancelledFork,
    KilledClient,
    KilledSandbox,
    FullDisk,
}

impl Fault {
    /// But for the one that all sandboxes meet at once.
    pub(crate) const ALL: [Self; 7] = [
        Self::None,
        Self::Dropped,
        Self::CancelledSpawn,
        Self::CancelledCall,
        Self::CancelledFork,
        Self::KilledClient,
        Self::KilledSandbox,
    ];
}

pub(crate) struct Soak {
    pub(crate) backend: Backend,
    pub(crate) label: String,
    pub(crate) refused: AtomicUsize,
    /// How long the last whole spawn took, in microseconds. Cancellations are spread over such a time.
    spawn_time: AtomicUsize,
}

impl Soak {
    pub(crate) async fn open(backend: &str, label: &str) -> Result<Self> {
        let backend = sandkit::open(backend).await?;
        Ok(Self {
            backend,
            label: label.into(),
            refused: 0.into(),
            spawn_time: 0.into(),
        })
    }

    pub(crate) fn filter(&self) -> Filter {
        Filter::all().label("soak", &self.label)
    }

    fn spec(&self) -> Result<Spec> {
        Ok(Spec::image(std::env::var("SANDKIT_TEST_IMAGE")?)
            .memory(ByteSize::mib(256))
            .label("soak", &self.label))
    }

    async fn spawn(&self) -> Result<Sandbox> {
        let start = Instant::now();
        let sandbox = self.backend.spawn(self.spec()?).await?;
        self.spawn_time
            .store(start.elapsed().as_micros().try_into()?, Ordering::Relaxed);
        Ok(sandbox)
    }

    fn moment(&self, random: &mut Rng, spawns: f64) -> Duration {
        Duration::from_micros(self.spawn_time.load(Ordering::Relaxed) as u64).mul_f64(random.f64() * spawns)
    }

    pub(crate) async fn live(&self, fault: Fault, seed: u64) -> Result {
        let random = &mut Rng::with_seed(seed);
        match fault {
            Fault::None => Ok(self.working(random).await?.teardown().await?),
            Fault::Dropped => self.working(random).await.map(drop),
            // Detached, because nothing but the cancellation itself would end such a one.
            Fault::CancelledSpawn => {
                match timeout(self.moment(random, 1.2), self.backend.spawn(self.spec()?.detached())).await {
                    Ok(spawned) => Ok(spawned?.teardown().await?),
                    Err(_) => Ok(()),
                }
            }
            Fault::CancelledCall => self.cancel_calls(random).await,
            Fault::CancelledFork => {
                let sandbox = self.working(random).await?;
                for clone in timeout(self.moment(random, 4.0), sandbox.fork(1))
                    .await
                    .unwrap_or(Ok(Vec::new()))?
                {
                    work(&clone, random).await?;
                }
                work(&sandbox, random).await?;
                Ok(sandbox.teardown().await?)
            }
            Fault::KilledClient => {
                let mut client = tokio::process::Command::new(std::env::current_exe()?);
                let mut client = client
                    .args(["client", self.backend.name(), &self.label])
                    .stdin(Stdio::null())
                    .spawn()?;
                sleep(self.moment(random, 4.0)).await;
                match client.try_wait()? {
                    Some(status) => Err(format!("the client ended by itself: {status}").into()),
                    None => Ok(client.kill().await?),
                }
            }
            Fault::KilledSandbox => self.kill_sandbox(random).await,
            Fault::FullDisk => self.live_cramped(random).await,
        }
    }

    async fn working(&self, random: &mut Rng) -> Result<Sandbox> {
        let sandbox = self.spawn().await?;
        work(&sandbox, random).await.map(|()| sandbox)
    }

    pub(crate) async fn play_client(&self) -> Result {
        let (sandbox, random) = (self.spawn().await?, &mut Rng::new());
        for _ in 0..100 {
            work(&sandbox, random).await?;
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    async fn cancel_calls(&self, random: &mut Rng) -> Result {
        let (sandbox, new) = (self.spawn().await?, noise(random, 4 << 20));
        let files = sandbox.files();
        files.write("file", "old").await?;
        timeout(self.moment(random, 0.5), files.write("file", &new))
            .await
            .unwrap_or(Ok(()))?;
        let found = files.read("file").await?;
        if found != b"old" && found != new {
            return Err(format!("a cancelled write left {} bytes of {}", found.len(), new.len()).into());
        }
        if let Ok(ended) = timeout(
            self.moment(random, 1.0),
            sandbox.exec(Command::shell("setsid yes & yes")),
        )
        .await
        {
            return Err(format!("an endless command ended: {:?}", ended.map(|output| output.outcome)).into());
        }
        work(&sandbox, random).await?;
        timeout(self.moment(random, 0.5), sandbox.teardown())
            .await
            .unwrap_or(Ok(()))?;
        Ok(sandbox.teardown().await?)
    }

    async fn kill_sandbox(&self, random: &mut Rng) -> Result {
        let (sandbox, delay) = (self.working(random).await?, self.moment(random, 1.0));
        let kill = async {
            sleep(delay).await;
            host::kill_from_outside(sandbox.id()).await
        };
        let (cut, killed) = tokio::join!(sandbox.exec(Command::shell("sleep 600")), kill);
        killed?;
        match cut {
            Err(error) if error.kind() == ErrorKind::Gone => Ok(sandbox.teardown().await?),
            other => Err(format!("a call on a killed sandbox gave {other:?}").into()),
        }
    }

    /// Any step may be refused, but none may give a wrong result.
    async fn live_cramped(&self, random: &mut Rng) -> Result {
        let lived = async {
            let sandbox = self.working(random).await?;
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
        match lived.await {
            Err(error) if error.downcast_ref().map(sandkit::Error::kind) == Some(ErrorKind::StorageFull) => {
                self.refused.fetch_add(1, Ordering::Relaxed);
                Ok(())
            }
            lived => lived,
        }
    }

    /// Waits for the sandboxes that end by themselves, and collects what killed ones left.
    pub(crate) async fn settle(&self) -> Result {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.backend.list(self.filter()).await?.is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(self.backend.gc().await.map(drop)?)
    }
}

fn noise(random: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; random.usize(..most)];
    random.fill(&mut bytes);
    bytes
}

/// A file goes in by one way and out by another, and a process is left behind.
async fn work(sandbox: &Sandbox, random: &mut Rng) -> Result {
    let (content, code) = (noise(random, 256 << 10), random.i32(0..100));
    sandbox.files().write("data", &content).await?;
    let output = sandbox
        .exec(Command::shell(format!("setsid {LINGERER} & cat data; exit {code}")))
        .await?;
    if (output.outcome, &output.stdout) != (Outcome::Exited(code), &content) {
        let (outcome, length, said) = (output.outcome, output.stdout.len(), output.stderr_text());
        return Err(format!(
            "a command {outcome} with {length} bytes, not {code} with {}: {said}",
            content.len()
        )
        .into());
    }
    Ok(())
}
