//! `--run-entrypoint`, `--wait-healthy` and `log --entrypoint`.

use crate::common::busybox::{BASE_IMAGE, machine_with_base_image};
use crate::common::{json, wait_until};

const SERVICE: &str = r#"USER app
HEALTHCHECK --interval=1s --retries=60 CMD test -e /tmp/ready
ENTRYPOINT ["sh", "-c"]
CMD ["echo start as $(whoami) | tee -a /tmp/starts; sleep 0.2; touch /tmp/ready; until [ -e /tmp/end ]; do sleep 0.1; done; exit 4"]"#;

#[test]
fn the_entry_point_runs_only_on_request_and_its_log_and_exit_can_be_read() {
    let machine = machine_with_base_image();
    machine.write("app/Dockerfile", format!("FROM {BASE_IMAGE}\n{SERVICE}"));
    let plain = machine.create("--image ./app");
    assert!(
        machine
            .failure(&format!("log {plain} --entrypoint"))
            .contains("has no entry point")
    );

    let id = machine.create("--image ./app --wait-healthy --persistent");
    machine.ok(&format!("exec {id}"), Some("test -e /tmp/ready"));
    assert_eq!(machine.ok(&format!("log {id} --entrypoint"), None), "start as app\n");
    machine.ok(&format!("stop {id}"), None);
    machine.ok(&format!("start {id}"), None);
    wait_until("the second start", || {
        machine.ok(&format!("exec {id}"), Some("wc -l </tmp/starts")) == "2\n"
    });

    machine.ok(&format!("exec {id}"), Some("touch /tmp/end"));
    assert_eq!(
        machine
            .run(&format!("log {id} --entrypoint --follow"), None)
            .status
            .code(),
        Some(4)
    );
    let log = json(machine.ok(&format!("log {id} --entrypoint --json"), None));
    assert_eq!(
        (log["code"].as_i64(), log["stdout"].as_str()),
        (Some(4), Some("start as app\n"))
    );
}

#[test]
fn a_spawn_that_cannot_become_healthy_fails_with_the_log_and_leaves_nothing() {
    let machine = machine_with_base_image();
    machine.write(
        "app/Dockerfile",
        format!("FROM {BASE_IMAGE}\nHEALTHCHECK CMD false\nCMD echo no config; exit 2"),
    );
    let error = machine.failure("create --image ./app --wait-healthy");
    assert!(
        error.contains("exited with code 2") && error.contains("| no config"),
        "{error}"
    );
    assert!(
        machine
            .failure(&format!("create --image {BASE_IMAGE} --wait-healthy"))
            .contains("no HEALTHCHECK")
    );
    assert!(
        machine
            .failure("create --run-entrypoint")
            .contains("no ENTRYPOINT and no CMD")
    );
    assert_eq!(machine.sandbox_folders(), 0);
}
