//! The user's own terminal and stdin.

use std::io::stdin;

use futures_util::{Stream, stream};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use sandkit::{Bytes, TerminalSize};
use tokio::io::AsyncReadExt;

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
    let found = tcgetwinsize(std::io::stdout()).or_else(|_| tcgetwinsize(stdin())).ok().filter(|size| size.ws_col > 0);
    found.map_or_else(TerminalSize::default, |size| TerminalSize::new(size.ws_col, size.ws_row))
}

pub(crate) fn stdin_chunks() -> impl Stream<Item = std::io::Result<Bytes>> + Send + 'static {
    stream::try_unfold(tokio::io::stdin(), |mut stdin| async move {
        let mut chunk = Vec::with_capacity(256 * 1024);
        Ok((stdin.read_buf(&mut chunk).await? > 0).then(|| (chunk.into(), stdin)))
    })
}
