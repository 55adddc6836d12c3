//! What is left in the engine after a client is killed.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::common::{docker, open, test_image};
use sandkit_core::{Command, Filter, SandboxId, Spec};

const CLIENT_LABEL: &str = "SANDKIT_TEST_CLIENT_LABEL";

async fn hold_twenty(label: &str) {
    let backends = [open("").await.unwrap(), open("channel=engine").await.unwrap()];
    let spec = Spec::image(test_image()).label("client", label);
    let spawns = backends
        .iter()
        .cycle()
        .take(20)
        .map(|backend| backend.spawn(spec.clone()));
    let held = futures_util::future::try_join_all(spawns).await.unwrap();
    for sandbox in &held {
        assert!(
            sandbox
                .exec(Command::shell("trap '' TERM HUP; setsid sleep 600 &"))
                .await
                .unwrap()
                .success()
        );
    }
    println!("\nready");
    std::io::read_to_string(std::io::stdin()).unwrap();
}

/// How many of `ids` a `docker ps` with `flags` shows.
fn shown(flags: &str, ids: &[SandboxId]) -> usize {
    let names = docker(&format!("ps {flags} --format {{{{.Names}}}}"));
    ids.iter().filter(|id| names.contains(id.local())).count()
}

/// One test, since `gc` sees the whole engine.
#[tokio::test(flavor = "multi_thread")]
async fn a_killed_client_leaves_nothing_and_gc_spares_the_rest() {
    if let Ok(label) = std::env::var(CLIENT_LABEL) {
        return hold_twenty(&label).await;
    }
    let (backend, label) = (open("").await.unwrap(), SandboxId::random("run").unwrap().to_string());
    let own = backend.spawn(Spec::image(test_image())).await.unwrap();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let mut client = command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(CLIENT_LABEL, &label)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    assert!(
        BufReader::new(client.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap() == "ready")
    );
    let mut theirs: Vec<_> = backend
        .list(Filter::all().label("client", label))
        .await
        .unwrap()
        .into_iter()
        .map(|info| info.id)
        .collect();
    assert_eq!(shown("", &theirs), 20);

    // What a client killed between "create" and "start" leaves, and a stranger's container with the same labels.
    let facts = docker(&format!("ps -q --filter label=sandkit.id={}", theirs[0]));
    let [image, owner] = ["{{.Image}}", "{{index .Config.Labels `sandkit.owner`}}"].map(|format| {
        String::from_utf8(
            std::process::Command::new("docker")
                .args(["inspect", "-f", format, &facts])
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    });
    let unstarted = SandboxId::random("docker").unwrap();
    let create = |name: &str| {
        let labels = [
            format!("--label=sandkit.id={unstarted}"),
            format!("--label=sandkit.owner={}", owner.trim()),
        ];
        let created = std::process::Command::new("docker")
            .args(["create", "--name", name])
            .args(labels)
            .args([image.trim(), "true"])
            .output();
        assert!(created.unwrap().status.success());
    };
    let stranger = SandboxId::random("stranger").unwrap();
    create(&format!("sandkit-{}-1", unstarted.local()));
    create(stranger.as_str());
    assert!(
        !backend.gc().await.unwrap().removed.contains(&unstarted),
        "its owner is alive"
    );

    client.kill().unwrap();
    client.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(5);
    while shown("", &theirs) > 0 {
        assert!(
            Instant::now() < deadline,
            "containers still run after the contract's 5 s"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
    backend.gc().await.unwrap();
    theirs.push(unstarted);
    assert_eq!(shown("--all", &theirs), 0);
    docker(&format!("rm {stranger}"));
    assert!(own.exec(Command::new("true")).await.unwrap().success());
    own.teardown().await.unwrap();
}
