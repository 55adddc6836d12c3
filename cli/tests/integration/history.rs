//! `sandkit log`: the list, its filters, deletion, and what more a record can keep.

mod page;

use std::io::{BufRead, BufReader};

use sandkit::record::{Activity, RecordFilter, RecordOutcome};
use sandkit::{ByteSize, Command, ErrorKind, Records, Secret, Spec};
use serde_json::{Value, json};

use crate::common::{Machine, json, wait_until};

const RELEASED_RECORD: &str = include_str!("../fixtures/record-v1.jsonl");
const RECORD_WITH_OUTPUT: &str = include_str!("../fixtures/record-v1-output.jsonl");

fn store(machine: &Machine, id: &str, content: impl AsRef<[u8]>) {
    machine.write(&format!("home/state/records/{id}.jsonl"), content);
}

/// The stdout of a run with this value of `SANDKIT_RECORD`.
fn run_recording(machine: &Machine, value: &str, words: &str, script: Option<&str>) -> String {
    let output = machine.command(words, script).env("SANDKIT_RECORD", value).output();
    String::from_utf8(output.unwrap().stdout).unwrap().trim_end().into()
}

/// One field of each listed record.
fn listed(machine: &Machine, filters: &str, field: &str) -> Vec<Value> {
    let records = json(machine.ok(&format!("log --json --long {filters}"), None));
    let records = records.as_array().unwrap().iter();
    records.map(|record| record[field].clone()).collect()
}

#[test]
fn the_list_has_each_outcome_and_filters_by_each_column() {
    let machine = Machine::new();
    store(
        &machine,
        "docker-old",
        RELEASED_RECORD
            .replace("\"host\",\"from", "\"python:3.12\",\"from")
            .replace("2026-12", "2020-12"),
    );
    machine.run("run --name good --label job=a", Some("true"));
    machine.run("run --name bad --label job=a --label team=x", Some("exit 3"));
    machine.run("run --name slow --label job=b --timeout 100ms", Some("sleep 600"));
    machine.run("run --name shot", Some("kill -9 $$"));
    let live = machine.create("--name live");

    let outcomes = ["running", "killed", "timed_out", "failed", "succeeded", "failed"];
    assert_eq!(listed(&machine, "", "outcome"), outcomes);
    let table = machine.ok("log", None);
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[0], ["ID", "NAME", "STARTED", "OUTCOME", "IMAGE", "LABELS"]);
    assert_eq!(rows[1][..2], [&live, "live"]);
    assert_eq!(rows[4][3..], ["failed", "host", "job=a,team=x"]);
    assert_eq!(
        rows[6],
        ["docker-old", "-", "2020-12-25T15:06:09Z", "failed", "python:3.12"]
    );

    for (filters, names) in [
        ("--label job=a", json!(["bad", "good"])),
        ("--label job --label team=x", json!(["bad"])),
        ("--outcome timed-out,running", json!(["live", "slow"])),
        ("--outcome failed --since 1h", json!(["bad"])),
        ("--name shot", json!(["shot"])),
        ("--image python", json!([null])),
        ("--backend docker", json!([null])),
        ("--since 2020-12-25 --until 2020-12-26", json!([null])),
        ("--until 2020-12-25T16:00+01:00", json!([])),
    ] {
        assert_eq!(json!(listed(&machine, filters, "name")), names, "{filters}");
    }
    for (words, cause) in [
        ("log --since soon", "not a time"),
        ("log --since 1h --until 2h", "later than"),
        ("log --long", "--json"),
        ("log --outcome fine", "timed_out"),
        ("log --backend dokker", "docker"),
        ("log good --since 1h", "cannot be used with"),
    ] {
        assert!(machine.failure(words).contains(cause), "{words}");
    }

    let mut ids: Vec<_> = machine.ok("log -q", None).lines().map(String::from).collect();
    ids.reverse();
    assert_eq!(
        json(machine.ok("log --json", None)),
        json!(ids),
        "as in the first release"
    );
}

