//! Handles SIGINT (Ctrl-C), SIGTERM and SIGHUP.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use sandkit::{Error, Result};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

// The exit codes that a shell reports: 128 plus the signal's number.
const SIGHUP_EXIT_CODE: u8 = 128 + 1;
const SIGINT_EXIT_CODE: u8 = 128 + 2;
const SIGTERM_EXIT_CODE: u8 = 128 + 15;

const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);
const TASK_POLL_INTERVAL: Duration = Duration::from_millis(10);
const THREAD_CLEANUP_TIMEOUT: Duration = Duration::from_millis(500);

static HAS_CANCELLED_WORK: AtomicBool = AtomicBool::new(false);
static EXIT_DEADLINE: OnceLock<Instant> = OnceLock::new();

/// Installs the signal handlers now. The future gives the exit code for the first signal that arrives.
pub(crate) fn listen_for_interrupt() -> Result<impl Future<Output = u8>> {
    let listen = |kind| signal(kind).map_err(|cause| Error::io("cannot listen for signals", cause));
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    // `nohup` sets SIGHUP to be ignored, and a handler would undo that.
    let mut hangup = if is_ignored(libc::SIGHUP) {
        None
    } else {
        Some(listen(SignalKind::hangup())?)
    };
    Ok(async move {
        tokio::select! {
            Some(()) = async { hangup.as_mut()?.recv().await } => SIGHUP_EXIT_CODE,
            _ = interrupt.recv() => SIGINT_EXIT_CODE,
            _ = terminate.recv() => SIGTERM_EXIT_CODE,
        }
    })
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with a null new action the call only writes to `action`.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Runs `work`. If a signal comes first, drops `work` and returns that signal's exit code.
///
/// Dropping a library call kills its command, or cancels its spawn or its write.
pub(crate) async fn unless_interrupted(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let interrupt = listen_for_interrupt()?;
    let exit_code = tokio::select! {
        result = work => return result,
        exit_code = interrupt => exit_code,
    };
    tracing::debug!(exit_code, "interrupted by a signal");
    wait_for_clean_up_at_exit();
    Ok(exit_code)
}

/// Notes that a library call was dropped, whose clean-up goes on in the background.
pub(crate) fn wait_for_clean_up_at_exit() {
    HAS_CANCELLED_WORK.store(true, Ordering::Relaxed);
}

/// Ends the wait for such clean-up at `deadline`, for a process that would be killed then anyway.
#[cfg(feature = "mcp")]
pub(crate) fn exit_by(deadline: Instant) {
    EXIT_DEADLINE.get_or_init(|| deadline);
}

/// Shuts the Tokio runtime down.
///
/// After an interrupt, this waits for the background tasks and threads that undo the cancelled call. Otherwise all
/// that can be left is a read of stdin, which may never return.
pub(crate) fn shut_down(runtime: Runtime) {
    if !HAS_CANCELLED_WORK.load(Ordering::Relaxed) {
        return runtime.shutdown_background();
    }
    let deadline = *EXIT_DEADLINE.get_or_init(|| Instant::now() + CLEANUP_TIMEOUT);
    let metrics = runtime.metrics();
    while metrics.num_alive_tasks() > 0 && Instant::now() < deadline {
        runtime.block_on(async { tokio::time::sleep(TASK_POLL_INTERVAL).await });
    }
    runtime.shutdown_timeout(THREAD_CLEANUP_TIMEOUT.min(deadline.saturating_duration_since(Instant::now())));
}
