//! The blocks that are files or output.

use serde_json::Value;

use super::block;
use super::commands::reader;
use crate::common::json;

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

    let hello = r#"{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"a","version":"1"}}}"#;
    let machine = reader();
    let output = machine.feed(
        &words.replace("/path/to/app", "my-project"),
        None,
        format!("{hello}\n").as_bytes(),
    );
    assert!(
        json(&output.stdout)["result"]["capabilities"]["tools"].is_object(),
        "{output:?}"
    );
    assert!(machine.ok("run --workspace app -- ls", None).contains("test_it.py"));
}
