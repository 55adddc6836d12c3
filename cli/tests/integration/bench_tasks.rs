//! `sandkit bench --task FOLDER`: verdicts, the baseline, and what the reports say. Nothing here judges a time.

use std::process::Output;

use serde_json::{Value, json};

use crate::common::busybox::{BASE_IMAGE, machine_with_base_image};
use crate::common::{Machine, host, json};

const REWARD_IF_SOLVED: &str =
    "[ -e /tmp/solved ] && echo 1 >/logs/verifier/reward.txt || echo 0 >/logs/verifier/reward.txt";

fn write_harbor_task(machine: &Machine, folder: &str, settings: &str, solution: &str, tests: &str) {
    machine.write(&format!("{folder}/task.toml"), settings);
    machine.write(
        &format!("{folder}/environment/Dockerfile"),
        format!("FROM {BASE_IMAGE}\nRUN touch /built\n"),
    );
    machine.write(
        &format!("{folder}/solution/solve.sh"),
        format!("#!/bin/sh\n{solution}\n"),
    );
    machine.write(&format!("{folder}/tests/test.sh"), format!("#!/bin/sh\n{tests}\n"));
}

fn write_sound_task(machine: &Machine, folder: &str) {
    write_harbor_task(machine, folder, "", "touch /tmp/solved", REWARD_IF_SOLVED);
}

/// The report of a run that must exit with `code`.
fn report_of(output: Output, code: i32) -> Value {
    assert_eq!(output.status.code(), Some(code), "{output:?}");
    json(output.stdout)
}

fn all_results(report: &Value) -> Vec<&Value> {
    report["backends"]
        .as_array()
        .unwrap()
        .iter()
        .chain(report.get("baseline"))
        .collect()
}

#[test]
fn each_kind_of_verdict_is_told_apart() {
    let machine = machine_with_base_image();
    let full_reward = "echo 1 >/logs/verifier/reward.txt";
    write_sound_task(&machine, "set/sound");
    // Each cold build must find its cache mount empty, and a side service may fail.
    let fresh_cache = "RUN --mount=type=cache,target=/cache mkdir /cache/once";
    machine.write(
        "set/sound/environment/Dockerfile",
        format!("FROM {BASE_IMAGE}\n{fresh_cache}\n"),
    );
    let side_service = format!("services: {{side: {{image: '{BASE_IMAGE}', command: 'false'}}}}");
    machine.write("set/sound/environment/docker-compose.yaml", side_service);
    write_harbor_task(
        &machine,
        "set/=<i>wrong",
        "",
        "echo '<b>oops'; exit 3",
        REWARD_IF_SOLVED,
    );
    write_harbor_task(&machine, "set/always", "", "", full_reward);
    write_harbor_task(&machine, "set/cheat", "", full_reward, "echo 1 >&2");
    write_harbor_task(
        &machine,
        "set/peek",
        "",
        "[ -e /tests ] && touch /tmp/solved",
        REWARD_IF_SOLVED,
    );
    write_harbor_task(
        &machine,
        "set/slow",
        "[agent]\ntimeout_sec = 1",
        "echo working; sleep 600",
        REWARD_IF_SOLVED,
    );
    write_harbor_task(&machine, "set/gpu", "[environment]\ngpus = 1", "", "");
    write_sound_task(&machine, "set/unbuildable");
    machine.write(
        "set/unbuildable/environment/Dockerfile",
        format!("FROM {BASE_IMAGE}\nRUN false\n"),
    );

    let words =
        "bench --task set --baseline none --runs 2 --json --price bubblewrap=0.5 --csv r.csv --html r.html --logs logs";
    let report = report_of(machine.run(words, None), 1);
    let backend = &report["backends"][0];
    let expected = json!({
        "sound": "passed", "=<i>wrong": "failed", "always": "cannot_fail", "cheat": "failed", "peek": "failed",
        "slow": "failed", "gpu": "refused", "unbuildable": "error",
    });
    assert_eq!(backend["verdicts"], expected);
    let is_sound_and_warm = |series: &&Value| series["name"] == "sound" && series["case"] == "warm";
    let warm = backend["series"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_sound_and_warm)
        .unwrap();
    let phases = Vec::from_iter(warm["phases_ms"].as_object().unwrap().keys());
    assert_eq!(
        phases,
        ["build", "exec", "solution", "start", "teardown", "tests", "upload"]
    );
    let figure = |name: &str| warm["figures"][name].as_f64();
    assert!((figure("cost").unwrap() - figure("median_ms").unwrap() / 2000.0).abs() < 1e-9);
    assert_eq!(figure("p99_ms"), None);
    assert!(report["load"]["samples"][0]["probe_ms"].is_f64());

    let (page, table) = (machine.read("r.html"), machine.read("r.csv"));
    assert!(
        page.contains("=&lt;i&gt;wrong") && page.contains("exited with code 3: \"&lt;b&gt;oops"),
        "{page}"
    );
    assert!(!page.contains("<i>") && !page.contains("<b>"));
    assert!(table.contains(",'=<i>wrong,") && !table.contains(",=<i>"), "{table}");
    assert!(
        machine
            .read("logs/slow/bubblewrap-warm-2.log")
            .contains("timed out\nworking")
    );
    assert!(!machine.ok("volumes", None).contains("sandkit-build"));
    assert_eq!(machine.ok("snapshots --quiet", None), "");
    assert!(!machine.ok("images", None).contains("sandkit-build"));
    assert!(!machine.ok("images prune", None).contains("sandkit-build"));
    assert_eq!(machine.sandbox_folders(), 0);
}

