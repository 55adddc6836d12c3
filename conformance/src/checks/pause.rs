//! Pausing and resuming a sandbox.

use std::time::Duration;

use sandkit_core::{ByteSize, Command, ErrorKind, SnapshotKind};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::workload::{run_shell, shell_succeeds};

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

/// A loop appends the time to `ticks` continuously, so the longest gap there shows how long the loop was frozen.
async fn processes_stand_still_and_go_on(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(
        &sandbox,
        "setsid sh -c 'while :; do date +%s >>ticks; sleep 0.05; done' &",
    )
    .await?;
    cx.wait_until("the ticker to start", || shell_succeeds(&sandbox, "test -s ticks"))
        .await?;
    sandbox.pause().await?;
    tokio::time::sleep(Duration::from_secs(4)).await;
    sandbox.resume().await?;
    let has_ticked_again = format!(
        "[ $(tail -n 1 ticks) -gt {} ]",
        run_shell(&sandbox, "date +%s").await?.trim()
    );
    cx.wait_until("the ticker to go on", || shell_succeeds(&sandbox, &has_ticked_again))
        .await?;
    let ticks = run_shell(&sandbox, "cat ticks")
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
    let sandbox = cx.spawn_default().await?;
    for _ in 0..2 {
        sandbox.pause().await?;
    }
    let error = expect_error(
        cx.with_timeout("the refusal", sandbox.exec(Command::shell("touch ran")))
            .await?,
        ErrorKind::Paused,
    )?;
    ensure(error.fix().is_some(), "it offers no fix")?;
    expect_error(
        cx.with_timeout("the refusal", sandbox.files().write("written", ""))
            .await?,
        ErrorKind::Paused,
    )?;
    ensure_eq(sandbox.info().await?.paused, true)?;
    for _ in 0..2 {
        sandbox.resume().await?;
    }
    ensure_eq(
        (run_shell(&sandbox, "ls -A").await?, sandbox.info().await?.paused),
        (String::new(), false),
    )
}

async fn edits_survive_every_round(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for _ in 0..10 {
        run_shell(&sandbox, "echo x >>log").await?;
        sandbox.pause().await?;
        sandbox.resume().await?;
    }
    ensure_eq(run_shell(&sandbox, "cat log").await?, "x\n".repeat(10))
}

async fn a_call_in_flight_waits(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let (_, events) = sandbox
        .stream(Command::shell(
            "touch up; until [ -e go ]; do sleep 0.05; done; echo done",
        ))
        .await?;
    cx.wait_until("the command to start", || shell_succeeds(&sandbox, "test -e up"))
        .await?;
    sandbox.pause().await?;
    sandbox.resume().await?;
    run_shell(&sandbox, "touch go").await?;
    ensure_eq(
        expect_success(
            cx.with_timeout("the command to end", events.into_output(ByteSize::kib(1)))
                .await??,
        )?,
        "done\n",
    )
}

/// Three loops keep forking, calling exec and setsid, and reaping, so that each pause catches some process in the
/// middle of one of those.
async fn a_busy_family_comes_to_no_harm(cx: Context) -> Checked {
    const BUSY_LOOPS: &str = "for member in 1 2 3; do \
            (touch up; until [ -e enough ]; do setsid true && sh -c 'true | env true' || exit; done; echo well) & \
        done; wait";
    let sandbox = cx.spawn_default().await?;
    let (_, events) = sandbox.stream(Command::shell(BUSY_LOOPS)).await?;
    cx.wait_until("the family to start", || shell_succeeds(&sandbox, "test -e up"))
        .await?;
    for _ in 0..cx.scaled_amount(20, 2) {
        sandbox.pause().await?;
        sandbox.resume().await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    sandbox.files().write("enough", "").await?;
    ensure_eq(
        expect_success(
            cx.with_timeout("its end", events.into_output(ByteSize::kib(1)))
                .await??,
        )?,
        "well\n".repeat(3),
    )
}

async fn what_the_workload_stopped_stays_so(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let pid = run_shell(&sandbox, "setsid sh -c 'kill -STOP $$; touch woke' & echo $!").await?;
    let is_stopped = format!("grep -q '^State:.T' /proc/{}/status", pid.trim());
    cx.wait_until("it to stop itself", || shell_succeeds(&sandbox, &is_stopped))
        .await?;
    sandbox.pause().await?;
    sandbox.resume().await?;
    ensure_eq(
        (
            shell_succeeds(&sandbox, &is_stopped).await?,
            sandbox.files().exists("woke").await?,
        ),
        (true, false),
    )
}

async fn another_client_sees_it_and_resumes(cx: Context) -> Checked {
    let first = cx.spawn_default().await?;
    first.pause().await?;
    ensure_eq(
        cx.list_sandboxes()
            .await?
            .iter()
            .map(|info| info.paused)
            .collect::<Vec<_>>(),
        [true],
    )?;
    let second = cx.backend().connect(first.id()).await?;
    expect_error(second.files().read("any").await, ErrorKind::Paused)?;
    second.resume().await?;
    ensure_eq(
        (run_shell(&first, "echo ok").await?, first.info().await?.paused),
        ("ok\n".into(), false),
    )
}

async fn a_paused_one_can_be_saved(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    source.files().write("file", "kept").await?;
    source.pause().await?;
    let mut copies = cx.fork(&source, 1, sandkit_core::Fork::new()).await?;
    copies.push(cx.restore(&cx.snapshot(&source, SnapshotKind::Files).await?).await?);
    for copy in copies {
        ensure_eq(
            (run_shell(&copy, "cat file").await?, copy.info().await?.paused),
            ("kept".into(), false),
        )?;
    }
    expect_error(source.files().read("file").await, ErrorKind::Paused).map(drop)
}

async fn a_paused_one_still_ends(cx: Context) -> Checked {
    let (expiring, torn_down) =
        tokio::try_join!(cx.spawn(cx.spec().lifetime(cx.scaled_seconds(6))), cx.spawn(cx.spec()))?;
    tokio::try_join!(expiring.pause(), torn_down.pause())?;
    cx.with_timeout("the teardown", torn_down.teardown()).await??;
    cx.wait_until("the lifetime to end", || async { Ok(expiring.info().await.is_err()) })
        .await?;
    expect_error(expiring.resume().await, ErrorKind::Gone)?;
    expect_error(torn_down.resume().await, ErrorKind::Gone).map(drop)
}
