//! Grades many attempts unattended, and never scores a sandbox's fault as a wrong answer:
//! `cargo run --example benchmark_sweep [BACKEND [IMAGE]]`

use std::time::Duration;

use futures_util::future::join_all;
use sandkit::{Backend, Capability, Command, Filter, Network, Outcome, Quota, Result, Spec};

/// Each stands in for an agent's work. The last one's sandbox ends too soon, which is no fault of the agent's.
const ATTEMPTS: [(&str, &str, Duration); 4] = [
    ("right", "echo 'print(6 * 7)' >answer.py", Duration::from_secs(600)),
    ("wrong", "echo 'print(6 + 7)' >answer.py", Duration::from_secs(600)),
    (
        "endless",
        "echo 'import time; time.sleep(600)' >answer.py",
        Duration::from_secs(600),
    ),
    ("unlucky", "sleep 600", Duration::from_secs(2)),
];

/// An `Ok` is the agent's result, and an `Err` is the harness's trouble.
async fn grade(backend: &Backend, spec: Spec, work: &str) -> Result<&'static str> {
    // Set-up may need an index. The attempt must not have one.
    let sandbox = backend.spawn(spec.allow("index.example.com")).await?;
    sandbox.exec(Command::shell("mkdir logs")).await?;
    sandbox.set_network(Network::None).await?;
    sandbox.exec(Command::shell(work)).await?;

    // The tests arrive only now, so the attempt cannot have read them.
    sandbox
        .files()
        .write("grade.sh", "python3 answer.py | tee logs/answer | grep -qx 42")
        .await?;
    let graded = sandbox
        .exec(Command::new("sh").arg("grade.sh").timeout(Duration::from_secs(5)))
        .await?;
    sandbox.teardown().await?;
    Ok(match graded.outcome {
        Outcome::Exited(0) => "passed",
        Outcome::TimedOut => "timed out",
        _ => "failed",
    })
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let backend = sandkit::open(&args.next().unwrap_or_else(|| "auto".into())).await?;
    let image = args.next().unwrap_or_else(|| "host".into());
    backend.probe().await?;
    if image != "host" && backend.capabilities().supports(Capability::Images) {
        backend.pull(&image).await?;
    }

    // Spawns wait their turn under the cap.
    let run = format!("sweep-{}", std::process::id());
    let backend = backend.with_quota(&Quota::new(&run).sandboxes(2).wait(Duration::from_secs(3600)));
    let spec = Spec::image(image).label("run", &run);
    let graded =
        join_all(ATTEMPTS.map(|(_, work, lifetime)| grade(&backend, spec.clone().lifetime(lifetime), work))).await;
    for ((name, ..), verdict) in ATTEMPTS.iter().zip(graded) {
        match verdict {
            Ok(verdict) => println!("{name}: {verdict}"),
            Err(error) => println!("{name}: not scored ({:?})", error.kind()),
        }
    }

    backend.gc().await?;
    println!(
        "left running: {}",
        backend.list(Filter::all().label("run", run)).await?.len()
    );
    Ok(())
}
