//! `sandkit log ID --html FILE`, opened in Chromium inside a sandbox that has no network.

use serde_json::{Value, json};

use super::{RELEASED_RECORD, store};
use crate::common::{Machine, json, provided};

/// Leaves every context in which the page could put text, and then tries to run and to fetch something.
const MARKUP: &str = concat!(
    r#"</title></style></pre></code>"'--><script>window.pwned=1</script>"#,
    r#"<img src=pixel.png onerror=window.pwned=1><link rel=stylesheet href=sheet.css>&lt;"#
);
const CONTROLS: &str = "\u{1b}[31m\u{202e}\u{9b}\r";
const ESCAPED_CONTROLS: &str = r"\u{1b}[31m\u{202e}\u{9b}\r";
const ELEMENTS: &str = "html head meta title style body header h1 bdi span dl dt dd code br nav a b p main section h2 \
                        div label input ul li time pre details summary footer";
const ATTRIBUTES: &str = "lang charset http-equiv content name class href id role aria-label type checked";

fn entry_line(mut entry: Value) -> String {
    entry["version"] = json!(1);
    entry["time"] = json!("2026-12-25T15:06:09Z");
    entry["witness"] = json!("host");
    format!("{entry}\n")
}

/// A record with hostile text in every field that takes text, each after its own tag. Returns the tags too.
fn forged_record() -> (String, Vec<&'static str>) {
    let mut tags = Vec::new();
    let mut text = |tag| {
        tags.push(tag);
        format!("{tag}{MARKUP}{CONTROLS}.")
    };
    let entries = [
        json!({"type": "spawned", "image": text("image"), "from": text("from"), "network": "none", "secrets": [],
            "labels": {"sandkit.name": text("name"), text("key"): text("value")}}),
        json!({"type": "command", "process": "1", "argv": [], "cwd": "/", "line": text("line"),
            "session": text("session"), "user": text("user")}),
        json!({"type": "output", "process": "1", "stream": text("stream"), "text": text("output"), "dropped": 0}),
        json!({"type": "changed", "after": "1", "kind": "added", "path": text("after")}),
        json!({"type": "exit", "process": "1", "outcome": text("outcome"), "duration_ms": u64::MAX}),
        json!({"type": "command", "argv": [], "cwd": text("cwd"), "error": text("error")}),
        json!({"type": "file", "call": text("call"), "path": text("path"), "to": text("to"), "user": text("owner"),
            "error": text("errno")}),
        json!({"type": "allowed", "host": text("allowed"), "port": 443, "address": text("address")}),
        json!({"type": "refused", "host": text("refused"), "port": 0, "reason": text("reason")}),
        json!({"type": "lifecycle", "call": text("lifecycle"), "detail": text("detail")}),
        json!({"type": "usage", "cpu_ms": 1, "memory": 1, "processes": [text("process")]}),
        json!({"type": "missing", "part": text("part"), "reason": text("gap")}),
        json!({"type": "changed", "kind": "added", "path": text("changed")}),
        json!({"type": "ended", "cause": text("cause")}),
    ];
    (entries.map(entry_line).concat(), tags)
}

fn long_record(command_count: usize) -> String {
    let mut record = String::new();
    for index in 0..command_count {
        let process = index.to_string();
        record += &entry_line(json!({"type": "command", "process": process, "argv": ["step", process], "cwd": "/"}));
        let exit = json!({"type": "exit", "process": process, "outcome": "exited", "code": 0, "duration_ms": 5});
        record += &entry_line(exit);
    }
    record + &entry_line(json!({"type": "ended", "cause": "torn down"}))
}

/// Runs a real command that puts hostile bytes in its line, its output and the name of a file.
fn run_hostile_command(machine: &Machine) {
    let script = r#"printf 'out%s\377\n' "$1"; touch "$(printf '<img src=x onerror=pwned=1>\377\033')"; exit 3"#;
    let mut command = machine.command("run --name real", Some(script));
    command
        .args(["sh", &format!("{MARKUP}{CONTROLS}")])
        .env("SANDKIT_RECORD", "output");
    assert_eq!(command.output().unwrap().status.code(), Some(3));
}

