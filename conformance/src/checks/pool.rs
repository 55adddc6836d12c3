//! Pools of sandboxes that are spawned ahead of need.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use sandkit_core::{Command, Error, ErrorKind, Pool, PoolOptions, Sandbox, SnapshotKind, Spec};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::workload::run_shell;

checks! {
    each_taker_gets_a_prepared_sandbox_of_its_own,
    a_snapshot_is_a_prepared_state [FilesSnapshot],
    a_dead_one_is_never_handed_out [Labels, Detach],
    one_that_fails_its_check_is_replaced [Labels, Detach],
    an_idle_pool_empties_and_a_take_fills_it [Labels],
    waiting_does_not_use_up_the_lifetime [Lifetime],
    a_shutdown_or_a_drop_ends_all_but_the_taken [Labels],
    a_failure_reaches_the_caller_and_leaves_nothing [Labels],
}

/// Takes a sandbox from the pool, and has it torn down after the check.
async fn take(cx: &Context, pool: &Pool) -> Checked<Sandbox> {
    Ok(cx.track(pool.take().await?))
}

/// Makes a pool, and waits until it is full.
async fn filled_pool(cx: &Context, options: PoolOptions) -> Checked<Pool> {
    let pool = cx.backend().pool(options).await?;
    pool.fill().await?;
    Ok(pool)
}

async fn each_taker_gets_a_prepared_sandbox_of_its_own(cx: Context) -> Checked {
    let options = PoolOptions::new(cx.spec(), 1).prepare(async |sandbox| sandbox.files().write("log", "ready\n").await);
    let pool = filled_pool(&cx, options).await?;
    let taken = try_join_all((0..3).map(|_| take(&cx, &pool))).await?;
    for sandbox in &taken {
        ensure_eq(run_shell(sandbox, "echo used >>log; cat log").await?, "ready\nused\n")?;
    }
    let distinct_ids: BTreeSet<_> = taken.iter().map(|sandbox| sandbox.id().to_string()).collect();
    ensure_eq(distinct_ids.len(), 3)?;
    cx.wait_until("the refill", || async { Ok(pool.ready() == 1) }).await?;
    Ok(pool.shutdown().await?)
}

async fn a_snapshot_is_a_prepared_state(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    source.files().write("file", "saved").await?;
    let spec = cx.with_run_label(Spec::snapshot(cx.snapshot(&source, SnapshotKind::Files).await?.id));
    let pool = filled_pool(&cx, PoolOptions::new(spec, 1)).await?;
    let sandbox = take(&cx, &pool).await?;
    pool.shutdown().await?;
    ensure_eq(run_shell(&sandbox, "cat file").await?, "saved")
}

async fn a_dead_one_is_never_handed_out(cx: Context) -> Checked {
    let pool = filled_pool(
        &cx,
        PoolOptions::new(cx.spec(), 2).check_every(Duration::from_secs(3600)),
    )
    .await?;
    let pooled = cx.list_sandboxes().await?;
    ensure(
        pooled.len() >= 2,
        format!("only {} of the pool's sandboxes are listed", pooled.len()),
    )?;
    for info in pooled {
        cx.backend().connect(&info.id).await?.teardown().await?;
    }
    ensure_eq(run_shell(&take(&cx, &pool).await?, "echo alive").await?, "alive\n")?;
    Ok(pool.shutdown().await?)
}

async fn one_that_fails_its_check_is_replaced(cx: Context) -> Checked {
    let options = PoolOptions::new(cx.spec(), 1).check(Command::shell("! test -e broken"));
    let pool = filled_pool(&cx, options.check_every(Duration::from_millis(200))).await?;
    let first = cx.backend().connect(&cx.list_sandboxes().await?.remove(0).id).await?;
    first.files().write("broken", "").await?;
    cx.wait_until("its end", || async { Ok(first.info().await.is_err()) })
        .await?;
    cx.wait_until("its successor", || async { Ok(pool.ready() == 1) })
        .await?;
    ensure_eq(take(&cx, &pool).await?.files().exists("broken").await?, false)?;
    Ok(pool.shutdown().await?)
}

