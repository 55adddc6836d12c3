//! Ending a command's whole tree, and nothing else.

use std::time::Duration;

use sandkit_core::{Command, Outcome, Output, Sandbox};

use crate::context::{Checked, Context, ensure, equal, fail, holds, run};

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

const SHORT: Duration = Duration::from_secs(2);

/// Three processes that each resist in another way, and note their pids in `pids`.
pub(super) const STUBBORN_TREE: &str = r#"trap '' TERM HUP INT
    note='echo $$ >>pids; exec sleep 600'
    setsid sh -c "$note" &
    (env -i "$(command -v setsid)" /bin/sh -c "PATH='$PATH'; ($note) & echo \$! >>pids" &)
    eval "$note""#;

pub(super) async fn tree_is_up(sandbox: &Sandbox) -> Checked<bool> {
    holds(sandbox, "[ $(wc -l <pids) = 4 ]").await
}

pub(super) async fn expect_tree_dead(cx: &Context, sandbox: &Sandbox) -> Checked {
    ensure(tree_is_up(sandbox).await?, "the tree never got going")?;
    cx.until("the whole tree to die", || {
        holds(
            sandbox,
            "for pid in $(cat pids); do [ ! -e /proc/$pid ] || exit 1; done",
        )
    })
    .await
}

async fn output_so_far_is_kept(cx: Context) -> Checked {
    let command = Command::shell("echo one; echo two >&2; sleep 600").timeout(cx.longer(SHORT));
    let output = cx.soon("the timeout", cx.sandbox().await?.exec(command)).await??;
    equal(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (Outcome::TimedOut, "one\n", "two\n"),
    )?;
    ensure(
        output.duration >= cx.longer(SHORT),
        format!("it was ended after only {:?}", output.duration),
    )
}

/// Runs a `script` that grows the stubborn tree until it is ended, at the latest by its timeout.
/// A busy machine may reach the timeout before the tree is whole, which proves nothing: then it gets longer.
async fn grow_until_ended(cx: &Context, sandbox: &Sandbox, script: &str) -> Checked<Output> {
    for times in [1, 3, 9] {
        let command = Command::shell(script).timeout(cx.longer(SHORT * times));
        let output = cx.soon("the command to end", sandbox.exec(command)).await??;
        if output.outcome != Outcome::TimedOut || tree_is_up(sandbox).await? {
            return Ok(output);
        }
        run(sandbox, "rm -f pids").await?;
    }
    Err(fail("the tree never got going"))
}

async fn the_whole_tree_dies_and_nothing_else(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let bystander = run(&sandbox, "sleep 600 & echo $!").await?;
    equal(
        grow_until_ended(&cx, &sandbox, STUBBORN_TREE).await?.outcome,
        Outcome::TimedOut,
    )?;
    expect_tree_dead(&cx, &sandbox).await?;
    ensure(
        holds(&sandbox, &format!("kill -0 {bystander}")).await?,
        "another call's process was killed",
    )
}

async fn a_dropped_call_kills_its_tree(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    tokio::select! {
        ended = sandbox.exec(Command::shell(STUBBORN_TREE)) => ensure(false, format!("it ended by itself: {ended:?}"))?,
        up = cx.until("the tree to start", || tree_is_up(&sandbox)) => up?,
    }
    expect_tree_dead(&cx, &sandbox).await
}

async fn a_dropped_stream_kills_its_tree(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let (_process, events) = sandbox.stream(Command::shell(STUBBORN_TREE)).await?;
    cx.until("the tree to start", || tree_is_up(&sandbox)).await?;
    drop(events);
    expect_tree_dead(&cx, &sandbox).await
}

async fn attacking_the_parent_gains_no_time(cx: Context) -> Checked {
    for signal in ["KILL", "STOP", "TERM"] {
        let sandbox = cx.sandbox().await?;
        let attack = format!(
            "(until [ $(cat pids | wc -l) = 4 ]; do sleep 0.05; done; kill -{signal} $PPID) 2>/dev/null & {STUBBORN_TREE}"
        );
        let output = grow_until_ended(&cx, &sandbox, &attack).await?;
        ensure(
            !output.success(),
            format!("it is reported as a success after SIG{signal}"),
        )?;
        expect_tree_dead(&cx, &sandbox).await?;
    }
    Ok(())
}

/// Many at once, so that some parents die before their first word has been read.
async fn killing_the_parent_at_once_ends_the_call(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for _ in 0..cx.fewer(10, 1) {
        let calls = (0..16).map(|_| sandbox.exec(Command::shell("kill -9 $PPID; exec sleep 600")));
        let outputs = cx
            .soon("the commands to end", futures_util::future::try_join_all(calls))
            .await??;
        ensure(
            outputs.iter().all(|output| !output.success()),
            "one is reported as a success",
        )?;
    }
    Ok(())
}

async fn writing_input_is_covered(cx: Context) -> Checked {
    let command = Command::shell("sleep 600")
        .stdin(vec![0; 16 << 20])
        .timeout(cx.longer(SHORT));
    equal(
        cx.soon("the timeout", cx.sandbox().await?.exec(command))
            .await??
            .outcome,
        Outcome::TimedOut,
    )
}

async fn a_stalled_reader_gains_no_time(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let _unread = sandbox
        .stream(Command::shell("echo $$ >pid; exec yes").timeout(cx.longer(SHORT)))
        .await?;
    cx.until("the timeout", || {
        holds(&sandbox, "[ -s pid ] && [ ! -e /proc/$(cat pid) ]")
    })
    .await
}

async fn a_finished_command_leaves_its_children_alone(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let output = sandbox
        .exec(Command::shell("sleep 600 & echo $! >pid").timeout(cx.longer(SHORT)))
        .await?;
    tokio::time::sleep(cx.longer(SHORT + Duration::from_millis(500))).await;
    equal(
        (output.outcome, holds(&sandbox, "kill -0 $(cat pid)").await?),
        (Outcome::Exited(0), true),
    )
}
