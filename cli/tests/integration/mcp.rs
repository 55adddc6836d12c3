//! `sandkit mcp`, driven by MCP's official Python client, whose job is in `mcp/job.py`, and by hand.

use std::fs::File;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout};
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::{Machine, json, test_image};
use crate::workspaces::{has, with_project};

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
    // On a busy machine, the server exits before the teardown has ended.
    let is_clean = |_| {
        std::thread::sleep(Duration::from_millis(100));
        machine.sandbox_folders() == 0
    };
    assert!((0..300).any(is_clean));
}

#[test]
fn a_whole_job_on_bubblewrap() {
    do_the_job("bubblewrap", "auto", &[]);
}

#[test]
fn a_whole_job_on_docker_with_the_older_handshake() {
    do_the_job("docker", "legacy", &["--image", &test_image()]);
}

/// A server, and a client that speaks JSON-RPC to it by hand.
pub(crate) struct Session {
    server: Child,
    replies: Lines<BufReader<ChildStdout>>,
    /// The result of `initialize`.
    pub(crate) greeting: Value,
}

impl Session {
    pub(crate) fn open(machine: &Machine, flags: &str) -> Self {
        let mut server = machine.command(&format!("mcp {flags}"), None).spawn().unwrap();
        let replies = BufReader::new(server.stdout.take().unwrap()).lines();
        let mut session = Self {
            server,
            replies,
            greeting: Value::Null,
        };
        let client = json!({ "name": "test", "version": "1" });
        session.send(
            "initialize",
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }),
        );
        session.greeting = session.next()["result"].take();
        session
    }

    fn send(&mut self, method: &str, params: Value) {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        writeln!(self.server.stdin.as_mut().unwrap(), "{request}").unwrap();
    }

    fn next(&mut self) -> Value {
        json(self.replies.next().unwrap().unwrap())
    }

    pub(crate) fn call(&mut self, tool: &str, arguments: Value) -> String {
        self.send("tools/call", json!({ "name": tool, "arguments": arguments }));
        let result = self.next()["result"].take();
        assert_eq!(result["isError"], false, "{result}");
        result["content"][0]["text"].as_str().unwrap().into()
    }

    /// Closes the server's input, and returns its exit code.
    pub(crate) fn leave(mut self) -> Option<i32> {
        self.server.wait().unwrap().code()
    }
}

#[test]
fn a_killed_server_has_saved_every_call_that_returned() {
    let machine = Machine::new();
    let mut session = Session::open(&machine, "--backend virtual --workspace w");
    assert_eq!(session.greeting["serverInfo"]["name"], "sandkit");
    session.call("write_file", json!({ "path": "note", "content": "kept" }));
    session.server.kill().unwrap();
    session.leave();
    assert_eq!(machine.ok("run --workspace w", Some("cat note")), "kept");
}

#[test]
fn an_unknown_tool_is_an_error_of_the_protocol_and_one_that_cannot_work_here_is_the_tools() {
    let machine = Machine::new();
    let mut session = Session::open(&machine, "--backend virtual");
    session.send("tools/call", json!({ "name": "apply" }));
    let error = session.next()["error"].take();
    assert_eq!(error["code"], -32602);
    has(error["message"].as_str().unwrap(), "read_file");
    session.send("tools/call", json!({ "name": "preview", "arguments": { "port": 80 } }));
    assert_eq!(session.next()["result"]["isError"], true);
    assert_eq!(session.leave(), Some(0));
}

/// While the returned file is open, no sandbox can load the workspace `w`.
fn hold_up_the_start(machine: &Machine) -> File {
    let lock = File::create(machine.home.join("state/workspaces/w/state.lock")).unwrap();
    lock.lock().unwrap();
    lock
}

#[test]
fn the_server_answers_and_reports_progress_before_its_sandbox_has_started() {
    let machine = with_project("echo hello >file");
    let lock = hold_up_the_start(&machine);
    let mut session = Session::open(&machine, "--backend virtual --workspace w");
    has(session.greeting["instructions"].as_str().unwrap(), "no network");
    session.send("tools/list", json!({}));
    assert_eq!(session.next()["result"]["tools"].as_array().unwrap().len(), 14);
    let arguments = json!({ "command": "sleep 3; cat file" });
    session.send(
        "tools/call",
        json!({ "name": "run", "arguments": arguments, "_meta": { "progressToken": "t" } }),
    );
    let progress = session.next()["params"].take();
    assert_eq!(
        (&progress["progressToken"], &progress["message"]),
        (&json!("t"), &json!("the sandbox is starting"))
    );

    drop(lock);
    let mut notifications = String::new();
    let result = loop {
        match session.next() {
            reply if reply["id"] == 1 => break reply["result"].to_string(),
            notification => notifications += &notification.to_string(),
        }
    };
    has(&result, "hello");
    has(&notifications, "`run` is running");
    // `virtual` has no `preview`.
    has(&notifications, "tools/list_changed");
    assert_eq!(session.leave(), Some(0));
}

