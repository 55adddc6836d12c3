//! What the supervised driver needs from a service: starting programs as root in one sandbox, and their I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use sandkit_core::driver::async_trait;
use sandkit_core::{ErrorKind, Result, SandboxInfo, Streamed};
use sandkit_support::CleanupGuard;

use super::staging;
use crate::http::summary_for_log;

/// Carries sandkit's scripts, and their input and output, to and from one sandbox. Every method acts as root.
///
/// A program is named by its *tag*, which sandkit chooses, so that any client can find the program.
#[async_trait]
pub trait SandboxTransport: Send + Sync + 'static {
    /// Starts a program, which keeps running if the stream is dropped.
    ///
    /// Fails as `OutcomeUnknown` if the program may or may not have started.
    async fn start_program(&self, request: ProgramRequest) -> Result<Streamed<ProgramEvent>>;

    /// Writes to a program's stdin. Empty `data` closes the stdin.
    async fn write_stdin(&self, tag: &str, data: Bytes) -> Result<()>;

    /// Kills a program, if it still runs.
    async fn kill_program(&self, tag: &str) -> Result<()>;

    /// What the service can carry.
    fn limits(&self) -> TransportLimits;

    /// Writes a file. The default goes through a script's stdin.
    async fn write_file(&self, path: &str, content: Streamed<Bytes>) -> Result<()> {
        staging::write_file(self, path, content).await
    }

    /// Removes a file, if it exists. The default runs a script.
    async fn remove_file(&self, path: &str) -> Result<()> {
        staging::remove_file(self, path).await
    }

    /// The sandbox's current state.
    async fn info(&self) -> Result<SandboxInfo>;

    /// Ends the sandbox.
    async fn teardown(&self) -> Result<()>;
}

/// What a service can carry.
#[derive(Debug, Clone, Copy)]
pub struct TransportLimits {
    /// The most parameters and stdin that go in the request which starts a script. Hex encoding doubles their size.
    ///
    /// They go in variables, and a larger payload goes through a file. At 1,500, no start has over 4 KiB of variables.
    pub max_inline_bytes: usize,
    /// The most stdin that one request carries.
    pub max_stdin_chunk: usize,
    /// How many bytes of output to ask for at a time, or 0 for no limit.
    ///
    /// A service that buffers output whether or not anyone reads it needs a window, to give backpressure.
    pub output_window: u64,
    /// Whether the service would corrupt output that is not UTF-8.
    pub is_text_only: bool,
}

/// A program to start. Starting it twice does no harm, since the supervisor refuses to run a command again.
#[non_exhaustive]
pub struct ProgramRequest {
    /// The executable, which is looked up in the sandbox's `PATH`.
    pub program: &'static str,
    /// The arguments, without the program's name.
    pub args: Vec<String>,
    /// Variables to add to the sandbox's.
    pub env: BTreeMap<String, String>,
    /// Names the program in later calls.
    pub tag: String,
    /// Whether stdin is a pipe for [`SandboxTransport::write_stdin`]. Otherwise stdin is empty.
    pub has_stdin: bool,
}

/// Shows only the tag: the other fields hold variables and file content.
impl std::fmt::Debug for ProgramRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ProgramRequest")
            .field("tag", &self.tag)
            .finish_non_exhaustive()
    }
}

/// What a service reports about a running program.
pub enum ProgramEvent {
    /// A chunk of stdout.
    Stdout(Bytes),
    /// A chunk of stderr.
    Stderr(Bytes),
    /// The exit code, or `None` if a signal killed the program.
    Exit(Option<i32>),
}

/// Shows only the size of output, which may be a file's content.
impl std::fmt::Debug for ProgramEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Stdout(data) => write!(f, "Stdout({} bytes)", data.len()),
            Self::Stderr(data) => write!(f, "Stderr({} bytes)", data.len()),
            Self::Exit(code) => write!(f, "Exit({code:?})"),
        }
    }
}

/// Whether a program's stdin stays open for [`SandboxTransport::write_stdin`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StdinMode {
    Open,
    Closed,
}

/// A tag for a program that no other client needs to find.
pub(super) fn random_tag() -> Result<String> {
    Ok(format!("sandkit-{}", crate::random_name()?))
}

/// A guard for a clean-up inside the sandbox, which warns only as [`ignore_expected_failure`] decides.
pub(super) fn cleanup_guard(
    transport: &Arc<dyn SandboxTransport>,
    action: &'static str,
    cleanup: impl Future<Output = Result<()>> + Send + 'static,
) -> CleanupGuard {
    let transport = Arc::clone(transport);
    CleanupGuard::new(action, async move {
        ignore_expected_failure(&*transport, cleanup.await).await
    })
}

/// Returns a failed clean-up's summary for the log, unless the failure is expected.
///
/// A clean-up often races with the end of its command or its sandbox, or with a pause. Such a failure is expected.
pub(super) async fn ignore_expected_failure(
    transport: &(impl SandboxTransport + ?Sized),
    outcome: Result<()>,
) -> Result<(), String> {
    let Err(error) = outcome else { return Ok(()) };
    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Gone | ErrorKind::Paused) {
        return Ok(());
    }
    match transport.info().await {
        Err(ended) if ended.kind() == ErrorKind::Gone => Ok(()),
        _ => Err(summary_for_log(&error)),
    }
}
