//! What snapshots and forks cost in time and disk, for a sandbox with 400 MB of changes in 10,000 files.
//!
//! Arguments choose among the backends, and among the parts `series`, `forks` and `chain`. `SANDKIT_TEST_IMAGE` names
//! a tar of a root file system with Python. It needs root, to measure the disk that Docker's engine uses.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sandkit::{Backend, Command, Fork, Sandbox, SnapshotId, SnapshotKind, Spec};

const BACKENDS: [&str; 3] = ["bubblewrap", "gvisor", "docker"];
const PARTS: [&str; 3] = ["series", "forks", "chain"];
const WRITE_DATA: &str = r#"python3 -c "import os
for n in range(10000):
    os.makedirs(f'data/{n // 100}', exist_ok=True)
    open(f'data/{n // 100}/{n}', 'wb').write(os.urandom(40000))""#;
const SERIES_LENGTH: usize = 30;
const CHAIN_LENGTH: usize = 1000;
/// While the chain is deleted, one of the remaining snapshots is checked after this many deletions.
const DELETIONS_PER_CHECK: usize = 100;
const START_ROUNDS: usize = 9;

struct Run {
    backend: Backend,
    home: PathBuf,
    image: Spec,
    source: Sandbox,
    /// Snapshot `n` has the lines 0 to `n` in the file `steps`.
    snapshots: Vec<SnapshotId>,
}

impl Run {
    /// The MiB in sandkit's state, and in the layers of Docker's engine.
    fn disk_mib(&self) -> f64 {
        let engine = match self.backend.name() {
            "docker" => "$(docker info --format {{.DockerRootDir}})",
            _ => "",
        };
        let line = format!("du -skxc $0/state {engine} 2>/dev/null | tail -n 1 | cut -f1");
        let output = std::process::Command::new("sh")
            .args(["-c", &line])
            .arg(&self.home)
            .output();
        String::from_utf8(output.unwrap().stdout)
            .unwrap()
            .trim()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }

    /// Makes a small change, and returns the time of the snapshot that follows.
    async fn step(&mut self) -> Duration {
        shell(&self.source, &format!("echo {} >>steps", self.snapshots.len())).await;
        let started = Instant::now();
        let snapshot = self.source.snapshot(SnapshotKind::Files).await.unwrap();
        self.snapshots.push(snapshot.id);
        started.elapsed()
    }

    /// The median times from asking for a sandbox to the result of its first command. The specs take turns.
    async fn time_starts(&self, specs: [Spec; 2]) -> [Duration; 2] {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..START_ROUNDS {
            for (spec, times) in specs.iter().zip(&mut times) {
                let started = Instant::now();
                let sandbox = self.backend.spawn(spec.clone()).await.unwrap();
                shell(&sandbox, "true").await;
                times.push(started.elapsed());
                sandbox.teardown().await.unwrap();
            }
        }
        times.map(median)
    }

    fn restored(&self, step: usize) -> Spec {
        Spec::snapshot(self.snapshots[step].clone())
    }

    async fn check(&self, step: usize, data_digest: &str) {
        let sandbox = self.backend.spawn(self.restored(step)).await.unwrap();
        shell(&sandbox, &format!("seq 0 {step} | cmp - steps")).await;
        assert_eq!(digest_data(&sandbox).await, data_digest);
        sandbox.teardown().await.unwrap();
    }

    async fn series(&mut self, first_time: Duration, first_mib: f64) {
        let before = self.disk_mib();
        let mut times = Vec::new();
        for _ in 0..SERIES_LENGTH {
            times.push(self.step().await);
        }
        let with_series = self.disk_mib();
        report("a later snapshot, and the first", median(times), first_time);
        let added = with_series - before;
        println!("  {SERIES_LENGTH} later snapshots add {added:.1} MiB to the first one's {first_mib:.0} MiB");

        let [restore, spawn] = self
            .time_starts([self.restored(SERIES_LENGTH), self.image.clone()])
            .await;
        report("a start from the last, and a plain spawn", restore, spawn);
        let sandbox = self.backend.spawn(self.restored(SERIES_LENGTH)).await.unwrap();
        println!("  that sandbox adds {:.2} MiB", self.disk_mib() - with_series);
        sandbox.teardown().await.unwrap();
    }

    async fn time_forks(&self, count: usize) -> Duration {
        let started = Instant::now();
        let forked = self
            .source
            .fork_with(count, Fork::new().kind(SnapshotKind::Files))
            .await
            .unwrap();
        let elapsed = started.elapsed();
        for outcome in join_all(forked.sandboxes.iter().map(Sandbox::teardown)).await {
            outcome.unwrap();
        }
        elapsed
    }

    async fn chain(&mut self) {
        while self.snapshots.len() < CHAIN_LENGTH {
            self.step().await;
        }
        let [last, tenth] = self
            .time_starts([self.restored(CHAIN_LENGTH - 1), self.restored(9)])
            .await;
        report("the chain's last restore, and its tenth", last, tenth);
    }

    /// Deletes the snapshots in a random order, and checks on the way that the remaining ones are whole.
    async fn delete_all(&self) {
        let data_digest = digest_data(&self.source).await;
        self.source.teardown().await.unwrap();
        let mut remaining = Vec::from_iter(0..self.snapshots.len());
        fastrand::shuffle(&mut remaining);
        while let Some(step) = remaining.pop() {
            if remaining.len() % DELETIONS_PER_CHECK == 0 {
                self.check(step, &data_digest).await;
            }
            self.backend.delete_snapshot(&self.snapshots[step]).await.unwrap();
        }
    }
}

async fn shell(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.exec(Command::shell(line)).await.unwrap();
    assert!(output.success(), "{line}: {output:?}");
    output.stdout_text().into()
}

async fn digest_data(sandbox: &Sandbox) -> String {
    shell(sandbox, "cat data/*/* | cksum").await
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

fn report(what: &str, time: Duration, baseline: Duration) {
    println!(
        "  {what}: {time:.0?} and {baseline:.0?}, ratio {:.3}",
        time.div_duration_f64(baseline)
    );
}

/// Those of `names` that the arguments name, or else all.
fn chosen(names: [&str; 3]) -> Vec<&str> {
    let named = Vec::from_iter(
        names
            .into_iter()
            .filter(|name| std::env::args().any(|argument| argument == *name)),
    );
    if named.is_empty() { names.into() } else { named }
}

#[tokio::main]
async fn main() {
    let image = Spec::image(std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE=$(scripts/test-image)"));
    let home = tempfile::tempdir().unwrap();
    for name in chosen(BACKENDS) {
        println!("{name}");
        let backend = sandkit::open(&format!("{name}?home={}", home.path().display()))
            .await
            .unwrap();
        let mut run = Run {
            source: backend.spawn(image.clone()).await.unwrap(),
            backend,
            home: home.path().to_owned(),
            image: image.clone(),
            snapshots: Vec::new(),
        };
        let at_start = run.disk_mib();
        shell(&run.source, WRITE_DATA).await;
        let with_data = run.disk_mib();
        let first_time = run.step().await;
        let first_mib = run.disk_mib() - with_data;
        for part in chosen(PARTS) {
            match part {
                "series" => run.series(first_time, first_mib).await,
                "forks" => report("64 forks, and 8", run.time_forks(64).await, run.time_forks(8).await),
                _ => run.chain().await,
            }
        }
        run.delete_all().await;
        println!(
            "  after deleting all, {:.1} MiB more is in use than at the start",
            run.disk_mib() - at_start
        );
    }
}
