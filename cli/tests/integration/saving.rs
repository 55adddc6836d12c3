//! The commands for snapshots and archives, and what earlier releases stored.

use crate::common::{BACKENDS, Machine, host, json, test_image};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

#[test]
fn a_sandbox_is_paused_saved_compared_and_forked() {
    let machine = Machine::new();
    let id = machine.create("");
    machine.ok(
        &format!("exec {id}"),
        Some("head -c 5000000 /dev/urandom >large; mkfifo pipe"),
    );
    machine.ok(&format!("pause {id}"), None);
    assert!(
        machine.ok("ls", None).contains("paused") && machine.failure(&format!("exec {id} -- true")).contains("paused")
    );
    let taken = machine.run(&format!("snapshot {id}"), None);
    assert!(
        String::from_utf8_lossy(&taken.stderr).contains("/workspace/pipe is left out"),
        "{taken:?}"
    );
    let snapshot = String::from_utf8(taken.stdout).unwrap();
    assert_eq!(machine.ok("snapshots --quiet", None), snapshot);
    assert_eq!(json(machine.ok("snapshots --json", None))[0]["source"], id);

    machine.ok(&format!("resume {id}"), None);
    machine.ok(&format!("exec {id}"), Some("rm large; touch new; echo >>/etc/passwd"));
    assert_eq!(
        machine.ok(&format!("diff {id}"), None),
        "C /etc/passwd\nA /workspace/new\n"
    );
    let since = json(machine.ok(&format!("diff {id} --json --since {snapshot}"), None));
    assert_eq!(
        since[1],
        serde_json::json!({ "kind": "deleted", "path": "/workspace/large" })
    );

    let clones = machine.ok(&format!("fork {id} -n 3 --env A=1"), None);
    let seen: Vec<_> = clones
        .lines()
        .map(|clone| machine.ok(&format!("exec {clone}"), Some("echo $A *")))
        .collect();
    assert_eq!(seen, ["1 new\n"; 3]);
    let restored = machine.create(&format!("--backend gvisor --from {snapshot}"));
    assert!(restored.starts_with("gvisor"));

    machine.ok(&format!("snapshots rm {snapshot}"), None);
    assert_eq!(host(&machine, "ls -A home/state/snapshots-v1"), "");
    assert_eq!(
        machine.ok(&format!("exec {restored}"), Some("wc -c <large")),
        "5000000\n"
    );
}

#[test]
fn another_base_image_is_refused_and_folders_suit_any() {
    let machine = Machine::new();
    let id = machine.create("--image host");
    machine.ok(&format!("exec {id}"), Some("echo kept >file"));
    machine.ok(&format!("export {id} layer"), None);
    machine.ok(&format!("export {id} folders --path ."), None);
    let snapshot = machine.id(&format!("snapshot {id}"));
    machine.ok(&format!("rm {id}"), None);
    for backend in BACKENDS {
        let other = format!("--backend {backend} --image {}", test_image());
        assert_eq!(
            machine.ok(&format!("run {other} --from folders -- cat file"), None),
            "kept\n"
        );
        for saved in ["layer", &snapshot] {
            let refusal = machine.failure(&format!("create --label {} {other} --from {saved}", machine.label()));
            assert!(refusal.contains("another base image: `host`"), "{refusal}");
        }
    }
    assert_eq!((machine.listed(), machine.sandbox_folders()), (String::new(), 0));
}

#[test]
fn an_archive_opens_with_plain_tools_and_any_damage_is_refused() {
    let machine = Machine::new();
    let opened = host(
        &machine,
        &format!("tar xf {FIXTURES}/layer-v1.sandkit; sha256sum -c SHA256SUMS; tar tf files.tar"),
    );
    assert!(
        opened.contains("files.tar: OK") && opened.contains("etc/.wh.group"),
        "{opened}"
    );
    let whole = std::fs::read(format!("{FIXTURES}/layer-v1.sandkit")).unwrap();
    // From past the first name, which is how an archive is known.
    for place in (10..whole.len()).step_by(131) {
        machine.write("damaged", &whole[..place]);
        let refusal = machine.failure("create --from damaged");
        assert!(refusal.contains("cut short"), "cut at {place}: {refusal}");
        machine.write(
            "damaged",
            [&whole[..place], &[whole[place] ^ 1], &whole[place + 1..]].concat(),
        );
        let refusal = machine.failure("create --from damaged");
        assert!(refusal.contains("corrupt"), "changed at {place}: {refusal}");
    }
    assert_eq!(machine.sandbox_folders(), 0);
}

