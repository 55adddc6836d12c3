//! bubblewrap under AppArmor's profile `bwrap-userns-restrict`, which Ubuntu enables from 25.04 on.

use std::process::Output;

use crate::common::ordinary_user::{Ids, ordinary_machine, without_root};
use crate::common::{Machine, host, json, test_image};

const BACKEND: &str = "--backend bubblewrap?program=confined";

/// Has a wrapper, `confined`, under which the program `bwrap` keeps its own powers and its children get no capability.
fn confined_machine(bwrap: &str) -> Machine {
    let machine = ordinary_machine(&test_image());
    let wrapper = format!(
        r#"#!/bin/sh
PATH=/usr/bin:/bin:{folder}
[ "$1" = --version ] && exec {bwrap} --version
for word; do
  shift
  [ "$word" = --cap-add ] && word=--cap-drop
  set -- "$@" "$word"
done
exec {bwrap} --cap-drop ALL "$@"
"#,
        folder = machine.path("").display()
    );
    machine.write("confined.txt", wrapper);
    host(&machine, "install confined.txt confined");
    machine
}

/// Ubuntu gives its users subordinate ids.
fn run(machine: &Machine, words: &str, script: Option<&str>) -> Output {
    without_root(
        machine,
        machine.command(&format!("{words} {BACKEND}"), script),
        Ids::Subordinate,
    )
}

#[track_caller]
fn assert_names_the_profile(output: &Output, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    let line = stderr.rsplit_once(words).map(|(_, rest)| rest);
    assert!(
        line.is_some_and(|line| line.contains("bwrap-userns-restrict")),
        "{output:?}"
    );
}

fn has_overlay_flags(machine: &Machine) -> bool {
    host(machine, "bwrap --help").contains("--overlay-src")
}

#[test]
fn a_sandbox_runs_with_a_caveat_that_names_the_profile() {
    let machine = confined_machine("bwrap");
    let output = run(&machine, "run", Some("echo $(id -u)"));
    assert_eq!(output.stdout, b"0\n", "{output:?}");
    assert_names_the_profile(&output, "caveat no_capabilities: ");
    assert_names_the_profile(&run(&machine, "create --group team", None), "`groups`");
}

#[test]
fn snapshots_forks_and_stops_work_where_bwrap_can_mount_overlays() {
    let machine = confined_machine("bwrap");
    if !has_overlay_flags(&machine) {
        return assert_names_the_profile(&run(&machine, "run --image image.tar", Some("true")), "overlay");
    }
    let checks = "snapshots::a_long_chain snapshot_series::each_step diff:: persistence::a_copy rollbacks::the_files";
    for image in ["host", "image.tar"] {
        let output = run(
            &machine,
            &format!("conformance --quick --json --image {image} {checks}"),
            None,
        );
        let report = json(output.stdout);
        assert!(
            report["failed"] == 0 && report["passed"].as_u64() >= Some(5),
            "{report}"
        );
    }
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_stopped_sandbox_that_has_redirected_a_mount_does_not_start() {
    let machine = confined_machine("bwrap");
    host(&machine, "mkdir data");
    let id = run(&machine, "create --persistent --mount data:/outer/data", None).stdout;
    let id = String::from_utf8(id).unwrap();
    for (words, script) in [
        ("stop", None),
        ("start", None),
        ("exec", Some("mv /outer /moved; ln -s /moved /outer")),
        ("stop", None),
    ] {
        let output = run(&machine, &format!("{words} {id}"), script);
        assert!(output.status.success(), "{words}: {output:?}");
    }
    let output = run(&machine, &format!("start {id}"), None);
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("symbolic link"),
        "{output:?}"
    );
    assert!(run(&machine, &format!("rm {id}"), None).status.success());
}

#[test]
fn what_needs_a_capability_is_refused_with_the_profile_as_its_cause() {
    let machine = confined_machine("bwrap");
    let id = String::from_utf8(run(&machine, "create", None).stdout).unwrap();
    assert!(run(&machine, &format!("export {id} saved.tar"), None).status.success());
    assert!(run(&machine, &format!("rm {id}"), None).status.success());
    assert_names_the_profile(&run(&machine, "run --from saved.tar", Some("true")), "an archive");

    let machine = confined_machine("old-bwrap");
    machine.write("tiny/file", "");
    assert_names_the_profile(&run(&machine, "run --image ./tiny", Some("true")), "overlay");
    if rustix::process::getuid().is_root() {
        let as_root = machine.run(&format!("run {BACKEND}"), Some("true"));
        assert_names_the_profile(&as_root, "could not start");
    }
}
