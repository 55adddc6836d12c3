//! Injected faults, and sandboxes that die.

use sandkit_core::{Command, EndCause, ErrorKind, SnapshotKind, Spec};
use sandkit_fake::{Fake, Fault, Operation, Reply};

use crate::{kind, spawn};

#[tokio::test]
async fn a_fault_fails_as_often_as_it_was_told() {
    let fake = Fake::new();
    let fault = Fault::times(2, Operation::Spawn, ErrorKind::RateLimited);
    fake.inject(fault.after(1).retry_safe(true));
    let mut retry_safety = Vec::new();
    for _ in 0..4 {
        let error = fake.backend().spawn(Spec::new()).await.err();
        retry_safety.push(error.map(|error| (error.kind(), error.is_retry_safe())));
    }
    let failed = Some((ErrorKind::RateLimited, true));
    assert_eq!(retry_safety, [None, failed, failed, None]);
    assert_eq!((fake.specs().len(), fake.sandboxes().len()), (4, 2));
}

#[tokio::test]
async fn a_failed_call_has_no_effect() {
    let (fake, sandbox) = spawn().await;
    let backend = fake.backend();
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    sandbox.files().write("kept", "").await.unwrap();
    fake.on("touch", Reply::success().write_file("new", ""));
    use Operation::*;
    for operation in [Exec, AnyFileCall, Snapshot, Restore, Connect, Pull, Teardown] {
        fake.inject(Fault::always(operation, ErrorKind::Protocol));
    }
    let kinds = [
        kind(sandbox.exec(Command::new("touch")).await),
        kind(sandbox.session().await.unwrap().run("touch").await),
        kind(sandbox.files().write("new", "").await),
        kind(sandbox.files().remove("kept").await),
        kind(sandbox.fork(1).await),
        kind(sandbox.restore(&snapshot.id).await),
        kind(backend.connect(sandbox.id()).await),
        kind(backend.pull("debian").await),
        kind(sandbox.teardown().await),
    ];
    assert_eq!(kinds, [Some(ErrorKind::Protocol); 9]);
    fake.clear_faults();
    let entries = sandbox.files().list(".").await.unwrap();
    assert_eq!(Vec::from_iter(entries.into_iter().map(|entry| entry.path)), ["kept"]);
    assert_eq!(backend.snapshots().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_fault_can_be_narrowed_to_a_subject() {
    let (fake, sandbox) = spawn().await;
    fake.inject(Fault::once(Operation::Write, ErrorKind::StorageFull).matching("*.log"));
    let files = sandbox.files();
    files.write("a.txt", "").await.unwrap();
    let error = files.write("a.log", "").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    assert_eq!(error.path(), Some(&"/workspace/a.log".into()));
    files.write("a.log", "").await.unwrap();
}

#[tokio::test]
async fn a_sandbox_dies_under_a_command() {
    let (fake, sandbox) = spawn().await;
    fake.on("hog", Reply::sandbox_dies(EndCause::OutOfMemory));
    let error = sandbox.exec(Command::new("hog")).await.unwrap_err();
    assert_eq!(error.end_cause(), Some(EndCause::OutOfMemory));
    assert_eq!(kind(sandbox.files().read("a").await), Some(ErrorKind::Gone));
    sandbox.teardown().await.unwrap();
    assert_eq!(fake.sandboxes()[0].end_cause(), Some(EndCause::OutOfMemory));
}

#[tokio::test]
async fn ending_a_sandbox_wakes_a_call_in_flight() {
    let (fake, sandbox) = spawn().await;
    fake.on("wait", Reply::hang());
    let evict = async { fake.alive()[0].end(EndCause::Evicted) };
    let (result, ()) = tokio::join!(biased; sandbox.exec(Command::new("wait")), evict);
    assert_eq!(result.unwrap_err().end_cause(), Some(EndCause::Evicted));
}
