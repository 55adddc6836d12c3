//! A sandbox ends when it should, not before, and leaves nothing.

use std::time::{Duration, SystemTime};

use sandkit_core::{Command, ErrorKind, Filter, SandboxId};

use crate::context::{Checked, Context, RUN_LABEL, ensure, equal, fail, holds, refused, run};
use crate::owner;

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

async fn expect_none_listed(cx: &Context) -> Checked {
    cx.until("the sandboxes to end", || async { Ok(cx.listed().await?.is_empty()) })
        .await
}

async fn teardown_is_final_and_idempotent(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    run(&sandbox, "mkdir -p a/b; chmod 0 a/b a; sleep 600 &").await?;
    tokio::try_join!(sandbox.teardown(), sandbox.teardown())?;
    sandbox.teardown().await?;
    refused(sandbox.exec(Command::shell("true")).await, ErrorKind::Gone)?;
    refused(sandbox.files().read("a").await, ErrorKind::Gone)?;
    refused(sandbox.info().await, ErrorKind::Gone).map(drop)
}

async fn a_call_in_flight_learns_of_a_teardown(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let second = cx.backend().connect(sandbox.id()).await?;
    let teardown = async {
        cx.until("the command to start", || holds(&second, "test -e started"))
            .await?;
        Checked::Ok(second.teardown().await?)
    };
    let (cut, torn_down) = tokio::join!(
        cx.soon(
            "the call to fail",
            sandbox.exec(Command::shell("touch started; sleep 600"))
        ),
        teardown
    );
    torn_down?;
    refused(cut?, ErrorKind::Gone)?;
    refused(cx.backend().connect(sandbox.id()).await, ErrorKind::Gone).map(drop)
}

async fn labels_filter_the_list(cx: Context) -> Checked {
    let odd = "a=b, \"c\"\n日本";
    let (first, second) = (
        cx.spawn(cx.spec().label("role", odd)).await?,
        cx.spawn(cx.spec().label("role", "other")).await?,
    );
    let chosen = cx
        .backend()
        .list(Filter::all().label(RUN_LABEL, &cx.run_id).label("role", odd))
        .await?;
    equal(
        chosen.iter().map(|info| (&info.id, &info.labels)).collect::<Vec<_>>(),
        [(first.id(), &first.info().await?.labels)],
    )?;
    equal(cx.listed().await?.len(), 2)?;
    first.teardown().await?;
    equal(
        cx.listed().await?.iter().map(|info| &info.id).collect::<Vec<_>>(),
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
    equal(run(&second, "echo $A $PWD $(cat file)").await?, "1 /tmp/w shared\n")?;
    equal(holds(&second, "false; true").await?, false)?;
    drop(second);
    equal(run(&first, "echo ok").await?, "ok\n")
}

async fn an_unknown_id_is_gone(cx: Context) -> Checked {
    let backend = cx.sandbox().await?.id().backend().to_owned();
    refused(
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
    drop(files);
    expect_none_listed(&cx).await
}

async fn a_detached_one_outlives_its_handles(cx: Context) -> Checked {
    let id = cx.backend().spawn(cx.spec().detached()).await?.id().clone();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let sandbox = cx.backend().connect(&id).await?;
    let (info, said) = (sandbox.info().await, run(&sandbox, "echo ok").await);
    sandbox.teardown().await?;
    equal((info?.detached, said?), (true, "ok\n".into()))?;
    equal(cx.listed().await?.len(), 0)
}

async fn the_lifetime_ends_it(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().lifetime(cx.seconds(4))).await?;
    let error = refused(
        cx.soon("the lifetime to end", sandbox.exec(Command::shell("sleep 600")))
            .await?,
        ErrorKind::Gone,
    )?;
    ensure(
        error.message().contains("lifetime"),
        format!("it does not name the cause: {error}"),
    )
}

async fn the_lifetime_can_be_extended(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().lifetime(cx.seconds(5))).await?;
    let (before, asked_at) = (sandbox.info().await?.expires_at, SystemTime::now());
    let extended = sandbox.extend_lifetime(cx.seconds(600)).await?;
    ensure(
        extended >= asked_at + cx.seconds(590),
        format!("it ends at {extended:?}"),
    )?;
    equal(sandbox.extend_lifetime(Duration::from_secs(1)).await?, extended)?;
    tokio::time::sleep(before.duration_since(SystemTime::now()).unwrap_or_default() + Duration::from_secs(1)).await;
    equal(
        (run(&sandbox, "echo ok").await?, sandbox.info().await?.expires_at),
        ("ok\n".into(), extended),
    )
}

async fn a_cancelled_spawn_leaves_nothing(cx: Context) -> Checked {
    for millis in [0, 1, 2, 3, 5, 8, 12, 20, 50, 100, 200, 500] {
        // Detached, because nothing but the cancellation itself would end such a one.
        if let Ok(finished) = tokio::time::timeout(
            cx.longer(Duration::from_millis(millis)),
            cx.backend().spawn(cx.spec().detached()),
        )
        .await
        {
            finished?.teardown().await?;
        }
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    expect_none_listed(&cx).await
}

async fn a_failed_spawn_leaves_nothing(cx: Context) -> Checked {
    ensure(
        cx.spawn(cx.spec().workdir("/etc/passwd/below")).await.is_err(),
        "a work folder below a file was accepted",
    )?;
    expect_none_listed(&cx).await
}

async fn it_outlives_the_thread_that_spawned_it(cx: Context) -> Checked {
    let (spawner, runtime) = (cx.clone(), tokio::runtime::Handle::current());
    let thread = std::thread::spawn(move || runtime.block_on(spawner.sandbox()));
    let sandbox = tokio::task::spawn_blocking(|| thread.join())
        .await?
        .map_err(|_| fail("the thread panicked"))??;
    tokio::time::sleep(Duration::from_secs(1)).await;
    equal(run(&sandbox, "echo ok").await?, "ok\n")
}

async fn it_ends_with_its_owner(cx: Context) -> Checked {
    for ending in ["kill", "exit", "panic"] {
        let mut process = owner::start(&cx, false).await?;
        equal(cx.listed().await?.len(), owner::SANDBOXES)?;
        match ending {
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
    equal(cx.listed().await?.len(), owner::SANDBOXES)?;
    tokio::time::sleep(cx.longer(owner::DETACHED_LIFETIME) / 2).await;
    expect_none_listed(&cx).await
}

async fn gc_spares_the_living(cx: Context) -> Checked {
    let mut dead = owner::start(&cx, false).await?;
    let own = cx.sandbox().await?;
    dead.kill().await?;
    cx.until("the dead owner's sandboxes to go", || async {
        ensure(
            !cx.backend().gc().await?.removed.contains(own.id()),
            "it removed a live sandbox",
        )?;
        Ok(cx.listed().await?.len() == 1)
    })
    .await?;
    equal(run(&own, "echo ok").await?, "ok\n")
}

async fn gc_spares_its_callers_own(cx: Context) -> Checked {
    let own = cx.sandbox().await?;
    ensure(
        !cx.backend().gc().await?.removed.contains(own.id()),
        "it removed a live sandbox",
    )?;
    equal(
        (cx.listed().await?.len(), run(&own, "echo ok").await?),
        (1, "ok\n".into()),
    )
}
