//! The blocks of the page on the Rust library.

use std::time::Duration;

use sandkit::backends::{Bubblewrap, BubblewrapUsers};
use sandkit::{Command, LineEvent, Locator, Spec, Upload};

type TestResult = Result<(), Box<dyn std::error::Error>>;

#[tokio::test]
async fn a_stored_spec_and_its_commands() -> TestResult {
    let backend = sandkit::open("bubblewrap").await?;
    let spec = Spec::image("host").env("CI", "1").lifetime(Duration::from_secs(600));
    let json = serde_json::to_string(&spec)?;
    assert_eq!(json, r#"{"image":"host","lifetime":"10m","env":{"CI":"1"}}"#);
    let loaded: Spec = serde_json::from_str(&json)?;
    let sandbox = backend.spawn(loaded.read_secrets_from_env()?).await?;

    let failed = sandbox.exec(Command::shell("echo no such table >&2; exit 3")).await?;
    let error = failed.check().unwrap_err();
    assert_eq!(
        error.to_string(),
        "the command exited with code 3. Its stderr ends:\n  | no such table"
    );

    let (_process, events) = sandbox.stream(Command::shell("echo one; echo two >&2")).await?;
    let mut lines = events.lines();
    while let Some(event) = lines.next().await {
        match event? {
            LineEvent::Stdout(line) => println!("out: {line}"),
            LineEvent::Stderr(line) => println!("err: {line}"),
            LineEvent::Exit(exit) => println!("it {}", exit.outcome),
            _ => {}
        }
    }

    assert!(lines.exit().unwrap().outcome.success());
    Ok(sandbox.teardown().await?)
}

#[tokio::test]
async fn typed_settings_a_locator_and_an_upload() -> TestResult {
    let builder = Bubblewrap::builder().users(BubblewrapUsers::One);
    let settings = builder.to_backend_string()?;
    assert_eq!(settings, "bubblewrap?users=one");
    let backend = builder.open().await?;

    let sandbox = backend.spawn(Spec::image("host")).await?;
    let stored = Locator::new(&settings, sandbox.id().clone())?.to_string();
    let same_sandbox = sandkit::connect_at(&stored.parse()?).await?;

    let project = tempfile::tempdir()?;
    for name in [".gitignore", ".git", ".env", "demo.mp4", "main.py"] {
        std::fs::write(project.path().join(name), ".env").unwrap();
    }
    let options = Upload::new().gitignore().exclude(".git").exclude("*.mp4");
    let transfer = sandbox.files().upload_dir_with(&project, ".", options).await?;

    assert_eq!(transfer.ignored, 3);
    let listing = same_sandbox.exec(Command::shell("ls -A")).await?;
    assert_eq!(listing.stdout_text(), ".gitignore\nmain.py\n");
    Ok(sandbox.teardown().await?)
}
