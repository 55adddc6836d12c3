//! What is left on the host after clients and keepers are killed, on each backend that has keepers.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use rustix::process::{Pid, Signal, kill_process};
use sandkit::{Backend, ByteSize, Capability, Command, ErrorKind, Filter, Sandbox, SandboxId, Spec};

const CLIENT_HOME: &str = "SANDKIT_TEST_CLIENT_HOME";

macro_rules! on_each_backend {
    ($($test:ident),+) => {$(
        mod $test {
            #[tokio::test]
            async fn bubblewrap() {
                super::$test("bubblewrap").await;
            }

            #[tokio::test]
            async fn gvisor() {
                super::$test("gvisor").await;
            }
        }
    )+};
}

on_each_backend!(
    a_killed_client_leaves_nothing,
    gc_removes_what_killed_keepers_left_and_nothing_else,
    spawns_cancelled_at_every_moment_leave_nothing
);

async fn open(name: &str, home: &Path) -> Backend {
    sandkit::open(&format!("{name}?home={}", home.display())).await.unwrap()
}

async fn stdout(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.exec(Command::shell(line)).await.unwrap();
    assert!(output.success(), "{line}: {output:?}");
    output.stdout_text().into_owned()
}

/// Every kind of host resource that this user can have.
fn spec(backend: &Backend) -> Spec {
    let limited = backend.capabilities().supports(Capability::MemoryLimit);
    let spec = Spec::image(std::env::var("SANDKIT_TEST_IMAGE").expect("run scripts/test"));
    if limited {
        spec.memory(ByteSize::mib(256)).pids(64)
    } else {
        spec
    }
}

/// Runs the current test again in a process that holds 20 busy sandboxes until its stdin closes.
async fn client(name: &str, home: &Path) -> Child {
    if let Some(home) = std::env::var_os(CLIENT_HOME) {
        let backend = open(name, home.as_ref()).await;
        let held = try_join_all((0..20).map(|_| backend.spawn(spec(&backend))))
            .await
            .unwrap();
        for sandbox in &held {
            stdout(
                sandbox,
                "mkdir -p a/b; chmod 0 a; trap '' TERM HUP; setsid sleep 600 & sleep 600 &",
            )
            .await;
        }
        println!("\nready");
        std::io::read_to_string(std::io::stdin()).ok();
        std::process::exit(0);
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(CLIENT_HOME, home)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    assert!(
        BufReader::new(child.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap() == "ready")
    );
    child
}

struct Process {
    pid: i32,
    parent: i32,
    command: String,
}

fn living() -> Vec<Process> {
    let listing = std::process::Command::new("ps")
        .args(["-eww", "-o", "stat=,pid=,ppid=,args="])
        .output()
        .unwrap();
    let parse = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        Process {
            pid: words[1].parse().unwrap(),
            parent: words[2].parse().unwrap(),
            command: words[3..].join(" "),
        }
    };
    String::from_utf8_lossy(&listing.stdout)
        .lines()
        .filter(|line| !line.starts_with('Z'))
        .map(parse)
        .collect()
}

/// The keepers that run from `home`, and every process from them down.
fn processes_of(home: &Path) -> (Vec<i32>, Vec<i32>) {
    let all = living();
    let is_keeper = |process: &&Process| {
        process.command.starts_with(home.to_str().unwrap()) && process.command.ends_with(" keeper")
    };
    let keepers: Vec<_> = all.iter().filter(is_keeper).map(|process| process.pid).collect();
    let (mut family, mut next) = (keepers.clone(), 0);
    while let Some(&parent) = family.get(next) {
        family.extend(
            all.iter()
                .filter(|process| process.parent == parent)
                .map(|process| process.pid),
        );
        next += 1;
    }
    (keepers, family)
}

