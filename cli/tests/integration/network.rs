//! Real tools through the proxy, secrets and the record, from the command line. Every server is on the loopback.

use crate::common::index::{Index, TOKEN};
use crate::common::{BACKENDS, Machine, host, json, test_image};

#[test]
fn curl_git_pip_and_apt_work_in_a_detached_sandbox() {
    let machine = Machine::new();
    let index = Index::start(&machine, &[]);
    let (port, image) = (index.port, test_image());
    let script = format!(
        "set -e; index=host.sandkit.internal:{port}
        curl -fsS http://$index/page; curl -fsS http://localhost:5432/page
        git clone -q http://$index/repo.git; cat repo/file
        pip install -q --target . --trusted-host $index -i http://$index/simple tiny; python3 tiny.py
        rm -f /etc/apt/sources.list.d/*; echo \"deb [trusted=yes] http://$index/apt ./\" >/etc/apt/sources.list
        apt-get -qq update; apt-get -qq install tiny >/dev/null; cat /opt/tiny
        curl -sS http://refused.invalid/"
    );
    for backend in BACKENDS.into_iter().chain(["bubblewrap?users=one"]) {
        let id = machine.create(&format!("--backend {backend} --image {image} --allow 127.0.0.1:{port}"));
        let said = machine.ok(
            &format!("exec --forward 5432:host.sandkit.internal:{port} {id}"),
            Some(&script),
        );
        let refusal = "sandkit refused refused.invalid:80: it is not on the sandbox's allow-list";
        assert_eq!(
            said,
            format!("page\npage\ncloned\ninstalled\nunpacked\n{refusal}\n"),
            "{backend}"
        );
    }
}

#[test]
fn a_secret_logs_each_tool_in_and_is_never_stored() {
    let machine = Machine::new();
    let index = Index::start(&machine, &["index.pem", "index.key"]);
    let (port, image, secret) = (index.port, test_image(), "--secret TOKEN@host.sandkit.internal");
    let script = format!(
        "set -e; index=https://me:$TOKEN@host.sandkit.internal:{port}/private
        curl -fsS $index/page; git clone -q $index/repo.git; cat repo/file
        pip install -q --target . -i $index/simple tiny; python3 tiny.py"
    );
    let with_value = |words: &str, script: Option<&str>| {
        let mut command = machine.command(words, script);
        let output = command
            .env("TOKEN", TOKEN)
            .env("SSL_CERT_FILE", machine.path("served/authority.pem"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(
        machine
            .failure(&format!("create {secret}"))
            .contains("needs the variable TOKEN")
    );
    assert!(
        !machine
            .failure(&format!("create --secret TOKEN={TOKEN}@a.invalid"))
            .contains(TOKEN)
    );
    machine.create("");
    for backend in BACKENDS {
        let flags = format!(
            "--backend {backend} --image {image} --allow 127.0.0.1:{port} --label {}",
            machine.label()
        );
        let id = with_value(&format!("create {flags} {secret}"), None).trim().to_owned();
        assert_eq!(
            with_value(&format!("exec {secret} {id}"), Some(&script)),
            "page\ncloned\ninstalled\n",
            "{backend}"
        );
        // The sandbox's router has kept the value, and a fork by another client does not get it.
        let fetch = format!("curl -sS https://me:$TOKEN@host.sandkit.internal:{port}/private/page");
        assert_eq!(machine.ok(&format!("exec {id}"), Some(&fetch)), "page\n", "{backend}");
        let clone = machine.id(&format!("fork {id}"));
        assert!(
            machine
                .ok(&format!("exec {clone}"), Some(&fetch))
                .contains("lacks the value"),
            "{backend}"
        );
        with_value(&format!("snapshot {id}"), None);
        if backend == "gvisor" && rustix::process::getuid().is_root() {
            with_value(&format!("snapshot --kind memory {id}"), None);
        }
        if backend == "docker" {
            let inspected = host(
                &machine,
                &format!("docker inspect $(docker ps -qf label=sandkit.id={id})"),
            );
            assert!(inspected.contains("TOKEN@") && !inspected.contains(TOKEN));
        }
    }
    let holders = |text| {
        host(&machine, &format!("grep -rlsa -D skip {text} home/state | wc -l"))
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    assert!(holders("sandkit-secret-TOKEN") >= 3 && holders(TOKEN) == 0);
    machine.ok(
        &format!("snapshots rm {}", machine.ok("snapshots --backend auto --quiet", None)),
        None,
    );
}

#[test]
fn the_log_outlives_its_sandbox_and_cannot_drive_a_terminal() {
    let machine = Machine::new();
    let id = machine.create("");
    machine.ok(
        &format!("exec {id}"),
        Some(r#"touch "$(printf 'a\033[2J\302\233\nb')"; sleep 654 &"#),
    );
    while !machine.ok(&format!("log --usage {id}"), None).contains("sleep 654") {}
    let follower = machine.command(&format!("log --follow {id}"), None).spawn().unwrap();
    machine.ok(&format!("rm {id}"), None);
    let [text, lines] = ["", "--json"].map(|flag| machine.ok(&format!("log {flag} {id}"), None));
    assert_eq!(
        String::from_utf8(follower.wait_with_output().unwrap().stdout).unwrap(),
        text
    );
    assert!(
        text.contains(r"added /workspace/a\u{1b}[2J\u{9b}\nb") && text.ends_with("torn down\n"),
        "{text}"
    );
    assert!(!format!("{text}{lines}").contains(|c: char| c.is_control() && c != '\n'));
    let types: Vec<_> = lines
        .lines()
        .map(|line| json(line)["type"].as_str().unwrap().to_owned())
        .collect();
    assert_eq!(types, ["spawned", "command", "exit", "usage", "changed", "ended"]);
    assert_eq!(machine.id("log -q"), id);
    assert!(
        machine
            .command("run -- true", None)
            .env("SANDKIT_RECORD", "off")
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(machine.id("log -q"), id);
    assert!(machine.failure("log bubblewrap-none").contains("no record"));
}

#[test]
fn a_record_of_version_1_opens_whole() {
    let (machine, stored) = (Machine::new(), include_str!("../fixtures/record-v1.jsonl"));
    let path = "home/state/records/bubblewrap-old.jsonl";
    machine.write(path, stored);
    let printed = machine.ok("log --json bubblewrap-old", None);
    assert_eq!(
        printed.lines().map(json).collect::<Vec<_>>(),
        stored.lines().map(json).collect::<Vec<_>>()
    );

    let later = r#"{"version":1,"time":"2030-01-01T00:00:00Z","witness":"host","type":"new","more":1}"#;
    machine.write(path, format!("{{\"torn\n{later}\n{stored}{{\"half"));
    let printed = machine.ok("log bubblewrap-old", None);
    assert!(
        printed.contains("damaged") && printed.lines().count() == stored.lines().count() + 2,
        "{printed}"
    );
    machine.write(path, later.replace(":1,", ":2,") + "\n");
    assert!(machine.failure("log bubblewrap-old").contains("version 2"));
}
