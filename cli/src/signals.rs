//! Ctrl-C and its relatives.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use sandkit::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Listens from now on, and gives the number of the first signal to stop.
pub(crate) fn interrupted() -> Result<impl Future<Output = u8>> {
    let listen = |kind| signal(kind).map_err(|cause| Error::io("cannot listen for signals", cause));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    // Listening would undo `nohup`.
    let mut hangup = (!is_ignored(libc::SIGHUP))
        .then(|| listen(SignalKind::hangup()))
        .transpose()?;
    Ok(async move {
        tokio::select! {
            Some(_) = async { hangup.as_mut()?.recv().await } => 1,
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
        }
    })
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills that in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `work`, or drops it at an interrupt and gives the code for that signal. Dropping a call
/// kills its command, or cancels its spawn or its write.
pub(crate) async fn unless_interrupted(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let interrupted = interrupted()?;
    let signal = tokio::select! {
        code = work => return code,
        signal = interrupted => signal,
    };
    INTERRUPTED.store(true, Ordering::Relaxed);
    Ok(128 + signal)
}

/// Waits only after an interrupt, when background tasks and threads are undoing the cancelled
/// call. Otherwise all that can be left is a read of stdin, which may never return.
pub(crate) fn shut_down(runtime: tokio::runtime::Runtime) {
    if !INTERRUPTED.load(Ordering::Relaxed) {
        return runtime.shutdown_background();
    }
    let (start, tasks) = (Instant::now(), runtime.metrics());
    while tasks.num_alive_tasks() > 0 && start.elapsed() < Duration::from_secs(10) {
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(10)).await });
    }
    runtime.shutdown_timeout(Duration::from_millis(500));
}
