//! `doctor --config`, with no account on any service.

use crate::common::{Machine, json};

const SPEC: &str = r#"
image = "python:3.12"
memory = "3GiB"
pids = 64
lifetime = "2h"
allow = ["pypi.org:443"]
labels = { name = "a", b = "", c = "", d = "", e = "" }
"#;

#[test]
fn every_refusal_and_caveat_is_listed() {
    let machine = Machine::new();
    machine.write("spec.toml", SPEC);
    machine.write("modal.toml", "");
    machine.write("small.toml", "cpus = 1\nmemory = \"2GiB\"\n");
    let transcript = [
        ("vercel --config spec.toml", 1),
        ("daytona?images=python:3.12=python --config spec.toml", 1),
        ("e2b --config spec.toml", 1),
        ("modal --config spec.toml", 1),
        ("virtual --config spec.toml", 1),
        ("vercel --config small.toml", 0),
        ("modal --config small.toml --image host --cpus 3", 1),
        ("e2b --config small.toml --json", 0),
        ("vercel?lease=never --config small.toml", 125),
        ("vercel --config absent.toml", 125),
    ]
    .map(|(words, code)| {
        let mut command = machine.command(&format!("doctor --backend {words}"), None);
        let output = command.env("MODAL_CONFIG_PATH", "modal.toml").output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        format!("$ sandkit doctor --backend {words}\n{text}")
    });
    insta::assert_snapshot!(transcript.join("\n"));
    for words in [
        "--memory 1GiB",
        "--snapshot",
        "--config small.toml --snapshot",
        "--config small.toml --live",
    ] {
        machine.failure(&format!("doctor {words}"));
    }
}

#[test]
fn with_no_backend_named_each_is_judged_and_nothing_starts() {
    let machine = Machine::new();
    machine.write(
        "spec.json",
        r#"{"image": "python:3.12", "min_isolation": "virtual-machine"}"#,
    );
    let mut command = machine.command("doctor --backend auto --config spec.json --json", None);
    let output = command.env("PATH", "/nowhere").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let reports = json(output.stdout);
    let reports = reports.as_array().unwrap();
    assert!(
        reports.iter().all(|report| report["accepts"].is_boolean()),
        "{reports:?}"
    );
    let report_of = |name| reports.iter().find(|report| report["backend"] == name).unwrap();
    assert_eq!(report_of("firecracker")["accepts"], true);
    assert!(report_of("firecracker")["unavailable"]["reason"].is_string());
    let refusal = report_of("docker")["refusals"][0]["reason"].as_str().unwrap();
    assert!(refusal.contains("min_isolation"), "{refusal}");
    assert_eq!(machine.sandbox_folders(), 0);
}