async fn an_idle_pool_empties_and_a_take_fills_it(cx: Context) -> Checked {
    let pool = cx
        .backend()
        .pool(PoolOptions::new(cx.spec(), 1).idle(cx.scaled_seconds(2)))
        .await?;
    cx.wait_until("the pool to empty", || async {
        Ok(pool.ready() == 0 && cx.list_sandboxes().await?.is_empty())
    })
    .await?;
    let (taken, refilled) = tokio::join!(
        take(&cx, &pool),
        cx.wait_until("the refill", || async { Ok(pool.ready() == 1) })
    );
    let taken = taken?;
    refilled?;
    run_shell(&taken, "true").await?;
    Ok(pool.shutdown().await?)
}

async fn waiting_does_not_use_up_the_lifetime(cx: Context) -> Checked {
    let lifetime = Duration::from_secs(1200);
    let pool = filled_pool(
        &cx,
        PoolOptions::new(cx.spec().lifetime(lifetime), 1).check_every(lifetime),
    )
    .await?;
    tokio::time::sleep(Duration::from_secs(4)).await;
    // A hosted service counts in whole seconds, hence the tolerance.
    let earliest_expiry = SystemTime::now() + lifetime - Duration::from_secs(2);
    let sandbox = take(&cx, &pool).await?;
    pool.shutdown().await?;
    let expires_at = sandbox.info().await?.expires_at;
    ensure(expires_at >= earliest_expiry, "its lifetime counts from its spawn")?;
    ensure(
        expires_at <= SystemTime::now() + lifetime + Duration::from_secs(2),
        "its lifetime is too long",
    )
}

async fn a_shutdown_or_a_drop_ends_all_but_the_taken(cx: Context) -> Checked {
    let pool = cx.backend().pool(PoolOptions::new(cx.spec(), 2)).await?;
    let taken = take(&cx, &pool).await?;
    // Lets the refill begin, so that the shutdown meets sandboxes that are still starting.
    tokio::time::sleep(Duration::from_millis(30)).await;
    for _ in 0..2 {
        pool.shutdown().await?;
    }
    ensure_eq(
        cx.list_sandboxes()
            .await?
            .into_iter()
            .map(|info| info.id)
            .collect::<Vec<_>>(),
        [taken.id().clone()],
    )?;
    expect_error(pool.take().await, ErrorKind::Gone)?;
    drop(filled_pool(&cx, PoolOptions::new(cx.spec(), 1)).await?);
    cx.wait_until("the dropped pool's end", || async {
        Ok(cx.list_sandboxes().await?.len() == 1)
    })
    .await?;
    run_shell(&taken, "true").await.map(drop)
}

async fn a_failure_reaches_the_caller_and_leaves_nothing(cx: Context) -> Checked {
    expect_error(
        cx.backend().pool(PoolOptions::new(cx.spec(), 0)).await,
        ErrorKind::InvalidInput,
    )?;
    expect_error(
        cx.backend().pool(PoolOptions::new(cx.spec().detached(), 1)).await,
        ErrorKind::InvalidInput,
    )?;
    expect_error(
        cx.backend()
            .pool(PoolOptions::new(cx.spec(), 1).check(Command::shell("false")))
            .await,
        ErrorKind::NotReady,
    )?;
    ensure_eq(cx.list_sandboxes().await?.len(), 0)?;

    let is_broken = Arc::new(AtomicBool::new(false));
    let is_broken_in_hook = Arc::clone(&is_broken);
    let prepare = move |_| {
        let is_broken = is_broken_in_hook.load(Ordering::Relaxed);
        std::future::ready(if is_broken {
            Err(Error::new(ErrorKind::HookFailed, "broken"))
        } else {
            Ok(())
        })
    };
    let pool = filled_pool(&cx, PoolOptions::new(cx.spec(), 1).prepare(prepare)).await?;
    is_broken.store(true, Ordering::Relaxed);
    take(&cx, &pool).await?.teardown().await?;
    expect_error(pool.fill().await, ErrorKind::HookFailed)?;
    expect_error(pool.take().await, ErrorKind::HookFailed)?;
    is_broken.store(false, Ordering::Relaxed);
    cx.wait_until("the pool to recover", || async { Ok(pool.ready() == 1) })
        .await?;
    pool.shutdown().await?;
    ensure_eq(cx.list_sandboxes().await?.len(), 0)
}
