//! `--volume` and `volumes`.

use crate::common::busybox::{BASE_IMAGE, machine_with_base_image};
use crate::common::{BACKENDS, Machine, host, json};

#[test]
fn sandboxes_of_any_user_and_backend_share_a_volume() {
    let machine = machine_with_base_image();
    let users = ["root", "app", "4321"];
    let mut printed = String::new();
    for (backend, user) in BACKENDS.into_iter().zip(users) {
        let words = format!("run --backend {backend} --image {BASE_IMAGE} --user {user} --volume pip:/cache");
        let script = "umask 077; mkdir -p /cache/http; id -u >>/cache/http/users; cat /cache/http/users";
        printed = machine.ok(&words, Some(script));
    }
    assert_eq!(printed, "0\n1000\n4321\n");
    assert_eq!(json(machine.ok("volumes --json", None))[0]["name"], "pip");
    machine.ok("volumes rm pip", None);
    assert_eq!(machine.ok("volumes --json", None), "[]\n");
}

#[test]
fn an_empty_volume_gets_what_the_image_has_there() {
    let machine = machine_with_base_image();
    let run = |volume: &str, script| machine.ok(&format!("run --image {BASE_IMAGE} --volume {volume}"), Some(script));
    assert_eq!(run("data:/data", "cat /data/folder/inner; rm /data/old"), "inner\n");
    assert_eq!(run("data:/data:ro", "ls /data"), "folder\n");
    assert_eq!(run("home:/home/app", "stat -c %U /home/app"), "app\n");
    assert!(
        machine
            .failure("create --volume a/b:/data")
            .contains("start a host path")
    );
    assert!(
        machine
            .failure("volumes create ../escape")
            .contains("cannot be the name of a volume")
    );
}

#[test]
fn a_volume_of_version_1_opens() {
    let machine = Machine::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/volume-v1");
    host(
        &machine,
        &format!("mkdir -p home/state/volumes-v1; cp -r {fixture} home/state/volumes-v1/old"),
    );
    assert_eq!(json(machine.ok("volumes --json", None))[0]["labels"]["team"], "evals");
    assert_eq!(machine.ok("run --volume old:/old", Some("cat /old/note")), "kept\n");
}