/// The layout is Terminal-Bench's. The task writes into its own folder through a mount, and fails on gVisor.
#[test]
fn a_verdict_that_is_not_the_baselines_is_marked() {
    let machine = machine_with_base_image();
    // The baseline loads this name into the shared engine, so no other test may use it.
    let base = format!("localhost:1/sandkit-baseline-test:{}", std::process::id());
    machine.ok(&format!("images tag {BASE_IMAGE} {base}"), None);
    let bash = r#"RUN printf '#!/bin/sh\nexec sh "$@"\n' >/bin/bash && chmod +x /bin/bash"#;
    machine.write("task/Dockerfile", format!("FROM {base}\n{bash}\nUSER app\n"));
    machine.write(
        "task/task.yaml",
        "\u{feff}instruction: Mark it.\r\nmax_test_timeout_sec: 60\r\n",
    );
    machine.write(
        "task/docker-compose.yaml",
        "services:
           box:
             build: .
             image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
             container_name: ${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}
             command: [sh, -c, sleep infinity]
             volumes: ['${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}', './shared:/shared']",
    );
    machine.write("task/shared/keep", "");
    host(&machine, "chmod 777 task/shared");
    machine.write("task/solution.sh", "echo $(whoami) $GIVEN >/shared/mark\n");
    machine.write(
        "task/run-tests.sh",
        "echo '= short test summary info ='; echo $(sh $TEST_DIR/check.sh) check.sh::mark\n",
    );
    // gVisor's kernel always claims that date.
    let check = r#"[ "$(cat /shared/mark) $(whoami)" = 'app 7 root' ] && ! grep -q 'Jan 10 15:06:54' /proc/version && echo PASSED || echo FAILED"#;
    machine.write("task/tests/check.sh", check);

    let words =
        "bench --task task --backend bubblewrap,gvisor,virtual --env GIVEN=7 --runs 2 --case warm,unsolved --json";
    let output = machine.run(words, None);
    machine.write("r.json", &output.stdout);
    let report = report_of(output, 1);
    let verdicts = all_results(&report)
        .into_iter()
        .map(|results| results["verdicts"]["task"].as_str().unwrap());
    assert_eq!(
        Vec::from_iter(verdicts),
        ["passed", "failed", "refused", "passed"],
        "{report}"
    );
    assert_eq!(
        (&report["backends"][0]["differs"], &report["backends"][1]["differs"]),
        (&Value::Null, &json!(["task"]))
    );
    let figure = |name: &str| report["backends"][0]["figures"][name].as_f64().unwrap();
    let baseline_time = report["baseline"]["figures"]["warm_ms"].as_f64().unwrap();
    assert!((figure("time_ratio") - figure("warm_ms") / baseline_time).abs() < 1e-9);
    assert!((figure("time_ratio_low")..figure("time_ratio_high")).contains(&figure("time_ratio")));
    let table = String::from_utf8(machine.run("bench --from r.json", None).stdout).unwrap();
    assert!(
        table.contains("The verdict on gvisor DIFFERS for 1 task: task (failed; baseline: passed)."),
        "{table}"
    );
    assert!(!machine.path("task/shared/mark").exists());
}

#[test]
fn the_baseline_is_left_out_where_it_could_not_hold_an_allow_list() {
    let machine = machine_with_base_image();
    write_sound_task(&machine, "task");
    let words = "bench --task task --runs 1 --case cold --json";
    let report = report_of(machine.run(&format!("{words} --allow 127.0.0.1:9"), None), 0);
    assert_eq!(report["baseline"]["series"], json!([]));
    assert!(
        report["baseline"]["caveats"][0]
            .as_str()
            .unwrap()
            .contains("cannot have an allow-list")
    );
}

