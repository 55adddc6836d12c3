//! The parts of the contract that the absence of root can affect, through `sandkit conformance`.

use std::os::unix::process::CommandExt;
use std::process::{Command, Output};

use crate::common::{Machine, host, json};

const NOBODY: u32 = 65534;

/// Has copies of its programs and its image, since the originals may be where only root can read.
fn ordinary_machine() -> Machine {
    let mut machine = Machine::new();
    let copies =
        "cp \"$SANDKIT\" sandkit; cp \"$SANDKIT_TEST_IMAGE\" image.tar; cp \"$SANDKIT_TEST_OLD_BWRAP\" old-bwrap";
    host(
        &machine,
        &format!("{copies}; [ $(id -u) != 0 ] || chown {NOBODY}:{NOBODY} ."),
    );
    machine.program = machine.path("sandkit");
    machine
}

fn without_root(mut command: Command) -> std::io::Result<Output> {
    if rustix::process::getuid().is_root() {
        command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/bin:/bin");
    }
    command.output()
}

/// Without root, bubblewrap also starts what reads the files. A stub fails that twice.
#[test]
fn a_host_mount_that_goes_meanwhile_costs_no_snapshot() {
    let machine = ordinary_machine();
    let stub = format!(
        "#!/bin/sh\nPATH=/usr/bin:/bin\ncase \"$*\" in *' layer') echo >>{0}; [ $(wc -l <{0}) -gt 2 ] || \
         {{ echo 'bwrap: Unable to apply mount flags' >&2; exit 1; }};; esac\nexec bwrap \"$@\"\n",
        machine.path("tries").display()
    );
    machine.write("stub.txt", stub);
    host(&machine, "install stub.txt stub");
    let words = "conformance --quick --backend bubblewrap?program=stub snapshots::a_long_chain";
    let output = without_root(machine.command(words, None)).unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("1 passed, 0 failed"),
        "{output:?}"
    );
    assert!(machine.read("tries").len() > 2);
}

/// Without root there is one user id, no cgroup, and a user namespace around whatever reads a sandbox's files.
const AFFECTED_GROUPS: &str =
    "archives:: capabilities:: diff:: files:: isolation:: limits:: mounts:: snapshots:: users::";
/// The reasons for which any backend may skip a check without root.
const EXCUSES: [&str; 4] = ["_limit`", "`several_users`", "`memory_snapshot`", "requires none"];

/// Runs those groups with more `arguments`. Every check must pass, or be skipped with an excuse.
fn assert_contract_holds(arguments: &str, more_excuses: &[&str]) {
    let machine = ordinary_machine();
    let command = machine.command(
        &format!("conformance --quick --json {AFFECTED_GROUPS} {arguments}"),
        None,
    );
    let report = json(without_root(command).unwrap().stdout);
    for check in report["checks"].as_array().unwrap() {
        let reason = check["reason"].as_str().unwrap_or_default();
        let is_excused = EXCUSES.iter().chain(more_excuses).any(|excuse| reason.contains(excuse));
        assert!(
            check["result"] == "passed" || (check["result"] == "skipped" && is_excused),
            "{check}"
        );
    }
    assert!(
        report["passed"].as_u64().unwrap() > 45 && report["quick"] == true,
        "{report}"
    );
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn the_contract_holds_on_the_host_image() {
    assert_contract_holds("", &["no files in /etc/apt"]);
}

#[test]
fn the_contract_holds_on_an_image() {
    assert_contract_holds(
        "--image image.tar forks:: images:: lifetime:: pause:: secrets:: terminal:: trees::",
        &[],
    );
}

#[test]
fn the_contract_holds_without_overlay_flags() {
    assert_contract_holds("--image image.tar --backend bubblewrap?program=old-bwrap images::", &[]);
}

#[test]
fn the_contract_holds_on_gvisor() {
    let excuses = ["`user`", "`terminal`", "host's kernel", "no extended attributes"];
    assert_contract_holds(
        "--image image.tar --backend gvisor images:: lifetime:: pause::",
        &excuses,
    );
}
