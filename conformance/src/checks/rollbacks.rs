//! Restoring a snapshot in place.

use sandkit_core::{Difference, ErrorKind, Outcome, SnapshotId, SnapshotKind};

use super::snapshot_series::{STEPS, describe};
use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::probes::{sees_marker_process, start_marker_process};
use crate::test_server::TestServer;
use crate::workload::{fetch_without_proxy, python, run_shell};

checks! {
    the_files_go_back_and_forth [RestoreInPlace, Diff],
    processes_end_and_all_else_stays [RestoreInPlace, Processes, TransparentEgress],
    a_refused_one_changes_nothing [RestoreInPlace, Pause],
    a_memory_snapshot_gives_its_files_on_request [RestoreInPlace, MemorySnapshot, Diff],
}

async fn the_files_go_back_and_forth(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let mut states = Vec::new();
    for step in ["touch first"].iter().chain(&STEPS) {
        run_shell(&sandbox, &format!("set -e; {step}")).await?;
        states.push((
            cx.snapshot(&sandbox, SnapshotKind::Files).await?,
            describe(&sandbox).await?,
        ));
    }
    // A copy has its source's changes under its own, and must undo those too.
    let copy = cx.restore(&states[4].0).await?;
    for (sandbox, index) in [(&sandbox, 0), (&sandbox, 4), (&sandbox, 1), (&copy, 0), (&copy, 2)] {
        let (snapshot, described) = &states[index];
        sandbox.restore(&snapshot.id).await?;
        ensure_eq(&describe(sandbox).await?, described)?;
        ensure_eq(sandbox.diff_since(&snapshot.id).await?, Vec::<Difference>::new())?;
    }
    let after_rollback = cx.restore(&cx.snapshot(&sandbox, SnapshotKind::Files).await?).await?;
    ensure_eq(&describe(&after_rollback).await?, &states[1].1)
}

async fn processes_end_and_all_else_stays(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx
        .spawn(cx.spec().allow(server.allow_rule()).after_restore("echo hook >>log"))
        .await?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Files).await?;
    start_marker_process(&cx, &sandbox).await?;
    let writer = sandbox.start(python("while True: open('log', 'a').write('x')")).await?;
    sandbox.restore(&snapshot.id).await?;
    ensure(
        matches!(writer.wait().await?.outcome, Outcome::Signalled(_)),
        "the writer was not killed",
    )?;
    ensure_eq(sees_marker_process(&sandbox).await?, false)?;
    ensure_eq(sandbox.files().read_text("log").await?, "hook\n")?;
    ensure_eq(fetch_without_proxy(&sandbox, &[&server.address()]).await?, ["hello"])
}

async fn a_refused_one_changes_nothing(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Files).await?;
    sandbox.files().write("later", "kept").await?;
    start_marker_process(&cx, &sandbox).await?;
    expect_error(
        sandbox.restore(&SnapshotId::random(snapshot.id.backend())?).await,
        ErrorKind::NotFound,
    )?;
    sandbox.pause().await?;
    expect_error(sandbox.restore(&snapshot.id).await, ErrorKind::Paused)?;
    sandbox.resume().await?;
    ensure_eq(
        (
            sandbox.files().read_text("later").await?,
            sees_marker_process(&sandbox).await?,
        ),
        ("kept".into(), true),
    )
}

async fn a_memory_snapshot_gives_its_files_on_request(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    sandbox.files().write("file", "saved").await?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Memory).await?;
    ensure_eq(sandbox.diff_since(&snapshot.id).await?, Vec::<Difference>::new())?;
    sandbox.files().write("file", "later").await?;
    expect_error(sandbox.restore(&snapshot.id).await, ErrorKind::Unsupported)?;
    sandbox.restore_files(&snapshot.id).await?;
    ensure_eq(sandbox.files().read_text("file").await?, "saved")
}
