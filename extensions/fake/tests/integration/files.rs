//! Seeds, and the record of file calls. The file system itself is the virtual backend's, which `testing/contract` checks.

use sandkit_core::{Command, DifferenceKind, ErrorKind, Mount, Spec};
use sandkit_fake::{Fake, Operation, Reply};

use crate::{kind, spawn};

#[tokio::test]
async fn seeds_are_part_of_the_image() {
    let fake = Fake::new();
    fake.seed_file_with_mode("bin/run", "script", 0o755);
    fake.seed_link("link", "bin/run").seed_folder("/out");
    fake.on("make", Reply::success().write_file("a.o", "").remove("run"));
    let sandbox = fake.backend().spawn(Spec::new().workdir("/app")).await.unwrap();
    assert_eq!(sandbox.files().read_text("/app/link").await.unwrap(), "script");
    assert_eq!(sandbox.files().stat("bin/run").await.unwrap().mode, 0o755);
    assert_eq!(sandbox.files().list("/out").await.unwrap(), []);

    sandbox.exec(Command::new("make").cwd("bin")).await.unwrap();
    let differences = sandbox.diff().await.unwrap().into_iter();
    let expected = [
        (DifferenceKind::Added, "/app/bin/a.o".into()),
        (DifferenceKind::Deleted, "/app/bin/run".into()),
    ];
    assert_eq!(Vec::from_iter(differences.map(|it| (it.kind, it.path))), expected);
}

#[tokio::test]
async fn an_impossible_seed_or_side_effect_is_an_error() {
    let (fake, sandbox) = spawn().await;
    fake.on("x", Reply::success().write_file("/tmp", ""));
    assert_eq!(kind(sandbox.exec(Command::new("x")).await), Some(ErrorKind::IsAFolder));
    fake.seed_file("a", "").seed_file("a/b", "");
    let error = fake.backend().spawn(Spec::new()).await.unwrap_err();
    assert_eq!(error.message(), "cannot seed a file: /workspace/a/b: Not a directory");
}

#[tokio::test]
async fn file_calls_are_seen_and_files_outlive_the_sandbox() {
    let (fake, sandbox) = spawn().await;
    let host = tempfile::tempdir().unwrap();
    std::fs::write(host.path().join("a"), "content").unwrap();
    let files = sandbox.files();
    files.upload_dir(host.path(), "in").await.unwrap();
    files.rename("in/a", "in/b").await.unwrap();
    files.download_dir("in", host.path()).await.unwrap();
    sandbox.teardown().await.unwrap();

    assert_eq!(std::fs::read(host.path().join("b")).unwrap(), b"content");
    assert_eq!(fake.sandboxes()[0].read_text("in/b").unwrap(), "content");
    let calls = fake.file_calls();
    let operations = Vec::from_iter(calls.iter().map(|call| call.operation));
    assert_eq!(operations, [Operation::Upload, Operation::Rename, Operation::Download]);
    assert_eq!(calls[1].path, "/workspace/in/a");
    assert_eq!(calls[1].to, Some("/workspace/in/b".into()));
}

#[tokio::test]
async fn a_read_only_mount_refuses_changes() {
    let fake = Fake::new();
    fake.seed_file("/data/in.csv", "1,2");
    let spec = Spec::new().mount(Mount::read_only("/no/such/folder", "/data"));
    let spec = spec.mount(Mount::writable("/nor/this", "/data/out"));
    let files = fake.backend().spawn(spec).await.unwrap().files();
    assert_eq!(files.read_text("/data/in.csv").await.unwrap(), "1,2");
    files.write("/data/out/a", "").await.unwrap();
    assert_eq!(kind(files.remove("/data/in.csv").await), Some(ErrorKind::ReadOnly));
    let moved = files.rename("/data/out/a", "/data/a").await;
    assert_eq!(kind(moved), Some(ErrorKind::ReadOnly));
    assert_eq!(kind(files.write("../data/in.csv", "").await), Some(ErrorKind::ReadOnly));
    files.write("/data/../tmp/a", "").await.unwrap();
}

#[tokio::test]
async fn a_read_only_mount_is_not_removed_with_the_folder_above_it() {
    let spec = Spec::new().mount(Mount::read_only("/no/such/folder", "/workspace/app/data"));
    let files = Fake::new().backend().spawn(spec).await.unwrap().files();
    assert_eq!(kind(files.remove_all("app").await), Some(ErrorKind::ReadOnly));
}
