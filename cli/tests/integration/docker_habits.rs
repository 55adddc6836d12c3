//! Names, id prefixes, variables, `exec -d`, `rm --all`, `df` and YAML: what a user of Docker types.
//!
//! A machine's backend is bubblewrap in a home of its own, so `rm --all` cannot reach another test's containers.

use std::io::{BufRead, BufReader};

use crate::common::{Machine, host, json, test_image, wait_until};

fn local_part(id: &str) -> &str {
    id.split_once('-').unwrap().1
}

fn utf16(text: &str) -> Vec<u8> {
    let with_mark = format!("\u{feff}{text}");
    with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn every_command_takes_a_name_or_the_start_of_an_id() {
    let machine = Machine::new();
    let id = machine.create(&format!("--name habits --persistent --image {}", test_image()));
    assert_eq!(json(machine.ok("ls --json", None))[0]["name"], "habits");
    let table = machine.ok("ps -a", None);
    assert!(
        table.contains(&format!("{id}  habits  running")) && !table.contains("sandkit.name"),
        "{table}"
    );

    machine.write("note:1", "first");
    machine.ok("cp note:1 habits:note", None);
    for reference in ["habits", &local_part(&id)[..4], &id[..14]] {
        assert_eq!(machine.ok(&format!("exec {reference} cat -- note"), None), "first");
        assert_eq!(machine.ok(&format!("cp {reference}:note -"), None), "first");
    }
    let snapshot = machine.id("snapshot habits");
    let short_snapshot = &snapshot["bubblewrap-snap-".len()..][..5];
    machine.ok("exec habits rm note", None);
    assert!(
        machine
            .ok(&format!("diff habits --since {short_snapshot}"), None)
            .contains("D /workspace/note")
    );
    machine.ok(&format!("restore habits {short_snapshot}"), None);
    for words in [
        "pause habits",
        "unpause habits",
        "export habits saved.tar",
        "stop habits",
    ] {
        machine.ok(words, None);
    }
    assert!(
        machine
            .failure("create --name habits")
            .contains(&format!("in use by {id}"))
    );
    machine.ok("start habits", None);

    let label = machine.label();
    machine.id("fork habits");
    machine.id("fork habits --name habits-fork");
    machine.id("migrate habits --to bubblewrap");
    machine.id(&format!("create -l {label} --from {short_snapshot}"));
    machine.create("--from saved.tar");
    assert!(
        machine
            .failure("fork habits -n 2 --name twins")
            .contains("cannot share one name")
    );
    assert!(
        machine
            .failure("migrate habits --to bubblewrap --name habits-fork")
            .contains("in use")
    );
    let listed = json(machine.ok("ls --json", None));
    let names = Vec::from_iter(
        listed
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|sandbox| sandbox["name"].as_str()),
    );
    assert_eq!(names, ["habits", "habits-fork"]);

    machine.ok(&format!("snapshots rm {short_snapshot}"), None);
    machine.ok("rm habits", None);
    assert!(
        machine
            .failure("rm habits")
            .contains("no sandbox has the name or id `habits`")
    );
    machine.ok("rm -f habits", None);
    machine.ok(&format!("rm {id}"), None);
    machine.ok("run --rm --name habits -- true", None);
}

#[test]
fn one_of_several_creates_at_once_gets_the_name() {
    let machine = Machine::new();
    machine.create("");
    let words = format!("create --name contested -l {}", machine.label());
    let children = [(); 4].map(|()| machine.command(&words, None).spawn().unwrap());
    let outputs = children.map(|child| child.wait_with_output().unwrap());
    assert_eq!(
        outputs.iter().filter(|output| output.status.success()).count(),
        1,
        "{outputs:?}"
    );
    assert_eq!(machine.listed().lines().count(), 2);
    assert_eq!(host(&machine, "ls home/state/names-v1"), "");
    for name in ["a/b", ".a", "modal-test", "docker-0123456789abcdef"] {
        assert!(
            machine
                .failure(&format!("create --name {name}"))
                .contains("invalid value")
        );
    }
    assert!(machine.failure("create -l sandkit.name=contested").contains("in use"));
}

