//! The agent's tools, as a model sees them.

use std::time::Duration;

use sandkit::tools::Tools;
use sandkit::{ByteSize, Command, Mount, Sandbox, Spec};
use serde_json::{Value, json};

struct Agent {
    sandbox: Sandbox,
    tools: Tools,
}

impl Agent {
    async fn on(backend: &str, spec: Spec) -> Self {
        let sandbox = sandkit::open(backend).await.unwrap().spawn(spec).await.unwrap();
        Self {
            tools: Tools::new(&sandbox).await.unwrap(),
            sandbox,
        }
    }

    async fn new() -> Self {
        Self::on("bubblewrap", Spec::new()).await
    }

    async fn ok(&self, tool: &str, arguments: Value) -> String {
        let output = self.tools.call(tool, arguments).await;
        assert!(!output.is_error, "{tool}: {}", output.text);
        output.text
    }

    async fn refused(&self, tool: &str, arguments: Value) -> String {
        let output = self.tools.call(tool, arguments).await;
        assert!(
            output.is_error && output.text.contains("\nWhat to try: "),
            "{tool}: {}",
            output.text
        );
        output.text
    }

    async fn run(&self, command: &str) -> String {
        self.ok("run", json!({ "command": command })).await
    }

    /// Behind the tools' back.
    async fn shell(&self, line: &str) -> String {
        let output = self.sandbox.exec(Command::shell(line)).await.unwrap();
        assert!(output.success(), "{line}: {output:?}");
        output.stdout_text().into_owned()
    }

    async fn until(&self, line: &str) {
        self.shell(&format!(
            "for _ in $(seq 600); do {line} && exit; sleep 0.05; done; exit 1"
        ))
        .await;
    }
}

fn image() -> Spec {
    Spec::image(std::env::var("SANDKIT_TEST_IMAGE").expect("run scripts/test"))
}

#[track_caller]
fn has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}

async fn transcript(backend: &str, spec: Spec) -> String {
    let (agent, mut said) = (Agent::on(backend, spec).await, String::new());
    for (tool, arguments) in [
        ("list_files", json!({})),
        (
            "write_file",
            json!({ "path": "src/app.py", "content": "def one():\n    return 1\n\ndef two():\n    return 1\n" }),
        ),
        ("write_file", json!({ "path": ".gitignore", "content": "out/\n" })),
        (
            "run",
            json!({ "command": "mkdir out; echo 'return 1' >out/built; ln -s src link; echo done; echo oops >&2; exit 3" }),
        ),
        ("snapshot", json!({ "name": "first" })),
        ("list_files", json!({})),
        ("list_files", json!({ "glob": "*.py" })),
        ("search", json!({ "pattern": "RETURN \\d", "ignore_case": true })),
        ("search", json!({ "pattern": "return", "path": "out" })),
        ("search", json!({ "pattern": "two(" })),
        ("search", json!({ "pattern": "two|^out", "context": 1 })),
        ("search", json!({ "pattern": "one", "path": "link/app.py" })),
        ("search", json!({ "pattern": "one", "path": "missing" })),
        ("list_files", json!({ "path": "src/app.py" })),
        (
            "run",
            json!({ "command": "words=(a b); [[ ${words[1]} == b ]] && echo bash" }),
        ),
        (
            "edit_file",
            json!({ "path": "src/app.py", "old_text": "return 1", "new_text": "return 2" }),
        ),
        (
            "edit_file",
            json!({ "path": "src/app.py", "old_text": "def two():\n  return 1", "new_text": "" }),
        ),
        (
            "edit_file",
            json!({ "path": "src/app.py", "old_text": "two():\n    return 1", "new_text": "two():\n    return 2" }),
        ),
        ("read_file", json!({ "path": "src/app.py", "start_line": 4 })),
        ("read_file", json!({ "path": "src/app.py", "max_lines": 1 })),
        ("read_file", json!({ "path": "src" })),
        ("read_file", json!({ "path": "missing" })),
        ("diff", json!({ "since": "first" })),
        ("run", json!({ "command": "rm -rf src out link .gitignore" })),
        ("rollback", json!({})),
        ("run", json!({ "command": "cat out/built link/app.py" })),
        ("rollback", json!({ "to": "first" })),
        ("diff", json!({ "path": "src" })),
        ("rollback", json!({ "to": "nowhere" })),
        ("run", json!({ "command": "true", "network": "public" })),
        ("run", json!({ "command": "true", "timeout_seconds": "ten" })),
        ("run", json!({ "command": "true", "timeout_seconds": 0 })),
        (
            "run",
            json!({ "command": "echo begun; sleep 600", "timeout_seconds": 2 }),
        ),
    ] {
        let output = agent.tools.call(tool, arguments.clone()).await;
        // Only the time, and advice that names a tool which not every backend has, may differ.
        let text = output
            .text
            .lines()
            .map(|line| line.split(" after ").next().unwrap())
            .collect::<Vec<_>>()
            .join("\n");
        said += &format!(
            "> {tool} {arguments}\n{}{text}\n\n",
            if output.is_error { "(error) " } else { "" }
        );
    }
    agent.sandbox.teardown().await.unwrap();
    said
}

