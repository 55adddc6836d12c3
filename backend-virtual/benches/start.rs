//! How long a new sandbox takes to answer `echo`, on `virtual` and on `bubblewrap`, in one run.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

#[cfg(target_os = "linux")]
#[tokio::main]
async fn main() {
    use std::time::{Duration, Instant};

    use sandkit_core::{Command, Registry, Spec};

    /// The backends take turns, so that a change in the machine's load falls on both.
    const TURNS: usize = 25;
    const ROUNDS_A_TURN: usize = 20;

    let mut registry = Registry::new();
    registry.register(sandkit_virtual::Virtual::new()).unwrap();
    registry.register(sandkit_bubblewrap::Bubblewrap::new()).unwrap();
    let mut sides = Vec::new();
    for name in ["virtual", "bubblewrap"] {
        sides.push((registry.open(name).await.unwrap(), Vec::<Duration>::new()));
    }
    for _ in 0..TURNS {
        for (backend, times) in &mut sides {
            for _ in 0..ROUNDS_A_TURN {
                let start = Instant::now();
                let sandbox = backend.spawn(Spec::new()).await.unwrap();
                let output = sandbox.exec(Command::shell("echo hello")).await.unwrap();
                times.push(start.elapsed());
                assert_eq!(output.stdout, b"hello\n");
                sandbox.teardown().await.unwrap();
            }
        }
    }
    println!(
        "{:14} {:>10} {:>10} {:>10} {:>7}",
        "spawn and echo", "median", "p95", "first", "rounds"
    );
    let mut medians = Vec::new();
    for (backend, times) in &mut sides {
        let first = times[0];
        times.sort_unstable();
        let [median, slow] = [50, 95].map(|percent| times[times.len() * percent / 100]);
        println!(
            "{:14} {median:>10.2?} {slow:>10.2?} {first:>10.2?} {:>7}",
            backend.name(),
            times.len()
        );
        medians.push(median);
    }
    println!(
        "virtual is {:.1} times as fast",
        medians[1].div_duration_f64(medians[0])
    );
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("this compares with bubblewrap, which needs Linux");
}
