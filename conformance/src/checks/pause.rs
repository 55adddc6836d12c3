//! Pausing and resuming.

use std::time::Duration;

use sandkit_core::{ByteSize, Command, ErrorKind, SnapshotKind};

use crate::context::{Checked, Context, ensure, equal, holds, refused, run, succeeded};

checks! {
    processes_stand_still_and_go_on [Pause, NativePrograms],
    calls_are_refused_by_name [Pause],
    edits_survive_every_round [Pause],
    a_call_in_flight_waits [Pause, Processes, Stdin],
    a_busy_family_comes_to_no_harm [Pause, NativePrograms],
    what_the_workload_stopped_stays_so [Pause, NativePrograms],
    another_client_sees_it_and_resumes [Pause, Detach, Labels],
    a_paused_one_can_be_saved [Pause, FilesSnapshot],
    a_paused_one_still_ends [Pause, Lifetime],
}

/// The ticker notes the time without a pause, so the longest gap shows how long it stood still.
async fn processes_stand_still_and_go_on(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    run(
        &sandbox,
        "setsid sh -c 'while :; do date +%s >>ticks; sleep 0.05; done' &",
    )
    .await?;
    cx.until("the ticker to start", || holds(&sandbox, "test -s ticks"))
        .await?;
    sandbox.pause().await?;
    tokio::time::sleep(Duration::from_secs(4)).await;
    sandbox.resume().await?;
    let later = format!("[ $(tail -n 1 ticks) -gt {} ]", run(&sandbox, "date +%s").await?.trim());
    cx.until("the ticker to go on", || holds(&sandbox, &later)).await?;
    let ticks = run(&sandbox, "cat ticks")
        .await?
        .lines()
        .map(str::parse)
        .collect::<Result<Vec<u64>, _>>()?;
    ensure(
        ticks.windows(2).any(|pair| pair[1] >= pair[0] + 3),
        "it ticked while the sandbox was paused",
    )
}

async fn calls_are_refused_by_name(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for _ in 0..2 {
        sandbox.pause().await?;
    }
    let error = refused(
        cx.soon("the refusal", sandbox.exec(Command::shell("touch ran")))
            .await?,
        ErrorKind::Paused,
    )?;
    ensure(error.fix().is_some(), "it offers no fix")?;
    refused(
        cx.soon("the refusal", sandbox.files().write("written", "")).await?,
        ErrorKind::Paused,
    )?;
    equal(sandbox.info().await?.paused, true)?;
    for _ in 0..2 {
        sandbox.resume().await?;
    }
    equal(
        (run(&sandbox, "ls -A").await?, sandbox.info().await?.paused),
        (String::new(), false),
    )
}

async fn edits_survive_every_round(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for _ in 0..10 {
        run(&sandbox, "echo x >>log").await?;
        sandbox.pause().await?;
        sandbox.resume().await?;
    }
    equal(run(&sandbox, "cat log").await?, "x\n".repeat(10))
}

async fn a_call_in_flight_waits(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let (_, events) = sandbox
        .stream(Command::shell(
            "touch up; until [ -e go ]; do sleep 0.05; done; echo done",
        ))
        .await?;
    cx.until("the command to start", || holds(&sandbox, "test -e up"))
        .await?;
    sandbox.pause().await?;
    sandbox.resume().await?;
    run(&sandbox, "touch go").await?;
    equal(
        succeeded(
            cx.soon("the command to end", events.into_output(ByteSize::kib(1)))
                .await??,
        )?,
        "done\n",
    )
}

/// Its members fork, exec, leave their group and reap, so that each pause finds some in the midst of that.
async fn a_busy_family_comes_to_no_harm(cx: Context) -> Checked {
    const FAMILY: &str = "for member in 1 2 3; do \
            (touch up; until [ -e enough ]; do setsid true && sh -c 'true | env true' || exit; done; echo well) & \
        done; wait";
    let sandbox = cx.sandbox().await?;
    let (_, events) = sandbox.stream(Command::shell(FAMILY)).await?;
    cx.until("the family to start", || holds(&sandbox, "test -e up"))
        .await?;
    for _ in 0..cx.fewer(20, 2) {
        sandbox.pause().await?;
        sandbox.resume().await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    sandbox.files().write("enough", "").await?;
    equal(
        succeeded(cx.soon("its end", events.into_output(ByteSize::kib(1))).await??)?,
        "well\n".repeat(3),
    )
}

async fn what_the_workload_stopped_stays_so(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let pid = run(&sandbox, "setsid sh -c 'kill -STOP $$; touch woke' & echo $!").await?;
    let is_stopped = format!("grep -q '^State:.T' /proc/{}/status", pid.trim());
    cx.until("it to stop itself", || holds(&sandbox, &is_stopped)).await?;
    sandbox.pause().await?;
    sandbox.resume().await?;
    equal(
        (
            holds(&sandbox, &is_stopped).await?,
            sandbox.files().exists("woke").await?,
        ),
        (true, false),
    )
}

async fn another_client_sees_it_and_resumes(cx: Context) -> Checked {
    let first = cx.sandbox().await?;
    first.pause().await?;
    equal(
        cx.listed().await?.iter().map(|info| info.paused).collect::<Vec<_>>(),
        [true],
    )?;
    let second = cx.backend().connect(first.id()).await?;
    refused(second.files().read("any").await, ErrorKind::Paused)?;
    second.resume().await?;
    equal(
        (run(&first, "echo ok").await?, first.info().await?.paused),
        ("ok\n".into(), false),
    )
}

async fn a_paused_one_can_be_saved(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    source.files().write("file", "kept").await?;
    source.pause().await?;
    let mut copies = cx.fork(&source, 1, sandkit_core::Fork::new()).await?;
    copies.push(cx.restore(&cx.snapshot(&source, SnapshotKind::Files).await?).await?);
    for copy in copies {
        equal(
            (run(&copy, "cat file").await?, copy.info().await?.paused),
            ("kept".into(), false),
        )?;
    }
    refused(source.files().read("file").await, ErrorKind::Paused).map(drop)
}

async fn a_paused_one_still_ends(cx: Context) -> Checked {
    let (expiring, torn_down) = tokio::try_join!(cx.spawn(cx.spec().lifetime(cx.seconds(6))), cx.spawn(cx.spec()))?;
    tokio::try_join!(expiring.pause(), torn_down.pause())?;
    cx.soon("the teardown", torn_down.teardown()).await??;
    cx.until("the lifetime to end", || async { Ok(expiring.info().await.is_err()) })
        .await?;
    refused(expiring.resume().await, ErrorKind::Gone)?;
    refused(torn_down.resume().await, ErrorKind::Gone).map(drop)
}
