//! Forking a running sandbox into clones, and the `after_restore` hook that each clone runs.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::try_join_all;
use sandkit_core::{ErrorKind, Fork, Mount, SnapshotKind, Spec};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::workload::run_shell;

checks! {
    clones_are_independent_and_the_source_goes_on [FilesSnapshot],
    clones_have_the_time_and_their_own_randomness [FilesSnapshot],
    clones_keep_labels_and_mounts [FilesSnapshot, Labels, Mounts],
    the_hook_runs_in_each_clone_first [FilesSnapshot],
    a_failed_hook_leaves_no_clone [FilesSnapshot, Labels],
    a_cancelled_fork_leaves_nothing [FilesSnapshot, Labels, Detach],
}

async fn clones_are_independent_and_the_source_goes_on(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(&source, "echo base >log").await?;
    expect_error(source.fork(0).await, ErrorKind::InvalidInput)?;
    let mut sandboxes = cx.fork(&source, 3, Fork::new()).await?;
    sandboxes.push(source.clone());
    for (index, sandbox) in sandboxes.iter().enumerate() {
        run_shell(sandbox, &format!("echo {index} >>log")).await?;
    }
    ensure_eq(cx.snapshots_of(&source).await?, [])?;
    for (index, sandbox) in sandboxes.iter().enumerate().rev() {
        ensure_eq(run_shell(sandbox, "cat log").await?, format!("base\n{index}\n"))?;
        sandbox.teardown().await?;
    }
    Ok(())
}

async fn clones_have_the_time_and_their_own_randomness(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let read_random = "od -An -N16 -tx1 /dev/urandom";
    run_shell(&source, read_random).await?;
    let mut sandboxes = cx.fork(&source, 8, Fork::new()).await?;
    sandboxes.push(source);
    let random_values: BTreeSet<_> = try_join_all(sandboxes.iter().map(|sandbox| run_shell(sandbox, read_random)))
        .await?
        .into_iter()
        .collect();
    ensure_eq(random_values.len(), 9)?;

    let kind = if cx.supports(sandkit_core::Capability::MemorySnapshot) {
        SnapshotKind::Memory
    } else {
        SnapshotKind::Files
    };
    let snapshot = cx.snapshot(&sandboxes[0], kind).await?;
    // A clock that resumed from the time of the snapshot would then be behind by more than the tolerance.
    tokio::time::sleep(cx.scaled_seconds(4)).await;
    let restored = cx.restore(&snapshot).await?;
    let asked_at = SystemTime::now();
    let sandbox_time = UNIX_EPOCH + Duration::from_secs(run_shell(&restored, "date +%s").await?.trim().parse()?);
    let tolerance = cx.scaled_seconds(2);
    ensure(
        (asked_at - tolerance..SystemTime::now() + tolerance).contains(&sandbox_time),
        format!("its clock says {sandbox_time:?} at {asked_at:?}"),
    )
}

async fn clones_keep_labels_and_mounts(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    std::fs::write(host.path().join("file"), "host")?;
    let source = cx
        .spawn(
            cx.spec()
                .label("role", "source")
                .mount(Mount::read_only(host.path(), "/data")),
        )
        .await?;
    for clone in cx
        .fork(
            &source,
            1,
            Fork::new().spec(Spec::new().label("role", "clone").env("A", "1")),
        )
        .await?
    {
        ensure_eq(
            run_shell(
                &clone,
                "cat /data/file; echo $A; touch /data/new 2>/dev/null || echo shut",
            )
            .await?,
            "host1\nshut\n",
        )?;
        ensure_eq(
            clone.info().await?.labels.get("role").map(String::as_str),
            Some("clone"),
        )?;
    }
    ensure_eq(cx.list_sandboxes().await?.len(), 2)
}

async fn the_hook_runs_in_each_clone_first(cx: Context) -> Checked {
    let source = cx
        .spawn(cx.spec().after_restore("echo $SANDKIT_SANDBOX_ID >>seeds"))
        .await?;
    let clones = cx.fork(&source, 2, Fork::new()).await?;
    for clone in &clones {
        ensure_eq(clone.files().read_text("seeds").await?, format!("{}\n", clone.id()))?;
    }
    let restored = cx.restore(&cx.snapshot(&clones[0], SnapshotKind::Files).await?).await?;
    ensure_eq(
        restored.files().read_text("seeds").await?,
        format!("{}\n{}\n", clones[0].id(), restored.id()),
    )?;
    ensure_eq(source.files().exists("seeds").await?, false)
}

async fn a_failed_hook_leaves_no_clone(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let failing = Fork::new().spec(Spec::new().after_restore("echo no seed >&2; exit 3"));
    let error = expect_error(cx.fork(&source, 2, failing).await, ErrorKind::HookFailed)?;
    ensure(
        error.message().contains("no seed"),
        format!("it does not say what the hook said: {error}"),
    )?;
    ensure_eq(
        (cx.list_sandboxes().await?.len(), run_shell(&source, "echo ok").await?),
        (1, "ok\n".into()),
    )
}

async fn a_cancelled_fork_leaves_nothing(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let background_pid = run_shell(&source, "sleep 600 & echo $!").await?;
    for millis in [0, 2, 5, 10, 20, 50, 100, 200, 400, 800] {
        // The clones are detached, so that only the cancellation itself can end them, and no dropped handle.
        let forking = cx.fork(&source, 2, Fork::new().spec(Spec::new().detached()));
        if let Ok(clones) = tokio::time::timeout(cx.scaled_time(Duration::from_millis(millis)), forking).await {
            try_join_all(clones?.iter().map(|clone| clone.teardown())).await?;
        }
        cx.with_timeout(
            "the source to go on",
            run_shell(&source, &format!("kill -0 {background_pid}")),
        )
        .await??;
    }
    // Gives a clone that is still starting the time to show in the list.
    tokio::time::sleep(Duration::from_secs(1)).await;
    cx.wait_until("the clones to end", || async {
        Ok(cx.list_sandboxes().await?.len() == 1)
    })
    .await?;
    ensure_eq(cx.snapshots_of(&source).await?, [])
}
