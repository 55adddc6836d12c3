//! Shows slow steps on stderr.

use std::io::{IsTerminal, Write, stderr};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use sandkit::Progress;

use crate::print;

/// A line for each step. On a terminal a counter follows, with the cursor left at its start, so
/// that [`clear`] can take it away.
pub(crate) fn listener() -> impl Fn(&Progress) + Send + Sync {
    let (shown, on_terminal) = (Mutex::new((String::new(), Instant::now())), stderr().is_terminal());
    move |progress| {
        let (step, drawn_at) = &mut *shown.lock().unwrap_or_else(PoisonError::into_inner);
        if *step != progress.step {
            step.clone_from(&progress.step);
            print::note(step);
        } else if on_terminal && drawn_at.elapsed() > Duration::from_millis(100) {
            *drawn_at = Instant::now();
            let total = progress
                .total
                .map(|total| format!(" of {}", print::megabytes(total)))
                .unwrap_or_default();
            write!(stderr(), "\x1b[K  {}{total}\r", print::megabytes(progress.done)).ok();
        }
    }
}

/// A line that on a terminal the next one replaces.
pub(crate) fn status(line: &str) {
    if stderr().is_terminal() {
        drop(write!(stderr(), "\x1b[K{line}\r"))
    } else {
        print::note(line)
    }
}

pub(crate) fn clear() {
    if stderr().is_terminal() {
        write!(stderr(), "\x1b[K").ok();
    }
}
