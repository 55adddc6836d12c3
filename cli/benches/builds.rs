//! `sandkit build` and `sandkit up` on bubblewrap, beside `docker build` and `docker-compose up`, as whole commands.
//!
//! The base image holds only a static `/bin/busybox`, since some of Docker's storage drivers copy the whole base for each
//! step. `DOCKER` may name the client, which must be able to use BuildKit.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const ROUNDS: usize = 7;
const SET_UP: &str = r#"mkdir -p app plain checked base/bin base/etc base/tmp; cp /bin/busybox base/bin
    for applet in $(busybox --list | grep -vx busybox); do ln -s busybox base/bin/$applet; done
    tar -C base -cf base.tar .
    "$SANDKIT" images tag ./base.tar localhost:1/bench-base
    $DOCKER import base.tar localhost:1/bench-base"#;
const CLEAN_UP: &str = "$DOCKER rmi localhost:1/bench-app localhost:1/bench-base
    $DOCKER image prune --force --filter label=sandkit-bench";
const DOCKERFILE: &str = "FROM localhost:1/bench-base
LABEL sandkit-bench=1
COPY version /version
WORKDIR /app
RUN echo one >one
RUN mkdir -p lib/a lib/b
COPY version lib/a/
RUN cat one lib/a/version >both
RUN chmod 600 both
RUN ln -s both link
RUN rm one
RUN date >built
";
const SERVICE: &str = "image: 'localhost:1/bench-base', init: true, command: 'sleep 1000'";
const HEALTH_CHECK: &str = "healthcheck: {test: [CMD, 'true'], interval: 100ms}";

const NEW_CONTENT: &str = "date +%s%N >app/version";
const BUILD: &str = r#""$SANDKIT" build app -t localhost:1/bench-app"#;
const FIRST_RUN: &str = r#""$SANDKIT" run --image localhost:1/bench-app -- true"#;
const DOCKER_BUILD: &str = "$DOCKER build --network none -t localhost:1/bench-app app";
const DOCKER_FIRST_RUN: &str = "$DOCKER run --rm --pull never --network none localhost:1/bench-app true";

/// One side of a comparison: a timed shell line, and an untimed one that follows it.
struct Side {
    timed: String,
    afterwards: String,
}

fn side(timed: impl Into<String>, afterwards: impl Into<String>) -> Side {
    Side {
        timed: timed.into(),
        afterwards: afterwards.into(),
    }
}

fn shell(folder: &Path, line: &str) -> Duration {
    let mut command = Command::new("sh");
    command.args(["-ec", line]).current_dir(folder);
    command
        .env("SANDKIT", env!("CARGO_BIN_EXE_sandkit"))
        .env("SANDKIT_HOME", folder.join("home"));
    command
        .env("SANDKIT_BACKEND", "bubblewrap")
        .env("DOCKER", std::env::var_os("DOCKER").unwrap_or("docker".into()));
    let started = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    started.elapsed()
}

/// The two sides take turns, after one round that is not counted.
fn compare(folder: &Path, name: &str, sides: [Side; 2]) {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..=ROUNDS {
        for (side, times) in sides.iter().zip(&mut times) {
            times.push(shell(folder, &side.timed));
            shell(folder, &side.afterwards);
        }
    }
    let [ours, theirs] = times.map(|mut times| {
        times[1..].sort_unstable();
        times[1 + ROUNDS / 2]
    });
    println!(
        "{name:44} {:>9} {:>9} {:>7.1}",
        ours.as_millis(),
        theirs.as_millis(),
        theirs.div_duration_f64(ours)
    );
}

fn compare_builds(folder: &Path) {
    std::fs::write(folder.join("app/Dockerfile"), DOCKERFILE).unwrap();
    shell(folder, NEW_CONTENT);
    for (builder, switch) in [
        ("BuildKit", "DOCKER_BUILDKIT=1"),
        ("the classic builder", "DOCKER_BUILDKIT=0"),
    ] {
        let docker_build = format!("{switch} {DOCKER_BUILD}");
        compare(
            folder,
            &format!("ten steps, {builder}"),
            [side(BUILD, ""), side(&docker_build, NEW_CONTENT)],
        );
        compare(
            folder,
            &format!("ten cached steps, {builder}"),
            [side(BUILD, ""), side(&docker_build, "")],
        );
        shell(folder, NEW_CONTENT);
        let with_run = [
            side(format!("{BUILD}; {FIRST_RUN}"), ""),
            side(format!("{docker_build}; {DOCKER_FIRST_RUN}"), NEW_CONTENT),
        ];
        compare(folder, &format!("ten steps and a run, {builder}"), with_run);
    }
}

fn compare_up(folder: &Path) {
    let independent = format!("services:\n  a: {{{SERVICE}}}\n  b: {{{SERVICE}}}\n  c: {{{SERVICE}}}");
    let waits = "depends_on: {a: {condition: service_healthy}, b: {condition: service_healthy}}";
    let checked = format!(
        "services:\n  a: {{{SERVICE}, {HEALTH_CHECK}}}\n  b: {{{SERVICE}, {HEALTH_CHECK}}}\n  c: {{{SERVICE}, {HEALTH_CHECK}, {waits}}}"
    );
    for (project, name, text) in [
        ("plain", "up, three services", independent),
        ("checked", "up, with health checks", checked),
    ] {
        let file = format!("{project}/compose.yaml");
        std::fs::write(folder.join(&file), text + "\n").unwrap();
        // A bridge of its own would change the host's firewall, so Docker's side has no network, which makes it faster.
        let no_network = format!("sed 's/init: true/&, network_mode: none/' {file} >{project}/docker.yaml");
        shell(folder, &no_network);
        let docker_compose = format!("docker-compose -p sandkit-bench -f {project}/docker.yaml");
        let sides = [
            side(
                format!(r#""$SANDKIT" up -f {file}"#),
                format!(r#""$SANDKIT" down {project}"#),
            ),
            side(format!("{docker_compose} up -d"), format!("{docker_compose} down")),
        ];
        compare(folder, name, sides);
    }
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    shell(folder.path(), SET_UP);
    println!("{:44} {:>9} {:>9} {:>7}", "medians in ms", "sandkit", "Docker", "ratio");
    compare_builds(folder.path());
    compare_up(folder.path());
    shell(folder.path(), CLEAN_UP);
}
