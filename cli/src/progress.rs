//! Shows slow steps, such as an image pull, on stderr.
//!
//! On a terminal, a status line leaves the cursor at its start, so that the next output can erase it with [`clear`].

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write, stderr};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use sandkit::Progress;
use sandkit_support::lock;

use crate::print;

/// The ANSI sequence that erases from the cursor to the end of the line.
const ERASE_LINE: &str = "\x1b[K";
const MIN_REDRAW_INTERVAL: Duration = Duration::from_millis(100);

static IS_SILENCED: AtomicBool = AtomicBool::new(false);

struct DisplayState {
    /// Steps that run at once take turns to report, so each is announced only the first time.
    announced_steps: BTreeSet<String>,
    drawn_at: Instant,
}

/// Makes every [`listener`] print nothing.
pub(crate) fn silence() {
    IS_SILENCED.store(true, Ordering::Relaxed);
}

/// A listener that prints a line for each step, followed on a terminal by a byte counter.
pub(crate) fn listener() -> impl Fn(&Progress) + Send + Sync {
    let is_terminal = stderr().is_terminal();
    let state = Mutex::new(DisplayState {
        announced_steps: BTreeSet::new(),
        drawn_at: Instant::now(),
    });
    move |progress| {
        if IS_SILENCED.load(Ordering::Relaxed) {
            return;
        }
        let mut state = lock(&state);
        if !state.announced_steps.contains(&progress.step) {
            state.announced_steps.insert(progress.step.clone());
            print::note(&progress.step);
        } else if is_terminal && progress.done > 0 && state.drawn_at.elapsed() > MIN_REDRAW_INTERVAL {
            state.drawn_at = Instant::now();
            let done = print::megabytes(progress.done);
            match progress.total {
                Some(total) => status(&format!("  {done} of {}", print::megabytes(total))),
                None => status(&format!("  {done}")),
            }
        }
    }
}

/// Shows a status line. On a terminal, it replaces the previous status line.
pub(crate) fn status(line: &str) {
    if stderr().is_terminal() {
        // One write, so that a log line from another thread cannot land inside the status line.
        stderr().write_all(format!("{ERASE_LINE}{line}\r").as_bytes()).ok();
    } else {
        print::note(line);
    }
}

/// Erases the status line.
pub(crate) fn clear() {
    if stderr().is_terminal() {
        stderr().write_all(ERASE_LINE.as_bytes()).ok();
    }
}