#[test]
fn a_sandbox_that_no_client_ends_is_lost_or_expired_and_keeps_its_changes() {
    let machine = Machine::new();
    for backend in ["bubblewrap", "virtual"] {
        let words = format!("run --backend {backend} --name orphan-{backend}");
        let mut owner = machine.command(&words, Some("echo up; sleep 600")).spawn().unwrap();
        let mut stdout = BufReader::new(owner.stdout.take().unwrap());
        stdout.read_line(&mut String::new()).unwrap();
        let filter = format!("--backend {backend}");
        assert_eq!(listed(&machine, &filter, "outcome"), ["running"]);
        owner.kill().unwrap();
        assert!(!owner.wait().unwrap().success());
        assert_eq!(listed(&machine, &filter, "outcome"), ["lost"]);
    }
    let page = machine.ok("log orphan-bubblewrap --html -", None);
    assert!(page.contains("What the commands changed is missing from this list"));

    let brief = machine.id("create --lifetime 2s");
    let id = run_recording(
        &machine,
        "changes",
        &format!("create --label {}", machine.label()),
        None,
    );
    machine.ok(&format!("exec {id}"), Some("touch kept gone"));
    machine.ok(&format!("exec {id}"), Some("rm gone"));
    assert!(
        machine
            .ok(&format!("log {id} --html -"), None)
            .contains("when this page was made")
    );
    run_recording(&machine, "off", &format!("rm {id}"), None);
    assert_eq!(machine.id("log -q --outcome succeeded"), id);
    let record = machine.ok(&format!("log {id}"), None);
    let changes = record.lines().filter(|line| line.contains("guest diff"));
    let mut changes: Vec<_> = changes.map(|line| line.split_once("] ").unwrap().1).collect();
    changes[..2].sort_unstable();
    assert_eq!(
        changes,
        [
            "added /workspace/gone",
            "added /workspace/kept",
            "deleted /workspace/gone"
        ]
    );
    let page = machine.ok(&format!("log {id} --html -"), None);
    assert!(page.contains("<code>/workspace/kept</code>") && page.contains("Any later change is missing"));
    wait_until("the lifetime's end", || machine.id("log -q --outcome expired") == brief);
}

#[test]
fn a_damaged_record_is_reported_and_hides_no_other() {
    let machine = Machine::new();
    store(&machine, "bubblewrap-binary", b"\0\xff\n\x1b[2J");
    store(
        &machine,
        "bubblewrap-newer",
        RELEASED_RECORD.replace(r#""version":1"#, r#""version":2"#),
    );
    store(
        &machine,
        "bubblewrap-edited",
        format!("\u{feff}{}", RELEASED_RECORD.replace('\n', "\r\n")),
    );
    store(
        &machine,
        "bubblewrap-torn",
        format!("{{\"torn\n{RELEASED_RECORD}{{\"half"),
    );
    let output = machine.run("log -q --image host --outcome failed", None);
    assert!(output.status.success());
    assert_eq!(String::from_utf8(output.stdout).unwrap().lines().count(), 2);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        stderr.contains("bubblewrap-binary is damaged") && stderr.contains("version 2"),
        "{stderr}"
    );
    assert_eq!(listed(&machine, "--outcome damaged", "id").len(), 2);
}

#[test]
fn a_list_reads_only_the_ends_of_a_record() {
    use std::os::unix::fs::FileExt;

    let machine = Machine::new();
    store(&machine, "bubblewrap-huge", RECORD_WITH_OUTPUT);
    // A terabyte's hole, which no reader would get through.
    let path = machine.path("home/state/records/bubblewrap-huge.jsonl");
    let file = std::fs::File::options().write(true).open(path).unwrap();
    let end = format!("\n{}\n", RECORD_WITH_OUTPUT.lines().last().unwrap());
    file.write_all_at(end.as_bytes(), 1 << 40).unwrap();
    assert_eq!(listed(&machine, "", "outcome"), ["succeeded"]);
}

#[test]
fn records_are_found_by_name_or_prefix_and_deleted_only_once_ended() {
    let machine = Machine::new();
    for id in ["bubblewrap-ab11", "bubblewrap-ab22", "bubblewrap-cd33"] {
        store(&machine, id, RELEASED_RECORD);
    }
    assert!(machine.failure("log --rm cd").contains("too short"));
    machine.run("run --name my-job", Some("echo first"));
    machine.run("run --name my-job", Some("echo second"));
    let live = machine.create("--name live");
    assert!(machine.ok("log my-job", None).contains("echo second"));
    assert_eq!(machine.ok("log ab1", None), machine.ok("log bubblewrap-ab11", None));
    assert!(machine.failure("log ab").contains("bubblewrap-ab22"));
    assert!(machine.failure("log nobody").contains("no record"));

    for (words, cause) in [
        ("log --rm", "--all"),
        ("log --rm --backend auto", "--all"),
        ("log --rm --backend bubblewrap", "--all"),
        ("log --rm my-job", "--name my-job"),
        ("log --rm live", "the sandbox is running"),
        ("log --rm --until 2026-12-25T15:06:10 --image host", "entries after"),
    ] {
        assert!(machine.failure(words).contains(cause), "{words}");
    }
    assert_eq!(listed(&machine, "", "id").len(), 6);
    assert_eq!(machine.id("log --rm ab1"), "bubblewrap-ab11");
    assert_eq!(machine.ok("log --rm --name my-job", None).lines().count(), 2);
    assert!(machine.failure("log --rm --all").contains(&live));
    assert_eq!(machine.id("log -q"), live);
    assert_eq!(machine.id("log --rm --all --force"), live);
    machine.ok(&format!("exec {live}"), Some("true"));
    assert!(
        machine
            .ok(&format!("log {live}"), None)
            .contains("nothing earlier was recorded")
    );
}

