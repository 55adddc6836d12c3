//! A persistent sandbox keeps its files and its settings while it has no processes.

use std::time::SystemTime;

use sandkit_core::{Command, EndCause, ErrorKind, Mount, Network, Sandbox, SnapshotKind, Spec, Stop};

use super::snapshots::{change_everything, describe_everything};
use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::probes::{sees_marker_process, start_marker_process};
use crate::test_server::TestServer;
use crate::workload::{fetch_without_proxy, python, read_until, run_shell};

checks! {
    a_start_gives_back_the_files_and_the_settings [Persistence, Labels, Mounts, TransparentEgress],
    a_copy_needs_no_snapshot_to_start_again [Persistence, FilesSnapshot, Diff],
    a_stopped_one_ends_by_teardown_and_by_its_lifetime [Persistence, Labels, Lifetime],
    it_stops_when_idle_and_not_while_a_command_runs [Persistence, Processes, Stdin],
    its_memory_can_be_kept [Persistence, MemorySnapshot, Processes, Stdin],
}

/// With a lifetime, a check that is killed leaves nothing for long.
fn persistent(cx: &Context, spec: Spec) -> Spec {
    spec.persistent().lifetime(cx.scaled_seconds(3600))
}

async fn start(cx: &Context, sandbox: &Sandbox) -> Checked<Sandbox> {
    Ok(cx.track(cx.backend().start(sandbox.id()).await?))
}

async fn a_start_gives_back_the_files_and_the_settings(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let host = tempfile::tempdir()?;
    std::fs::write(host.path().join("file"), "mounted\n")?;
    let spec = cx.spec().env("A", "1").mount(Mount::read_only(host.path(), "/data"));
    let sandbox = cx.spawn(persistent(&cx, spec)).await?;
    sandbox.set_network(Network::allow([server.allow_rule()])).await?;
    change_everything(&sandbox).await?;
    start_marker_process(&cx, &sandbox).await?;
    let (files, info) = (describe_everything(&sandbox).await?, sandbox.info().await?);

    sandbox.stop().await?;
    sandbox.stop().await?;
    cx.backend().gc().await?;
    let stopped = cx.backend().connect(sandbox.id()).await?;
    for handle in [&sandbox, &stopped] {
        expect_error(handle.exec(Command::shell("true")).await, ErrorKind::Stopped)?;
        ensure_eq(handle.info().await?.stopped, true)?;
    }
    ensure_eq(
        Vec::from_iter(cx.list_sandboxes().await?.iter().map(|info| info.stopped)),
        [true],
    )?;

    let (again, also) = tokio::try_join!(start(&cx, &sandbox), start(&cx, &sandbox))?;
    ensure_eq(describe_everything(&again).await?, files)?;
    ensure_eq(sees_marker_process(&also).await?, false)?;
    ensure_eq(run_shell(&sandbox, "echo $A; cat /data/file").await?, "1\nmounted\n")?;
    ensure_eq(fetch_without_proxy(&again, &[&server.address()]).await?, ["hello"])?;
    let now = again.info().await?;
    ensure_eq(
        (now.id, now.labels, now.network, now.created_at, now.stopped),
        (info.id, info.labels, info.network, info.created_at, false),
    )?;
    expect_error(cx.spawn_default().await?.stop().await, ErrorKind::InvalidInput).map(drop)
}

async fn a_copy_needs_no_snapshot_to_start_again(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(&source, "echo old >old").await?;
    let snapshot = cx.snapshot(&source, SnapshotKind::Files).await?;
    let copy = cx
        .spawn(persistent(&cx, cx.with_run_label(Spec::snapshot(snapshot.id.clone()))))
        .await?;
    run_shell(&copy, "echo new >new").await?;
    copy.stop().await?;
    source.teardown().await?;
    cx.backend().delete_snapshot(&snapshot.id).await?;
    cx.backend().gc().await?;

    let again = start(&cx, &copy).await?;
    ensure_eq(again.diff().await?.len(), 2)?;
    let grandchild = cx.restore(&cx.snapshot(&again, SnapshotKind::Files).await?).await?;
    ensure_eq(run_shell(&grandchild, "cat old new").await?, "old\nnew\n")
}

async fn a_stopped_one_ends_by_teardown_and_by_its_lifetime(cx: Context) -> Checked {
    let extended = cx.spawn(persistent(&cx, cx.spec())).await?;
    let expiring = cx.spawn(cx.spec().persistent().lifetime(cx.scaled_seconds(20))).await?;
    let cause_for = async |sandbox: &Sandbox| {
        Checked::Ok(expect_error(cx.backend().connect(sandbox.id()).await, ErrorKind::Gone)?.end_cause())
    };
    tokio::try_join!(extended.stop(), expiring.stop())?;
    let later = extended.extend_lifetime(cx.scaled_seconds(7200)).await?;
    ensure(
        later > SystemTime::now() + cx.scaled_seconds(3600),
        "the lifetime was not extended",
    )?;
    ensure_eq(extended.info().await?.expires_at, later)?;

    tokio::time::sleep(cx.scaled_seconds(10)).await;
    cx.wait_until("the lifetime to end", || async {
        Ok(cx.list_sandboxes().await?.len() == 1)
    })
    .await?;
    expect_error(cx.backend().start(expiring.id()).await, ErrorKind::Gone)?;
    cx.backend().gc().await?;
    ensure_eq(cause_for(&expiring).await?, Some(EndCause::Expired))?;
    extended.teardown().await?;
    ensure_eq(cause_for(&extended).await?, Some(EndCause::TornDown))
}

async fn it_stops_when_idle_and_not_while_a_command_runs(cx: Context) -> Checked {
    let timeout = cx.scaled_seconds(4);
    let sandbox = cx.spawn(persistent(&cx, cx.spec()).stop_when_idle(timeout)).await?;
    let command = sandbox
        .start(Command::shell("read line; echo $line >file").open_stdin())
        .await?;
    tokio::time::sleep(timeout * 3 / 2).await;
    command.write("done\n").await?;
    cx.wait_until("the sandbox to stop", || async { Ok(sandbox.info().await?.stopped) })
        .await?;
    ensure_eq(start(&cx, &sandbox).await?.files().read_text("file").await?, "done\n")
}

async fn its_memory_can_be_kept(cx: Context) -> Checked {
    let sandbox = cx.spawn(persistent(&cx, cx.spec())).await?;
    let script =
        "log = open('log', 'w', 1); print('before', file=log); print('ready', flush=True); print(input(), file=log)";
    let process = sandbox.start(python(script).open_stdin()).await?;
    read_until(&mut process.output(), "ready\n").await?;
    start_marker_process(&cx, &sandbox).await?;
    sandbox.stop_with(Stop::new().keep_memory()).await?;

    let again = start(&cx, &sandbox).await?;
    let process = again.process(process.id().clone());
    process.write("after\n").await?;
    process.wait().await?;
    ensure_eq(again.files().read_text("log").await?, "before\nafter\n")?;
    ensure_eq(sees_marker_process(&again).await?, true)?;
    // The memory suits the files as they were, and so serves once only.
    again.stop().await?;
    ensure_eq(sees_marker_process(&start(&cx, &sandbox).await?).await?, false)
}
