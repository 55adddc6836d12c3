//! A trivial cell from the host, beside the same through `jupyter_client` inside the same sandbox.
//! Also the first cell's result from a pool, beside the same from a new sandbox.
//!
//! `SANDKIT_TEST_DATA_IMAGE` names an image that has ipykernel.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

mod common;

use std::time::{Duration, Instant};

use common::Comparisons;
use sandkit::{Command, Event, Events, PoolOptions, Process, Result, Sandbox, Spec};
use sandkit_interpreter::Interpreter;
use tokio::runtime::Runtime;

async fn time_cell(interpreter: &Interpreter) -> Duration {
    let started = Instant::now();
    let execution = interpreter.run("1 + 1").await.unwrap();
    let elapsed = started.elapsed();
    assert_eq!(execution.text(), Some("2"));
    elapsed
}

/// The baseline times itself, so that the way into the sandbox does not count against it.
async fn time_baseline(process: &Process, output: &mut Events) -> Duration {
    process.write("\n").await.unwrap();
    let mut line = String::new();
    while !line.ends_with('\n') {
        match output.next().await.unwrap().unwrap() {
            Event::Stdout(data) => line += str::from_utf8(&data).unwrap(),
            Event::Exit(exit) => panic!("the baseline {}", exit.outcome),
            _ => {}
        }
    }
    Duration::from_nanos(line.trim().parse().unwrap())
}

/// From asking for a sandbox to the result of its first cell.
async fn time_first_cell(start: impl Future<Output = Result<Sandbox>>) -> Duration {
    let started = Instant::now();
    let sandbox = start.await.unwrap();
    time_cell(&Interpreter::new(&sandbox)).await;
    let elapsed = started.elapsed();
    sandbox.teardown().await.unwrap();
    elapsed
}

fn main() {
    let spec = Spec::image(std::env::var("SANDKIT_TEST_DATA_IMAGE").expect("SANDKIT_TEST_DATA_IMAGE"));
    let runtime = Runtime::new().unwrap();
    let mut comparisons = Comparisons::from_args();
    for name in ["bubblewrap", "docker", "gvisor"] {
        let backend = runtime.block_on(sandkit::open(name)).unwrap();
        let sandbox = runtime.block_on(backend.spawn(spec.clone())).unwrap();
        let interpreter = Interpreter::new(&sandbox);
        let baseline = Command::new("python3").args(["-c", include_str!("jupyter_baseline.py")]);
        let baseline = runtime.block_on(sandbox.start(baseline.open_stdin())).unwrap();
        let mut output = baseline.output();
        // Neither side's first cell counts, since that waits for a kernel.
        runtime.block_on(async { tokio::join!(time_cell(&interpreter), time_baseline(&baseline, &mut output)) });
        comparisons.compare(
            &format!("{name}/cell"),
            || runtime.block_on(time_cell(&interpreter)),
            || runtime.block_on(time_baseline(&baseline, &mut output)),
        );
        runtime.block_on(sandbox.teardown()).unwrap();

        let start_kernel = async |sandbox| Interpreter::new(&sandbox).default_context("python").await.map(drop);
        let options = PoolOptions::new(spec.clone(), 1).prepare(start_kernel);
        let pool = runtime.block_on(backend.pool(options)).unwrap();
        let take_and_refill = async || {
            let elapsed = time_first_cell(pool.take()).await;
            // The refill must slow neither side.
            pool.fill().await.unwrap();
            elapsed
        };
        comparisons.compare(
            &format!("{name}/pooled"),
            || runtime.block_on(take_and_refill()),
            || runtime.block_on(time_first_cell(backend.spawn(spec.clone()))),
        );
        runtime.block_on(pool.shutdown()).unwrap();
    }
    comparisons.finish();
}
