//! The real Firecracker. These need KVM and root, so `scripts/test-microvm` runs them, one at a time.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use crate::common::{Machine, host, json};

const JAILED: &str = "firecracker?memory=128MiB";
const UNJAILED: &str = "firecracker?memory=128MiB&jailer=none";
/// Small, since making a disk of it is emulated too. Two files have owners and modes that only root could unpack.
const MAKE_IMAGE: &str = r#"mkdir -p root/bin root/etc root/tmp; cp /bin/busybox root/bin
    for name in $(busybox --list); do [ -e root/bin/$name ] || ln -s busybox root/bin/$name; done
    echo kept >root/etc/edited; echo gone >root/etc/deleted; echo hush >'root/etc/a "b"'; : >root/etc/program
    chown 12:34 root/etc/a* root/etc/program; chmod 0 root/etc/a*; chmod 4755 root/etc/program
    tar cf image.tar -C root ."#;

/// They share a home, which has the kernel.
fn machine() -> Machine {
    let mut machine = Machine::new();
    machine.home = std::env::var_os("SANDKIT_HOME")
        .expect("run scripts/test-microvm")
        .into();
    host(&machine, MAKE_IMAGE);
    machine
}

/// The pid, user and parent of each monitor.
fn monitors(machine: &Machine) -> Vec<Vec<String>> {
    let listed = host(
        machine,
        "ps -o pid=,uid=,ppid=,stat= -C firecracker | grep -v Z || true",
    );
    listed
        .lines()
        .map(|line| line.split_whitespace().map(String::from).collect())
        .collect()
}

