//! `conformance --programs`: real programs give what they give under plain Docker.

use serde_json::Value;

use crate::common::ordinary_user::{Ids, ordinary_machine, without_root};
use crate::common::{Machine, json, provided};

const MIN_JOBS: usize = 40;
/// The jobs that a caveat of every runsc covers.
const BEYOND_GVISOR: [&str; 2] = ["file_capabilities", "program_32_bit"];
/// The job that needs a cgroup, which an ordinary user may lack.
const NEEDS_LIMITS: &str = "jvm_under_limits";

/// Asserts that the jobs which failed are `expected_failures`, and that none was skipped but for its limits.
#[track_caller]
fn assert_failures(report: &Value, expected_failures: &[&str], may_lack_limits: bool) {
    let mut failures = Vec::new();
    let mut reasons = Vec::new();
    for job in report["checks"].as_array().unwrap() {
        let name = job["name"].as_str().unwrap().trim_start_matches("programs::");
        let is_excused = job["result"] == "skipped" && name == NEEDS_LIMITS && may_lack_limits;
        if job["result"] != "passed" && !is_excused {
            failures.push(name);
            reasons.push(&job["reason"]);
        }
    }
    assert_eq!(failures, expected_failures, "{}: {reasons:#?}", report["backend"]);
}

/// One test, so that the reference is recorded once and the large image is unpacked as seldom as possible.
#[test]
fn real_programs_behave_as_under_plain_docker() {
    let image = provided("SANDKIT_TEST_PROGRAMS_IMAGE");
    let machine = Machine::new();
    let is_ordinary = !rustix::process::getuid().is_root();
    let suite = |arguments: &str| {
        let output = machine.run(
            &format!("conformance --programs --json --image {image} {arguments}"),
            None,
        );
        assert!(!output.stdout.is_empty(), "{output:?}");
        json(output.stdout)
    };

    let on_docker = suite("--backend docker --save-reference reference.json");
    assert!(on_docker["checks"].as_array().unwrap().len() >= MIN_JOBS);
    assert_failures(&on_docker, &[], false);
    let compare = |arguments: &str| suite(&format!("--reference reference.json --backend {arguments}"));
    assert_failures(&compare("bubblewrap"), &[], is_ordinary);
    if is_ordinary {
        // gVisor has a single user then, and the run above was an ordinary user's.
        return;
    }
    assert_failures(&compare("gvisor"), &BEYOND_GVISOR, false);
    let old_runsc = provided("SANDKIT_TEST_OLD_RUNSC");
    let once_broken = "address_sanitizer daemon hard_links postgresql";
    assert_failures(
        &compare(&format!("gvisor?program={old_runsc} {once_broken}")),
        &[],
        false,
    );

    let ordinary = ordinary_machine(&image);
    ordinary.write("reference.json", machine.read("reference.json"));
    let words = "conformance --programs --json --image image.tar --reference reference.json";
    let output = without_root(&ordinary, ordinary.command(words, None), Ids::Subordinate);
    assert_failures(&json(output.stdout), &[], true);
}

#[test]
fn a_job_that_prints_something_else_fails_and_a_reference_must_fit() {
    let machine = Machine::new();
    let words = format!(
        "conformance --programs --image {} hard_links",
        provided("SANDKIT_TEST_IMAGE")
    );
    machine.ok(&format!("{words} --save-reference saved.json"), None);
    let with_change = |pointer: &str, value: &str| {
        let mut reference = json(machine.read("saved.json"));
        *reference.pointer_mut(pointer).unwrap() = value.into();
        machine.write("changed.json", reference.to_string());
        let output = machine.run(&format!("{words} --reference changed.json"), None);
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code(), text)
    };
    for (pointer, expected_code, expected_text) in [
        ("/jobs/programs::hard_links/stdout", 1, r#"under Docker "other""#),
        ("/jobs/programs::hard_links/script", 125, "lacks this release's job"),
        ("/image_id", 125, "recorded in another image"),
        ("/version", 125, "cannot use changed.json as a reference"),
    ] {
        let (code, text) = with_change(pointer, "other");
        assert!(code == Some(expected_code) && text.contains(expected_text), "{text}");
    }
    // This image has no Redis, so that job could prove nothing.
    assert!(
        machine
            .failure(&format!("{words} redis"))
            .contains("scripts/programs-image")
    );
}

#[test]
fn a_reference_of_version_1_opens() {
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/programs-reference-v1.json");
    let refusal = Machine::new().failure(&format!(
        "conformance --programs --image host --reference {fixture} git"
    ));
    assert!(refusal.contains("lacks this release's job programs::git"), "{refusal}");
}
