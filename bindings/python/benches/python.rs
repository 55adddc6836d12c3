//! What Python adds to an exec, and an Inspect eval through sandkit beside Inspect's own Docker provider.
//!
//! `cargo bench -p sandkit-python` needs root, micromamba, and Docker 24 or later with `docker compose`.

#[path = "../tests/installed/mod.rs"]
mod installed;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use installed::{Installed, run};
use sandkit::Spec;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const TURNS: usize = 21;
const EXECS_IN_A_TURN: u32 = 200;
const STYLES: [&str; 2] = ["blocking", "asyncio"];

type Failure = Box<dyn std::error::Error>;

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let installed = Installed::new(shell_output(". scripts/lib.sh && harness_python")?.into());
    let image = shell_output("scripts/test-image")?;
    compare_execs(&installed, &image).await?;
    run(installed.command("python").args(["benches/eval.py", &image]));
    Ok(())
}

fn shell_output(line: &str) -> Result<String, Failure> {
    let mut shell = Command::new("bash");
    let output = shell
        .args(["-c", line])
        .current_dir(ROOT)
        .stderr(Stdio::inherit())
        .output()?;
    if !output.status.success() {
        return Err(format!("`{line}`: {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// Rust and Python take turns at running `true`, each in a sandbox of its own on bubblewrap.
async fn compare_execs(installed: &Installed, image: &str) -> Result<(), Failure> {
    let sandbox = sandkit::open("bubblewrap").await?.spawn(Spec::image(image)).await?;
    let mut python = installed.command("python");
    python.args(["benches/execs.py", image, &EXECS_IN_A_TURN.to_string()]);
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut requests = python.stdin.take().ok_or("no stdin")?;
    let mut answers = BufReader::new(python.stdout.take().ok_or("no stdout")?).lines();

    let mut rust_times = Vec::new();
    let mut python_times = STYLES.map(|_| Vec::new());
    for _ in 0..TURNS {
        for (style, times) in STYLES.iter().zip(&mut python_times) {
            writeln!(requests, "{style}")?;
            times.push(answers.next().ok_or("Python has ended")??.parse::<f64>()?);
        }
        let start = Instant::now();
        for _ in 0..EXECS_IN_A_TURN {
            assert!(sandbox.exec(sandkit::Command::new("true")).await?.success());
        }
        rust_times.push((start.elapsed() / EXECS_IN_A_TURN).as_secs_f64());
    }
    drop(requests);
    python.wait()?;
    sandbox.teardown().await?;

    let rust = median(rust_times);
    println!("exec from Rust: {:.3} ms", rust * 1e3);
    for (style, time) in STYLES.iter().zip(python_times.map(median)) {
        println!(
            "exec from Python, {style}: {:.3} ms, {:.2} times Rust's",
            time * 1e3,
            time / rust
        );
    }
    Ok(())
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
