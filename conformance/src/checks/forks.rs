//! Copies of a running sandbox, and the hook that each one runs.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::future::try_join_all;
use sandkit_core::{ErrorKind, Fork, Mount, SnapshotKind, Spec};

use crate::context::{Checked, Context, ensure, equal, refused, run};

checks! {
    clones_are_independent_and_the_source_goes_on [FilesSnapshot],
    clones_have_the_time_and_their_own_randomness [FilesSnapshot],
    clones_keep_labels_and_mounts [FilesSnapshot, Labels, Mounts],
    the_hook_runs_in_each_clone_first [FilesSnapshot],
    a_failed_hook_leaves_no_clone [FilesSnapshot, Labels],
    a_cancelled_fork_leaves_nothing [FilesSnapshot, Labels, Detach],
}

async fn clones_are_independent_and_the_source_goes_on(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(&source, "echo base >log").await?;
    refused(source.fork(0).await, ErrorKind::InvalidInput)?;
    let mut all = cx.fork(&source, 3, Fork::new()).await?;
    all.push(source.clone());
    for (index, sandbox) in all.iter().enumerate() {
        run(sandbox, &format!("echo {index} >>log")).await?;
    }
    equal(cx.snapshots_of(&source).await?, [])?;
    for (index, sandbox) in all.iter().enumerate().rev() {
        equal(run(sandbox, "cat log").await?, format!("base\n{index}\n"))?;
        sandbox.teardown().await?;
    }
    Ok(())
}

async fn clones_have_the_time_and_their_own_randomness(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    let draw = "od -An -N16 -tx1 /dev/urandom";
    run(&source, draw).await?;
    let mut all = cx.fork(&source, 8, Fork::new()).await?;
    all.push(source);
    let draws: BTreeSet<_> = try_join_all(all.iter().map(|sandbox| run(sandbox, draw)))
        .await?
        .into_iter()
        .collect();
    equal(draws.len(), 9)?;

    let kind = if cx.supports(sandkit_core::Capability::MemorySnapshot) {
        SnapshotKind::Memory
    } else {
        SnapshotKind::Files
    };
    let snapshot = cx.snapshot(&all[0], kind).await?;
    tokio::time::sleep(cx.seconds(4)).await;
    let late = cx.restore(&snapshot).await?;
    let asked_at = SystemTime::now();
    let time = UNIX_EPOCH + Duration::from_secs(run(&late, "date +%s").await?.trim().parse()?);
    let slack = cx.seconds(2);
    ensure(
        (asked_at - slack..SystemTime::now() + slack).contains(&time),
        format!("its clock says {time:?} at {asked_at:?}"),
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
        equal(
            run(
                &clone,
                "cat /data/file; echo $A; touch /data/new 2>/dev/null || echo shut",
            )
            .await?,
            "host1\nshut\n",
        )?;
        equal(
            clone.info().await?.labels.get("role").map(String::as_str),
            Some("clone"),
        )?;
    }
    equal(cx.listed().await?.len(), 2)
}

async fn the_hook_runs_in_each_clone_first(cx: Context) -> Checked {
    let source = cx
        .spawn(cx.spec().after_restore("echo $SANDKIT_SANDBOX_ID >>seeds"))
        .await?;
    let clones = cx.fork(&source, 2, Fork::new()).await?;
    for clone in &clones {
        equal(clone.files().read_text("seeds").await?, format!("{}\n", clone.id()))?;
    }
    let restored = cx.restore(&cx.snapshot(&clones[0], SnapshotKind::Files).await?).await?;
    equal(
        restored.files().read_text("seeds").await?,
        format!("{}\n{}\n", clones[0].id(), restored.id()),
    )?;
    equal(source.files().exists("seeds").await?, false)
}

async fn a_failed_hook_leaves_no_clone(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    let failing = Fork::new().spec(Spec::new().after_restore("echo no seed >&2; exit 3"));
    let error = refused(cx.fork(&source, 2, failing).await, ErrorKind::HookFailed)?;
    ensure(
        error.message().contains("no seed"),
        format!("it does not say what the hook said: {error}"),
    )?;
    equal(
        (cx.listed().await?.len(), run(&source, "echo ok").await?),
        (1, "ok\n".into()),
    )
}

async fn a_cancelled_fork_leaves_nothing(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    let bystander = run(&source, "sleep 600 & echo $!").await?;
    for millis in [0, 2, 5, 10, 20, 50, 100, 200, 400, 800] {
        // Detached, because nothing but the cancellation itself would end such a one.
        let forking = cx.fork(&source, 2, Fork::new().spec(Spec::new().detached()));
        if let Ok(clones) = tokio::time::timeout(cx.longer(Duration::from_millis(millis)), forking).await {
            try_join_all(clones?.iter().map(|clone| clone.teardown())).await?;
        }
        cx.soon("the source to go on", run(&source, &format!("kill -0 {bystander}")))
            .await??;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    cx.until("the clones to end", || async { Ok(cx.listed().await?.len() == 1) })
        .await?;
    equal(cx.snapshots_of(&source).await?, [])
}
