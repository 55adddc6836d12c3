//! Rollouts for reinforcement learning: prepare once, branch many times, score and discard.
//! `cargo run --example rollouts [BACKEND [IMAGE]]`

use futures_util::future::try_join_all;
use sandkit::{Command, Filter, Pool, PoolOptions, Result, SnapshotKind, Spec};

/// Takes the place of a policy. The score is the number of steps in the shared snapshot plus this episode's step.
const EPISODE: &str = "echo step >>history; wc -l <history; cat seed";

async fn roll_out(pool: &Pool) -> Result<()> {
    let sandbox = pool.take().await?;
    let episode = sandbox.exec(Command::shell(EPISODE)).await?.check()?;
    let stdout = episode.stdout_text();
    let (score, seed) = stdout.trim().split_once('\n').unwrap_or_default();
    println!("score {score} with seed {seed} in {:.1?}", episode.duration);
    sandbox.teardown().await
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let backend_name = args.next().unwrap_or_else(|| "auto".into());
    let image = args.next().unwrap_or_else(|| "host".into());
    let backend = sandkit::open(&backend_name).await?;

    // Prepare the environment once. Each restored sandbox runs this hook first, so that no two share a random seed.
    let spec = Spec::image(image).after_restore("echo $SANDKIT_SANDBOX_ID >seed");
    let base = backend.spawn(spec).await?;
    base.exec(Command::shell("seq 2 >history")).await?.check()?;
    let snapshot = base.snapshot(SnapshotKind::Files).await?.id;
    base.teardown().await?;

    // The id is plain text, so any worker process can start from the snapshot.
    let snapshot_id = snapshot.to_string();
    let spec = Spec::snapshot(snapshot_id.parse()?).label("start", &snapshot_id);
    let pool = backend.pool(PoolOptions::new(spec, 4)).await?;
    let rolled_out = try_join_all((0..8).map(|_| roll_out(&pool))).await;

    pool.shutdown().await?;
    backend.delete_snapshot(&snapshot).await?;
    rolled_out?;
    let left_running = backend.list(Filter::all().label("start", snapshot_id)).await?;
    println!("left running: {}", left_running.len());
    Ok(())
}
