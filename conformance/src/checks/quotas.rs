//! A tenant's caps.

use std::time::Duration;

use sandkit_core::{Backend, ByteSize, ErrorKind, Quota, Sandbox, Spec};

use crate::context::{Checked, Context, ensure, equal, refused};

checks! {
    a_spawn_waits_for_room_until_its_deadline,
    a_sandbox_that_is_dropped_frees_its_place,
    sandboxes_of_other_clients_count [Labels, Detach],
    memory_and_cpus_are_summed [MemoryLimit, CpuLimit],
    forks_count [FilesSnapshot],
    one_sandbox_can_be_under_two,
}

async fn spawn(cx: &Context, quota: &Quota, spec: Spec) -> sandkit_core::Result<Sandbox> {
    capped(cx, quota).spawn(spec).await.map(|sandbox| cx.adopt(sandbox))
}

fn capped(cx: &Context, quota: &Quota) -> Backend {
    cx.backend().with_quota(quota)
}

fn impatient(cx: &Context) -> Quota {
    Quota::new(&cx.run_id).wait(Duration::ZERO)
}

async fn a_spawn_waits_for_room_until_its_deadline(cx: Context) -> Checked {
    let quota = impatient(&cx).sandboxes(1);
    let first = spawn(&cx, &quota, cx.spec()).await?;
    let patient = quota.clone().wait(Duration::from_secs(86400));
    let order = std::sync::Mutex::new(Vec::new());
    let queued = async |name| {
        let sandbox = spawn(&cx, &patient, cx.spec()).await?;
        order
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
            .push(name);
        Checked::Ok(sandbox.teardown().await?)
    };
    let meanwhile = async {
        // Its own deadline holds, however long those ahead of it will wait.
        let late = spawn(&cx, &quota.clone().wait(Duration::from_millis(200)), cx.spec()).await;
        let error = refused(late, ErrorKind::QuotaExceeded)?;
        ensure(
            error.message().contains("sandboxes (1)") && error.is_retry_safe(),
            format!("{error:?}"),
        )?;
        spawn(&cx, &Quota::new(format!("{}-other", cx.run_id)).sandboxes(1), cx.spec()).await?;
        Checked::Ok(first.teardown().await?)
    };
    cx.soon(
        "the queue to empty",
        futures_util::future::try_join3(queued("second"), queued("third"), meanwhile),
    )
    .await??;
    equal(order.into_inner()?, ["second", "third"])
}

async fn a_sandbox_that_is_dropped_frees_its_place(cx: Context) -> Checked {
    let quota = Quota::new(&cx.run_id).sandboxes(1).wait(Duration::from_secs(86400));
    drop(capped(&cx, &quota).spawn(cx.spec()).await?);
    cx.soon("its place", spawn(&cx, &quota, cx.spec())).await??;
    refused(
        spawn(&cx, &quota.wait(Duration::ZERO), cx.spec()).await,
        ErrorKind::QuotaExceeded,
    )
    .map(drop)
}

async fn sandboxes_of_other_clients_count(cx: Context) -> Checked {
    let earlier = spawn(&cx, &impatient(&cx), cx.spec().detached()).await?;
    let quota = impatient(&cx).sandboxes(1);
    refused(spawn(&cx, &quota, cx.spec()).await, ErrorKind::QuotaExceeded)?;
    cx.backend().connect(earlier.id()).await?.teardown().await?;
    Ok(spawn(&cx, &quota, cx.spec()).await.map(drop)?)
}

async fn memory_and_cpus_are_summed(cx: Context) -> Checked {
    let quota = impatient(&cx).memory(ByteSize::mib(384)).cpus(1.0);
    let sized = |memory, cpus| cx.spec().memory(ByteSize::mib(memory)).cpus(cpus);
    refused(spawn(&cx, &quota, cx.spec().cpus(0.5)).await, ErrorKind::InvalidInput)?;
    equal(
        refused(spawn(&cx, &quota, sized(512, 0.5)).await, ErrorKind::QuotaExceeded)?.is_retry_safe(),
        false,
    )?;
    spawn(&cx, &quota, sized(256, 0.5)).await?;
    for (spec, cap) in [(sized(256, 0.5), "memory"), (sized(128, 0.6), "cpus")] {
        equal(
            (
                cap,
                refused(spawn(&cx, &quota, spec).await, ErrorKind::QuotaExceeded)?
                    .message()
                    .contains(cap),
            ),
            (cap, true),
        )?;
    }
    Ok(spawn(&cx, &quota, sized(128, 0.5)).await.map(drop)?)
}

async fn forks_count(cx: Context) -> Checked {
    let source = spawn(&cx, &impatient(&cx).sandboxes(2), cx.spec()).await?;
    refused(cx.fork(&source, 2, Default::default()).await, ErrorKind::QuotaExceeded)?;
    equal(cx.fork(&source, 1, Default::default()).await?.len(), 1)
}

async fn one_sandbox_can_be_under_two(cx: Context) -> Checked {
    let quotas = ["company", "team"].map(|name| {
        Quota::new(format!("{}-{name}", cx.run_id))
            .sandboxes(1)
            .wait(Duration::ZERO)
    });
    cx.adopt(capped(&cx, &quotas[0]).with_quota(&quotas[1]).spawn(cx.spec()).await?);
    for quota in &quotas {
        refused(spawn(&cx, quota, cx.spec()).await, ErrorKind::QuotaExceeded)?;
    }
    Ok(())
}
