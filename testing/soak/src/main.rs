//! `soak BACKEND LIFECYCLES SEED`, as `scripts/soak` runs it: with `SANDKIT_HOME` on a small disk of its own.

mod host;
mod lifecycles;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use host::{FullDisk, Holdings};
use lifecycles::{Fault, Soak};

type Result<T = (), E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const AT_ONCE: usize = 4;
const ROUNDS: usize = 10;
/// No lifecycle needs a tenth of this.
const HANG: Duration = Duration::from_secs(120);
/// How much more memory the last round may end with than the second, by which the allocator has warmed up.
const GROWTH_KIB: u64 = 4 * 1024;

static PANICS: AtomicUsize = AtomicUsize::new(0);

#[tokio::main]
async fn main() -> Result {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        PANICS.fetch_add(1, Ordering::Relaxed);
        report_panic(panic);
    }));
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["client", backend, label] => Soak::open(backend, label).await?.play_client().await,
        [backend, count, seed] => soak(backend, count.parse()?, seed.parse()?).await,
        _ => Err("usage: soak BACKEND LIFECYCLES SEED".into()),
    }
}

async fn soak(backend: &str, count: usize, seed: u64) -> Result {
    let (soak, start) = (
        Arc::new(Soak::open(backend, &std::process::id().to_string()).await?),
        Instant::now(),
    );
    // Unpacks the image, and makes whatever a process makes once.
    for fault in Fault::ALL {
        soak.live(fault, seed).await?;
    }
    soak.settle().await?;
    let (before, mut random) = (Holdings::of(&soak).await?, fastrand::Rng::with_seed(seed));
    let (mut counts, mut failures, mut memory) = (BTreeMap::<_, usize>::new(), 0, Vec::new());
    for round in 1..=ROUNDS {
        let size = count * round / ROUNDS - count * (round - 1) / ROUNDS;
        let (cramped, usual) = (size / 10, size - size / 10);
        for (size, is_disk_full) in [(usual, false), (cramped, true)] {
            let _filler = is_disk_full
                .then(|| FullDisk::fill(random.u64(..512 * 1024)))
                .transpose()?;
            let live = |_| {
                let fault = if is_disk_full {
                    Fault::FullDisk
                } else {
                    Fault::ALL[random.usize(..Fault::ALL.len())]
                };
                let (soak, seed) = (Arc::clone(&soak), random.u64(..));
                let lived = tokio::spawn(tokio::time::timeout(HANG, async move { soak.live(fault, seed).await }));
                async move { (fault, seed, async { lived.await?? }.await) }
            };
            let mut lives = stream::iter(0..size).map(live).buffer_unordered(AT_ONCE);
            while let Some((fault, seed, lived)) = lives.next().await {
                *counts.entry(fault).or_default() += 1;
                if let Err(cause) = lived {
                    failures += 1;
                    println!("FAILED {fault:?} with the seed {seed}: {cause}");
                }
            }
        }
        soak.settle().await?;
        memory.push(host::resident_kib()?);
    }

    let leaks = Holdings::leaked_since(&before, &soak).await?;
    let (panics, growth) = (
        PANICS.load(Ordering::Relaxed),
        memory[ROUNDS - 1].saturating_sub(memory[1]),
    );
    println!(
        "{backend}: {count} lifecycles in {} s, with the seed {seed}: {counts:?}",
        start.elapsed().as_secs()
    );
    println!(
        "{failures} failed, {panics} panicked, {} refused for lack of room",
        soak.refused.load(Ordering::Relaxed)
    );
    println!(
        "resident MiB after each round: {:?}",
        memory.iter().map(|kib| kib / 1024).collect::<Vec<_>>()
    );
    println!("leaked: {leaks:#?}");
    if failures + panics > 0 || !leaks.is_empty() || growth > GROWTH_KIB {
        Err("the soak failed".into())
    } else {
        Ok(())
    }
}
