//! Where caveats are shown, and how they steer `auto`.

use crate::common::ordinary_user::{Ids, ordinary_machine, without_root};
use crate::common::{Machine, host, json, test_image};

fn names(caveats: &serde_json::Value) -> Vec<&str> {
    let caveats = caveats.as_array().unwrap().iter();
    caveats.map(|caveat| caveat["name"].as_str().unwrap()).collect()
}

#[test]
fn a_caveat_is_in_doctor_in_the_info_and_on_stderr() {
    let machine = Machine::new();
    let doctor = json(machine.ok("doctor --backend gvisor --json", None));
    assert!(names(&doctor[0]["caveats"]).contains(&"mount_locks_and_events"));
    assert!(
        machine
            .ok("doctor --backend gvisor", None)
            .contains("caveat no_32_bit_programs: ")
    );

    let printed = |words: &str| {
        let stderr = String::from_utf8(
            machine
                .run(&format!("run --backend gvisor {words} -- true"), None)
                .stderr,
        )
        .unwrap();
        ["no_32_bit_programs", "mount_locks_and_events"].map(|name| stderr.matches(&format!("caveat {name}: ")).count())
    };
    machine.write("data/file", "");
    assert_eq!(printed(""), [1, 0]);
    for _ in 0..2 {
        assert_eq!(printed("--mount data:/data"), [0, 1]);
    }

    machine.create("--backend gvisor --mount data:/data");
    let listed = json(machine.ok("ls --backend gvisor --json", None));
    assert!(names(&listed[0]["caveats"]).contains(&"mount_locks_and_events"));
}

#[test]
fn with_one_id_apt_works_and_the_caveat_says_how_to_get_more() {
    let machine = ordinary_machine(&test_image());
    host(
        &machine,
        "mkdir -p repo package/DEBIAN package/opt; echo installed >package/opt/probe
        printf 'Package: probe\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: probe\n' >package/DEBIAN/control
        dpkg-deb --root-owner-group --build package repo/probe.deb; cd repo; apt-ftparchive packages . >Packages",
    );
    let script = "echo 'deb [trusted=yes] copy:/repo ./' >/etc/apt/sources.list
        apt-get -qq update && apt-get -qqy install probe >&2 && cat /opt/probe";
    let backend = if rustix::process::getuid().is_root() {
        "bubblewrap"
    } else {
        "bubblewrap?users=one"
    };
    let words = format!("run --backend {backend} --image image.tar --mount repo:/repo");
    let output = without_root(&machine, machine.command(&words, Some(script)), Ids::Single);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.stdout == b"installed\n" && stderr.contains("caveat single_user: "),
        "{output:?}"
    );
    assert!(
        stderr.contains("/etc/subuid") || backend.ends_with("users=one"),
        "{stderr}"
    );

    // No other backend is better for `nobody`, so `auto` comes back to bubblewrap.
    let output = without_root(
        &machine,
        machine.command("run --backend auto --image image.tar", Some("true")),
        Ids::Single,
    );
    assert!(output.status.success(), "{output:?}");
}
