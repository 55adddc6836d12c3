//! The Rust blocks. Each stands here as the manual prints it, between what it assumes and what it promises.

use std::sync::LazyLock;
use std::time::Duration;

use sandkit::build::Build;
use sandkit::compose::Compose;
use sandkit::{
    Backend, ByteSize, Command, ErrorKind, PoolOptions, Quota, Ready, Records, Result, Sandbox, Secret, Snapshot,
    SnapshotKind, Spec,
};

use crate::common::test_image;

/// The examples name folders in the current one. It is in the tests' home, and goes with that.
static READER: LazyLock<()> = LazyLock::new(|| {
    let folder = std::path::PathBuf::from(std::env::var("SANDKIT_HOME").expect("run scripts/test")).join("reader");
    for project in ["repo", "my-project"].map(|name| folder.join(name)) {
        std::fs::create_dir_all(&project).unwrap();
        let test = "import unittest\nclass It(unittest.TestCase):\n  def test(self): pass\n";
        std::fs::write(project.join("test_it.py"), test).unwrap();
    }
    std::env::set_current_dir(folder).unwrap();
});

async fn local() -> Result<(Backend, Sandbox)> {
    LazyLock::force(&READER);
    let backend = sandkit::open("bubblewrap").await?;
    Ok((backend.clone(), backend.spawn(Spec::image(test_image())).await?))
}

async fn stdout(sandbox: &Sandbox, line: &str) -> Result<String> {
    Ok(sandbox.exec(Command::shell(line)).await?.stdout_text().into_owned())
}

#[tokio::test]
async fn builds_and_compose() -> Result<()> {
    let (backend, _) = local().await?;
    backend.tag_image(&test_image(), "localhost:1/python").await?;
    super::commands::with_project_files("my-project".as_ref(), "localhost:1/python");
    std::fs::write("my-project/README.md", "served").unwrap();

    // A task needs both futures to be `Send`.
    let task = tokio::spawn(async move {
        let report = Build::new("./my-project")
            .allow("pypi.org")
            .run(&backend, "my-project:1")
            .await?;
        let sandbox = backend.spawn(Spec::image(&report.name)).await?;

        let project = Compose::new("my-project/compose.yaml")
            .group("demo")
            .up(&backend)
            .await?;
        let page = project
            .service("tests")?
            .exec(Command::shell("curl -sS $URL/README.md"))
            .await?;
        project.down().await?;

        assert_eq!(stdout(&sandbox, "cat README.md").await?, "served");
        assert_eq!(page.stdout_text(), "served");
        assert!(backend.group("demo").members().await?.is_empty());
        Ok(())
    });
    task.await.unwrap()
}

#[tokio::test]
async fn snapshots() -> Result<()> {
    let (backend, sandbox) = local().await?;
    sandbox.files().write("kept", "it").await?;

    let clones = sandbox.fork(8).await?;
    let saved = sandbox.snapshot(SnapshotKind::Files).await?;
    let later = backend.spawn(Spec::snapshot(saved.id)).await?;
    let changes = later.diff().await?;
    let moved = later.migrate(&sandkit::open("gvisor").await?).await?.sandbox;

    assert!(
        clones.len() == 8
            && changes
                .iter()
                .any(|change| change.path.as_bytes() == b"/workspace/kept")
    );
    assert_eq!(
        (moved.id().backend(), &*stdout(&moved, "cat kept").await?),
        ("gvisor", "it")
    );
    Ok(())
}

#[tokio::test]
async fn going_back_and_committing() -> Result<()> {
    let (backend, sandbox) = local().await?;
    stdout(&sandbox, "echo 'touch broken; false' >migrate.sh; chmod +x migrate.sh").await?;

    let before = sandbox
        .snapshot_with(Snapshot::new(SnapshotKind::Files).label("step", "1"))
        .await?;
    if !sandbox.exec(Command::shell("./migrate.sh")).await?.success() {
        sandbox.restore(&before.id).await?;
    }
    sandbox.commit("localhost:1/prepared").await?;

    let prepared = backend.spawn(Spec::image("localhost:1/prepared")).await?;
    assert_eq!(stdout(&prepared, "ls").await?, "migrate.sh\n");
    Ok(())
}

#[tokio::test]
async fn a_persistent_sandbox() -> Result<()> {
    let backend = sandkit::open("bubblewrap").await?;

    let sandbox = backend.spawn(Spec::image(test_image()).persistent()).await?;
    sandbox.files().write("notes", "kept").await?;
    sandbox.stop().await?;
    let again = backend.start(sandbox.id()).await?;

    assert_eq!(stdout(&again, "cat notes").await?, "kept");
    again.teardown().await
}