#[test]
fn output_is_kept_only_if_asked_for_and_then_by_later_clients_too() {
    let machine = Machine::new();
    machine.ok("run --name plain", Some("echo $((6 * 7))-out"));
    assert!(!machine.ok("log plain", None).contains("42-out"));

    let id = run_recording(
        &machine,
        "output=1KiB",
        &format!("create --label {}", machine.label()),
        None,
    );
    machine.run(
        &format!("exec {id}"),
        Some(r"seq 100000; printf 'a\033[2J\342\200\256\377\rb\n' >&2"),
    );
    machine.ok(&format!("rm {id}"), None);
    let record = machine.ok(&format!("log {id}"), None);
    for part in [
        "\n  | 1\n",
        "\n  | 100000\n",
        "bytes left out)",
        r"  | a\u{1b}[2J\u{202e}\xff\rb",
    ] {
        assert!(record.contains(part), "{part}: {record}");
    }
    assert!(record.len() < 4096 && !record.contains(['\x1b', '\r', '\u{202e}']));

    for (value, cause) in [("outputs", "cannot have `outputs`"), ("output=1MiB", "at most 128KiB")] {
        let output = machine
            .command("run -- true", None)
            .env("SANDKIT_RECORD", value)
            .output();
        assert!(String::from_utf8(output.unwrap().stderr).unwrap().contains(cause));
    }
}

#[test]
fn a_record_with_output_opens_whole() {
    let machine = Machine::new();
    store(&machine, "bubblewrap-old", RECORD_WITH_OUTPUT);
    let printed = machine.ok("log --json fix-tests", None);
    assert!(printed.lines().map(json).eq(RECORD_WITH_OUTPUT.lines().map(json)));
}

#[tokio::test]
async fn the_library_keeps_sessions_lines_and_background_output_without_secrets() -> sandkit::Result<()> {
    let machine = Machine::new();
    let records = Records::at(machine.path("records")).keep_output(ByteSize::kib(1));
    let backend = sandkit::open(&format!("bubblewrap?home={}", machine.home.display())).await?;
    let backend = backend.with_records(&records);
    let secret = Secret::new("SANDKIT_TEST_TOKEN", "api.test", "hunter2");
    let sandbox = backend.spawn(Spec::new().allow("api.test").secret(secret)).await?;
    let id = sandbox.id();
    // This stands for a server that sends the value back.
    sandbox.files().write("reply", "token=hunter2").await?;
    sandbox.start(Command::shell("cat reply")).await?.wait().await?;
    backend.connect(id).await?.exec(Command::shell("cat reply")).await?;
    sandbox.named_session("main").await?.run("cd /tmp && echo 'hi'").await?;
    let _server = sandbox.start(Command::shell("sleep 600")).await?;
    assert_eq!(records.delete(id).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    sandbox.teardown().await?;

    let entries = records.read(id).await?;
    let outputs = entries.iter().filter_map(|entry| match &entry.activity {
        Activity::Output { text, .. } => Some(text.as_str()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(outputs), ["token=*******", "hi\n"]);
    let lines: String = entries.iter().map(ToString::to_string).collect();
    assert!(
        lines.contains("] cd /tmp && echo 'hi' (") && lines.contains("lacked the value"),
        "{lines}"
    );
    let page = records.html(id).await?;
    assert!(page.contains("\ncd /tmp &amp;&amp; echo &#39;hi&#39;</pre>") && !page.contains("hunter2"));

    let succeeded = RecordFilter::all().outcome(RecordOutcome::Succeeded);
    assert_eq!(records.delete_matching(&succeeded).await?.ids, std::slice::from_ref(id));
    assert_eq!(records.summary(id).await.unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}
