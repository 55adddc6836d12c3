//! `sandkit mcp`, driven by MCP's official Python client. The job is in `mcp/job.py`.

use std::io::{BufRead, BufReader, Write};

use crate::common::{Machine, json, test_image};

fn do_the_job(backend: &str, handshake: &str, flags: &[&str]) {
    let (machine, python) = (
        Machine::new(),
        std::env::var("SANDKIT_TEST_MCP").expect("run scripts/test"),
    );
    let mut job = std::process::Command::new(format!("{python}/bin/python"));
    job.args(["-B", "tests/mcp/job.py", handshake])
        .arg(machine.path("project"))
        .args(flags);
    job.env("SANDKIT", &machine.program)
        .env("SANDKIT_HOME", &machine.home)
        .env("SANDKIT_BACKEND", backend);
    let output = job.output().expect("the client's Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_whole_job_on_bubblewrap() {
    do_the_job("bubblewrap", "auto", &[]);
}

#[test]
fn a_whole_job_on_docker_with_the_older_handshake() {
    do_the_job("docker", "legacy", &["--image", &test_image()]);
}

#[test]
fn a_killed_server_has_saved_every_call_that_returned() {
    let machine = Machine::new();
    let mut server = machine
        .command("mcp --backend virtual --workspace w", None)
        .spawn()
        .unwrap();
    let hello = r#"{"protocolVersion":"2024-11-05","capabilities":{},"clientInfo":{"name":"test","version":"1"}}"#;
    let write = r#"{"name":"write_file","arguments":{"path":"note","content":"kept"}}"#;
    let (mut input, mut replies) = (
        server.stdin.take().unwrap(),
        BufReader::new(server.stdout.take().unwrap()).lines(),
    );
    writeln!(
        input,
        r#"{{"jsonrpc":"2.0","id":1,"method":"initialize","params":{hello}}}"#
    )
    .unwrap();
    assert_eq!(
        json(replies.next().unwrap().unwrap())["result"]["serverInfo"]["name"],
        "sandkit"
    );
    writeln!(input, r#"{{"jsonrpc":"2.0","method":"notifications/initialized"}}"#).unwrap();
    writeln!(
        input,
        r#"{{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{write}}}"#
    )
    .unwrap();
    assert_eq!(json(replies.next().unwrap().unwrap())["result"]["isError"], false);
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!(machine.ok("run --workspace w", Some("cat note")), "kept");
}
