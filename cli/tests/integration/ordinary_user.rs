//! The parts of the contract that the absence of root can affect, through `sandkit conformance`.

use crate::common::ordinary_user::{Ids, ordinary_machine, without_root};
use crate::common::{host, json, test_image};

/// Without root, bubblewrap also starts what reads the files. A stub fails that twice.
#[test]
fn a_host_mount_that_goes_meanwhile_costs_no_snapshot() {
    let machine = ordinary_machine(&test_image());
    let stub = format!(
        "#!/bin/sh\nPATH=/usr/bin:/bin\ncase \"$*\" in *' layer') echo >>{0}; [ $(wc -l <{0}) -gt 2 ] || \
         {{ echo 'bwrap: Unable to apply mount flags' >&2; exit 1; }};; esac\nexec bwrap \"$@\"\n",
        machine.path("tries").display()
    );
    machine.write("stub.txt", stub);
    host(&machine, "install stub.txt stub");
    let words = "conformance --quick --backend bubblewrap?program=stub&users=one snapshots::a_long_chain";
    let output = without_root(&machine, machine.command(words, None), Ids::Single);
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("1 passed, 0 failed"),
        "{output:?}"
    );
    assert!(machine.read("tries").len() > 2);
}

/// Without root there are other user ids, no cgroup, and a user namespace around whatever reads a sandbox's files.
const AFFECTED_GROUPS: &str = "archives:: capabilities:: diff:: files:: isolation:: limits:: mounts:: snapshots:: users:: \
     persistence::a_copy rollbacks::the_files snapshot_series::each_step";
/// The reasons for which any backend may skip a check without root.
const EXCUSES: [&str; 4] = [
    "_limit`",
    "`privilege_escalation`",
    "`memory_snapshot`",
    "requires none",
];

/// Runs those groups with more `arguments`. Every check must pass, or be skipped with an excuse.
fn assert_contract_holds(ids: Ids, arguments: &str, more_excuses: &[&str]) {
    let machine = ordinary_machine(&test_image());
    let command = machine.command(
        &format!("conformance --quick --json {AFFECTED_GROUPS} {arguments}"),
        None,
    );
    let report = json(without_root(&machine, command, ids).stdout);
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
    assert_contract_holds(
        Ids::Single,
        "transparent_egress::each_lookup",
        &["`several_users`", "no files in /etc/apt"],
    );
}

#[test]
fn the_contract_holds_with_subordinate_ids() {
    assert_contract_holds(
        Ids::Subordinate,
        "--image image.tar forks:: images:: lifetime:: pause:: secrets:: detached_egress:: groups:: transparent_egress:: terminal:: trees:: commits::",
        &[],
    );
}

#[test]
fn the_contract_holds_without_overlay_flags() {
    assert_contract_holds(
        Ids::Single,
        "--image image.tar --backend bubblewrap?program=old-bwrap images::",
        &["`several_users`"],
    );
}

#[test]
fn the_contract_holds_on_gvisor() {
    let excuses = [
        "`user`",
        "`several_users`",
        "`terminal`",
        "host's kernel",
        "no extended attributes",
    ];
    assert_contract_holds(
        Ids::Single,
        "--image image.tar --backend gvisor images:: lifetime:: pause:: groups::members_reach",
        &excuses,
    );
}

#[test]
fn with_subordinate_ids_a_mount_belongs_to_the_sandboxs_user_and_nothing_is_left_behind() {
    let machine = ordinary_machine(&test_image());
    host(&machine, "mkdir -m 700 data; chown --reference . data");
    let run = |words: &str, script| {
        let output = without_root(&machine, machine.command(words, script), Ids::Subordinate);
        assert!(output.status.success(), "{words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let script = "touch /data/new; stat -c %U:%G /data/new / /etc/shadow /home/user; stat -c %a /usr/bin/passwd";
    assert_eq!(
        run("run --image image.tar --user user --mount data:/data:rw", Some(script)),
        "user:user\nroot:root\nroot:shadow\nuser:user\n4755\n"
    );
    assert_eq!(host(&machine, "stat -c %u data/new"), host(&machine, "stat -c %u ."));

    // A keeper that is killed leaves files of other ids, which `gc` must remove.
    let id = run("create --image image.tar", None);
    run(&format!("exec {id}"), Some("install -d -o mail -m 700 a a/b"));
    let log = format!("home/state/bubblewrap/{}/keeper.log", id.trim());
    host(
        &machine,
        &format!("kill -9 $(sed -n 's/.*the keeper has pid //p' {log})"),
    );
    // The killed keeper's lock goes a moment after the signal.
    let has_gone = |_| !run("gc", None).is_empty();
    assert!((0..100).any(has_gone) && machine.sandbox_folders() == 0);
    run("images prune", None);
    assert_eq!(host(&machine, "find home -uid +299999"), "");
}
