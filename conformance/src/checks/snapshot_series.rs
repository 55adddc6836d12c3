//! Many snapshots of one sandbox, and of its copies. A backend that stores only what changed must still be exact.

use sandkit_core::{Difference, ErrorKind, Sandbox, Snapshot, SnapshotKind::Files};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::workload::{python, read_until, run_shell};

checks! {
    each_step_is_exact_in_the_source_and_in_copies [FilesSnapshot, NativePrograms, Diff],
    a_write_through_a_mapping_is_seen [FilesSnapshot, NativePrograms, Diff, Processes, Stdin],
    holes_stay_holes [FilesSnapshot, NativePrograms, Diff],
    one_has_labels_and_expires [SnapshotLabels],
}

/// Each step changes something in a way that a comparison of sizes and times, or of paths alone, would miss.
pub(super) const STEPS: [&str; 6] = [
    "mkdir -p a/deep b; echo 1 >a/deep/file; echo 2 >b/file; echo 3 >same; ln same link; ln -s a to; touch -d @9 same
     echo >>/etc/passwd; rm -rf /etc/apt",
    "echo 4 1<>b/file; touch -r same b/file; mv a c; mv b a; mv c b; mkdir /etc/apt; echo 5 >/etc/apt/only",
    "echo 6 1<>a/file; touch -r same a/file; rm -r b; echo 7 >b; rm to; mkdir to; chmod 500 to",
    "rm b link same; mkdir -p b/deep; echo 8 >same; ln same a/link; rm /etc/apt/only",
    ":",
    "chmod 600 a/file; rm -r b /etc/apt; ln -s /nowhere /etc/apt",
];

/// Prints all that [`STEPS`] touch. The time of the work folder is left out, since a runtime may write there.
pub(super) async fn describe(sandbox: &Sandbox) -> Checked<String> {
    let line = r"export LC_ALL=C; find * /etc/passwd ! -type d -printf '%p %y %m %n %U %T@ %l\n' | sort
        find * -type d -printf '%p %m %U\n' | sort; find * /etc/passwd -type f | sort | xargs cksum
        find /etc/apt -printf '%p %y\n' 2>/dev/null | sort";
    run_shell(sandbox, line).await
}

async fn each_step_is_exact_in_the_source_and_in_copies(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let mut copy = cx.spawn_default().await?;
    let mut states = Vec::new();
    for step in STEPS {
        let line = format!("set -e; {step}");
        tokio::try_join!(run_shell(&source, &line), run_shell(&copy, &line))?;
        let snapshot = cx.snapshot(&source, Files).await?;
        ensure_eq(source.diff_since(&snapshot.id).await?, Vec::<Difference>::new())?;
        states.push((snapshot, describe(&source).await?));

        // This line of sandboxes takes each step on a copy of the one before.
        let described = describe(&copy).await?;
        let of_copy = cx.snapshot(&copy, Files).await?;
        (copy, ()) = tokio::try_join!(cx.restore(&of_copy), copy.teardown())?;
        cx.backend().delete_snapshot(&of_copy.id).await?;
        ensure_eq(describe(&copy).await?, described)?;
        ensure_eq(copy.diff().await?, source.diff().await?)?;
    }
    source.teardown().await?;
    // The oldest goes first, since the later ones may build on it.
    for (snapshot, described) in states {
        let restored = cx.restore(&snapshot).await?;
        cx.backend().delete_snapshot(&snapshot.id).await?;
        ensure_eq(describe(&restored).await?, described)?;
        restored.teardown().await?;
    }
    Ok(())
}

/// A second write to a page that is mapped and dirty changes no time of the file.
async fn a_write_through_a_mapping_is_seen(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let script = "import mmap, time
with open('db', 'w+b', 0) as file: file.write(b'0'); mapping = mmap.mmap(file.fileno(), 1)
mapping[0] = ord('1'); time.sleep(0.05); print('written', flush=True); input()
mapping[0] = ord('2'); mapping.close()";
    let writer = source.start(python(script).open_stdin()).await?;
    read_until(&mut writer.output(), "written\n").await?;
    cx.snapshot(&source, Files).await?;
    writer.write("\n").await?;
    writer.wait().await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    ensure_eq(copy.files().read_text("db").await?, "2")
}

async fn holes_stay_holes(cx: Context) -> Checked {
    const MAX_SNAPSHOT_BYTES: u64 = 16 << 20;

    let source = cx.spawn_default().await?;
    run_shell(
        &source,
        "truncate -s 64G disk; echo middle | dd of=disk bs=1 seek=5G conv=notrunc status=none",
    )
    .await?;
    let snapshot = cx.with_timeout("the snapshot", cx.snapshot(&source, Files)).await??;
    ensure(
        snapshot.size.as_u64() < MAX_SNAPSHOT_BYTES,
        format!("the snapshot takes {}", snapshot.size),
    )?;
    let copy = cx.with_timeout("the restore", cx.restore(&snapshot)).await??;
    let line = "stat -c %s disk; dd if=disk bs=1 skip=5G count=7 status=none";
    ensure_eq(run_shell(&copy, line).await?, "68719476736\nmiddle\n")?;
    ensure_eq(cx.with_timeout("the diff", copy.diff()).await??.len(), 1)
}

async fn one_has_labels_and_expires(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let lasting = cx
        .snapshot_with(&source, Snapshot::new(Files).label("step", "1"))
        .await?;
    let passing = cx
        .snapshot_with(&source, Snapshot::new(Files).lifetime(cx.scaled_seconds(1)))
        .await?;
    ensure(passing.expires_at > Some(passing.created_at), "it has no expiry")?;
    cx.wait_until("the snapshot to expire", || async {
        Ok(cx.snapshots_of(&source).await? == [lasting.id.clone()])
    })
    .await?;
    expect_error(cx.restore(&passing).await, ErrorKind::NotFound)?;
    let mut listed = cx.backend().snapshots().await?;
    listed.retain(|snapshot| snapshot.id == lasting.id);
    ensure_eq(
        listed
            .into_iter()
            .map(|snapshot| (snapshot.labels, snapshot.expires_at))
            .collect::<Vec<_>>(),
        [([("step".into(), "1".into())].into(), None)],
    )
}
