//! Rollouts for reinforcement learning: prepare once, branch many times, score and discard.
//! `cargo run --example rollouts [BACKEND [IMAGE]]`

use futures_util::future::try_join_all;
use sandkit::{Command, Filter, Pool, PoolOptions, Result, SnapshotKind, Spec};

/// Stands in for a policy. Its score is how many steps the shared start and this episode have taken.
const EPISODE: &str = "echo step >>history; wc -l <history; cat seed";

async fn roll_out(pool: &Pool) -> Result<()> {
    let sandbox = pool.take().await?;
    let (episode, usage) = (sandbox.exec(Command::shell(EPISODE)).await?, sandbox.usage().await?);
    let said = episode.stdout_text();
    let (score, seed) = said.trim().split_once('\n').unwrap_or_default();
    println!(
        "score {score} with seed {seed} in {:.1?}, after {:?} of CPU",
        episode.duration, usage.cpu
    );
    sandbox.teardown().await
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let backend = sandkit::open(&args.next().unwrap_or_else(|| "auto".into())).await?;
    // Each copy runs the hook first, so that no two draw the same numbers.
    let spec =
        Spec::image(args.next().unwrap_or_else(|| "host".into())).after_restore("echo $SANDKIT_SANDBOX_ID >seed");
    let base = backend.spawn(spec).await?;
    base.exec(Command::shell("seq 2 >history")).await?;
    let start = base.snapshot(SnapshotKind::Files).await?.id;
    base.teardown().await?;

    // The id is plain text, so any worker process can start from it.
    let pool = backend
        .pool(PoolOptions::new(
            Spec::snapshot(start.to_string().parse()?).label("start", start.as_str()),
            4,
        ))
        .await?;
    let rolled_out = try_join_all((0..8).map(|_| roll_out(&pool))).await;

    pool.shutdown().await?;
    backend.delete_snapshot(&start).await?;
    rolled_out?;
    println!(
        "left running: {}",
        backend.list(Filter::all().label("start", start.as_str())).await?.len()
    );
    Ok(())
}