#[test]
fn an_ambiguous_or_empty_prefix_removes_nothing() {
    let machine = Machine::new();
    // Two of any 17 ids start with the same hexadecimal digit.
    let mut ids = Vec::<String>::new();
    let (first, second) = loop {
        let id = machine.create("");
        let twin = ids
            .iter()
            .find(|other| local_part(other)[..1] == local_part(&id)[..1])
            .cloned();
        ids.push(id.clone());
        if let Some(twin) = twin {
            break (twin, id);
        }
    };
    let error = machine.failure(&format!("rm -f {}", &local_part(&first)[..1]));
    assert!(error.contains(&first) && error.contains(&second), "{error}");
    for text in ["", "bubblewrap", "bubblewrap-"] {
        let output = machine.command("rm", None).arg(text).output().unwrap();
        assert_eq!(output.status.code(), Some(125), "{text}");
    }
    assert_eq!(machine.listed().lines().count(), ids.len());
}

#[test]
fn a_name_that_is_gone_or_a_mistyped_prefix_deletes_no_other_sandbox() {
    let machine = Machine::new();
    let id = machine.create("");
    let short = &local_part(&id)[..2];
    let error = machine.failure(&format!("rm -f {short}"));
    assert!(error.contains("too short") && error.contains(&id), "{error}");
    assert!(machine.failure("rm bubblewrap-zz").contains("no sandbox has"));

    machine.create(&format!("--name {short}"));
    machine.ok(&format!("rm {short}"), None);
    assert_eq!(machine.listed().trim(), id);
    machine.ok(&format!("rm {}", &local_part(&id)[..3]), None);
    assert_eq!(machine.listed(), "");
}

#[test]
fn a_form_of_dockers_that_sandkit_lacks_is_refused_with_advice() {
    let machine = Machine::new();
    for (words, advice) in [
        ("rmi python", "sandkit images rm"),
        ("ps --filter label=a=b", "--label KEY=VALUE"),
        ("run -v data:/data:ro,z -- true", "SOURCE:/PATH:ro"),
    ] {
        let error = machine.failure(words);
        assert!(error.contains(advice), "{words}: {error}");
    }
}

#[test]
fn variables_have_dockers_format_and_precedence() {
    let machine = Machine::new();
    let id = machine.create("-e KEPT=spec -w /start");
    let text = "# note\r\n  A=file\r\nB=\"a=b\" $A\r\n\r\nC=first\r\nHOSTED\r\nABSENT\r\nDROPPED=file\r\n";
    machine.write("second.env", "C=second");
    let flags = "-e A=flag --env-file first.env --env-file second.env -e DROPPED -e PASSED";
    let script = r#"echo "$A|$B|$C|$HOSTED|${ABSENT-unset}|${DROPPED-unset}|$PASSED|$PWD""#;
    for (verb, content) in [
        ("run".to_owned(), format!("\u{feff}{text}").into_bytes()),
        (format!("exec {id}"), utf16(text)),
    ] {
        machine.write("first.env", content);
        let mut command = machine.command(&format!("{verb} {flags} -w /tmp"), Some(script));
        let output = command.env("HOSTED", "host").env("PASSED", "too").output().unwrap();
        assert_eq!(
            output.stdout, b"flag|\"a=b\" $A|second|host|unset|unset|too|/tmp\n",
            "{output:?}"
        );
    }
    for line in [
        "A B=hunter2",
        "=hunter2",
        "export A=hunter2",
        "A: hunter2",
        "A=hunter2\0",
    ] {
        machine.write("bad.env", format!("# note\n{line}\n"));
        let error = machine.failure("run --env-file bad.env -- true");
        assert!(
            error.contains("bad.env: line 2 ") && !error.contains("hunter2"),
            "{error}"
        );
    }
    assert!(!machine.failure("run -e =hunter2 -- true").contains("hunter2"));
    machine.write("quoted.env", "A='hunter2'");
    let stderr = machine
        .run(&format!("exec --env-file quoted.env {id} true"), None)
        .stderr;
    assert_eq!(
        stderr,
        b"sandkit: quoted.env: line 1: as in Docker, the value includes the quotes\n"
    );
}

