//! A timeout or a dropped call kills the command's whole process tree, and no other process.

use std::time::Duration;

use sandkit_core::{Command, Outcome, Output, Sandbox};

use crate::assertions::{ensure, ensure_eq};
use crate::context::{Checked, Context, fail};
use crate::probes::are_processes_gone;
use crate::workload::{run_shell, shell_succeeds};

checks! {
    output_so_far_is_kept,
    the_whole_tree_dies_and_nothing_else [NativePrograms],
    a_dropped_call_kills_its_tree [NativePrograms],
    a_dropped_stream_kills_its_tree [NativePrograms],
    attacking_the_parent_gains_no_time [NativePrograms],
    killing_the_parent_at_once_ends_the_call [NativePrograms],
    writing_input_is_covered [Stdin],
    a_stalled_reader_gains_no_time [NativePrograms],
    a_finished_command_leaves_its_children_alone [NativePrograms],
}

const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

/// A process tree that is hard to kill. All of it ignores SIGTERM, SIGHUP and SIGINT; one child starts a new session;
/// another is also orphaned and has an empty environment. The tree writes four lines of pids to `pids`.
pub(super) const STUBBORN_TREE: &str = r#"trap '' TERM HUP INT
    note='echo $$ >>pids; exec sleep 600'
    setsid sh -c "$note" &
    (env -i "$(command -v setsid)" /bin/sh -c "PATH='$PATH'; ($note) & echo \$! >>pids" &)
    eval "$note""#;

/// Whether every process of [`STUBBORN_TREE`] has written its pid.
pub(super) async fn tree_is_up(sandbox: &Sandbox) -> Checked<bool> {
    shell_succeeds(sandbox, "[ $(wc -l <pids) = 4 ]").await
}

/// Waits until every process of [`STUBBORN_TREE`] is gone. Fails if the tree never fully started.
pub(super) async fn expect_tree_dead(cx: &Context, sandbox: &Sandbox) -> Checked {
    ensure(tree_is_up(sandbox).await?, "the tree never got going")?;
    cx.wait_until("the whole tree to die", || are_processes_gone(sandbox, "$(cat pids)"))
        .await
}

async fn output_so_far_is_kept(cx: Context) -> Checked {
    let command = Command::shell("echo one; echo two >&2; sleep 600").timeout(cx.scaled_time(SHORT_TIMEOUT));
    let output = cx
        .with_timeout("the timeout", cx.spawn_default().await?.exec(command))
        .await??;
    ensure_eq(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (Outcome::TimedOut, "one\n", "two\n"),
    )?;
    ensure(
        output.duration >= cx.scaled_time(SHORT_TIMEOUT),
        format!("it was ended after only {:?}", output.duration),
    )
}

/// Runs a `script` that starts [`STUBBORN_TREE`], until the script is killed or times out.
///
/// A busy host may reach the timeout before the tree has fully started, which proves nothing. The script is then run
/// again with a longer timeout.
async fn run_tree_until_ended(cx: &Context, sandbox: &Sandbox, script: &str) -> Checked<Output> {
    for factor in [1, 3, 9] {
        let command = Command::shell(script).timeout(cx.scaled_time(SHORT_TIMEOUT * factor));
        let output = cx.with_timeout("the command to end", sandbox.exec(command)).await??;
        if output.outcome != Outcome::TimedOut || tree_is_up(sandbox).await? {
            return Ok(output);
        }
        run_shell(sandbox, "rm -f pids").await?;
    }
    Err(fail("the tree never got going"))
}

async fn the_whole_tree_dies_and_nothing_else(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let unrelated_pid = run_shell(&sandbox, "sleep 600 & echo $!").await?;
    ensure_eq(
        run_tree_until_ended(&cx, &sandbox, STUBBORN_TREE).await?.outcome,
        Outcome::TimedOut,
    )?;
    expect_tree_dead(&cx, &sandbox).await?;
    ensure(
        shell_succeeds(&sandbox, &format!("kill -0 {unrelated_pid}")).await?,
        "another call's process was killed",
    )
}

