//! A sandbox ends when it should and not before, and leaves nothing behind.

use std::time::{Duration, SystemTime};

use sandkit_core::{Command, ErrorKind, Filter, SandboxId};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, RUN_LABEL, fail};
use crate::owner;
use crate::workload::{run_shell, shell_succeeds};

checks! {
    teardown_is_final_and_idempotent,
    a_call_in_flight_learns_of_a_teardown [Detach],
    labels_filter_the_list [Labels],
    another_client_sees_the_same_sandbox [Detach],
    an_unknown_id_is_gone [Detach],
    dropping_the_last_handle_ends_it [Labels],
    a_detached_one_outlives_its_handles [Detach, Labels],
    the_lifetime_ends_it [Lifetime],
    the_lifetime_can_be_extended [Lifetime],
    a_cancelled_spawn_leaves_nothing [Labels, Detach],
    a_failed_spawn_leaves_nothing [Labels],
    it_outlives_the_thread_that_spawned_it,
    it_ends_with_its_owner [Labels, Detach],
    a_detached_one_outlives_its_owner_but_not_its_lifetime [Labels, Detach, Lifetime],
    gc_spares_the_living [Labels, Detach],
    gc_spares_its_callers_own [Labels],
}

/// Waits until none of this check's sandboxes is listed.
async fn expect_none_listed(cx: &Context) -> Checked {
    cx.wait_until("the sandboxes to end", || async {
        Ok(cx.list_sandboxes().await?.is_empty())
    })
    .await
}

/// The positive control for [`expect_none_listed`]: spawns a sandbox, which the list must show.
async fn expect_a_new_sandbox_to_be_listed(cx: &Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let is_listed = cx.list_sandboxes().await?.iter().any(|info| info.id == *sandbox.id());
    ensure(is_listed, "a running sandbox is not listed")
}

async fn teardown_is_final_and_idempotent(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(&sandbox, "mkdir -p a/b; chmod 0 a/b a; sleep 600 &").await?;
    tokio::try_join!(sandbox.teardown(), sandbox.teardown())?;
    sandbox.teardown().await?;
    expect_error(sandbox.exec(Command::shell("true")).await, ErrorKind::Gone)?;
    expect_error(sandbox.files().read("a").await, ErrorKind::Gone)?;
    expect_error(sandbox.info().await, ErrorKind::Gone).map(drop)
}

async fn a_call_in_flight_learns_of_a_teardown(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let second = cx.backend().connect(sandbox.id()).await?;
    let teardown = async {
        cx.wait_until("the command to start", || shell_succeeds(&second, "test -e started"))
            .await?;
        Checked::Ok(second.teardown().await?)
    };
    let (interrupted_call, torn_down) = tokio::join!(
        cx.with_timeout(
            "the call to fail",
            sandbox.exec(Command::shell("touch started; sleep 600"))
        ),
        teardown
    );
    torn_down?;
    expect_error(interrupted_call?, ErrorKind::Gone)?;
    expect_error(cx.backend().connect(sandbox.id()).await, ErrorKind::Gone).map(drop)
}

async fn labels_filter_the_list(cx: Context) -> Checked {
    let awkward_value = "a=b, \"c\"\n日本";
    let first = cx.spawn(cx.spec().label("role", awkward_value)).await?;
    let second = cx.spawn(cx.spec().label("role", "other")).await?;
    let chosen = cx
        .backend()
        .list(Filter::all().label(RUN_LABEL, &cx.run_id).label("role", awkward_value))
        .await?;
    ensure_eq(
        chosen.iter().map(|info| (&info.id, &info.labels)).collect::<Vec<_>>(),
        [(first.id(), &first.info().await?.labels)],
    )?;
    ensure_eq(cx.list_sandboxes().await?.len(), 2)?;
    first.teardown().await?;
    ensure_eq(
        cx.list_sandboxes()
            .await?
            .iter()
            .map(|info| &info.id)
            .collect::<Vec<_>>(),
        [second.id()],
    )
}

async fn another_client_sees_the_same_sandbox(cx: Context) -> Checked {
    let first = cx
        .spawn(
            cx.spec()
                .env("A", "1")
                .workdir("/tmp/w")
                .shell(sandkit_core::Shell::new(["sh", "-ec"])),
        )
        .await?;
    first.files().write("file", "shared").await?;
    let second = cx.backend().connect(&first.id().to_string().parse()?).await?;
    ensure_eq(
        run_shell(&second, "echo $A $PWD $(cat file)").await?,
        "1 /tmp/w shared\n",
    )?;
    ensure_eq(shell_succeeds(&second, "false; true").await?, false)?;
    drop(second);
    ensure_eq(run_shell(&first, "echo ok").await?, "ok\n")
}

async fn an_unknown_id_is_gone(cx: Context) -> Checked {
    let backend = cx.spawn_default().await?.id().backend().to_owned();
    expect_error(
        cx.backend().connect(&SandboxId::random(&backend)?).await,
        ErrorKind::Gone,
    )
    .map(drop)
}

async fn dropping_the_last_handle_ends_it(cx: Context) -> Checked {
    let sandbox = cx.backend().spawn(cx.spec()).await?;
    let files = sandbox.files();
    drop(sandbox);
    files.write("a", "a handle of any kind keeps it").await?;
    ensure_eq(cx.list_sandboxes().await?.len(), 1)?;
    drop(files);
    expect_none_listed(&cx).await
}