#[test]
fn a_host_path_in_a_volume_flag_is_writable_unless_it_says_otherwise() {
    let machine = Machine::new();
    machine.write("shared/file", "old");
    machine.ok("run -q -v ./shared:/data", Some("echo new >/data/file"));
    assert!(
        !machine
            .run("run -v ./shared:/data:ro", Some("echo newer >/data/file"))
            .status
            .success()
    );
    assert_eq!(machine.read("shared/file"), "new\n");
    assert!(
        machine
            .failure("run -v ./shared:/data:z -- true")
            .contains("SOURCE:/PATH:ro")
    );
    assert!(
        machine
            .failure("run --rm -it python:3.12 bash")
            .contains("sandkit run --image IMAGE -- PROGRAM")
    );
}

#[test]
fn a_detached_command_outlives_the_program() {
    let machine = Machine::new();
    let id = machine.create("");
    machine.ok(&format!("exec {id} mkfifo gate"), None);
    let pid = machine.ok(
        &format!("exec -d -e A=1 {id}"),
        Some("read _ <gate; head -c 9000000 /dev/zero; echo $$ $A >done"),
    );
    machine.ok(&format!("exec {id}"), Some("echo >gate"));
    let expected = format!("{} 1\n", pid.trim());
    wait_until("the command's end", || {
        machine.run(&format!("cp {id}:done -"), None).stdout == expected.as_bytes()
    });

    assert!(json(machine.ok(&format!("exec -dt --json {id} true"), None))["pid"].is_u64());
    let missing = machine.run(&format!("exec -d {id} no-such-tool"), None);
    assert_eq!((missing.status.code(), &missing.stdout[..]), (Some(127), &b""[..]));
    assert!(String::from_utf8_lossy(&missing.stderr).contains("no-such-tool"));
    for flag in ["-i", "--forward 1:localhost:1"] {
        assert!(
            machine
                .failure(&format!("exec -d {flag} {id} true"))
                .contains("cannot be used with")
        );
    }
}

