//! Middleware on real backends.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit::middleware::{Call, Reply};
use sandkit::tools::Tools;
use sandkit::{
    Backend, ByteSize, Command, ErrorKind, Event, Export, Migration, Mount, Outcome, PoolOptions, Quota, Records,
    Restart, Result, Sandbox, Shell, SnapshotKind, Spec, TerminalSize,
};
use sandkit_interpreter::{ContextOptions, Interpreter};
use serde_json::json;

type Log = Arc<Mutex<Vec<String>>>;

async fn open(backend: &str) -> Backend {
    sandkit::open(backend).await.unwrap()
}

async fn policy(call: Call) -> Result<Reply> {
    if call.line().is_some_and(|line| line.starts_with("git push")) {
        return Err(call.deny("no pushing"));
    }
    if call.writes_outside("/workspace") || call.may_read("secret") {
        return Err(call.deny("keep out"));
    }
    call.run().await
}

/// Notes each call in `log`.
fn logged(backend: &Backend) -> (Backend, Log) {
    let log = Log::default();
    let notes = Arc::clone(&log);
    let backend = backend.with_middleware(async move |call| {
        let session = call.session_name().map(|name| format!("[{name}] "));
        notes
            .lock()
            .unwrap()
            .push(format!("{}{call}", session.unwrap_or_default()));
        call.run().await
    });
    (backend, log)
}

#[track_caller]
fn assert_denied<T>(result: Result<T>) {
    let error = result.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
    assert!(error.denial().is_some(), "{error}");
}

async fn assert_guarded(sandbox: &Sandbox) {
    assert_denied(sandbox.exec(Command::new("git").arg("push")).await);
    assert_denied(sandbox.session().await.unwrap().run("git push").await);
    assert_denied(sandbox.files().write("/tmp/file", "").await);
    sandbox.files().write("file", "").await.unwrap();
}

#[tokio::test]
async fn every_way_to_run_a_command_is_seen() {
    let backend = open("bubblewrap").await.with_middleware(policy);
    let sandbox = backend.spawn(Spec::new()).await.unwrap();
    let push = || Command::shell("git push; touch ran");
    assert_denied(sandbox.exec(push()).await);
    assert_denied(sandbox.exec(push().terminal(TerminalSize::default())).await);
    assert_denied(sandbox.stream(push()).await);
    assert_denied(sandbox.start(push()).await);
    assert_denied(sandbox.start_entrypoint(push(), Restart::Never).await);
    let long_line = format!("git push; touch ran # {}", "x".repeat(200_000));
    assert_denied(sandbox.exec(Command::shell(long_line)).await);
    let session = sandbox.named_session("work").await.unwrap();
    assert_denied(session.exec(push()).await);
    assert_denied(session.stream(push()).await);
    session.close().await.unwrap();

    let tools = Tools::new(&sandbox).await.unwrap();
    for tool in ["run", "start"] {
        let answer = tools.call(tool, json!({"command": "git push; touch ran"})).await;
        assert!(answer.is_error && answer.text.contains("no pushing"), "{}", answer.text);
    }
    assert!(!sandbox.files().exists("ran").await.unwrap());

    let setup = Command::shell("echo needle >secret; echo needle >public");
    assert!(sandbox.exec(setup).await.unwrap().success());
    let found = tools.call("search", json!({"pattern": "needle"})).await.text;
    assert!(found.contains("public:1") && !found.contains("secret:1"), "{found}");
}