async fn a_detached_one_outlives_its_handles(cx: Context) -> Checked {
    let id = cx.backend().spawn(cx.spec().detached()).await?.id().clone();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let sandbox = cx.backend().connect(&id).await?;
    // The results are judged after the teardown, so that a failure does not leave a detached sandbox behind.
    let info = sandbox.info().await;
    let stdout = run_shell(&sandbox, "echo ok").await;
    sandbox.teardown().await?;
    ensure_eq((info?.detached, stdout?), (true, "ok\n".into()))?;
    ensure_eq(cx.list_sandboxes().await?.len(), 0)
}

async fn the_lifetime_ends_it(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().lifetime(cx.scaled_seconds(4))).await?;
    let error = expect_error(
        cx.with_timeout("the lifetime to end", sandbox.exec(Command::shell("sleep 600")))
            .await?,
        ErrorKind::Gone,
    )?;
    ensure(
        error.message().contains("lifetime"),
        format!("it does not name the cause: {error}"),
    )
}

async fn the_lifetime_can_be_extended(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().lifetime(cx.scaled_seconds(5))).await?;
    let first_deadline = sandbox.info().await?.expires_at;
    let asked_at = SystemTime::now();
    let extended = sandbox.extend_lifetime(cx.scaled_seconds(600)).await?;
    ensure(
        extended >= asked_at + cx.scaled_seconds(590),
        format!("it ends at {extended:?}"),
    )?;
    ensure_eq(sandbox.extend_lifetime(Duration::from_secs(1)).await?, extended)?;
    let until_first_deadline = first_deadline.duration_since(SystemTime::now()).unwrap_or_default();
    tokio::time::sleep(until_first_deadline + Duration::from_secs(1)).await;
    ensure_eq(
        (run_shell(&sandbox, "echo ok").await?, sandbox.info().await?.expires_at),
        ("ok\n".into(), extended),
    )
}

async fn a_cancelled_spawn_leaves_nothing(cx: Context) -> Checked {
    for millis in [0, 1, 2, 3, 5, 8, 12, 20, 50, 100, 200, 500] {
        // The sandbox is detached, so that only the cancellation itself can end it, and no dropped handle.
        let spawning = cx.backend().spawn(cx.spec().detached());
        if let Ok(finished) = tokio::time::timeout(cx.scaled_time(Duration::from_millis(millis)), spawning).await {
            finished?.teardown().await?;
        }
    }
    // Gives a sandbox that is still starting the time to show in the list.
    tokio::time::sleep(Duration::from_secs(1)).await;
    expect_none_listed(&cx).await?;
    expect_a_new_sandbox_to_be_listed(&cx).await
}

async fn a_failed_spawn_leaves_nothing(cx: Context) -> Checked {
    ensure(
        cx.spawn(cx.spec().workdir("/etc/passwd/below")).await.is_err(),
        "a work folder below a file was accepted",
    )?;
    expect_none_listed(&cx).await?;
    expect_a_new_sandbox_to_be_listed(&cx).await
}

async fn it_outlives_the_thread_that_spawned_it(cx: Context) -> Checked {
    let spawner = cx.clone();
    let runtime = tokio::runtime::Handle::current();
    let thread = std::thread::spawn(move || runtime.block_on(spawner.spawn_default()));
    let sandbox = tokio::task::spawn_blocking(|| thread.join())
        .await?
        .map_err(|_| fail("the thread panicked"))??;
    tokio::time::sleep(Duration::from_secs(1)).await;
    ensure_eq(run_shell(&sandbox, "echo ok").await?, "ok\n")
}

async fn it_ends_with_its_owner(cx: Context) -> Checked {
    for how_to_end in ["kill", "exit", "panic"] {
        let mut process = owner::start(&cx, false).await?;
        ensure_eq(cx.list_sandboxes().await?.len(), owner::SANDBOXES)?;
        match how_to_end {
            "kill" => process.kill().await?,
            order => owner::tell(process, order).await?,
        }
        expect_none_listed(&cx).await?;
    }
    Ok(())
}

async fn a_detached_one_outlives_its_owner_but_not_its_lifetime(cx: Context) -> Checked {
    owner::start(&cx, true).await?.kill().await?;
    tokio::time::sleep(Duration::from_millis(500)).await;
    cx.backend().gc().await?;
    ensure_eq(cx.list_sandboxes().await?.len(), owner::SANDBOXES)?;
    tokio::time::sleep(cx.scaled_time(owner::DETACHED_LIFETIME) / 2).await;
    expect_none_listed(&cx).await
}

async fn gc_spares_the_living(cx: Context) -> Checked {
    let mut owner_process = owner::start(&cx, false).await?;
    let living = cx.spawn_default().await?;
    owner_process.kill().await?;
    cx.wait_until("the dead owner's sandboxes to go", || async {
        ensure(
            !cx.backend().gc().await?.removed.contains(living.id()),
            "it removed a live sandbox",
        )?;
        Ok(cx.list_sandboxes().await?.len() == 1)
    })
    .await?;
    ensure_eq(run_shell(&living, "echo ok").await?, "ok\n")
}

async fn gc_spares_its_callers_own(cx: Context) -> Checked {
    let living = cx.spawn_default().await?;
    ensure(
        !cx.backend().gc().await?.removed.contains(living.id()),
        "it removed a live sandbox",
    )?;
    ensure_eq(
        (cx.list_sandboxes().await?.len(), run_shell(&living, "echo ok").await?),
        (1, "ok\n".into()),
    )
}
