//! The blocks that are files or output.

use serde_json::{Value, json};

use super::block;
use super::commands::reader;
use crate::common::json;
use crate::mcp::Session;

#[test]
fn the_spec_file() {
    let machine = reader();
    machine.write("spec.toml", block("image = "));
    let (words, script) = ("run --config spec.toml", "echo $CI $PWD; test -d /data/doc");
    if rustix::process::getuid().is_root() {
        assert_eq!(machine.ok(words, Some(script)), "1 /work\n");
    } else {
        let output = machine.run(words, Some(script));
        assert!(
            output.status.success() || String::from_utf8_lossy(&output.stderr).contains("_limit`"),
            "{output:?}"
        );
    }
}

#[test]
fn the_json_of_a_run() {
    let mut printed = json(reader().ok("run --json -- echo hi", None));
    assert!(printed["duration_ms"].is_u64());
    printed["duration_ms"] = 1.into();
    assert_eq!(printed, json(block("{\"outcome")));
}

#[test]
fn the_task_file() {
    let machine = reader();
    machine.write("task.toml", block("name = "));
    let report = json(machine.ok("bench --task task.toml --runs 1 --json", None));
    assert_eq!(report["backends"][0]["series"][0]["name"], "api");
}

/// The clients themselves are not run: their settings are read here, and what they would start is started.
#[test]
fn the_settings_of_mcp_clients() {
    let codex: Value = toml::from_str(&block("[mcp_servers")).unwrap();
    let server = &json(block("{\"mcpServers"))["mcpServers"]["sandkit"];
    assert_eq!(
        (&codex["mcp_servers"]["sandkit"], &server["command"]),
        (server, &"sandkit".into())
    );
    let words = server["args"]
        .as_array()
        .unwrap()
        .iter()
        .map(|word| word.as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ");
    assert!(block("claude mcp add").ends_with(&format!("-- sandkit {}", words.replace("/path/to/app", "\"$PWD\""))));

    let machine = reader();
    let flags = words
        .strip_prefix("mcp ")
        .unwrap()
        .replace("/path/to/app", "my-project");
    let mut session = Session::open(&machine, &flags);
    assert!(
        session.greeting["capabilities"]["tools"].is_object(),
        "{}",
        session.greeting
    );
    // A client that left before its first result would cut the start short.
    assert!(
        session
            .call("read_file", json!({ "path": "test_it.py" }))
            .contains("unittest")
    );
    assert_eq!(session.leave(), Some(0));
    assert!(machine.ok("run --workspace app -- ls", None).contains("test_it.py"));
}