async fn a_dropped_call_kills_its_tree(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    tokio::select! {
        ended = sandbox.exec(Command::shell(STUBBORN_TREE)) => return Err(fail(format!("it ended by itself: {ended:?}"))),
        up = cx.wait_until("the tree to start", || tree_is_up(&sandbox)) => up?,
    }
    expect_tree_dead(&cx, &sandbox).await
}

async fn a_dropped_stream_kills_its_tree(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let (_process, events) = sandbox.stream(Command::shell(STUBBORN_TREE)).await?;
    cx.wait_until("the tree to start", || tree_is_up(&sandbox)).await?;
    drop(events);
    expect_tree_dead(&cx, &sandbox).await
}

async fn attacking_the_parent_gains_no_time(cx: Context) -> Checked {
    let attacks = ["KILL", "STOP", "TERM"].map(|signal| expect_tree_dead_after_signalling_parent(&cx, signal));
    futures_util::future::join_all(attacks).await.into_iter().collect()
}

/// Runs a tree, in a sandbox of its own, that sends `signal` to the process that supervises it.
async fn expect_tree_dead_after_signalling_parent(cx: &Context, signal: &str) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let attack = format!(
        "(until [ $(cat pids | wc -l) = 4 ]; do sleep 0.05; done; kill -{signal} $PPID) 2>/dev/null & {STUBBORN_TREE}"
    );
    let output = run_tree_until_ended(cx, &sandbox, &attack).await?;
    ensure(
        !output.success(),
        format!("it is reported as a success after SIG{signal}"),
    )?;
    expect_tree_dead(cx, &sandbox).await
}

/// Runs many commands at once, so that some parents die before their report of the command's start has been read.
async fn killing_the_parent_at_once_ends_the_call(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for _ in 0..cx.scaled_amount(10, 1) {
        let calls = (0..16).map(|_| sandbox.exec(Command::shell("kill -9 $PPID; exec sleep 600")));
        let outputs = cx
            .with_timeout("the commands to end", futures_util::future::try_join_all(calls))
            .await??;
        ensure(
            outputs.iter().all(|output| !output.success()),
            "one is reported as a success",
        )?;
        let any_started = outputs
            .iter()
            .any(|output| !matches!(output.outcome, Outcome::NotStarted(_)));
        ensure(any_started, "none of the commands started")?;
    }
    Ok(())
}

async fn writing_input_is_covered(cx: Context) -> Checked {
    let command = Command::shell("sleep 600")
        .stdin(vec![0; 16 << 20])
        .timeout(cx.scaled_time(SHORT_TIMEOUT));
    ensure_eq(
        cx.with_timeout("the timeout", cx.spawn_default().await?.exec(command))
            .await??
            .outcome,
        Outcome::TimedOut,
    )
}

async fn a_stalled_reader_gains_no_time(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let _unread = sandbox
        .stream(Command::shell("echo $$ >pid; exec yes").timeout(cx.scaled_time(SHORT_TIMEOUT)))
        .await?;
    cx.wait_until("the timeout", || {
        shell_succeeds(&sandbox, "[ -s pid ] && [ -e /proc/$$ ] && [ ! -e /proc/$(cat pid) ]")
    })
    .await
}

async fn a_finished_command_leaves_its_children_alone(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let output = sandbox
        .exec(Command::shell("sleep 600 & echo $! >pid").timeout(cx.scaled_time(SHORT_TIMEOUT)))
        .await?;
    tokio::time::sleep(cx.scaled_time(SHORT_TIMEOUT + Duration::from_millis(500))).await;
    ensure_eq(
        (output.outcome, shell_succeeds(&sandbox, "kill -0 $(cat pid)").await?),
        (Outcome::Exited(0), true),
    )
}
