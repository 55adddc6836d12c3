//! The user's own terminal.

use std::io::stdin;

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use sandkit::TerminalSize;

/// Passes every key on, Ctrl-C included, until dropped.
pub(crate) struct RawMode(Termios);

impl RawMode {
    /// `None` when stdin is no terminal.
    pub(crate) fn enter() -> Option<Self> {
        let usual = tcgetattr(stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(stdin(), OptionalActions::Now, &self.0).ok();
    }
}

pub(crate) fn size() -> TerminalSize {
    let found = tcgetwinsize(std::io::stdout())
        .or_else(|_| tcgetwinsize(stdin()))
        .ok()
        .filter(|size| size.ws_col > 0);
    found.map_or_else(TerminalSize::default, |size| {
        TerminalSize::new(size.ws_col, size.ws_row)
    })
}