#[track_caller]
fn assert_inert(report: &Value) {
    let names = |field: &str| {
        Vec::from_iter(
            report[field]
                .as_array()
                .unwrap()
                .iter()
                .map(|name| name.as_str().unwrap()),
        )
    };
    for (field, allowed) in [("elements", ELEMENTS), ("attributes", ATTRIBUTES)] {
        for name in names(field) {
            assert!(
                allowed.split(' ').any(|allowed| allowed == name),
                "{name} is among the {field}"
            );
        }
    }
    assert!(names("links").iter().all(|link| link.starts_with('#')));
    assert_eq!(names("requests").len(), 1, "only the page itself is loaded");
    assert_eq!(names("console"), [""; 0], "the policy had nothing to block");
    assert_eq!(report["has_run"], false);
    assert_eq!(report["runs_injected_script"], false, "the policy is in force");
    let text = report["text"].as_str().unwrap();
    assert!(!text.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}' || c == '\u{fffd}'));
    assert_eq!(
        report["desktop"],
        json!({"background": "rgb(255, 255, 255)", "overflows": false})
    );
    assert_eq!(
        report["phone"],
        json!({"background": "rgb(15, 19, 24)", "overflows": false})
    );
}

/// One test, so that the large image is unpacked and the browser started only once.
#[test]
fn in_a_browser_hostile_text_stays_text_and_nothing_runs_or_loads() {
    let machine = Machine::new();
    let (forged, tags) = forged_record();
    store(&machine, "bubblewrap-forged", forged);
    store(&machine, "bubblewrap-released", RELEASED_RECORD);
    store(&machine, "bubblewrap-long", long_record(10_000));
    run_hostile_command(&machine);
    machine.write("pages/inspect_page.py", include_str!("inspect_page.py"));
    let pages = ["forged", "real", "released", "long"];
    for name in pages {
        machine.ok(&format!("log {name} --html pages/{name}.html"), None);
    }
    let image = provided("SANDKIT_TEST_PROGRAMS_IMAGE");
    let reports = json(machine.ok(
        &format!("run --image {image} --network none --copy-in pages:/workspace"),
        Some("python3 inspect_page.py *.html"),
    ));
    let [forged, real, released, long] = pages.map(|name| &reports[format!("{name}.html")]);
    for report in [forged, real, released, long] {
        assert_inert(report);
    }

    let shows = |report: &Value, text: &str| report["text"].as_str().unwrap().contains(text);
    for tag in tags {
        assert!(shows(forged, &format!("{tag}{MARKUP}{ESCAPED_CONTROLS}.")), "{tag}");
    }
    assert_eq!(
        forged["title"],
        format!("name{MARKUP}{ESCAPED_CONTROLS}. · sandkit log")
    );
    assert!(shows(real, &format!(r"out{MARKUP}{ESCAPED_CONTROLS}\xff")));
    assert!(shows(real, r"/workspace/<img src=x onerror=pwned=1>\xff\u{1b}"));
    for text in [
        "2.1 s",
        "1 allowed",
        "other.invalid:443",
        "incomplete: it took longer than 10s",
    ] {
        assert!(shows(released, text), "{text}");
    }
    assert_eq!(released["problems"], json!(["missing", "read", "exit 2", "refused"]));
    assert_eq!(long["commands"], 10_000);
}

#[test]
fn a_flood_is_cut_with_a_notice_and_hides_no_command() {
    let machine = Machine::new();
    let refusal = |index| entry_line(json!({"type": "refused", "host": format!("h{index}"), "port": 0, "reason": ""}));
    let flood: String = (0..20_003).map(refusal).collect();
    store(&machine, "bubblewrap-flood", flood + &long_record(1));
    let page = machine.ok("log flood --html -", None);
    for text in ["leaves out 3 later rows", "leaves out 3 destinations", "step 0"] {
        assert!(page.contains(text), "{text}");
    }
}
