//! Gets earlier output to the caller before more is written.
//!
//! The interpreter's output waits in two pipes until its task yields, which a busy loop may never
//! do, and after a timeout only one pipe is read. It cannot be told to yield, but it does so before
//! a write if Tokio's budget for the task is used up.

use std::cell::Cell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tokio::task::coop::{RestoreOnPending, has_budget_remaining, poll_proceed};

/// More than a task's budget.
const MAX_STEPS: usize = 1024;

thread_local! {
    /// Gives the budget back when it is dropped.
    static TAKEN: Cell<Option<RestoreOnPending>> = const { Cell::new(None) };
}

pub(super) fn before_next_output() {
    let mut cx = Context::from_waker(Waker::noop());
    let mut step = || match has_budget_remaining().then(|| poll_proceed(&mut cx)) {
        Some(Poll::Ready(step)) => Some(step),
        _ => None,
    };
    let Some(first) = step() else { return };
    TAKEN.set(Some(first));
    std::iter::from_fn(step).take(MAX_STEPS).for_each(|step| step.made_progress());
}

/// The pipe's reader needs the budget to finish with a chunk.
pub(super) fn note_output() {
    TAKEN.take();
}

/// After such a yield, polls once more, since the pipes' readers may have come first in the turn.
pub(super) async fn drive<T>(execution: impl Future<Output = T>) -> T {
    let mut execution = pin!(execution);
    std::future::poll_fn(|cx| match execution.as_mut().poll(cx) {
        Poll::Pending if !has_budget_remaining() => execution.as_mut().poll(cx),
        polled => polled,
    })
    .await
}