/// The fixtures are never made again: they stand for what users have stored.
#[test]
fn version_1_opens_whole() {
    let machine = Machine::new();
    host(
        &machine,
        &format!("mkdir -p home/state; cp -r {FIXTURES}/snapshots-v1 home/state"),
    );
    let look = r#"echo $GREETING $PWD; ./run; readlink link; stat -c '%n %a %Y' run empty; cat hooked"#;
    let folder = "hello /work\nran\nrun\nrun 750 1000000000\nempty 700 1000000000\nhooked\n";
    for backend in ["bubblewrap", "gvisor"] {
        for saved in [format!("{FIXTURES}/layer-v1.sandkit"), "bubblewrap-snap-v1".into()] {
            let seen = machine.ok(
                &format!("run --backend {backend} --from {saved}"),
                Some(&format!("{look}; tail -n 1 /etc/passwd; test ! -e /etc/group")),
            );
            assert_eq!(seen, format!("{folder}added:x:7:7::/:/bin/sh\n"));
        }
    }
    for backend in BACKENDS {
        let words = format!(
            "run --backend {backend} --image {} --from {FIXTURES}/folders-v1.sandkit",
            test_image()
        );
        assert_eq!(machine.ok(&words, Some(look)), folder);
    }
}

#[test]
fn an_archive_cannot_help_itself_to_a_folder_of_the_host() {
    let machine = Machine::new();
    let forge = format!(
        r#"mkdir private; cp /bin/busybox private; tar xf {FIXTURES}/folders-v1.sandkit
        sed -i "s|\"image\": \"host\"|\"image\": \"$PWD/private\"|" manifest.json
        sha256sum files.tar manifest.json >SHA256SUMS; tar cf forged files.tar manifest.json SHA256SUMS"#
    );
    host(&machine, &forge);
    let refusal = machine.failure("run --from forged -- /busybox true");
    assert!(refusal.contains("another base image"), "{refusal}");
    assert_eq!(machine.ok("run --from forged --image host -- ./run", None), "ran\n");
}

#[test]
fn an_archive_cannot_write_through_a_link_of_its_own() {
    let machine = Machine::new();
    let forge = format!(
        "tar xf {FIXTURES}/folders-v1.sandkit; mkdir -p mounted first/work second/work/link
        ln -s /data first/work/link; touch second/work/link/planted
        tar cf files.tar --owner=0 --group=0 -C first work -C ../second work/link/planted
        sha256sum files.tar manifest.json >SHA256SUMS; tar cf forged files.tar manifest.json SHA256SUMS"
    );
    host(&machine, &forge);
    assert!(
        machine
            .failure("run --from forged --mount ./mounted:/data:rw -- true")
            .contains("out of place")
    );
    assert_eq!(host(&machine, "ls mounted"), "");
}

#[test]
fn a_fork_during_a_copy_has_no_half_file() {
    let machine = Machine::new();
    let id = machine.create("");
    // The uploader is stopped as soon as anything has arrived.
    let clone = host(
        &machine,
        &format!(
            r#"mkdir source; truncate -s 1G source/large
            $SANDKIT cp source {id}:/data & uploader=$!
            $SANDKIT exec {id} -- sh -c 'until [ -n "$(ls -A /data 2>/dev/null)" ]; do :; done'
            kill -STOP $uploader; $SANDKIT fork {id} --kind files || :; kill -KILL $uploader"#
        ),
    );
    let sizes = machine.ok(&format!("exec {clone}"), Some("find /data -type f -printf %s"));
    assert!(sizes.is_empty() || sizes == (1 << 30).to_string(), "{sizes}");
}

#[test]
fn the_agents_memory_does_not_grow_with_a_snapshot_on_docker() {
    const MAX_GROWTH_KIB: u64 = 4 << 10;
    let machine = Machine::new();
    let id = machine.create(&format!("--backend docker --image {}", test_image()));
    // 8 MiB of paths.
    let make_files = "folder=$(printf '%0250d/' $(seq 14)); mkdir -p $folder; cd $folder; seq 2400 | xargs touch";
    machine.ok(&format!("exec {id}"), Some(make_files));
    let peak_kib = || {
        let peak = machine.ok(&format!("exec {id}"), Some("grep VmHWM /proc/1/status | tr -dc 0-9"));
        peak.parse::<u64>().unwrap()
    };
    let before = peak_kib();
    let snapshot = machine.id(&format!("snapshot {id}"));
    let growth = peak_kib() - before;
    assert!(growth < MAX_GROWTH_KIB, "{growth} KiB");
    let restored = format!("run --backend docker --from {snapshot}");
    assert_eq!(machine.ok(&restored, Some("find -type f | wc -l")), "2400\n");
}
