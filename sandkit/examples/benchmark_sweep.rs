//! Grades many attempts unattended, and never scores a sandbox's fault as a wrong answer:
//! `cargo run --example benchmark_sweep [BACKEND [IMAGE]]`

use std::time::Duration;

use futures_util::future::join_all;
use sandkit::{Backend, Capability, Command, Filter, Network, Outcome, Quota, Result, Spec};

/// A shell line that takes the place of an AI agent's work, with the lifetime of its sandbox.
struct Attempt {
    name: &'static str,
    work: &'static str,
    lifetime: Duration,
}

const AMPLE_LIFETIME: Duration = Duration::from_secs(600);
const ATTEMPTS: [Attempt; 4] = [
    Attempt {
        name: "right",
        work: "echo 'print(6 * 7)' >answer.py",
        lifetime: AMPLE_LIFETIME,
    },
    Attempt {
        name: "wrong",
        work: "echo 'print(6 + 7)' >answer.py",
        lifetime: AMPLE_LIFETIME,
    },
    Attempt {
        name: "endless",
        work: "echo 'import time; time.sleep(600)' >answer.py",
        lifetime: AMPLE_LIFETIME,
    },
    // This sandbox ends too soon, which is not the AI agent's fault.
    Attempt {
        name: "unlucky",
        work: "sleep 600",
        lifetime: Duration::from_secs(2),
    },
];

/// `Ok` holds the attempt's verdict. `Err` means that the sandbox failed, so the attempt must not be scored.
async fn grade(backend: &Backend, spec: Spec, work: &str) -> Result<&'static str> {
    // The setup may need a package index, but the attempt itself must have no network.
    let sandbox = backend.spawn(spec.allow("index.example.com")).await?;
    sandbox.exec(Command::shell("mkdir logs")).await?.check()?;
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
    let backend_name = args.next().unwrap_or_else(|| "auto".into());
    let image = args.next().unwrap_or_else(|| "host".into());
    let backend = sandkit::open(&backend_name).await?;

    // A broken backend or a missing image should end the run once, and not fail every attempt.
    backend.probe().await?;
    if image != "host" && backend.capabilities().supports(Capability::Images) {
        backend.pull(&image).await?;
    }

    // The quota allows two sandboxes at once, and further spawns wait.
    let run = format!("sweep-{}", std::process::id());
    let backend = backend.with_quota(&Quota::new(&run).sandboxes(2).wait(Duration::from_secs(3600)));
    let spec = Spec::image(image).label("run", &run);
    let gradings = ATTEMPTS.map(|attempt| grade(&backend, spec.clone().lifetime(attempt.lifetime), attempt.work));
    let verdicts = join_all(gradings).await;
    for (Attempt { name, .. }, verdict) in ATTEMPTS.iter().zip(verdicts) {
        match verdict {
            Ok(verdict) => println!("{name}: {verdict}"),
            Err(error) => println!("{name}: not scored ({:?})", error.kind()),
        }
    }

    backend.gc().await?;
    let left_running = backend.list(Filter::all().label("run", run)).await?;
    println!("left running: {}", left_running.len());
    Ok(())
}
