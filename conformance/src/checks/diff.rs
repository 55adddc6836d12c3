//! The list of changed files.

use sandkit_core::{Difference, ErrorKind, Mount, SnapshotId, SnapshotKind};

use crate::context::{Checked, Context, equal, refused, run};

checks! {
    a_fresh_sandbox_has_none [Diff],
    additions_changes_and_deletions_are_listed [Diff],
    it_can_start_at_a_snapshot [Diff, FilesSnapshot],
    a_restored_sandbox_has_its_sources [Diff, FilesSnapshot],
    mounts_are_no_part_of_it [Diff, Mounts],
}

fn lines(differences: &[Difference]) -> Vec<String> {
    differences
        .iter()
        .map(|found| format!("{:?} {}", found.kind, found.path))
        .collect()
}

async fn a_fresh_sandbox_has_none(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    // Neither a session's own state, nor a new time, nor what has been undone is a change.
    sandbox
        .session()
        .await?
        .run("touch /etc/passwd; mkdir gone; rmdir gone")
        .await?;
    equal(lines(&sandbox.diff().await?), [""; 0])
}

async fn additions_changes_and_deletions_are_listed(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    run(&sandbox, "mkdir new; touch new/file; echo >>/etc/passwd; rm /etc/group").await?;
    sandbox.files().write(&b"\xff"[..], "").await?;
    let expected = [
        "Deleted /etc/group",
        "Changed /etc/passwd",
        "Added /workspace/new",
        "Added /workspace/new/file",
        r"Added /workspace/\xff",
    ];
    equal(lines(&sandbox.diff().await?), expected)
}

async fn it_can_start_at_a_snapshot(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let before = "mkdir -p tree/deep; touch tree/deep/file; for name in content kind mode same; do echo 1 >$name; done
        ln -s a link; touch -d @1 content; cp -p /etc/passwd /tmp/passwd; echo >>/etc/passwd";
    run(&sandbox, before).await?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Files).await?;
    equal(lines(&sandbox.diff_since(&snapshot.id).await?), [""; 0])?;
    let after = "rm -r tree kind; mkdir kind; echo 2 >content; touch -d @1 content; chmod 600 mode; echo 1 >same
        ln -sf b link; touch new; cat /tmp/passwd >/etc/passwd; chmod 600 /etc/group";
    run(&sandbox, after).await?;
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
    equal(lines(&sandbox.diff_since(&snapshot.id).await?), expected)?;
    refused(
        sandbox.diff_since(&SnapshotId::random(snapshot.id.backend())?).await,
        ErrorKind::NotFound,
    )
    .map(drop)
}

async fn a_restored_sandbox_has_its_sources(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    super::snapshots::change_everything(&source).await?;
    let snapshot = cx.snapshot(&source, SnapshotKind::Files).await?;
    let copy = cx.restore(&snapshot).await?;
    equal(lines(&copy.diff().await?), lines(&source.diff().await?))?;
    equal(lines(&copy.diff_since(&snapshot.id).await?), [""; 0])
}

async fn mounts_are_no_part_of_it(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::writable(host.path(), "/made/for/it")))
        .await?;
    run(&sandbox, "touch /made/for/it/file /dev/shm/file own").await?;
    equal(lines(&sandbox.diff().await?), ["Added /workspace/own"])
}
