//! `sandkit bench`: that its work is done and checked, and what its reports say. Nothing here judges a time.

use crate::common::{BACKENDS, Machine, json, test_image};
use serde_json::Value;

const STORED: &str = include_str!("../fixtures/bench-v1.json");

fn series(report: &Value) -> impl Iterator<Item = &Value> {
    report["backends"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(|backend| backend["series"].as_array().into_iter().flatten())
}

fn runs(series: &Value) -> usize {
    series["times_ms"].as_array().map_or(0, Vec::len)
}

#[test]
fn every_task_gives_its_result_on_every_backend() {
    let words = format!(
        "bench --backend {} --image {} --runs 1 --json",
        BACKENDS.join(","),
        test_image()
    );
    let report = json(Machine::new().ok(&words, None));
    assert_eq!(series(&report).map(runs).collect::<Vec<_>>(), [1; 3 * 7 * 2]);
    for each in series(&report) {
        let phases = each["phases_ms"].as_object().unwrap();
        let sum: f64 = phases.values().map(|times| times[0].as_f64().unwrap()).sum();
        assert!((sum - each["times_ms"][0].as_f64().unwrap()).abs() < 0.001, "{each}");
        assert_eq!(phases.contains_key("queue"), each["case"] == "warm", "{each}");
    }
}

#[test]
fn every_call_has_a_ratio_and_no_baseline_is_left() {
    let machine = Machine::new();
    let words = format!(
        "bench --suite calls --backend {} --image {} --runs 1 --json",
        BACKENDS.join(","),
        test_image()
    );
    let report = json(machine.ok(&words, None));
    for backend in report["backends"].as_array().unwrap() {
        let names: Vec<_> = backend["ratios"]
            .as_object()
            .unwrap()
            .keys()
            .filter(|name| *name != "upload")
            .collect();
        assert_eq!(
            names,
            [
                "exec",
                "pooled_start",
                "read",
                "replay",
                "session",
                "start",
                "stream",
                "write"
            ]
        );
    }
    let median = |index: usize| {
        report["backends"][0]["series"][index]["figures"]["median_ms"]
            .as_f64()
            .unwrap()
    };
    assert!((report["ratios"]["exec"].as_f64().unwrap() - median(1) / median(0)).abs() < 1e-9);
    assert!(report["ratios"]["upload"].is_f64());
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn scale_times_each_sandbox() {
    let report = json(Machine::new().ok("bench --suite scale --count 10,1 --runs 1 --json", None));
    let seen = series(&report).map(|each| {
        (
            each["case"].as_str().unwrap(),
            runs(each),
            each["figures"]["tenfold_cost"].is_f64(),
        )
    });
    let expected = [
        ("1", 1, false),
        ("10", 10, true),
        ("1000", 1, false),
        ("10000", 1, true),
        ("32", 1, false),
        ("320", 1, true),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);
}

#[test]
fn a_wrong_result_is_in_every_report_and_in_the_exit_code() {
    let machine = Machine::new();
    machine.write("tasks/input", "<b>41");
    let upload = "[[setup]]\nupload = 'input'\nto = 'input'\n";
    machine.write(
        "tasks/own.toml",
        format!("{upload}[[step]]\nrun = 'cat input'\ncontains = '42'"),
    );
    let output = machine.run(
        "bench --task tasks/own.toml --runs 2 --json --csv r.csv --html r.html",
        None,
    );
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let report = json(&output.stdout);
    let counts = series(&report).map(|each| (runs(each), each["failures"].as_array().unwrap().len()));
    assert_eq!(counts.collect::<Vec<_>>(), [(0, 2); 2]);

    machine.write("r.json", &output.stdout);
    let table = String::from_utf8(machine.run("bench --from r.json", None).stdout).unwrap();
    assert!(
        table.contains(r#"FAILED 2 × bubblewrap own warm: step 1: there is no "42" in "<b>41""#),
        "{table}"
    );
    assert_eq!(machine.read("r.csv").matches("<b>41").count(), 4);
    assert!(machine.read("r.html").contains("&lt;b&gt;41") && !machine.read("r.html").contains("<b>"));
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_report_of_version_1_opens_and_is_compared() {
    let (machine, mut slower) = (Machine::new(), json(STORED));
    for time in slower["backends"][0]["series"][0]["times_ms"].as_array_mut().unwrap() {
        *time = (time.as_f64().unwrap() * 3.0).into();
    }
    machine.write("old.json", STORED);
    machine.write("new.json", slower.to_string());
    assert_eq!(json(machine.ok("bench --from old.json --json", None)), json(STORED));
    insta::assert_snapshot!(machine.ok("bench --from new.json --compare old.json", None));
    assert!(
        machine
            .ok("bench --from old.json --compare old.json", None)
            .contains("Nothing moved")
    );
}

#[test]
fn mistakes_are_named_before_anything_is_measured() {
    let machine = Machine::new();
    machine.write("old.json", STORED);
    machine.write("future.json", r#"{"version": 2}"#);
    for (words, named) in [
        ("--task repai", "one of repair,"),
        ("--task absent.toml", "cannot read absent.toml"),
        ("--task repair --task repair", "two tasks"),
        ("--suite calls --task repair", "belongs to the suite `tasks`"),
        ("--suite calls --call exe", "there are exec,"),
        ("--suite scale --count 4097", "at most 4096"),
        ("--runs 10001", "at most 10000"),
        ("--backend bubblewrap,", "empty name"),
        ("--html absent/r.html", "cannot write absent/r.html"),
        ("--compare future.json", "version 2"),
        ("--suite scale --compare old.json", "--suite tasks"),
        ("--from old.json --image a", "cannot be used with"),
    ] {
        let said = machine.failure(&format!("bench {words}"));
        assert!(said.contains(named) && !said.contains("image ready"), "{words}: {said}");
    }
}

#[test]
fn every_tool_call_in_a_workspace_is_compared() {
    let machine = Machine::new();
    machine.write("project/src/app.py", "print(1)\n");
    let report = json(machine.ok("bench --suite workspace --project project --runs 2 --json", None));
    let with_figure = |figure: &str| -> Vec<_> {
        let having = series(&report).filter(|each| each["figures"][figure].is_f64());
        having.map(|each| each["name"].as_str().unwrap()).collect()
    };
    assert_eq!(
        with_figure("times_one_file"),
        [
            "run",
            "run_and_change",
            "write_file",
            "edit_file",
            "read_file",
            "snapshot",
            "diff",
            "rollback"
        ]
    );
    assert_eq!(with_figure("times_grep"), ["search"]);
    assert!(series(&report).all(|each| runs(each) == 2));
    assert!(
        machine
            .failure("bench --suite workspace --project absent")
            .contains("cannot read absent")
    );
}
