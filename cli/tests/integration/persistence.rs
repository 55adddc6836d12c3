//! Sandboxes that outlive their processes, and what is said of those that have ended.

use crate::common::{BACKENDS, Machine, host, json, test_image, wait_until};

/// Sends SIGKILL to every process of the sandbox, its keeper first, as a power failure would end them.
fn crash(machine: &Machine, id: &str) {
    let kill_container = format!(
        "container=$(docker ps --quiet --filter label=sandkit.id={id})
        kill -KILL $(docker inspect --format '{{{{.State.Pid}}}}' $container); echo killed"
    );
    let kill_keeper_and_all_below = format!(
        r#"tree() {{ echo $1; for child in $(pgrep -P $1); do tree $child; done; }}
        for keeper in $(pgrep -f "^$SANDKIT_HOME/.* keeper"); do
            if ls -l /proc/$keeper/fd | grep -q '/{id}$'; then kill -KILL $(tree $keeper) || :; echo killed; fi
        done"#
    );
    let is_docker = id.starts_with("docker");
    let killed = host(
        machine,
        if is_docker {
            &kill_container
        } else {
            &kill_keeper_and_all_below
        },
    );
    assert_ne!(killed, "");
}

fn is_stopped(machine: &Machine, backend: &str) -> bool {
    let listing = machine.ok(&format!("ls --backend {backend} --label {}", machine.label()), None);
    listing.contains("stopped")
}

#[test]
fn every_file_is_back_after_a_crash_and_a_gc() {
    let describe = "find . /etc/passwd -type f | sort | xargs cksum; ls /etc/apt || :; cat /shared/file; echo $A";
    for backend in BACKENDS {
        let machine = Machine::new();
        machine.write("shared/file", "mounted\n");
        let image = test_image();
        let id = machine.create(&format!(
            "--backend {backend} --image {image} --persistent --env A=1 --mount ./shared:/shared"
        ));
        let work = "seq 200 | split -l 1; head -c 3000000 /dev/urandom >large; echo >>/etc/passwd; rm -r /etc/apt
            setsid sleep 600 >/dev/null 2>&1 &";
        machine.ok(&format!("exec {id}"), Some(work));
        let before = machine.ok(&format!("exec {id}"), Some(describe));

        crash(&machine, &id);
        wait_until("the sandbox to be stopped", || is_stopped(&machine, backend));
        machine.ok(&format!("gc --backend {backend}"), None);
        let refusal = machine.failure(&format!("exec {id} -- true"));
        assert!(refusal.contains("stopped") && refusal.contains("start"), "{refusal}");

        host(&machine, "mv shared moved");
        assert!(machine.failure(&format!("start {id}")).contains("shared"));
        host(&machine, "mv moved shared");

        machine.ok(&format!("start {id}"), None);
        assert_eq!(machine.ok(&format!("exec {id}"), Some(describe)), before, "{backend}");
        assert!(!is_stopped(&machine, backend));
        machine.ok(&format!("stop {id}"), None);
        machine.ok(&format!("rm {id}"), None);
        assert_eq!((machine.listed(), machine.sandbox_folders()), (String::new(), 0));
    }
}

#[test]
fn a_sandbox_that_is_gone_says_why() {
    for backend in BACKENDS {
        let machine = Machine::new();
        let words = format!("--backend {backend} --image {}", test_image());
        let [torn_down, crashed] = [(); 2].map(|()| machine.create(&words));
        let expired = machine.create(&format!("{words} --lifetime 5s"));
        machine.ok(&format!("rm {torn_down}"), None);
        crash(&machine, &crashed);
        wait_until("both to end", || machine.listed().is_empty());
        machine.ok(&format!("gc --backend {backend}"), None);

        let unknown = format!("{backend}-0123456789abcdef");
        for (id, cause) in [
            (torn_down, "torn down"),
            (crashed, if backend == "docker" { "crashed" } else { "was killed" }),
            (expired, "lifetime"),
            (unknown, "never existed"),
        ] {
            let refusal = machine.failure(&format!("exec {id} -- true"));
            assert!(refusal.contains(cause), "{backend}, {cause}: {refusal}");
        }
    }
}

#[test]
fn a_step_is_undone_and_the_result_becomes_an_image() {
    let machine = Machine::new();
    machine.write("cover/file", "");
    let id = machine.create(&format!("--image {} --mount ./cover:/etc/apt", test_image()));
    machine.ok(&format!("exec {id}"), Some("echo good >state"));
    let snapshot = machine.id(&format!("snapshot {id} --label step=1 --lifetime 1h"));
    machine.ok(&format!("exec {id}"), Some(r#"echo bad >state; rm /usr/bin/tac; mkfifo pipe; python3 -c 'import os; os.setxattr(".", "user.a", b"1")'"#));
    machine.id(&format!("snapshot {id} --label step=2"));
    let listed = json(machine.ok("snapshots --label step=1 --json", None));
    assert_eq!(
        (listed.as_array().unwrap().len(), &listed[0]["id"]),
        (1, &snapshot.clone().into())
    );

    machine.ok(&format!("restore {id} {snapshot}"), None);
    let look = "ls; python3 -c 'import os; print(os.listxattr())'";
    assert_eq!(machine.ok(&format!("exec {id}"), Some(look)), "state\n[]\n");
    // No registry has this host, so a name that sandkit failed to find reaches nobody.
    machine.ok(&format!("commit {id} localhost:1/prepared"), None);
    for backend in BACKENDS {
        let run = format!("run --backend {backend} --image localhost:1/prepared");
        assert_eq!(
            machine.ok(&run, Some("tac state; test -d /etc/apt/apt.conf.d")),
            "good\n"
        );
    }
    machine.ok("images rm localhost:1/prepared", None);
    machine.ok("images prune", None);
    // A prune on Docker would reach the other tests' images.
    host(
        &machine,
        "docker rmi $(docker images --quiet --filter label=sandkit.source=localhost:1/prepared)",
    );
    assert!(!machine.ok("images", None).contains("prepared"));
}
