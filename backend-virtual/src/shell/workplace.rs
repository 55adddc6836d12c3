//! What one command's tools work with.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Poll;

use super::hazards;
use crate::limits::Shares;
use crate::machine::Machine;
use crate::run::{Run, Stop};
use crate::tree::Tree;

/// `sort` and its like keep far more for a short line than its bytes.
const LINE_COST: u64 = 16;

pub(super) struct Workplace {
    machine: Arc<Machine>,
    pub(super) run: Arc<Run>,
    pub(super) shares: Shares,
    /// Whether an endless device has been read as a file, and so cut short.
    pub(super) has_cut_a_device: AtomicBool,
    /// Whether any text that the command could run has `exec` redirect stdout or stderr.
    pub(super) may_redirect_itself: AtomicBool,
    /// Bytes that went into the interpreter and have not come out. It does not count all of its buffers itself.
    held: AtomicU64,
}

impl Workplace {
    pub(super) fn new(machine: Arc<Machine>, run: Arc<Run>, shares: Shares) -> Self {
        Self {
            machine,
            run,
            shares,
            has_cut_a_device: false.into(),
            may_redirect_itself: false.into(),
            held: 0.into(),
        }
    }

    /// Looks over text that the command may go on to run.
    pub(super) fn note_text(&self, text: &[u8]) {
        let Ok(text) = std::str::from_utf8(text) else { return };
        self.may_redirect_itself
            .fetch_or(hazards::redirects_the_shell(text), Ordering::Relaxed);
        if hazards::chains_too_many_keywords(text) {
            self.run.stop(Stop::Refused(hazards::TOO_MANY_KEYWORDS));
        }
    }

    /// A stopped command changes no file, however long it takes to notice.
    pub(super) fn with_tree<T>(&self, work: impl FnOnce(&mut Tree) -> io::Result<T>) -> bashkit::Result<T> {
        let done = self
            .machine
            .with_tree(|tree| self.run.stop_reason().is_none().then(|| work(tree)));
        Ok(done.ok().flatten().ok_or(bashkit::Error::Cancelled)??)
    }

    pub(super) fn hold(&self, data: &[u8]) -> bashkit::Result<()> {
        let weight = weigh(data);
        if self.held.fetch_add(weight, Ordering::Relaxed) + weight <= self.shares.data {
            return Ok(());
        }
        self.run.stop(Stop::OutOfMemory);
        Err(bashkit::Error::Cancelled)
    }

    /// Only the command's own thread counts, so the two steps cannot be parted.
    pub(super) fn release(&self, data: &[u8]) {
        self.held.store(
            self.held.load(Ordering::Relaxed).saturating_sub(weigh(data)),
            Ordering::Relaxed,
        );
    }
}

fn weigh(data: &[u8]) -> u64 {
    data.len() as u64 + LINE_COST * memchr::memchr_iter(b'\n', data).count() as u64
}

/// Gives the command's output and its background jobs a turn: they share its task.
pub(super) async fn give_way() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
