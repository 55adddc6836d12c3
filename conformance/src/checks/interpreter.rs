//! The code interpreter, which is written on the public handles and so needs nothing more of a backend.

use std::time::Duration;

use sandkit_core::{Fork, Outcome, SnapshotKind};
use sandkit_interpreter::{Cell, CellEvent, CellOutcome, ContextOptions, Interpreter};

use crate::assertions::ensure_eq;
use crate::context::{Checked, Context};

checks! {
    state_outlasts_a_timeout_and_a_dropped_call [NativePrograms, Processes, Stdin, Ports],
    another_client_reopens_a_context_and_sees_its_kernel_die [NativePrograms, Processes, Stdin, Ports, Detach],
    a_memory_fork_carries_a_context [NativePrograms, Processes, Stdin, Ports, MemorySnapshot],
}

const ENDLESS: &str = "import time\nx += 1\nprint('sleeping', flush=True)\ntime.sleep(3600)";

async fn state_outlasts_a_timeout_and_a_dropped_call(cx: Context) -> Checked {
    let context = Interpreter::new(&cx.spawn_default().await?)
        .default_context("python")
        .await?;
    let first = context.run("x = 40; print('héllo'); x").await?;
    ensure_eq((first.text(), &*first.stdout), (Some("40"), "héllo\n"))?;

    let timed_out = context.run(Cell::new(ENDLESS).timeout(Duration::from_secs(2))).await?;
    ensure_eq(timed_out.outcome, CellOutcome::TimedOut)?;

    let mut events = context.stream(ENDLESS).await?;
    while !matches!(events.next().await.transpose()?, Some(CellEvent::Stdout(_)) | None) {}
    drop(events);
    let last = cx
        .with_timeout("the cell after a dropped one", context.run("x"))
        .await??;
    ensure_eq((last.text(), last.is_state_lost), (Some("42"), false))
}

async fn another_client_reopens_a_context_and_sees_its_kernel_die(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let own = Interpreter::new(&sandbox).create_context(ContextOptions::new()).await?;
    own.run("x = 'kept'").await?;

    let other_client = cx.backend().connect(sandbox.id()).await?;
    let reopened = Interpreter::new(&other_client).open_context(own.id()).await?;
    ensure_eq(reopened.run("x").await?.text(), Some("'kept'"))?;
    let died = reopened.run("import os; os._exit(7)").await?;
    ensure_eq(died.outcome, CellOutcome::KernelDied(Outcome::Exited(7)))?;

    let after = own.run("'x' in globals()").await?;
    ensure_eq((after.text(), after.is_state_lost), (Some("False"), true))?;
    own.close().await?;
    let left = Interpreter::new(&other_client).contexts().await?;
    ensure_eq(left.len(), 0)
}

async fn a_memory_fork_carries_a_context(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let interpreter = Interpreter::new(&source);
    interpreter.run("x = 100").await?;
    for (index, clone) in cx
        .fork(&source, 2, Fork::new().kind(SnapshotKind::Memory))
        .await?
        .iter()
        .enumerate()
    {
        let execution = Interpreter::new(clone).run(format!("x += {index} + 1; x")).await?;
        ensure_eq(execution.text(), Some(&*(101 + index).to_string()))?;
    }
    ensure_eq(interpreter.run("x").await?.text(), Some("100"))
}
