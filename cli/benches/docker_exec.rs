//! `sandkit exec` beside `docker exec`, each as a new process that runs `true` in the same container.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::process::Command;
use std::time::{Duration, Instant};

const SANDKIT: &str = env!("CARGO_BIN_EXE_sandkit");
const ROUNDS: usize = 200;

fn run(program: &str, args: &[&str]) -> String {
    let output = Command::new(program).args(args).output().unwrap();
    assert!(output.status.success(), "{program} {args:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn time(program: &str, args: &[&str]) -> Duration {
    let started = Instant::now();
    run(program, args);
    started.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

fn main() {
    let image = std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE=$(scripts/test-image)");
    let id = run(SANDKIT, &["create", "--backend", "docker", "--image", &image]);
    let container = run(
        "docker",
        &["ps", "--quiet", "--filter", &format!("label=sandkit.id={id}")],
    );
    // The two take turns, so that a change in the machine's load falls on both.
    let take_turns = |_| {
        (
            time(SANDKIT, &["exec", &id, "--", "true"]),
            time("docker", &["exec", &container, "true"]),
        )
    };
    let (sandkit_times, docker_times) = (0..ROUNDS).map(take_turns).unzip();
    run(SANDKIT, &["rm", &id]);
    let sandkit = median(sandkit_times);
    let docker = median(docker_times);
    let ratio = docker.div_duration_f64(sandkit);
    println!("medians of {ROUNDS}: sandkit exec {sandkit:.1?}, docker exec {docker:.1?}, {ratio:.1} times as fast");
}