#[tokio::test]
async fn every_backend_says_the_same() {
    let expected = transcript("bubblewrap", Spec::new()).await;
    insta::assert_snapshot!(expected);
    for (backend, spec) in [
        ("docker", image()),
        ("gvisor", Spec::image("host")),
        ("virtual", Spec::new()),
    ] {
        assert_eq!(transcript(backend, spec).await, expected, "{backend}");
    }
}

#[tokio::test]
async fn the_definitions_are_plain_schemas() {
    let definitions = Agent::new().await.tools.definitions();
    insta::assert_snapshot!(serde_json::to_string_pretty(&definitions).unwrap());
}

#[tokio::test]
async fn a_tool_that_cannot_work_is_not_offered_and_is_refused_by_name() {
    let agent = Agent::on("virtual", Spec::new()).await;
    assert!(agent.tools.definitions().iter().all(|tool| tool.name != "preview"));
    has(
        &agent.refused("preview", json!({ "port": 80 })).await,
        "the capability `ports`",
    );
    has(&agent.refused("apply", json!({})).await, "there is no such tool");
    has(&agent.tools.instructions(), "no native programs");

    let host = tempfile::tempdir().unwrap();
    // In that image, /var/run leads to /run.
    let spec = image()
        .workdir("/var/run/app")
        .mount(Mount::writable(host.path(), "/run/app"));
    has(
        &Agent::on("docker", spec).await.refused("rollback", json!({})).await,
        "lies in a mount",
    );
}

#[tokio::test]
async fn every_result_is_capped_with_a_marker() {
    let mut agent = Agent::new().await;
    agent.tools = agent.tools.output_cap(ByteSize::kib(4)).unwrap();
    agent
        .shell(
            "seq 100000 >lines; mkdir many; cd many; touch $(seq 3000); head -c 99999 /dev/zero | tr '\\0' x >../wide",
        )
        .await;
    for (tool, arguments, marker) in [
        (
            "run",
            json!({ "command": "cat lines; cat lines >&2" }),
            "bytes left out",
        ),
        (
            "run",
            json!({ "command": "head -c 99999 /dev/urandom; head -c 99999 /dev/zero >&2" }),
            "bytes left out",
        ),
        (
            "read_file",
            json!({ "path": "lines", "start_line": 50_000 }),
            "use start_line 50256",
        ),
        ("read_file", json!({ "path": "wide" }), "the line goes on"),
        ("list_files", json!({}), "There is more"),
        ("search", json!({ "pattern": "1" }), "stopped early"),
        ("diff", json!({}), "too long to show whole"),
    ] {
        let text = agent.ok(tool, arguments).await;
        assert!(text.len() <= 4096, "{tool}: {}", text.len());
        has(&text, marker);
    }
    let flood = agent.run("cat lines").await;
    assert!(
        flood.contains("---\n1\n2\n") && flood.contains("99999\n100000"),
        "{flood}"
    );
    has(
        &agent.refused("read_file", json!({ "path": "/bin/sh" })).await,
        "binary",
    );
}

