//! Quotas, which cap the sandboxes, memory and CPUs of one tenant.

use std::time::Duration;

use sandkit_core::{Backend, ByteSize, ErrorKind, Quota, Sandbox, Spec};

use sandkit_support::lock;

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};

checks! {
    a_spawn_waits_for_room_until_its_deadline,
    a_sandbox_that_is_dropped_frees_its_place,
    sandboxes_of_other_clients_count [Labels, Detach],
    memory_and_cpus_are_summed [MemoryLimit, CpuLimit],
    forks_count [FilesSnapshot],
    one_sandbox_can_be_under_two,
}

/// Spawns under `quota` a sandbox that is torn down after the check.
async fn spawn_under_quota(cx: &Context, quota: &Quota, spec: Spec) -> sandkit_core::Result<Sandbox> {
    backend_with_quota(cx, quota)
        .spawn(spec)
        .await
        .map(|sandbox| cx.track(sandbox))
}

fn backend_with_quota(cx: &Context, quota: &Quota) -> Backend {
    cx.backend().with_quota(quota)
}

/// A quota for this check alone, with no caps yet, that refuses at once instead of waiting for room.
fn non_waiting_quota(cx: &Context) -> Quota {
    Quota::new(&cx.run_id).wait(Duration::ZERO)
}

async fn a_spawn_waits_for_room_until_its_deadline(cx: Context) -> Checked {
    let quota = non_waiting_quota(&cx).sandboxes(1);
    let first = spawn_under_quota(&cx, &quota, cx.spec()).await?;
    let waiting_quota = quota.clone().wait(Duration::from_secs(86400));
    let order = std::sync::Mutex::new(Vec::new());
    let spawn_in_queue = async |name| {
        let sandbox = spawn_under_quota(&cx, &waiting_quota, cx.spec()).await?;
        lock(&order).push(name);
        Checked::Ok(sandbox.teardown().await?)
    };
    let meanwhile = async {
        // This spawn times out at its own deadline, however long the spawns ahead of it in the queue will wait.
        let late = spawn_under_quota(&cx, &quota.clone().wait(Duration::from_millis(200)), cx.spec()).await;
        let error = expect_error(late, ErrorKind::QuotaExceeded)?;
        ensure(
            error.message().contains("sandboxes (1)") && error.is_retry_safe(),
            format!("{error:?}"),
        )?;
        spawn_under_quota(&cx, &Quota::new(format!("{}-other", cx.run_id)).sandboxes(1), cx.spec()).await?;
        Checked::Ok(first.teardown().await?)
    };
    cx.with_timeout(
        "the queue to empty",
        futures_util::future::try_join3(spawn_in_queue("second"), spawn_in_queue("third"), meanwhile),
    )
    .await??;
    ensure_eq(order.into_inner()?, ["second", "third"])
}

async fn a_sandbox_that_is_dropped_frees_its_place(cx: Context) -> Checked {
    let quota = Quota::new(&cx.run_id).sandboxes(1).wait(Duration::from_secs(86400));
    drop(backend_with_quota(&cx, &quota).spawn(cx.spec()).await?);
    cx.with_timeout("its place", spawn_under_quota(&cx, &quota, cx.spec()))
        .await??;
    expect_error(
        spawn_under_quota(&cx, &quota.wait(Duration::ZERO), cx.spec()).await,
        ErrorKind::QuotaExceeded,
    )
    .map(drop)
}

async fn sandboxes_of_other_clients_count(cx: Context) -> Checked {
    let earlier = spawn_under_quota(&cx, &non_waiting_quota(&cx), cx.spec().detached()).await?;
    let quota = non_waiting_quota(&cx).sandboxes(1);
    expect_error(
        spawn_under_quota(&cx, &quota, cx.spec()).await,
        ErrorKind::QuotaExceeded,
    )?;
    cx.backend().connect(earlier.id()).await?.teardown().await?;
    Ok(spawn_under_quota(&cx, &quota, cx.spec()).await.map(drop)?)
}

async fn memory_and_cpus_are_summed(cx: Context) -> Checked {
    let quota = non_waiting_quota(&cx).memory(ByteSize::mib(384)).cpus(1.0);
    let sized = |memory, cpus| cx.spec().memory(ByteSize::mib(memory)).cpus(cpus);
    expect_error(
        spawn_under_quota(&cx, &quota, cx.spec().cpus(0.5)).await,
        ErrorKind::InvalidInput,
    )?;
    ensure_eq(
        expect_error(
            spawn_under_quota(&cx, &quota, sized(512, 0.5)).await,
            ErrorKind::QuotaExceeded,
        )?
        .is_retry_safe(),
        false,
    )?;
    spawn_under_quota(&cx, &quota, sized(256, 0.5)).await?;
    for (spec, cap) in [(sized(256, 0.5), "memory"), (sized(128, 0.6), "cpus")] {
        let error = expect_error(spawn_under_quota(&cx, &quota, spec).await, ErrorKind::QuotaExceeded)?;
        ensure(
            error.message().contains(cap),
            format!("it does not name `{cap}`: {error}"),
        )?;
    }
    Ok(spawn_under_quota(&cx, &quota, sized(128, 0.5)).await.map(drop)?)
}

async fn forks_count(cx: Context) -> Checked {
    let source = spawn_under_quota(&cx, &non_waiting_quota(&cx).sandboxes(2), cx.spec()).await?;
    expect_error(cx.fork(&source, 2, Default::default()).await, ErrorKind::QuotaExceeded)?;
    ensure_eq(cx.fork(&source, 1, Default::default()).await?.len(), 1)
}

async fn one_sandbox_can_be_under_two(cx: Context) -> Checked {
    let quotas = ["company", "team"].map(|name| {
        Quota::new(format!("{}-{name}", cx.run_id))
            .sandboxes(1)
            .wait(Duration::ZERO)
    });
    cx.track(
        backend_with_quota(&cx, &quotas[0])
            .with_quota(&quotas[1])
            .spawn(cx.spec())
            .await?,
    );
    for quota in &quotas {
        expect_error(spawn_under_quota(&cx, quota, cx.spec()).await, ErrorKind::QuotaExceeded)?;
    }
    Ok(())
}