#[test]
fn rm_by_label_or_of_all_spares_a_running_programs_sandbox() {
    let machine = Machine::new();
    let stopped = machine.create(&format!("--persistent --image {} -l job=1", test_image()));
    machine.ok(&format!("stop {stopped}"), None);
    let [same_job, other_job] = ["-l job=1", "-l job=2"].map(|flags| machine.create(flags));
    let mut owner = machine
        .command("run -i -l job=1", Some("echo ready; cat"))
        .spawn()
        .unwrap();
    let mut output = BufReader::new(owner.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();

    assert_eq!(machine.ok("rm -l job=1 -l absent=1", None), "");
    assert_eq!(machine.ok("rm --label job=1", None), format!("{stopped}\n{same_job}\n"));
    let all = machine.run("rm --all", None);
    assert_eq!(all.stdout, format!("{other_job}\n").as_bytes());
    assert!(String::from_utf8_lossy(&all.stderr).contains("left 1 of another running program's"));
    assert!(owner.wait().unwrap().success());
    assert!(machine.failure("rm --all name").contains("cannot be used with"));
}

#[test]
fn rm_by_label_spares_another_homes_container() {
    let [mine, theirs] = [Machine::new(), Machine::new()];
    let flags = format!("--backend docker --image {} -l shared-{}", test_image(), mine.label());
    let own = mine.create(&format!("{flags} --persistent"));
    let other = theirs.create(&flags);
    mine.ok(&format!("stop {}", &own[..15]), None);
    let removed = mine.id(&format!("rm --backend docker --label shared-{}", mine.label()));
    assert_eq!(removed, own);
    assert_eq!(theirs.listed().trim(), other);
}

#[test]
fn df_agrees_with_du_and_counts_a_shared_layer_once() {
    const MEGABYTE: u64 = 1_000_000;
    let machine = Machine::new();
    let id = machine.create("-v data:/data");
    let fill =
        "head -c 4000000 /dev/urandom >file; head -c 2000000 /dev/urandom >/data/a; ln /data/a /data/b; sync -f /data";
    machine.ok(&format!("exec {id}"), Some(fill));
    for _ in 0..3 {
        machine.id(&format!("snapshot {id}"));
    }
    let megabytes_of = |name: &str| {
        let report = json(machine.ok("df --json", None));
        let categories = report["categories"].as_array().unwrap();
        let category = categories.iter().find(|category| category["name"] == name).unwrap();
        category["size"].as_u64().unwrap() / MEGABYTE
    };
    assert_eq!(["sandboxes", "volumes"].map(megabytes_of), [4, 2]);
    // The three snapshots share one layer, which may also have been unpacked.
    assert!((4..=8).contains(&megabytes_of("snapshots")));

    machine.ok("rm --all", None);
    let total = json(machine.ok("df --json", None))["total"].to_string();
    assert_eq!(
        host(&machine, "du -scB1 home/state home/cache | tail -n 1"),
        format!("{total}\ttotal\n")
    );
    assert!(machine.ok("df", None).contains("sandkit snapshots rm ID"));
}

#[test]
fn a_spec_in_yaml_gives_the_same_sandbox() {
    let machine = Machine::new();
    let yaml = "# note\r\n---\r\nworkdir: /w\r\nuser: 1234\r\nlifetime: 10m\r\nenv:\r\n  A: 007\r\n  B: no\r\n";
    let toml = "workdir = '/w'\nuser = 1234\nlifetime = '10m'\nenv = { A = '007', B = 'no' }";
    for (name, content) in [
        ("spec.yml", yaml.into()),
        ("spec", utf16(yaml)),
        ("spec.ini", toml.into()),
        (
            "list.yml",
            "workdir: /w\nuser: 1234\nlabels:\nenv:\n  - A=007\n  - B=no\n".into(),
        ),
    ] {
        machine.write(name, content);
        let printed = machine.ok(&format!("run --config {name}"), Some("echo $PWD $(id -u) $A $B"));
        assert_eq!(printed, "/w 1234 007 no\n");
    }
    for (name, content, cause) in [
        ("a.yaml", "image: host\nmemroy: 1GiB\n", "line 2"),
        ("a.yaml", "image: host\nuser: a\nmemory: lots\n", "line 3"),
        ("a.yaml", "image: host\nimage: other\n", "line 2"),
        ("a.yaml", "---\n", "empty"),
        ("a.yaml", "env:\n  DEBUG: true\n", "in quotes"),
        ("a.yaml", "env:\n  - DEBUG\n", "KEY=VALUE"),
        ("a.ini", "image = host\n", "it is INI"),
        ("a", "[sandbox]\nimage = host\n", "it is INI"),
        ("a", "<?xml version='1.0'?><spec/>", "it is XML"),
        ("a.json", "{\n  \"image\": \"host\" // note\n}", "JSON with comments"),
        ("a.yaml", "name: shop\nservices:\n  web: {}\n", "a compose file"),
        ("a", "# syntax=docker/dockerfile:1\nFROM python:3.12\n", "a Dockerfile"),
        (".env", "TOKEN=hunter2\n", "--env-file"),
        ("a.toml", "detached = true\n", "sandkit create"),
    ] {
        machine.write(name, content);
        let error = machine.failure(&format!("run --config {name} -- true"));
        assert!(error.contains(cause), "{content}: {error}");
    }
}

#[test]
fn ignore_rules_apply_to_a_tree_that_is_copied_in() {
    let machine = Machine::new();
    for name in ["app/main.py", "app/debug.log", "app/target/big"] {
        machine.write(name, "");
    }
    machine.write("app/.gitignore", "target/\n");
    let rules = "--gitignore --exclude *.log";
    assert_eq!(
        machine.ok(&format!("run --copy-in app:. {rules} -- ls"), None),
        "main.py\n"
    );
    let id = machine.create("");
    machine.ok(&format!("cp {rules} app {id}:"), None);
    assert_eq!(machine.ok(&format!("exec {id} ls"), None), "main.py\n");
    assert!(
        machine
            .failure(&format!("cp {rules} {id}: out"))
            .contains("only to what is copied into")
    );
}

#[test]
fn a_label_with_no_value_matches_any_value() {
    let machine = Machine::new();
    let labelled = machine.create("--label team=evals");
    let other = machine.create("");
    assert_eq!(machine.id("ls -q --label team"), labelled);
    assert_eq!(machine.id("ls -q --label team="), "");
    assert_eq!(machine.id("rm --label team"), labelled);
    assert_eq!(machine.id("ls -q"), other);
}
