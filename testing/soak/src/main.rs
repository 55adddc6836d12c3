//! The soak test: runs many sandbox lifecycles with random faults, and then looks for leaks.
//!
//! `scripts/soak` runs it as `soak BACKEND LIFECYCLES SEED`, with `SANDKIT_HOME` on a small disk of its own.
//! `lifecycles` and the `_faults` modules have the faults, `host` injects those that come from outside sandkit, and
//! `leaks` finds what was left.

#![forbid(unsafe_code)]

mod build_faults;
mod group_faults;
mod host;
mod leaks;
mod lifecycles;
mod stop_faults;
mod store_faults;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use host::FullDisk;
use leaks::Inventory;
use lifecycles::{Fault, Soak};

type Result<T = (), E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const CONCURRENT_LIFECYCLES: usize = 4;
const ROUNDS: usize = 10;
/// A lifecycle that takes this long has hung. None needs a tenth of it.
const LIFECYCLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How much resident memory may grow from the second round, by which the allocator has warmed up, to the last.
const MAX_GROWTH_KIB: u64 = 4 * 1024;

/// The most free space that a full disk is left with, in bytes.
const MAX_SPARE_DISK: u64 = 512 * 1024;

/// Counts panics in any task, including those that no lifecycle awaits.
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
        ["client", backend, label] => Soak::open(backend, label).await?.run_as_client().await,
        ["snapshots", id, first_step] => {
            let id: sandkit::SandboxId = id.parse()?;
            let soak = Soak::open(id.backend(), "").await?;
            soak.take_snapshots_for_ever(&id, first_step.parse()?).await
        }
        [backend, count, seed] => run_soak(backend, count.parse()?, seed.parse()?).await,
        _ => Err("usage: soak BACKEND LIFECYCLES SEED".into()),
    }
}

/// The counts of a run so far.
#[derive(Default)]
struct Tally {
    lifecycles_by_fault: BTreeMap<Fault, usize>,
    failures: usize,
}

async fn run_soak(backend: &str, count: usize, seed: u64) -> Result {
    let soak = Arc::new(Soak::open(backend, &std::process::id().to_string()).await?);
    let started = Instant::now();
    // A warm-up unpacks the image and creates what a process creates only once, so that neither counts as a leak.
    for fault in Fault::INDEPENDENT {
        soak.run_lifecycle(fault, seed).await?;
    }
    soak.settle().await?;
    let inventory_before = Inventory::take(&soak).await?;

    let mut random = Rng::with_seed(seed);
    let mut tally = Tally::default();
    let mut resident_kib = Vec::new();
    for round in 1..=ROUNDS {
        let round_size = count * round / ROUNDS - count * (round - 1) / ROUNDS;
        run_round(&soak, round_size, &mut random, &mut tally).await?;
        soak.settle().await?;
        resident_kib.push(host::resident_kib()?);
    }

    let leaks = Inventory::leaked_since(&inventory_before, &soak).await?;
    let Tally {
        lifecycles_by_fault,
        failures,
    } = tally;
    let panics = PANICS.load(Ordering::Relaxed);
    let seconds = started.elapsed().as_secs();
    let storage_full_count = soak.storage_full_count.load(Ordering::Relaxed);
    let resident_mib: Vec<_> = resident_kib.iter().map(|kib| kib / 1024).collect();
    println!("{backend}: {count} lifecycles in {seconds} s, with the seed {seed}: {lifecycles_by_fault:?}");
    println!("{failures} failed, {panics} panicked, {storage_full_count} refused for lack of room");
    println!("resident MiB after each round: {resident_mib:?}");
    println!("leaked: {leaks:#?}");
    let growth_kib = resident_kib[ROUNDS - 1].saturating_sub(resident_kib[1]);
    if failures + panics > 0 || !leaks.is_empty() || growth_kib > MAX_GROWTH_KIB {
        return Err("the soak failed".into());
    }
    Ok(())
}

/// Runs `size` lifecycles: nine tenths with random faults, and then one tenth on a full disk.
async fn run_round(soak: &Arc<Soak>, size: usize, random: &mut Rng, tally: &mut Tally) -> Result {
    let full_disk_size = size / 10;
    run_lifecycles(soak, size - full_disk_size, random_fault, random, tally).await;
    let series = soak.spawn_with_snapshot().await?;
    let full_disk = FullDisk::fill(random.u64(..MAX_SPARE_DISK))?;
    run_lifecycles(soak, full_disk_size, |_| Fault::FullDisk, random, tally).await;
    soak.take_steps_until_refused(&series).await?;
    soak.backend.gc().await?;
    series.teardown().await?;
    drop(full_disk);
    soak.check_and_delete_snapshots(series.id()).await
}

fn random_fault(random: &mut Rng) -> Fault {
    Fault::INDEPENDENT[random.usize(..Fault::INDEPENDENT.len())]
}

/// Runs `count` lifecycles, a few at once, and prints each failure.
async fn run_lifecycles(
    soak: &Arc<Soak>,
    count: usize,
    choose_fault: fn(&mut Rng) -> Fault,
    random: &mut Rng,
    tally: &mut Tally,
) {
    let start_lifecycle = |_| {
        let fault = choose_fault(random);
        let seed = random.u64(..);
        let soak = Arc::clone(soak);
        let lifecycle = async move { soak.run_lifecycle(fault, seed).await };
        let task = tokio::spawn(tokio::time::timeout(LIFECYCLE_TIMEOUT, lifecycle));
        async move {
            // A panic and a hang count as failures too.
            let result = async { task.await?? }.await;
            (fault, seed, result)
        }
    };
    let mut results = stream::iter(0..count)
        .map(start_lifecycle)
        .buffer_unordered(CONCURRENT_LIFECYCLES);
    while let Some((fault, seed, result)) = results.next().await {
        *tally.lifecycles_by_fault.entry(fault).or_default() += 1;
        if let Err(cause) = result {
            tally.failures += 1;
            println!("FAILED {fault:?} with the seed {seed}: {cause}");
        }
    }
}