#[test]
fn a_client_may_leave_before_the_start_and_a_script_still_gets_its_answer() {
    let machine = with_project("echo hello >file");
    let lock = hold_up_the_start(&machine);
    assert_eq!(Session::open(&machine, "--workspace w").leave(), Some(0));

    let mut script = Session::open(&machine, "--backend virtual --workspace w");
    script.send(
        "tools/call",
        json!({ "name": "read_file", "arguments": { "path": "file" }, "_meta": { "progressToken": 1 } }),
    );
    script.server.stdin.take();
    assert_eq!(script.next()["method"], "notifications/progress");
    drop(lock);
    assert!(script.replies.by_ref().any(|reply| reply.unwrap().contains("hello")));
    assert_eq!(script.leave(), Some(0));

    // This client stays, so that the server ends only because its start fails.
    let mut server = machine.command("mcp --image ./absent.tar", None).spawn().unwrap();
    let _input = server.stdin.take();
    let failed = server.wait_with_output().unwrap();
    assert_eq!(failed.status.code(), Some(125));
    has(&String::from_utf8_lossy(&failed.stderr), "absent.tar");
}

#[test]
fn a_large_workspace_loses_nothing_at_the_exit_and_stays_out_of_the_record() {
    let machine = with_project("for n in $(seq 300); do echo $n >$n; done");
    let mut session = Session::open(&machine, "--workspace w");
    // The second write to a mapped page changes no time, and causes no event.
    let writer = "import mmap, os, time\n\
        page = mmap.mmap(os.open('100', os.O_RDWR), 0); page[:1] = b'a'; open('/tmp/mapped', 'w')\n\
        while not os.path.exists('/tmp/go'): time.sleep(0.02)\n\
        page[:3] = b'new'; open('/tmp/written', 'w'); time.sleep(600)";
    session.call("write_file", json!({ "path": "/tmp/writer.py", "content": writer }));
    session.call("start", json!({ "command": "python3 /tmp/writer.py" }));
    for (created, awaited) in [("/tmp/begun", "/tmp/mapped"), ("/tmp/go", "/tmp/written")] {
        session.call(
            "run",
            json!({ "command": format!("touch {created}; until [ -e {awaited} ]; do sleep 0.02; done") }),
        );
    }
    has(&session.call("search", json!({ "pattern": "^299$" })), "299:1:299");

    machine.write("project/7", "from the host\n");
    has(
        &String::from_utf8_lossy(&machine.run("workspaces refresh w", None).stderr),
        "its next tool call",
    );
    let text = session.call("read_file", json!({ "path": "7" }));
    assert!(
        text.contains("from the host") && text.contains("brought in their newer files: 7."),
        "{text}"
    );

    let id = machine.id("ls --quiet");
    assert_eq!(session.leave(), Some(0));
    assert_eq!(machine.ok("run --workspace w", Some("cat 100")), "new\n");
    let record = machine.ok(&format!("log --json {id}"), None);
    let file_calls: Vec<_> = record
        .lines()
        .map(json)
        .filter(|entry| entry["type"] == "file")
        .collect();
    let file_calls: Vec<_> = file_calls.iter().map(|entry| entry["call"].as_str().unwrap()).collect();
    assert_eq!(file_calls, ["upload", "write", "find", "upload", "read"]);
    assert!(record.lines().count() < 100, "{record}");
}

#[test]
fn the_models_undo_keeps_the_files_that_the_user_brought_in() {
    let machine = with_project("echo 0 | tee ours theirs");
    let mut session = Session::open(&machine, "--backend virtual --workspace w");
    session.call("run", json!({ "command": "echo agent >ours" }));
    machine.write("project/theirs", "host\n");
    machine.ok("workspaces refresh w", None);
    // The model has not seen the user's file, so its write must not go through.
    session.send(
        "tools/call",
        json!({ "name": "write_file", "arguments": { "path": "theirs", "content": "stale" } }),
    );
    has(&session.next().to_string(), "the call was not made");
    session.call("rollback", json!({}));
    has(&session.call("run", json!({ "command": "cat ours theirs" })), "0\nhost");
    assert_eq!(machine.ok("workspaces diff w", None), "");
    assert_eq!(session.leave(), Some(0));
}

#[test]
fn an_undo_reaches_the_last_clients_edit_past_ignored_changes_and_a_refresh() {
    let machine = with_project("echo cache >.gitignore; echo 0 >code");
    machine.ok("run --workspace w", Some("echo bad >code"));
    machine.write("project/new", "host\n");
    machine.ok("workspaces refresh w", None);
    let mut session = Session::open(&machine, "--backend virtual --workspace w");
    session.call("run", json!({ "command": "touch cache" }));
    session.call("rollback", json!({}));
    has(&session.call("run", json!({ "command": "cat code new" })), "0\nhost");
    assert_eq!(session.leave(), Some(0));
}

#[test]
fn a_picture_is_sent_as_an_image() {
    let machine = with_project(r"printf '\211PNG\r\n\032\n\0' >chart.png");
    let mut session = Session::open(&machine, "--backend virtual --workspace w");
    session.send(
        "tools/call",
        json!({ "name": "read_file", "arguments": { "path": "chart.png" } }),
    );
    assert_eq!(
        session.next()["result"]["content"][1],
        json!({ "type": "image", "mimeType": "image/png", "data": "iVBORw0KGgoA" })
    );
    assert_eq!(session.leave(), Some(0));
}