fn await_nothing_left(machine: &Machine) {
    let start = Instant::now();
    while !monitors(machine).is_empty() || machine.sandbox_folders() > 0 {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "a monitor or its folder is left"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn it_declares_all_but_mounts_and_an_interface_and_says_whether_it_is_jailed() {
    for (backend, is_jailed) in [(JAILED, true), (UNJAILED, false)] {
        let machine = machine();
        let said = machine.ok(&format!("doctor --backend {backend}"), None);
        let absent: Vec<_> = said.lines().filter(|line| line.contains("cannot:")).collect();
        assert!(
            matches!(absent[..], [first, second] if first.contains("direct_network") && second.contains("mounts")),
            "{said}"
        );
        assert_eq!(said.contains("jailer: not in use"), !is_jailed, "{said}");
        let id = machine.create(&format!("--backend {backend} --image image.tar"));
        let listed = json(machine.ok("ls --json --backend firecracker", None));
        assert_eq!(listed[0]["default_limits"]["memory"], 128 << 20, "{listed}");
        machine.ok(
            &format!("exec {id}"),
            Some("ulimit -n 100000 && ! (echo h >/proc/sysrq-trigger)"),
        );
        assert_eq!(monitors(&machine)[0][1] != "0", is_jailed);
    }
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn a_process_is_forked_three_ways() {
    const COUNTER: &str = "mkfifo in out; (n=0; while read add <in; do n=$((n + add)); echo $n >out; done) &";
    let machine = machine();
    let add = |id: &str, number: usize| machine.ok(&format!("exec {id}"), Some(&format!("echo {number} >in; cat out")));
    let source = machine.create(&format!("--backend {JAILED} --image image.tar"));
    machine.ok(&format!("exec {source}"), Some(COUNTER));
    assert_eq!(add(&source, 100), "100\n");
    let clones = machine.ok(&format!("fork {source} -n 3 --backend {JAILED}"), None);
    let counts: Vec<_> = clones
        .lines()
        .chain([&*source])
        .enumerate()
        .map(|(index, id)| add(id, index + 1))
        .collect();
    assert_eq!(counts, ["101\n", "102\n", "103\n", "104\n"]);
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn a_sandbox_migrates_here_and_back() {
    const WORK: &str = "mkdir -p a/empty; seq 50000 >a/large; ln -s a/large link; chmod 751 a; echo more >>/etc/edited; rm /etc/deleted";
    const LISTING: &str =
        "for path in $(find /bin /etc/e* /etc/d* /tmp /workspace 2>/dev/null | sort); do echo $path; done |
        xargs stat -c '%N %F %a'; sha256sum /bin/busybox /etc/edited a/*e";
    let machine = machine();
    let listing = |id: &str| machine.ok(&format!("exec {id}"), Some(LISTING));
    let source = machine.create("--image image.tar");
    machine.ok(&format!("exec {source}"), Some(WORK));
    let there = machine.id(&format!("migrate {source} --to {JAILED}"));
    assert_eq!(listing(&there), listing(&source));
    machine.ok(&format!("exec {there}"), Some("echo new >a/made"));
    let back = machine.id(&format!("migrate {there} --to bubblewrap"));
    let arrived = listing(&back);
    assert!(arrived.contains("a/made") && !arrived.contains("deleted"), "{arrived}");
    assert_eq!(arrived, listing(&there));
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn nothing_outlives_a_killed_owner_or_a_killed_keeper() {
    let machine = machine();
    for backend in [JAILED, UNJAILED] {
        let words = format!("run --backend {backend} --image image.tar");
        let mut owner = machine.command(&words, Some("echo up; sleep 600")).spawn().unwrap();
        assert_eq!(
            BufReader::new(owner.stdout.as_mut().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap(),
            "up"
        );
        assert_eq!(monitors(&machine).len(), 1);
        owner.kill().unwrap();
        owner.wait().unwrap();
        await_nothing_left(&machine);
    }
    // A guest that runs notices by itself. One that stands still needs `gc`.
    let id = machine.create(&format!("--backend {JAILED} --image image.tar"));
    let monitor = &monitors(&machine)[0];
    host(&machine, &format!("kill -STOP {}; kill -9 {}", monitor[0], monitor[2]));
    assert!(machine.ok(&format!("gc --backend {JAILED}"), None).contains(&id));
    await_nothing_left(&machine);
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn later_starts_load_the_booted_machine_and_a_damaged_one_is_dropped() {
    let machine = machine();
    let run = format!("run --backend {JAILED} --image image.tar --cpus 2 --memory 100MiB --disk 50MiB");
    let size = "nproc; awk '/MemTotal/ { print ($2 > 102400 && $2 < 204800) }' /proc/meminfo; df -m / | awk '/overlay/ { print int($2 / 10) }'";
    host(&machine, "rm -rf $SANDKIT_HOME/cache/booted-v1");
    assert_eq!(
        [machine.ok(&run, Some(size)), machine.ok(&run, Some(size))],
        ["2\n1\n4\n"; 2]
    );
    host(&machine, "truncate -s 100 $SANDKIT_HOME/cache/booted-v1/*/state");
    assert!(machine.failure(&format!("{run} -- true")).contains("/snapshot/load"));
    machine.ok(&run, Some("true"));
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn a_guest_that_cannot_boot_shows_its_console() {
    let machine = machine();
    let without_drivers = machine.home.join("cache/kernels-v1/default/vmlinux");
    let said = machine.failure(&format!(
        "run --backend {JAILED}&kernel={} --image image.tar -- true",
        without_drivers.display()
    ));
    assert!(
        said.contains("its console ends") && said.contains("the kernel has no vsock"),
        "{said}"
    );
    await_nothing_left(&machine);
}

#[test]
#[ignore = "scripts/test-microvm runs it"]
fn an_ordinary_user_gets_the_images_owners() {
    let machine = machine();
    let line = r#"cp "$SANDKIT" sandkit; mkdir -m 700 own own/cache; cp -a $SANDKIT_HOME/cache/kernels-v1 own/cache; chown -R 65534 . own
        SANDKIT_HOME=$PWD/own setpriv --reuid 65534 --regid 65534 --groups $(stat -c %g /dev/kvm) ./sandkit run --json \
            --backend 'firecracker?memory=128MiB' --image image.tar -- sh -c 'stat -c "%u:%g %a" /etc/a* /etc/program /bin; cat /etc/a*'"#;
    assert_eq!(
        json(host(&machine, line))["stdout"],
        "12:34 0\n12:34 4755\n0:0 755\nhush\n"
    );
}
