//! Listing the files that a sandbox has added, changed or deleted.

use sandkit_core::{Difference, ErrorKind, Mount, SnapshotId, SnapshotKind};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::workload::run_shell;

checks! {
    a_fresh_sandbox_has_none [Diff],
    additions_changes_and_deletions_are_listed [Diff],
    it_can_start_at_a_snapshot [Diff, FilesSnapshot],
    a_restored_sandbox_has_its_sources [Diff, FilesSnapshot],
    mounts_are_no_part_of_it [Diff, Mounts],
}

/// Each difference as `KIND PATH`.
fn describe(differences: &[Difference]) -> Vec<String> {
    differences
        .iter()
        .map(|difference| format!("{:?} {}", difference.kind, difference.path))
        .collect()
}

async fn a_fresh_sandbox_has_none(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    // None of these counts as a change: a session's state files, a new modification time, a change that was undone.
    let session = sandbox.session().await?;
    expect_success(session.run("touch /etc/passwd && mkdir gone && rmdir gone").await?)?;
    ensure_eq(describe(&sandbox.diff().await?), [""; 0])
}

async fn additions_changes_and_deletions_are_listed(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(&sandbox, "mkdir new; touch new/file; echo >>/etc/passwd; rm /etc/group").await?;
    sandbox.files().write(&b"\xff"[..], "").await?;
    let expected = [
        "Deleted /etc/group",
        "Changed /etc/passwd",
        "Added /workspace/new",
        "Added /workspace/new/file",
        r"Added /workspace/\xff",
    ];
    ensure_eq(describe(&sandbox.diff().await?), expected)
}

async fn it_can_start_at_a_snapshot(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let before = "mkdir -p tree/deep; touch tree/deep/file; for name in content kind mode same; do echo 1 >$name; done
        ln -s a link; touch -d @1 content; cp -p /etc/passwd /tmp/passwd; echo >>/etc/passwd";
    run_shell(&sandbox, before).await?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Files).await?;
    ensure_eq(describe(&sandbox.diff_since(&snapshot.id).await?), [""; 0])?;
    let after = "rm -r tree kind; mkdir kind; echo 2 >content; touch -d @1 content; chmod 600 mode; echo 1 >same
        ln -sf b link; touch new; cat /tmp/passwd >/etc/passwd; chmod 600 /etc/group";
    run_shell(&sandbox, after).await?;
    let expected = [
        "Changed /etc/group",
        "Changed /etc/passwd",
        "Changed /workspace/content",
        "Changed /workspace/kind",
        "Changed /workspace/link",
        "Changed /workspace/mode",
        "Added /workspace/new",
        "Deleted /workspace/tree",
    ];
    ensure_eq(describe(&sandbox.diff_since(&snapshot.id).await?), expected)?;
    expect_error(
        sandbox.diff_since(&SnapshotId::random(snapshot.id.backend())?).await,
        ErrorKind::NotFound,
    )
    .map(drop)
}

async fn a_restored_sandbox_has_its_sources(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    super::snapshots::change_everything(&source).await?;
    let snapshot = cx.snapshot(&source, SnapshotKind::Files).await?;
    let copy = cx.restore(&snapshot).await?;
    let source_changes = describe(&source.diff().await?);
    ensure(!source_changes.is_empty(), "the source's changes are not listed")?;
    ensure_eq(describe(&copy.diff().await?), source_changes)?;
    ensure_eq(describe(&copy.diff_since(&snapshot.id).await?), [""; 0])
}

async fn mounts_are_no_part_of_it(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::writable(host.path(), "/made/for/it")))
        .await?;
    run_shell(&sandbox, "touch /made/for/it/file /dev/shm/file own").await?;
    ensure_eq(describe(&sandbox.diff().await?), ["Added /workspace/own"])
}