#[tokio::test]
async fn an_edit_keeps_line_endings_and_other_bytes() {
    let agent = Agent::new().await;
    agent
        .sandbox
        .files()
        .write("crlf", b"a\xff\r\nb\r\nc\r\naaa\r\n")
        .await
        .unwrap();
    agent
        .ok(
            "edit_file",
            json!({ "path": "crlf", "old_text": "b\nc", "new_text": "b\nx\nc" }),
        )
        .await;
    has(
        &agent
            .refused("edit_file", json!({ "path": "crlf", "old_text": "aa", "new_text": "" }))
            .await,
        "more than one",
    );
    agent
        .ok(
            "edit_file",
            json!({ "path": "crlf", "old_text": "a", "new_text": "A", "replace_all": true }),
        )
        .await;
    assert_eq!(
        agent.sandbox.files().read("crlf").await.unwrap(),
        b"A\xff\r\nb\r\nx\r\nc\r\nAAA\r\n"
    );
}

#[tokio::test]
async fn parallel_edits_of_one_file_all_last() {
    let agent = Agent::new().await;
    agent.shell("seq -f '<%g>' 8 >file").await;
    let edit = |n| {
        agent.ok(
            "edit_file",
            json!({ "path": "file", "old_text": format!("<{n}>"), "new_text": format!("{n}") }),
        )
    };
    futures_util::future::join_all((1..=8).map(edit)).await;
    assert_eq!(agent.shell("cat file").await, "1\n2\n3\n4\n5\n6\n7\n8\n");
}

#[tokio::test]
async fn a_background_process_is_followed_and_stopped_with_its_children() {
    let agent = Agent::new().await;
    let command = "trap '' TERM; echo one; setsid sleep 600 & echo $! >/tmp/child; until [ -e /tmp/go ]; do sleep 0.05; done; echo two >&2; wait";
    has(
        &agent.ok("start", json!({ "command": command })).await,
        "Process 1 is running",
    );
    has(
        &agent
            .ok("logs", json!({ "id": 1, "offset": 0, "wait_seconds": 60 }))
            .await,
        "one\n[For what follows, call `logs` with offset 4.]",
    );
    agent.shell("touch /tmp/go").await;
    has(
        &agent
            .ok("logs", json!({ "id": 1, "offset": 4, "wait_seconds": 60 }))
            .await,
        "---\ntwo\n",
    );
    has(
        &agent.refused("logs", json!({ "id": 9 })).await,
        "these are running: 1 (trap",
    );
    has(
        &agent.ok("stop", json!({ "id": 1 })).await,
        "Process 1 was ended by signal 9",
    );
    agent.until("[ ! -e /proc/$(cat /tmp/child) ]").await;

    agent
        .ok("start", json!({ "command": "seq 1000000; echo no server; exit 4" }))
        .await;
    let ended = agent.ok("logs", json!({ "id": 2, "wait_seconds": 60 })).await;
    assert!(
        ended.starts_with("Process 2 failed with exit code 4") && ended.ends_with("no server"),
        "{ended}"
    );
    has(
        &agent.ok("logs", json!({ "id": 2, "offset": 0 })).await,
        "[... 5840330 bytes left out ...]",
    );
    has(
        &agent
            .refused("preview", json!({ "port": 8000, "wait_seconds": 0 }))
            .await,
        "no server",
    );
}

#[tokio::test]
async fn a_cancelled_call_kills_its_command_and_can_be_undone() {
    let agent = Agent::new().await;
    agent.run("echo precious >file").await;
    tokio::select! {
        said = agent.run("rm file; echo $$ >/tmp/pid; sleep 600") => panic!("{said}"),
        () = agent.until("[ -s /tmp/pid ]") => {}
    }
    agent.until("[ ! -e /proc/$(cat /tmp/pid) ]").await;
    agent.ok("rollback", json!({})).await;
    assert_eq!(agent.shell("cat file").await, "precious\n");

    for millis in [0, 1, 2, 5, 20, 100] {
        let start = agent.tools.call("start", json!({ "command": "exec sleep 654" }));
        assert!(
            tokio::time::timeout(Duration::from_millis(millis), start)
                .await
                .is_err()
        );
    }
    agent.until("! grep -qa 'sleep.65[4]' /proc/[0-9]*/cmdline").await;
}

