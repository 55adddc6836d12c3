//! The program on the hosted services' mock servers: `doctor --live`, and an image's variables on E2B.

use std::collections::BTreeMap;
use std::process::Output;
use std::time::Duration;

use sandkit::Filter;
use sandkit_stand_ins::hosted::{ModalMock, SERVICES};
use sandkit_stand_ins::plan::Plan;
use sandkit_stand_ins::proxy::{Fault, Proxy};
use sandkit_stand_ins::{KEY, StandIn, cheap_backend, variables};

use crate::common::registry::{PASSWORD, Registry, log_in};
use crate::common::{Machine, host, json};

/// Runs the program while this thread's runtime goes on serving the mock.
async fn run(machine: &Machine, variables: &BTreeMap<&str, String>, words: &str, script: Option<&str>) -> Output {
    let mut command = tokio::process::Command::from(machine.command(words, script));
    command.envs(variables).output().await.unwrap()
}

/// Runs `doctor --live` with `flags`, and returns the names of the steps that failed and of those that were skipped.
async fn live(backend: &str, variables: &BTreeMap<&str, String>, flags: &str) -> [Vec<String>; 2] {
    let words = format!("doctor --backend {backend} --live --json {flags}");
    let output = run(&Machine::new(), variables, &words, None).await;
    assert!(!format!("{output:?}").contains(KEY));
    let report = json(&output.stdout);
    eprintln!("{report}");
    assert_eq!(output.status.success(), report["failed"] == 0);
    ["failed", "skipped"].map(|verdict| {
        let checks = report["checks"].as_array().unwrap().iter();
        let chosen = checks.filter(|check| check["result"] == verdict);
        chosen.map(|check| check["name"].as_str().unwrap().to_owned()).collect()
    })
}

const EVERYTHING: &str = "--memory 1GiB --cpus 1 --snapshot";
const PAUSE: &str = "a_pause_keeps_the_processes";
const FIREWALL: &str = "only_an_allowed_host_is_reached";

#[tokio::test]
async fn the_live_check_takes_one_sandbox_on_e2b_and_names_what_fails() {
    let server = StandIn::with_plan(cheap_backend(), Plan::HOBBY).await;
    let proxy = Proxy::before(&server.url).await;
    let variables = variables(&proxy.url);
    let [failed, skipped] = live("e2b?lease=9s", &variables, "").await;
    assert!(failed.is_empty());
    assert_eq!(
        skipped,
        [
            "a_snapshot_keeps_the_files",
            "it_has_the_size_that_was_asked_for",
            FIREWALL
        ]
    );
    let creations = proxy
        .take()
        .into_iter()
        .filter(|seen| seen.route == "POST /v2/sandboxes");
    assert_eq!(creations.count(), 1);

    let quotes_the_key = format!(r#"{{"message": "{KEY} may not pause"}}"#);
    proxy.inject("/pause", 99, Fault::Answer(403, &[], quotes_the_key));
    let [failed, _] = live("e2b?lease=9s", &variables, "--snapshot").await;
    assert_eq!(failed, [PAUSE]);
    assert_eq!(server.empty().await, 0);
}

#[tokio::test]
async fn the_live_check_fits_the_smallest_plan_of_daytona_and_vercel() {
    for service in SERVICES {
        let (url, fleet) = service.start().await;
        fleet.limit_creations(service.plan());
        let backend = format!("{}?lease=9s", service.name());
        let [failed, skipped] = live(&backend, &service.variables(&url), EVERYTHING).await;
        assert!(failed.is_empty());
        assert_eq!(skipped, [PAUSE, FIREWALL]);
        assert_eq!(fleet.empty().await, (0, 0));
    }
}

#[tokio::test]
async fn the_live_check_passes_on_modal() {
    let server = ModalMock::start().await;
    let [failed, skipped] = live("modal?lease=9s", &server.variables(), EVERYTHING).await;
    assert!(failed.is_empty());
    assert_eq!(skipped, [PAUSE, FIREWALL]);
    server.client("").await.gc().await.unwrap();
    assert_eq!(server.fleet.empty().await, (0, 0));
}

#[tokio::test]
async fn a_wait_for_the_rate_limit_is_announced() {
    let server = StandIn::on(cheap_backend()).await;
    let proxy = Proxy::before(&server.url).await;
    let refusal = Fault::Answer(429, &[("retry-after", "1")], String::new());
    proxy.inject("POST /v2/sandboxes", 1, refusal);
    let output = run(
        &Machine::new(),
        &variables(&proxy.url),
        "run --backend e2b",
        Some("true"),
    )
    .await;
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && stderr.contains("waiting for the service"),
        "{stderr}"
    );
}

#[tokio::test]
async fn an_interrupted_live_check_leaves_no_snapshot() {
    let server = ModalMock::start().await;
    let backend = server.client("").await;
    let machine = Machine::new();
    let command = machine.command("doctor --backend modal?lease=9s --live --snapshot", None);
    let mut command = tokio::process::Command::from(command);
    let mut doctor = command.envs(server.variables()).kill_on_drop(true).spawn().unwrap();
    // Once its snapshot is there, the run waits for a second sandbox that the mock does not allow.
    let await_snapshot = async {
        while backend.list(Filter::all()).await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        *server.creation_interval.lock().unwrap() = Duration::from_secs(100);
        while backend.snapshots().await.unwrap().is_empty() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(200), await_snapshot)
        .await
        .unwrap();
    host(&machine, &format!("kill -INT {}", doctor.id().unwrap()));
    assert_eq!(doctor.wait().await.unwrap().code(), Some(130));
    assert_eq!(server.fleet.empty().await, (0, 0));
}

#[tokio::test]
async fn an_images_variables_reach_commands_on_e2b() {
    const DOCKERFILE: &str = "FROM scratch
        COPY Dockerfile /
        ENV A=image B=image PATH=/opt/tools:/usr/bin:/bin
        WORKDIR /app";
    // The mock's template has no /opt/tools, so the command makes that folder.
    const SURVEY: &str = "mkdir /opt/tools; ln -s /bin/echo /opt/tools/tool; tool $A $B";
    let machine = Machine::new();
    let registry = Registry::start();
    let image = format!("{}/team/tools:1", registry.address);
    log_in(&machine, &registry.address, PASSWORD);
    machine.write("build/Dockerfile", DOCKERFILE);
    let publish =
        format!("docker build -q --network none -t {image} build; docker push -q {image}; docker rmi {image}");
    host(&machine, &publish);

    let server = StandIn::on(cheap_backend()).await;
    let variables = variables(&server.url);
    let survey = async || {
        let words = format!("run --backend e2b?templates={image}=base --image {image} --env B=spec");
        let output = run(&machine, &variables, &words, Some(SURVEY)).await;
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    let [stdout, stderr] = survey().await;
    assert_eq!(stdout, "image spec\n", "{stderr}");
    assert!(stderr.contains(r#"(set `workdir` to "/app")"#), "{stderr}");

    log_in(&machine, &registry.address, "wrong");
    let [stdout, stderr] = survey().await;
    assert_eq!(stdout, "");
    assert!(
        stderr.contains("caveat no_image_env: commands lack the `ENV` of"),
        "{stderr}"
    );
}
