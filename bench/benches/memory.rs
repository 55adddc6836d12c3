//! The memory of the client and of the agent while 2 GiB pass each way.
//!
//! `SANDKIT_BACKEND` and `SANDKIT_TEST_IMAGE` choose the sandbox.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::fs::File;
use std::io::Write;
use std::time::Instant;

use futures_util::TryStreamExt;
use sandkit::{Command, Event, Sandbox, Spec};

const SIZE: u64 = 2 << 30;

/// A field of `/proc/PID/status`, in MiB.
fn status_field_mib(status: &str, field: &str) -> f64 {
    let kib = status.lines().find_map(|line| {
        line.strip_prefix(field)?
            .trim()
            .strip_suffix(" kB")?
            .parse::<f64>()
            .ok()
    });
    kib.unwrap() / 1024.0
}

/// Runs `work`, and prints a row with its time and the memory use afterwards.
async fn report(step: &str, sandbox: &Sandbox, work: impl Future<Output = ()>) {
    let started = Instant::now();
    work.await;
    let elapsed = started.elapsed();
    let client = std::fs::read_to_string("/proc/self/status").unwrap();
    let agent = sandbox.files().read_text("/proc/1/status").await.unwrap();
    println!(
        "{step:16} {elapsed:>8.1?} {:>12.1} {:>11.1} {:>10.1}",
        status_field_mib(&client, "VmHWM:"),
        status_field_mib(&agent, "VmHWM:"),
        status_field_mib(&agent, "VmRSS:")
    );
}

async fn measure() {
    let backend = sandkit::open(&std::env::var("SANDKIT_BACKEND").unwrap_or("bubblewrap".into()))
        .await
        .unwrap();
    let sandbox = backend
        .spawn(std::env::var("SANDKIT_TEST_IMAGE").map_or(Spec::new(), Spec::image))
        .await
        .unwrap();
    let files = sandbox.files();
    let folder = tempfile::tempdir().unwrap();
    let original = folder.path().join("original");
    let copy = folder.path().join("copy");
    let mut file = File::create(&original).unwrap();
    // Each MiB repeats its own index, so that `cmp` notices a block that is out of place.
    for index in 0..SIZE >> 20 {
        file.write_all(&index.to_le_bytes().repeat(1 << 17)).unwrap();
    }
    let flood = || Command::new("head").args(["-c", &SIZE.to_string(), "/dev/zero"]);

    println!(
        "{:16} {:>8} {:>12} {:>11} {:>10}  (MiB resident)",
        "", "time", "client peak", "agent peak", "agent now"
    );
    report("idle", &sandbox, async {
        assert!(sandbox.exec(Command::new("true")).await.unwrap().success())
    })
    .await;
    report("output, streamed", &sandbox, async {
        let (_, mut events) = sandbox.stream(flood()).await.unwrap();
        let mut bytes = 0;
        while let Some(event) = events.try_next().await.unwrap() {
            if let Event::Stdout(data) = event {
                bytes += data.len() as u64;
            }
        }
        assert_eq!(bytes, SIZE);
    })
    .await;
    report("upload", &sandbox, async {
        files.upload_file(&original, "large").await.unwrap()
    })
    .await;
    report("download", &sandbox, async {
        files.download_file("large", &copy).await.unwrap()
    })
    .await;
    report("output, capped", &sandbox, async {
        let output = sandbox.exec(flood()).await.unwrap();
        assert_eq!(output.stdout.len() as u64 + output.dropped_bytes(), SIZE);
    })
    .await;
    report(
        "idle again",
        &sandbox,
        tokio::time::sleep(std::time::Duration::from_secs(2)),
    )
    .await;
    assert!(
        std::process::Command::new("cmp")
            .args([original, copy])
            .status()
            .unwrap()
            .success()
    );
    sandbox.teardown().await.unwrap();
}

fn main() {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(measure());
}