#[test]
fn the_baseline_runs_nothing_that_could_reach_the_host() {
    let machine = machine_with_base_image();
    let url_in_unused_stage = format!("FROM {BASE_IMAGE}\nADD http://127.0.0.1:9/x /x\nFROM {BASE_IMAGE}\n");
    let tasks = [
        (
            "a/same",
            "docker-compose.yaml",
            "services: {main: {volumes: ['.:/all', './inner:/inner']}}",
            "inside another mount",
        ),
        (
            "b/same",
            "docker-compose.yaml",
            "services: {main: {build: {args: {BUILDKIT_SYNTAX: other}}}}",
            "for BuildKit",
        ),
        ("url", "Dockerfile", &url_in_unused_stage, "URL"),
    ];
    for (name, file, content, _) in tasks {
        write_sound_task(&machine, &format!("set/{name}"));
        machine.write(&format!("set/{name}/environment/{file}"), content);
    }
    let report = report_of(machine.run("bench --task set --runs 1 --case cold --json", None), 0);
    for (index, (name, _, _, reason)) in tasks.into_iter().enumerate() {
        assert_eq!(report["backends"][0]["verdicts"][name], "passed");
        let series = &report["baseline"]["series"][index];
        assert!(series["skipped"].as_str().unwrap().contains(reason), "{series}");
    }
}

#[test]
fn a_refusal_stops_no_other_backend_and_each_can_have_its_own_image() {
    let machine = machine_with_base_image();
    machine.write("own.toml", "[[step]]\nrun = 'cat /data/old'\ncontains = 'old'");
    let words = "bench --task own.toml --runs 1 --json --backend virtual,e2b,bubblewrap --image ./absent.tar";
    let report = report_of(
        machine.run(&format!("{words} --image-for bubblewrap={BASE_IMAGE}"), None),
        1,
    );
    let outcomes = all_results(&report)
        .into_iter()
        .map(|results| json!([results["name"], results["verdicts"]["own"]]));
    assert_eq!(
        json!(Vec::from_iter(outcomes)),
        json!([["bubblewrap", "passed"], ["virtual", null], ["e2b", null]])
    );

    write_sound_task(&machine, "base");
    machine.write("base/environment/Dockerfile", "FROM localhost:1/absent\n");
    let words = "bench --task base --runs 1 --baseline none --json --image-for bubblewrap=localhost:1/sandkit-{task}:1";
    assert_eq!(
        report_of(machine.run(words, None), 0)["backends"][0]["verdicts"]["base"],
        "passed"
    );
}

#[test]
fn mistakes_in_a_task_are_named_before_anything_is_measured() {
    let machine = Machine::new();
    for (index, (change, words, named)) in [
        ("rm -r ./*", "", "there is no task in"),
        ("rm tests/test.sh", "", "tests/test.sh"),
        ("rm task.toml", "", "task.toml"),
        ("echo '[agent' >task.toml", "", "line 1"),
        (
            "echo 'agent.timeout_sec = -1' >task.toml",
            "",
            "`agent.timeout_sec` must be",
        ),
        (
            "echo 'verifier.env.KEY = \"${HOME}\"' >task.toml",
            "",
            "needs the variable \"HOME\"",
        ),
        ("sed -i 's/$/\\r/' solution/solve.sh", "", "CRLF"),
        (
            "ln -sf /etc/passwd solution/solve.sh",
            "",
            "leads out of the task's folder",
        ),
        (
            "echo 'services: {main: {privileged: true}}' >environment/docker-compose.yaml",
            "",
            "`privileged`",
        ),
        ("true", "--image host", "--image-for"),
        ("true", "--price docker=1", "no backend \"docker\""),
        ("true", "--price bubblewrap=-1", "from 0 up"),
        ("true", "--case unsolved", "needs `cold` or `warm`"),
    ]
    .into_iter()
    .enumerate()
    {
        write_sound_task(&machine, &format!("task{index}"));
        host(&machine, &format!("cd task{index}; {change}"));
        let said = machine.failure(&format!("bench --task task{index} {words}"));
        assert!(
            said.contains(named) && !said.contains("images ready"),
            "{change} {words}: {said}"
        );
    }
}

/// A baseline with two services needs a Docker network, which the lab keeps away from the machine's own.
mod in_the_lab {
    use super::*;
    use crate::common::{BACKENDS, test_image};

    #[test]
    fn the_example_tasks_pass_everywhere() {
        let machine = Machine::new();
        machine.ok(&format!("images tag {} python:3.12-slim", test_image()), None);
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        let bench = format!(
            "$SANDKIT bench --task {root}/bench/tasks/examples --backend {} --runs 1 --json",
            BACKENDS.join(",")
        );
        // Only the Docker backend's copy of the base image may stay.
        let left = "docker ps --all --quiet; docker network ls --quiet --filter type=custom; docker images --quiet python; docker images --quiet sandkit-local | tail -n +2";
        let printed = host(
            &machine,
            &format!("{root}/scripts/docker-lab --installed sh -ec '{bench} >r.json || cat r.json; {left}'"),
        );
        assert_eq!(printed, "");
        let report = json(machine.read("r.json"));
        assert_eq!(all_results(&report).len(), 4);
        for results in all_results(&report) {
            let expected = json!({"count-orders": "passed", "fix-totals": "passed", "serve-status": "passed"});
            assert_eq!(results["verdicts"], expected, "{results}");
            assert_eq!(results["series"].as_array().unwrap().len(), 3 * 3);
        }
    }
}
