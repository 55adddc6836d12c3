//! `sandkit exec` beside `docker exec`, each as a new process that runs `true` in the same container.
//! Then `sandkit run` beside `docker run`, on the same image.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::process::Command;
use std::time::{Duration, Instant};

const SANDKIT: &str = env!("CARGO_BIN_EXE_sandkit");
const EXEC_ROUNDS: usize = 200;
const RUN_ROUNDS: usize = 40;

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

/// The two take turns, so that a change in the machine's load falls on both.
fn compare(rounds: usize, sandkit_args: &[&str], docker_args: &[&str]) {
    let take_turns = |_| (time(SANDKIT, sandkit_args), time("docker", docker_args));
    let (sandkit_times, docker_times) = (0..rounds).map(take_turns).unzip();
    let sandkit = median(sandkit_times);
    let docker = median(docker_times);
    let ratio = docker.div_duration_f64(sandkit);
    let verb = sandkit_args[0];
    println!("medians of {rounds}: sandkit {verb} {sandkit:.1?}, docker {verb} {docker:.1?}, {ratio:.2} times as fast");
}

fn main() {
    let image = std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE=$(scripts/test-image)");
    let id = run(SANDKIT, &["create", "--backend", "docker", "--image", &image]);
    let container = run(
        "docker",
        &["ps", "--quiet", "--filter", &format!("label=sandkit.id={id}")],
    );
    let engine_image = run("docker", &["inspect", "--format", "{{.Image}}", &container]);
    compare(EXEC_ROUNDS, &["exec", &id, "--", "true"], &["exec", &container, "true"]);
    run(SANDKIT, &["rm", &id]);
    compare(
        RUN_ROUNDS,
        &["run", "--backend", "docker", "--image", &image, "--", "true"],
        &["run", "--rm", "--network", "none", &engine_image, "true"],
    );
}