/// Five seconds is the contract's own bound.
fn assert_dead_in_five_seconds(pids: &[i32]) {
    let deadline = Instant::now() + Duration::from_secs(5);
    while let Some(survivor) = living().into_iter().find(|process| pids.contains(&process.pid)) {
        assert!(Instant::now() < deadline, "still alive: {}", survivor.command);
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// The folders, cgroups and mounts that name any of `ids`.
fn remains(home: &Path, ids: &[SandboxId]) -> Vec<String> {
    let found = std::process::Command::new("find")
        .arg(home.join("state"))
        .args(["/sys/fs/cgroup", "-type", "d", "-name", "*-????????????????", "-prune"])
        .output();
    let text =
        String::from_utf8(found.unwrap().stdout).unwrap() + &std::fs::read_to_string("/proc/self/mountinfo").unwrap();
    text.lines()
        .filter(|line| ids.iter().any(|id| line.contains(id.as_str())))
        .map(String::from)
        .collect()
}

async fn ids(backend: &Backend) -> Vec<SandboxId> {
    let mut ids: Vec<_> = backend
        .list(Filter::all())
        .await
        .unwrap()
        .into_iter()
        .map(|info| info.id)
        .collect();
    ids.sort();
    ids
}

async fn a_killed_client_leaves_nothing(name: &str) {
    let home = tempfile::tempdir().unwrap();
    let mut client = client(name, home.path()).await;
    let backend = open(name, home.path()).await;
    let (ids, (keepers, family)) = (ids(&backend).await, processes_of(home.path()));
    assert_eq!((ids.len(), keepers.len()), (20, 20));
    assert!(family.len() >= 20 * 5 && remains(home.path(), &ids).len() >= 20);

    client.kill().unwrap();
    client.wait().unwrap();
    assert_dead_in_five_seconds(&family);
    backend.gc().await.unwrap();
    assert_eq!(remains(home.path(), &ids), [""; 0]);
}

async fn gc_removes_what_killed_keepers_left_and_nothing_else(name: &str) {
    let home = tempfile::tempdir().unwrap();
    let mut client = client(name, home.path()).await;
    let backend = open(name, home.path()).await;
    let (dead, (keepers, family)) = (ids(&backend).await, processes_of(home.path()));
    let (watched, live) = (
        backend.connect(&dead[0]).await.unwrap(),
        backend.spawn(spec(&backend)).await.unwrap(),
    );
    let foreign = home.path().join("state").join(name).join("my-notes");
    std::fs::create_dir(&foreign).unwrap();

    for keeper in keepers {
        kill_process(Pid::from_raw(keeper).unwrap(), Signal::KILL).unwrap();
    }
    client.kill().unwrap();
    client.wait().unwrap();
    assert_dead_in_five_seconds(&family);
    assert_eq!(
        watched.exec(Command::new("true")).await.unwrap_err().kind(),
        ErrorKind::Gone
    );
    assert_eq!(ids(&backend).await, [live.id().clone()]);

    let mut removed = backend.gc().await.unwrap().removed;
    removed.sort();
    assert_eq!(removed, dead);
    assert_eq!(remains(home.path(), &dead), [""; 0]);
    assert!(foreign.exists());
    assert_eq!(stdout(&live, "echo ok").await, "ok\n");
    live.teardown().await.unwrap();
}

async fn spawns_cancelled_at_every_moment_leave_nothing(name: &str) {
    let home = tempfile::tempdir().unwrap();
    let backend = open(name, home.path()).await;
    backend.spawn(spec(&backend)).await.unwrap().teardown().await.unwrap();
    let start = Instant::now();
    backend.spawn(spec(&backend)).await.unwrap().teardown().await.unwrap();
    let whole = start.elapsed();
    for step in 0..60 {
        if let Ok(spawned) = tokio::time::timeout(whole * step / 50, backend.spawn(spec(&backend).detached())).await {
            spawned.unwrap().teardown().await.unwrap();
        }
    }
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_dead_in_five_seconds(&processes_of(home.path()).1);
    assert_eq!(home.path().join("state").join(name).read_dir().unwrap().count(), 0);
}

#[test]
fn a_handle_outlives_its_runtime_and_drops_outside_one() {
    let (home, runtime) = (tempfile::tempdir().unwrap(), || tokio::runtime::Runtime::new().unwrap());
    let sandbox = runtime().block_on(async { open("bubblewrap", home.path()).await.spawn(Spec::new()).await.unwrap() });
    assert_eq!(runtime().block_on(stdout(&sandbox, "echo ok")), "ok\n");
    let (_, family) = processes_of(home.path());
    assert!(!family.is_empty());
    drop(sandbox);
    assert_dead_in_five_seconds(&family);
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_groups_of_three_run_at_once_and_leave_nothing() {
    const NAMES: [&str; 3] = ["a", "b", "c"];
    const SERVE: &str = r#"perl -MIO::Socket::INET -e '$server = IO::Socket::INET->new(LocalPort => 80, Listen => 5) or die;
        exit if fork; close STDOUT; close STDERR; $_->print("$ENV{GROUP}-$ENV{HOSTNAME} "), $_->close while $_ = $server->accept'"#;
    const FETCH: &str = "for name in a b c; do bash -c \"cat </dev/tcp/$name/80\"; done";

    let home = tempfile::tempdir().unwrap();
    let backend = open("bubblewrap", home.path()).await;
    let mut groups = Vec::new();
    for number in 0..50 {
        let group = format!("group{number}");
        let spec = Spec::new().group(&group).env("GROUP", &group);
        // Every other group is detached, and so has routers.
        let spec = if number % 2 == 0 { spec.detached() } else { spec };
        let spawns = NAMES.map(|name| backend.spawn(spec.clone().hostname(name).lifetime(Duration::from_secs(900))));
        let members = try_join_all(spawns).await.unwrap();
        join_all(members.iter().map(|member| stdout(member, SERVE))).await;
        groups.push((group, members));
    }
    let talks = groups.iter().map(async |(group, members)| {
        for member in members {
            assert_eq!(stdout(member, FETCH).await, format!("{group}-a {group}-b {group}-c "));
        }
    });
    join_all(talks).await;

    let ids = ids(&backend).await;
    assert_eq!(ids.len(), 150);
    for (group, _) in &groups {
        assert_eq!(backend.group(group).teardown().await.unwrap().len(), 3);
    }
    let is_from_home = |process: &Process| process.command.starts_with(home.path().to_str().unwrap());
    assert_dead_in_five_seconds(
        &living()
            .into_iter()
            .filter(is_from_home)
            .map(|process| process.pid)
            .collect::<Vec<_>>(),
    );
    assert_eq!(remains(home.path(), &ids), [""; 0]);
    assert_eq!(home.path().join("state/groups-v1").read_dir().unwrap().count(), 0);
}