#[tokio::test]
async fn a_hook_after_a_restore() -> Result<()> {
    let spec = Spec::image(test_image()).after_restore("kill -USR1 $(cat server.pid)");

    let gvisor = sandkit::open("gvisor").await?;
    let sandbox = gvisor.spawn(spec).await?;
    let server = "trap 'echo reseeded >said' USR1; echo $$ >server.pid; echo up; while :; do sleep 0.1; done";
    sandbox
        .start(Command::shell(server))
        .await?
        .wait_ready(Ready::output("up"))
        .await?;
    let forked = sandbox.fork(1).await;
    if gvisor.capabilities().supports(sandkit::Capability::MemorySnapshot) {
        assert_eq!(
            stdout(&forked?[0], "until [ -s said ]; do sleep 0.1; done; cat said").await?,
            "reseeded\n"
        );
    } else {
        assert_eq!(
            forked.unwrap_err().kind(),
            ErrorKind::HookFailed,
            "a clone of files has no server"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_secret() -> Result<()> {
    let value = "the-real-value";

    let spec = Spec::new()
        .allow("api.example.com")
        .secret(Secret::new("TOKEN", "api.example.com", value));

    assert!(
        stdout(&local().await?.0.spawn(spec).await?, "echo $TOKEN")
            .await?
            .starts_with("sandkit-secret-")
    );
    Ok(())
}

#[tokio::test]
async fn a_preview() -> Result<()> {
    let (_, sandbox) = local().await?;

    let server = sandbox.start(Command::shell("python3 -m http.server 3000")).await?;
    server.wait_ready(Ready::http(3000, "/", 200)).await?;
    let preview = sandbox.expose(3000).await?;
    println!("{}", preview.url());

    let page = tokio::process::Command::new("curl")
        .args(["--noproxy", "*", &preview.url()])
        .output()
        .await
        .unwrap();
    assert!(String::from_utf8_lossy(&page.stdout).contains("Directory listing"));
    Ok(())
}

#[tokio::test]
async fn a_pool() -> Result<()> {
    let (backend, _) = local().await?;

    let options = PoolOptions::new(Spec::image(test_image()), 4)
        .prepare(async |sandbox| sandbox.files().upload_dir("./repo", "repo").await.map(drop))
        .check(Command::shell("test -d repo"));
    let pool = backend.pool(options).await?;
    let sandbox = pool.take().await?;
    sandbox.teardown().await?;
    pool.shutdown().await?;

    assert_eq!(sandbox.info().await.unwrap_err().kind(), ErrorKind::Gone);
    Ok(())
}

#[tokio::test]
async fn a_record() -> Result<()> {
    let (backend, spec) = (local().await?.0, Spec::new());

    let records = Records::from_env()?;
    let sandbox = backend.with_records(&records).spawn(spec).await?;
    let entries = records.read(sandbox.id()).await?;

    assert!(matches!(entries[0].activity, sandkit::record::Activity::Spawned { .. }));
    Ok(())
}

#[tokio::test]
async fn a_quota() -> Result<()> {
    let backend = sandkit::open("docker").await?;

    let quota = Quota::new("acme")
        .sandboxes(8)
        .memory(ByteSize::gib(16))
        .cpus(4.0)
        .wait(Duration::from_secs(30));
    let backend = backend.with_quota(&quota);

    let large = Spec::image(test_image()).memory(ByteSize::gib(17)).cpus(1.0);
    assert_eq!(backend.spawn(large).await.unwrap_err().kind(), ErrorKind::QuotaExceeded);
    Ok(())
}

#[tokio::test]
async fn the_virtual_backend() -> Result<()> {
    let sandbox = sandkit::open("virtual").await?.spawn(Spec::new()).await?;
    sandbox.files().write("notes.txt", "draft\n").await?;
    let output = sandbox
        .exec(Command::shell("sed -i s/draft/final/ notes.txt; cat notes.txt"))
        .await?;

    assert_eq!(output.stdout_text(), "final\n");
    Ok(())
}

#[tokio::test]
async fn tools() -> Result<()> {
    let (_, sandbox) = local().await?;

    let tools = sandkit::tools::Tools::new(&sandbox).await?;
    let (system_prompt, offered) = (tools.instructions(), tools.definitions());
    let output = tools.call("run", serde_json::json!({ "command": "ls" })).await;
    assert!(!output.is_error, "{}", output.text);

    assert!(system_prompt.contains("/workspace") && offered.len() == 14);
    Ok(())
}

#[tokio::test]
async fn a_workspace() -> Result<()> {
    let (backend, _) = local().await?;

    use sandkit::tools::{Seed, Workspaces};

    let workspace = Workspaces::from_env()?
        .create("fix", Seed::folder("./my-project"))
        .await?;
    let checkout = workspace.spawn(&backend, Spec::new()).await?;
    checkout.sandbox().exec(Command::shell("echo done >NOTES")).await?;
    checkout.close().await?;
    let apply = workspace.prepare_apply().await?;
    println!("{}", apply.patch());
    apply.commit().await?;

    assert_eq!(std::fs::read_to_string("my-project/NOTES").unwrap(), "done\n");
    Ok(())
}