#[tokio::test]
async fn undoing_goes_back_step_by_step_past_what_a_server_writes() {
    let agent = Agent::new().await;
    for step in ["echo 1 >file", "cat file", "echo 2 >file", "echo 3 >file"] {
        agent.run(step).await;
    }
    for expected in ["2\n", "1\n"] {
        agent.shell("date +%N >server.log").await;
        agent.ok("rollback", json!({})).await;
        assert_eq!(agent.shell("cat file").await, expected);
    }
    agent
        .run("cd /; rm -r /workspace; echo other >/tmp/other; ln -s /tmp /workspace")
        .await;
    agent.ok("rollback", json!({})).await;
    assert_eq!(agent.shell("ls -A; cat /tmp/other").await, "file\nother\n");
    agent.ok("rollback", json!({})).await;
    assert_eq!(agent.shell("ls -A").await, "");
}

#[tokio::test]
async fn a_rollback_restores_every_kind_of_thing_for_a_user_who_is_not_root() {
    const DESCRIBE: &str =
        "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f -printf '%T@\\n' -exec cat {} + | sort";
    let host = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&host, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    let agent = Agent::on(
        "docker",
        image()
            .user("1234")
            .mount(Mount::writable(host.path(), "/workspace/data/in")),
    )
    .await;
    agent.run("mkdir -p a/b empty shut; echo 1 >a/b/f; echo 2 >shut/f; echo 3 >x; chmod 755 x; chmod 555 shut; ln -s a link").await;
    let before = agent.shell(DESCRIBE).await;
    for damage in [
        "rm x link; mkdir x link; touch x/y; rm -r a; ln -s /tmp a; rmdir empty; touch empty",
        "chmod 755 shut; touch shut/more; mkdir -p new/deep; touch new/deep/f; chmod 555 shut new/deep new",
        "touch a/b/more; chmod 0 a/b/f a/b a x",
        // The same size and time, as an unpacked archive may have.
        "touch -r x /tmp/time; echo 4 >x; touch -r /tmp/time x",
    ] {
        agent.ok("snapshot", json!({ "name": "whole" })).await;
        agent.shell(damage).await;
        agent.ok("rollback", json!({ "to": "whole" })).await;
        assert_eq!(agent.shell(DESCRIBE).await, before, "{damage}");
    }
    agent.run("echo host >data/in/file").await;
    agent.ok("rollback", json!({ "to": "start" })).await;
    assert_eq!(agent.shell("find . -type f").await, "./data/in/file\n");
}

#[tokio::test]
async fn undoing_keeps_what_a_job_wrote_and_is_not_misled_by_a_call_beside_it() {
    let agent = Agent::new().await;
    agent.run("echo 1 >first").await;
    agent.shell("echo 2 >from-a-job").await;
    let harmless = async {
        agent
            .run("touch /tmp/begun; until [ -e /tmp/waiting ]; do sleep 0.05; done")
            .await;
        agent.shell("touch /tmp/go").await;
    };
    let harmful = async {
        agent.until("[ -e /tmp/begun ]").await;
        agent
            .run("touch /tmp/waiting; until [ -e /tmp/go ]; do sleep 0.05; done; rm *")
            .await;
    };
    tokio::join!(harmless, harmful);
    agent.ok("rollback", json!({})).await;
    assert_eq!(agent.shell("cat *").await, "1\n2\n");
}

#[tokio::test]
async fn a_file_that_is_too_large_is_named_and_costs_no_other() {
    let agent = Agent::new().await;
    has(
        &agent.run("echo 1 >small; truncate -s 5G large").await,
        "1 path added.]\n[No version holds",
    );
    agent.run("echo 2 >small").await;
    has(&agent.ok("rollback", json!({})).await, "these: large (it is too large");
    assert_eq!(agent.shell("cat small; ls").await, "1\nlarge\nsmall\n");
}

