//! The `Process` handle of a started command: input, output, signals, and attaching from another client.

use sandkit_core::{Command, ErrorKind, Event, NotStarted, Outcome, ProcessId, Signal};

use super::timeouts::{STUBBORN_TREE, expect_tree_dead, tree_is_up};
use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, fail};
use crate::workload::{read_to_exit, read_until, run_shell, shell_succeeds};

checks! {
    input_and_output_take_turns [Processes, Stdin],
    its_pid_is_the_one_seen_inside [Processes, Attach, NativePrograms],
    a_signal_can_be_caught [Processes],
    kill_ends_the_whole_tree [Processes],
    kill_reaches_children_that_outlived_the_command [Processes],
    a_dropped_handle_leaves_it_running [Processes],
    waiting_needs_no_reader [Processes],
    a_failed_start_is_an_outcome [Processes],
    another_client_lists_and_resumes [Processes, Attach, Detach, Stdin],
    the_log_is_bounded_and_says_so [Processes, Attach],
}

async fn input_and_output_take_turns(cx: Context) -> Checked {
    let process = cx
        .spawn_default()
        .await?
        .start(Command::shell("cat; exit 3").open_stdin())
        .await?;
    let mut output = process.output();
    for line in ["one\n", "two\n"] {
        process.write(line).await?;
        ensure_eq(cx.with_timeout("the echo", read_until(&mut output, "\n")).await??, line)?;
    }
    process.close_stdin().await?;
    ensure_eq(
        cx.with_timeout("the exit", process.wait()).await??.outcome,
        Outcome::Exited(3),
    )?;
    ensure_eq(read_to_exit(output).await?, (Vec::new(), Outcome::Exited(3)))?;
    expect_error(process.write("late").await, ErrorKind::StdinClosed).map(drop)
}

async fn its_pid_is_the_one_seen_inside(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let process = sandbox.start(Command::shell("echo $$; sleep 600")).await?;
    let pid_inside = Some(read_until(&mut process.output(), "\n").await?.trim().parse()?);
    let listed_pid = sandbox.processes().await?.first().and_then(|listed| listed.pid);
    ensure_eq((process.pid(), listed_pid), (pid_inside, pid_inside))
}

async fn a_signal_can_be_caught(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let catcher = sandbox
        .start(Command::shell(
            "trap 'exit 5' USR1; echo ready; while :; do sleep 0.05; done",
        ))
        .await?;
    read_until(&mut catcher.output(), "ready\n").await?;
    catcher.signal(Signal::USR1).await?;
    ensure_eq(
        cx.with_timeout("the trap", catcher.wait()).await??.outcome,
        Outcome::Exited(5),
    )?;
    catcher.signal(Signal::TERM).await?;

    let sleeper = sandbox.start(Command::new("sleep").arg("600")).await?;
    expect_error(sleeper.signal(Signal::from_number(999)).await, ErrorKind::InvalidInput)?;
    sleeper.signal(Signal::TERM).await?;
    ensure_eq(
        cx.with_timeout("the signal", sleeper.wait()).await??.outcome,
        Outcome::Signalled(Signal::TERM),
    )
}

async fn kill_ends_the_whole_tree(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let process = sandbox.start(Command::shell(STUBBORN_TREE)).await?;
    cx.wait_until("the tree to start", || tree_is_up(&sandbox)).await?;
    process.kill().await?;
    ensure_eq(
        cx.with_timeout("the kill", process.wait()).await??.outcome,
        Outcome::Signalled(Signal::KILL),
    )?;
    expect_tree_dead(&cx, &sandbox).await
}

async fn kill_reaches_children_that_outlived_the_command(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let process = sandbox
        .start(Command::shell(r#"sh -c "$1" &"#).arg(STUBBORN_TREE))
        .await?;
    ensure_eq(process.wait().await?.outcome, Outcome::Exited(0))?;
    cx.wait_until("the tree to start", || tree_is_up(&sandbox)).await?;
    process.kill().await?;
    expect_tree_dead(&cx, &sandbox).await
}

async fn a_dropped_handle_leaves_it_running(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    sandbox
        .start(Command::shell(
            "until [ -e go ]; do sleep 0.05; done; head -c 20000000 /dev/zero && touch alive",
        ))
        .await?;
    run_shell(&sandbox, "touch go").await?;
    cx.wait_until("it to finish", || shell_succeeds(&sandbox, "test -e alive"))
        .await
}

async fn waiting_needs_no_reader(cx: Context) -> Checked {
    let process = cx
        .spawn_default()
        .await?
        .start(Command::shell("head -c 20000000 /dev/zero; exit 4"))
        .await?;
    ensure_eq(
        cx.with_timeout("the exit", process.wait()).await??.outcome,
        Outcome::Exited(4),
    )
}

async fn a_failed_start_is_an_outcome(cx: Context) -> Checked {
    let process = cx.spawn_default().await?.start(Command::new("no-such-tool")).await?;
    ensure_eq(
        process.wait().await?.outcome,
        Outcome::NotStarted(NotStarted::NoSuchProgram),
    )
}

async fn another_client_lists_and_resumes(cx: Context) -> Checked {
    let first = cx.spawn_default().await?;
    let started = first.start(Command::shell("echo hello; cat").open_stdin()).await?;
    let mut output = started.output();
    read_until(&mut output, "hello\n").await?;
    let offset = output.offset();
    drop(output);

    let second = cx.backend().connect(first.id()).await?;
    let listed = second.processes().await?;
    let [only] = &listed[..] else {
        return Err(fail(format!("expected one process: {listed:?}")));
    };
    ensure_eq(
        (&only.id, only.command.contains("echo hello"), &only.exit),
        (started.id(), true, &None),
    )?;
    let process = second.process(only.id.clone());
    process.write("again\n").await?;
    process.close_stdin().await?;
    ensure_eq(
        read_to_exit(process.output_from(offset)).await?,
        (b"again\n".to_vec(), Outcome::Exited(0)),
    )?;
    ensure_eq(read_to_exit(process.output_from(3)).await?.0, b"lo\nagain\n")?;
    ensure(
        second.processes().await?.iter().all(|listed| listed.exit.is_some()),
        "it is still listed as running",
    )?;
    expect_error(second.process(ProcessId::new("0")).wait().await, ErrorKind::NotFound).map(drop)
}

async fn the_log_is_bounded_and_says_so(cx: Context) -> Checked {
    let size = cx.scaled_amount(100_000_000, 20_000_000) as u64;
    let process = cx
        .spawn_default()
        .await?
        .start(Command::shell(format!("head -c {size} /dev/zero; printf END")))
        .await?;
    process.wait().await?;
    let mut output = process.output_from(0);
    let Some(Event::Skipped(skipped)) = output.next().await.transpose()? else {
        return Err(fail("it does not start with a gap"));
    };
    let (kept, _) = read_to_exit(output).await?;
    ensure_eq(
        (
            skipped + kept.len() as u64,
            kept.len() >= 512 << 10,
            kept.ends_with(b"END"),
        ),
        (size + 3, true, true),
    )
}
