//! `doctor --config` on the backends that launch a sandbox themselves.

use crate::common::{Machine, json};

#[test]
fn the_launched_backends_name_their_own_refusals_with_no_runtime() {
    let machine = Machine::new();
    machine.write(
        "spec.toml",
        "cpus = 64\nlifetime = \"2h\"\ngroup = \"g\"\nhostname = \"a_b\"\nnetwork = \"none\"\n",
    );
    for (backend, causes) in [
        ("docker?host=unix:///nowhere", &["no default image"][..]),
        ("firecracker?program=/nowhere", &["no default image", "32"]),
        (
            "kubernetes?kubeconfig=/nowhere&max_lifetime=1h&network=cluster",
            &["max_lifetime", "no default image", "network=cluster", "underscore"],
        ),
    ] {
        let report = json(
            machine
                .run(&format!("doctor --backend {backend} --config spec.toml --json"), None)
                .stdout,
        );
        let refusals = report[0]["refusals"].as_array().unwrap();
        assert_eq!(refusals.len(), causes.len(), "{report}");
        for (refusal, cause) in refusals.iter().zip(causes) {
            assert!(refusal["reason"].as_str().unwrap().contains(cause), "{refusal}");
        }
    }
}
