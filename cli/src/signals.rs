//! Ctrl-C and its relatives.

use sandkit::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Runs `work`, or drops it at an interrupt and gives the code for that signal. Dropping a call
/// kills its command, or cancels its spawn or its write.
pub(crate) async fn unless_interrupted(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let listen = |kind| signal(kind).map_err(|cause| Error::io("cannot listen for signals", cause));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    tokio::select! {
        code = work => code,
        _ = interrupt.recv() => Ok(128 + 2),
        _ = terminate.recv() => Ok(128 + 15),
    }
}
