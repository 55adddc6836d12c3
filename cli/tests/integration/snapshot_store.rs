//! What snapshots cost on disk, and what happens when their files are damaged.

use crate::common::{BACKENDS, Machine, host, test_image};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn state_kib(machine: &Machine) -> u64 {
    host(machine, "du -sk home/state | cut -f1").trim().parse().unwrap()
}

#[test]
fn later_snapshots_and_forks_store_only_their_changes() {
    const DATA_KIB: u64 = 20 << 10;
    for backend in BACKENDS {
        let machine = Machine::new();
        let id = machine.create(&format!("--backend {backend} --image {}", test_image()));
        machine.ok(
            &format!("exec {id}"),
            Some(&format!("head -c {DATA_KIB}K /dev/urandom >large")),
        );
        let mut snapshots = vec![machine.id(&format!("snapshot {id}"))];
        let with_first = state_kib(&machine);
        for step in 1..=3 {
            machine.ok(&format!("exec {id}"), Some(&format!("echo {step} >step")));
            snapshots.push(machine.id(&format!("snapshot {id}")));
        }
        let clones = machine.ok(&format!("fork {id} -n 2 --kind files"), None);
        assert!(state_kib(&machine) < with_first + DATA_KIB / 4, "{backend}");

        machine.ok(&format!("snapshots rm {}", snapshots.join(" ")), None);
        for clone in clones.lines() {
            let seen = machine.ok(&format!("exec {clone}"), Some("cat step; du -k --apparent-size large"));
            assert_eq!(seen, format!("3\n{DATA_KIB}\tlarge\n"));
        }
        machine.ok(&format!("rm {id} {clones}"), None);
        assert!(state_kib(&machine) < DATA_KIB / 4, "{backend}");
    }
}

fn snapshot_of_a_balance(machine: &Machine) -> String {
    let id = machine.create("");
    machine.ok(&format!("exec {id}"), Some("echo balance=100 >account"));
    let snapshot = machine.id(&format!("snapshot {id}"));
    machine.ok(&format!("rm {id}"), None);
    snapshot
}

#[test]
fn a_changed_byte_is_repaired_or_refused() {
    let machine = Machine::new();
    let run = format!("run --from {} -- cat account", snapshot_of_a_balance(&machine));
    let damage = |folder: &str| {
        let change = "sed s/=100/=900/ $file >changed; cat changed >$file";
        let line = format!("for file in $(grep -rl balance=100 home/state/{folder}); do {change}; echo done; done");
        assert_ne!(host(&machine, &line), "");
    };
    damage("layers-v1/*/*/files");
    assert_eq!(machine.ok(&run, None), "balance=100\n");

    damage("layers-v1/*/*/files");
    damage("snapshots-v1");
    let refusal = machine.failure(&run);
    assert!(refusal.contains("damaged"), "{refusal}");
}

#[test]
fn a_snapshot_with_a_damaged_manifest_is_named_and_can_be_deleted() {
    let machine = Machine::new();
    let snapshot = snapshot_of_a_balance(&machine);
    host(&machine, "truncate -s 100 home/state/snapshots-v1/*/snapshot.json");
    let listed = machine.run("snapshots", None);
    assert!(
        String::from_utf8_lossy(&listed.stderr).contains(&snapshot),
        "{listed:?}"
    );
    machine.ok(&format!("snapshots rm {snapshot}"), None);
    assert_eq!(
        host(
            &machine,
            "find home/state/snapshots-v1 home/state/layers-v1 -mindepth 1"
        ),
        ""
    );
}

#[test]
fn a_snapshot_is_not_charged_to_a_commands_timeout() {
    let machine = Machine::new();
    let id = machine.create("");
    machine.ok(&format!("exec {id}"), Some("head -c 200M /dev/urandom >large"));
    // The client stalls while it holds the sandbox, for longer than the command may take.
    let line = format!(
        "$SANDKIT exec --timeout 5s {id} -- sh -c 'touch started; until [ -e go ]; do sleep 0.01; done' & command=$!
        until $SANDKIT exec {id} -- test -e started; do :; done
        $SANDKIT snapshot {id} >/dev/null & client=$!
        until find home/state/snapshots-v1 -size +1M | grep -q .; do :; done 2>/dev/null
        kill -STOP $client; sleep 6; kill -KILL $client
        $SANDKIT exec {id} -- touch go; wait $command; echo ended"
    );
    assert_eq!(host(&machine, &line), "ended\n");
}

/// The fixture is never made again: it stands for what users have stored.
#[test]
fn version_2_opens_whole() {
    let machine = Machine::new();
    host(
        &machine,
        &format!("mkdir -p home/state; cp -r {FIXTURES}/snapshots-v2 home/state/snapshots-v1"),
    );
    assert_eq!(
        machine.ok("snapshots --quiet --label kept=yes", None),
        "bubblewrap-snap-v2\n"
    );
    let look = "echo $GREETING *; cat first link; stat -c '%s %h %a %Y' first; tail -c 4 sparse; test ! -e /etc/group";
    for backend in ["bubblewrap", "gvisor"] {
        assert_eq!(
            machine.ok(
                &format!("run --backend {backend} --from bubblewrap-snap-v2"),
                Some(look)
            ),
            "hello first link same sparse\none\none\n4 2 750 1000000000\nend\n"
        );
    }
}