#[tokio::test]
async fn a_search_shows_a_match_far_into_a_line_and_takes_a_glob_as_paths_are_shown() {
    let agent = Agent::new().await;
    agent.shell("mkdir -p sub/x; printf '%9000s needle' >sub/x/f").await;
    has(
        &agent
            .ok(
                "search",
                json!({ "pattern": "needle", "path": "sub", "glob": "sub/**/f" }),
            )
            .await,
        " needle",
    );
}

#[tokio::test]
async fn a_search_gives_what_grep_gives() {
    let agent = Agent::new().await;
    agent
        .shell(
            "seq 40 >a; seq -s ' x\n' 9 >b; printf '7\\r\\n8' >c; { seq 99999; echo last 7; } | sed 's/^[0-9]/-&/' >d",
        )
        .await;
    for pattern in ["^(2|5|6|1[05]|40)$", "^7| 7", "^8"] {
        for context in [0, 1, 2, 50] {
            let found = agent
                .ok("search", json!({ "pattern": pattern, "context": context }))
                .await;
            let flag = if context == 0 {
                String::new()
            } else {
                format!("-C {context}")
            };
            let expected = agent
                .shell(&format!("grep -nE {flag} '{pattern}' a b c d | tr -d '\\r'"))
                .await;
            assert_eq!(found, expected.trim_end(), "{pattern} {context}");
        }
    }
    for pattern in ["^7$", r"\A7\z"] {
        assert_eq!(agent.ok("search", json!({ "pattern": pattern })).await, "a:7:7\nc:1:7");
    }
}

#[tokio::test]
async fn a_picture_is_shown_and_a_huge_one_is_refused() {
    let agent = Agent::new().await;
    agent.shell(r"printf '\377\330\377' | tee huge >photo; truncate -s 4M huge; truncate -s 1M photo; echo GIF89a is a format >text").await;
    let image = agent
        .tools
        .call("read_file", json!({ "path": "photo" }))
        .await
        .image
        .unwrap();
    assert_eq!((&*image.media_type, image.data.len()), ("image/jpeg", 1 << 20));
    has(
        &agent.refused("read_file", json!({ "path": "huge" })).await,
        "smaller copy",
    );
    has(&agent.ok("read_file", json!({ "path": "text" })).await, "is a format");
}

#[tokio::test]
async fn undoing_passes_over_calls_that_changed_only_ignored_files() {
    let agent = Agent::new().await;
    for step in [
        "echo cache >.gitignore; echo 1 >code",
        "echo 2 >code",
        "mkdir cache; date >cache/a",
        "date +%N >cache/a",
    ] {
        agent.run(step).await;
    }
    has(&agent.ok("rollback", json!({})).await, "by run: echo 2 >code");
    assert_eq!(agent.shell("ls; cat code").await, "code\n1\n");
    agent.ok("rollback", json!({})).await;
    assert_eq!(agent.shell("ls -A").await, "");
}

#[tokio::test]
async fn old_versions_are_dropped_and_named_ones_kept() {
    let agent = Agent::new().await;
    agent.run("echo named >file").await;
    agent.ok("snapshot", json!({ "name": "kept" })).await;
    for step in 0..70 {
        agent
            .ok("write_file", json!({ "path": "file", "content": step.to_string() }))
            .await;
    }
    has(
        &agent.refused("rollback", json!({ "to": 2 })).await,
        "0 (start), 1 (kept), 2",
    );
    for (version, content) in [(json!(40), "38"), (json!("kept"), "named\n")] {
        agent.ok("rollback", json!({ "to": version })).await;
        assert_eq!(agent.shell("cat file").await, content);
    }
}

#[tokio::test]
async fn an_ended_sandbox_is_said_to_be_so() {
    let agent = Agent::new().await;
    agent.sandbox.teardown().await.unwrap();
    has(
        &agent.refused("run", json!({ "command": "true" })).await,
        "tell the user",
    );
}
