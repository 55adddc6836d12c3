//! The mode and size of the user's terminal.

use std::io::{stderr, stdin, stdout};

use rustix::termios::{OptionalActions, OutputModes, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use sandkit::TerminalSize;

/// Keeps the terminal in raw mode until dropped, so that every key, Ctrl-C included, reaches the sandbox.
pub(crate) struct RawMode {
    original: Termios,
}

impl RawMode {
    /// Returns `None` if stdin is not a terminal.
    pub(crate) fn enter() -> Option<Self> {
        let original = tcgetattr(stdin()).ok()?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self { original })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal has hung up.
        tcsetattr(stdin(), OptionalActions::Now, &self.original).ok();
    }
}

/// Whether stderr is a terminal with output processing off, as in raw mode.
pub(crate) fn is_stderr_raw() -> bool {
    tcgetattr(stderr()).is_ok_and(|modes| !modes.output_modes.contains(OutputModes::OPOST))
}

/// The size of the terminal on stdout or stdin, or else the default size.
pub(crate) fn size() -> TerminalSize {
    match tcgetwinsize(stdout()).or_else(|_| tcgetwinsize(stdin())) {
        Ok(size) if size.ws_col > 0 => TerminalSize::new(size.ws_col, size.ws_row),
        _ => TerminalSize::default(),
    }
}