#[tokio::test]
async fn every_handle_has_it_in_any_stack() {
    let folder = tempfile::tempdir().unwrap();
    let records = Records::at(folder.path().join("records"));
    let quota = Quota::new("middleware").sandboxes(20);
    let plain = open("auto").await;
    let innermost = plain.with_middleware(policy).with_records(&records).with_quota(&quota);
    let outermost = plain.with_quota(&quota).with_records(&records).with_middleware(policy);
    for backend in [innermost, outermost] {
        let sandbox = backend.spawn(Spec::new().persistent()).await.unwrap();
        assert_guarded(&sandbox).await;
        assert_guarded(&backend.connect(sandbox.id()).await.unwrap()).await;
        assert_guarded(&sandbox.fork(1).await.unwrap()[0].fork(1).await.unwrap()[0]).await;

        let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
        assert_guarded(&backend.spawn(Spec::snapshot(snapshot.id.clone())).await.unwrap()).await;
        sandbox.restore(&snapshot.id).await.unwrap();
        assert_guarded(&sandbox).await;
        backend.delete_snapshot(&snapshot.id).await.unwrap();

        sandbox.stop().await.unwrap();
        assert_guarded(&backend.start(sandbox.id()).await.unwrap()).await;
        sandbox.teardown().await.unwrap();

        let source = plain.spawn(Spec::new()).await.unwrap();
        let archive = folder.path().join("archive.tar");
        let export = Export::new().folder("/workspace");
        source.export_with(&archive, export).await.unwrap();
        assert_guarded(&backend.spawn(Spec::archive(archive)).await.unwrap()).await;
        let migrated = source.migrate_with(&backend, Migration::new().folder("/workspace"));
        assert_guarded(&migrated.await.unwrap().sandbox).await;

        let pool = backend.pool(PoolOptions::new(Spec::new(), 1)).await.unwrap();
        assert_guarded(&pool.take().await.unwrap()).await;
        pool.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn it_holds_on_a_registry_and_on_a_fallback_of_auto() {
    let mut registry = sandkit::registry();
    registry.wrap_backends(|backend| backend.with_middleware(policy));
    let sandbox = open("bubblewrap").await.spawn(Spec::new()).await.unwrap();
    assert_guarded(&registry.connect(sandbox.id()).await.unwrap()).await;

    let image = std::env::var("SANDKIT_TEST_IMAGE").unwrap();
    let container = open("docker").await.spawn(Spec::image(image)).await.unwrap();
    let auto = registry.open("auto").await.unwrap();
    assert_guarded(&auto.connect(container.id()).await.unwrap()).await;
    container.teardown().await.unwrap();
}

#[tokio::test]
async fn the_work_of_sandkit_itself_is_not_shown() {
    let home = tempfile::tempdir().unwrap();
    let (backend, log) = logged(&open(&format!("bubblewrap?home={}", home.path().display())).await);
    let spec = Spec::new().group("quiet").mount(Mount::volume("cache", "/cache"));
    let pool = backend.pool(PoolOptions::new(spec, 1)).await.unwrap();
    let sandbox = pool.take().await.unwrap();
    pool.shutdown().await.unwrap();
    let session = sandbox.named_session("build").await.unwrap();
    session.run("echo 'it is'").await.unwrap();
    sandbox.sessions().await.unwrap();
    session.close().await.unwrap();
    sandbox.exec(Command::new("echo").args(["a b", "c"])).await.unwrap();
    sandbox.teardown().await.unwrap();
    assert_eq!(*log.lock().unwrap(), ["[build] echo 'it is'", "echo 'a b' c"]);
}

#[tokio::test]
async fn every_file_call_is_seen_with_resolved_paths() {
    let (backend, log) = logged(&open("bubblewrap").await);
    let sandbox = backend.spawn(Spec::new()).await.unwrap();
    let files = sandbox.files();
    let host = tempfile::tempdir().unwrap();
    files.mkdir("./a//b/").await.unwrap();
    files.write("a/b/../file", "").await.unwrap();
    files.read("a/./file").await.unwrap();
    files.stat("a/.").await.unwrap();
    files.list("a/b/..").await.unwrap();
    files.attributes("a").await.ok();
    files.set_attribute("a", "user.name", "").await.ok();
    drop(files.watch("a").await.unwrap());
    files.download_dir("a", host.path()).await.unwrap();
    files.upload_dir(host.path(), "../tmp/copy").await.unwrap();
    files.rename("a/file", "../tmp/moved").await.unwrap();
    files.remove("a/b").await.unwrap();
    files.remove_all("a").await.unwrap();
    sandbox.exec(Command::shell("ln -s /tmp/copy link")).await.unwrap();
    files.write("link/../beside", "").await.unwrap();
    let expected = [
        "mkdir /workspace/a/b",
        "write /workspace/a/file",
        "read /workspace/a/file",
        "stat /workspace/a",
        "list /workspace/a",
        "attributes /workspace/a",
        "set_attribute /workspace/a",
        "watch /workspace/a",
        "download /workspace/a",
        "upload /tmp/copy",
        "rename /workspace/a/file to /tmp/moved",
        "remove /workspace/a/b",
        "remove_all /workspace/a",
        "ln -s /tmp/copy link",
        "write /tmp/beside",
    ];
    assert_eq!(*log.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_rule_on_a_path_covers_the_trees_above_it() {
    let backend = open("virtual")
        .await
        .with_middleware(policy)
        .with_middleware(async |call| {
            if call.may_write("app/.git") {
                return Err(call.deny("the history is read-only"));
            }
            call.run().await
        });
    let files = backend.spawn(Spec::new()).await.unwrap().files();
    let host = tempfile::tempdir().unwrap();
    files.write("app/.gitignore", "").await.unwrap();
    assert_denied(files.write("app/.git/HEAD", "").await);
    assert_denied(files.upload_dir(host.path(), "app").await);
    assert_denied(files.remove_all("app").await);
    assert_denied(files.rename("app/.gitignore", "/tmp/out").await);
    assert_denied(files.rename("secret", "public").await);
    assert_denied(files.download_dir(".", host.path()).await);
    assert_denied(files.write("/workspace-2/file", "").await);
    assert!(files.read("missing").await.unwrap_err().denial().is_none());
}

#[tokio::test]
async fn a_rewrite_takes_effect_and_keeps_the_options() {
    for name in ["bubblewrap", "virtual"] {
        let backend = open(name).await.with_middleware(|call| async move {
            let Some(line) = call.line().map(|line| line.replace("old", "new")) else {
                return call.run().await;
            };
            let call = call.with_line(line).map_command(|command| command.env("ADDED", "it's"));
            call.run().await
        });
        let sandbox = backend.spawn(Spec::new()).await.unwrap();
        let stdout = |output: Result<sandkit::Output>| output.unwrap().stdout_text().into_owned();
        let line = Command::shell("echo old $1 $A $ADDED $PWD ${BASH_VERSION:+bash}; cat").arg("one");
        let line = line
            .envs([("A", "a")])
            .cwd("/tmp")
            .with_shell(Shell::bash())
            .stdin("in");
        assert_eq!(stdout(sandbox.exec(line).await), "new one a it's /tmp bash\nin");
        let program = Command::new("echo").args(["old", "$HOME *", ""]);
        assert_eq!(stdout(sandbox.exec(program).await), "new $HOME * \n");
        let session = sandbox.session().await.unwrap();
        session.run("cd /tmp; kept=old").await.unwrap();
        assert_eq!(stdout(session.run("echo $kept $ADDED $PWD").await), "new it's /tmp\n");
    }
}

#[tokio::test]
async fn variables_added_in_a_session_reach_neither_the_next_layers_line_nor_the_record() {
    let folder = tempfile::tempdir().unwrap();
    let records = Records::at(folder.path());
    for (name, shell) in [
        ("bubblewrap", Shell::default()),
        ("bubblewrap", Shell::bash()),
        ("virtual", Shell::bash()),
    ] {
        let guarded = open(name).await.with_records(&records).with_middleware(policy);
        let backend = guarded
            .with_middleware(async |call| call.map_command(|command| command.env("CI", "1")).run().await)
            .with_middleware(async |call| {
                let add = |command: Command| command.env("TOKEN", "the  hidden $value").cwd("/tmp");
                call.map_command(add).run().await
            });
        let sandbox = backend.spawn(Spec::new()).await.unwrap();
        let session = sandbox.named_session_with("work", shell).await.unwrap();
        assert_denied(session.run("git push").await);
        session.run("set -u; TOKEN=other; cd /").await.unwrap();
        let output = session.run(r#"echo "$TOKEN" $CI $PWD $#"#).await.unwrap();
        assert_eq!(output.stdout_text(), "the  hidden $value 1 /tmp 0\n", "{name}");
        sandbox.teardown().await.unwrap();
        let record = std::fs::read_to_string(records.path(sandbox.id())).unwrap();
        assert!(record.contains("TOKEN=other") && !record.contains("hidden"), "{record}");
    }
}

#[tokio::test]
async fn a_rule_on_writes_does_not_keep_an_interpreters_context_from_closing() {
    let backend = open("bubblewrap").await.with_middleware(policy);
    let interpreter = Interpreter::new(&backend.spawn(Spec::new()).await.unwrap());
    let context = interpreter.create_context(ContextOptions::new()).await.unwrap();
    context.close().await.unwrap();
    assert!(interpreter.contexts().await.unwrap().is_empty());
}

#[tokio::test]
async fn it_sees_results_and_can_withhold_them() {
    let backend = open("bubblewrap").await.with_middleware(async |call| {
        let denial = call.deny("withheld");
        let is_unwanted = call.line() == Some("sleep 600");
        let reply = call.run().await?;
        if is_unwanted || reply.output().is_some_and(|output| output.stdout.ends_with(b"token\n")) {
            return Err(denial);
        }
        Ok(reply)
    });
    let sandbox = backend.spawn(Spec::new()).await.unwrap();
    assert_denied(sandbox.exec(Command::shell("seq 100000; echo token")).await);
    let output = sandbox.exec(Command::shell("seq 100000; exit 3")).await.unwrap();
    assert_eq!((output.outcome, output.stdout.len()), (Outcome::Exited(3), 588_895));

    // The output must arrive while the middleware still waits for the exit.
    let (process, mut events) = sandbox.stream(Command::new("cat").open_stdin()).await.unwrap();
    process.write("early").await.unwrap();
    assert_eq!(events.next().await.unwrap().unwrap(), Event::Stdout("early".into()));
    process.close_stdin().await.unwrap();
    assert!(events.into_output(ByteSize::kib(1)).await.unwrap().success());

    let kept = sandbox.start(Command::shell("exit 4")).await.unwrap();
    assert_eq!(kept.wait().await.unwrap().outcome, Outcome::Exited(4));
    assert_denied(sandbox.start(Command::shell("sleep 600")).await);
    let withheld = sandbox.processes().await.unwrap().pop().unwrap();
    let exit = sandbox.process(withheld.id).wait().await.unwrap();
    assert_eq!(exit.outcome, Outcome::Signalled(sandkit::Signal::KILL));
}

#[tokio::test]
async fn an_approval_may_take_longer_than_the_timeout() {
    let backend = open("bubblewrap").await.with_middleware(async |call| {
        tokio::time::pause();
        tokio::time::sleep(Duration::from_secs(3600)).await;
        tokio::time::resume();
        call.run().await
    });
    let sandbox = backend.spawn(Spec::new()).await.unwrap();
    assert!(sandbox.exec(Command::new("true")).await.unwrap().success());
}
