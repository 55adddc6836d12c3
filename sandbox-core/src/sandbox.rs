//! A handle on one sandbox.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use sandkit_support::lock;
use tracing::Instrument;

use crate::driver::internal_calls::InternalCalls;
use crate::driver::watchdog::Watchdog;
use crate::driver::{
    ExecMode, ExecRequest, Execution, ExtendRequest, InfoRequest, Opened, PauseRequest, ProcessesRequest,
    ResumeRequest, SandboxDriver, TeardownRequest,
};
use crate::events::{StartFailureExplainer, log_outcome};
use crate::listing::collect_bounded;
use crate::{
    Backend, ByteSize, Capabilities, Capability, Command, Events, Files, GuestPath, Output, Process, ProcessId,
    ProcessInfo, Result, SandboxId, SandboxInfo, Secret, capture,
};

/// A handle on a running sandbox. Clones of the handle refer to the same sandbox.
///
/// End the sandbox with [`teardown`](Self::teardown). Unless the sandbox is detached, it also ends, in the background,
/// when the last handle from `spawn` is dropped or the process that spawned it dies.
///
/// ```
/// # use sandkit_core::*;
/// # async fn example(sandbox: Sandbox) -> Result<()> {
/// let output = sandbox.exec(Command::shell("echo hello; exit 3")).await?;
/// assert_eq!((output.outcome, &*output.stdout_text()), (Outcome::Exited(3), "hello\n"));
/// sandbox.teardown().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Sandbox(Arc<SandboxState>);

struct SandboxState {
    driver: Arc<dyn SandboxDriver>,
    /// The sandbox's description at the spawn or the connect, which holds the defaults for commands.
    initial_info: SandboxInfo,
    backend: Backend,
    /// The backend's capabilities, less those that a caveat withdraws.
    capabilities: Capabilities,
    /// The secrets whose values this client has. Forks and migrations inherit them.
    supplied_secrets: Mutex<Vec<Secret>>,
}

impl Sandbox {
    pub(crate) fn new(opened: Opened, backend: Backend) -> Self {
        let withdraw = |capabilities, caveat: &crate::Caveat| caveat.withdraw_from(capabilities);
        Self(Arc::new(SandboxState {
            capabilities: opened
                .info
                .caveats
                .iter()
                .fold(backend.capabilities().clone(), withdraw),
            driver: opened.driver,
            initial_info: opened.info,
            backend,
            supplied_secrets: Mutex::default(),
        }))
    }

    /// The sandbox's id, for [`Backend::connect`].
    pub fn id(&self) -> &SandboxId {
        &self.0.initial_info.id
    }

    /// The work folder, where commands run and relative paths start.
    pub fn workdir(&self) -> &GuestPath {
        &self.0.initial_info.workdir
    }

    /// What the sandbox can do: what its backend can, unless a [caveat](Self::caveats) says otherwise.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// How programs in this sandbox may behave otherwise than under plain `docker run`.
    pub fn caveats(&self) -> &[crate::Caveat] {
        &self.initial_info().caveats
    }

    /// Fetches the sandbox's current settings and state.
    ///
    /// # Errors
    ///
    /// [`Gone`](crate::ErrorKind::Gone) once the sandbox has ended.
    pub async fn info(&self) -> Result<SandboxInfo> {
        self.call("info", self.driver().info(InfoRequest::new())).await
    }

    /// Runs `command` until its main process ends, and collects its output.
    ///
    /// A command that fails, times out or cannot start is an `Ok`: see [`Output::outcome`]. Dropping the future kills
    /// the command's whole process tree.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let output = sandbox.exec(Command::new("make").arg("test")).await?;
    /// if !output.success() {
    ///     eprintln!("make {}: {}", output.outcome, output.stderr_text());
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) or [`LimitExceeded`](crate::ErrorKind::LimitExceeded) for a malformed or
    /// oversized command, and [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) if the command's exit never arrives.
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for an option that needs a capability which the backend lacks.
    /// [`Gone`](crate::ErrorKind::Gone) or [`Paused`](crate::ErrorKind::Paused) if the sandbox is not running.
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.call("exec", async {
            let cap = command.effective_output_cap();
            self.collect_output(command.into_request(self, ExecMode::Collect)?, cap)
                .await
        })
        .await
    }

    pub(crate) async fn collect_output(&self, request: ExecRequest, cap: ByteSize) -> Result<Output> {
        let collect = |request| async move { capture::collect(self.send_command(request).await?.events, cap).await };
        Watchdog::guard(request, collect).await
    }

    /// Like [`exec`](Self::exec), but returns all the output as it comes, and a handle for input and signals. Dropping
    /// the [`Events`] before the exit kills the command's whole process tree.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let (_process, mut events) = sandbox.stream(Command::shell("make test")).await?;
    /// while let Some(event) = events.next().await {
    ///     match event? {
    ///         Event::Stdout(data) => print!("{}", String::from_utf8_lossy(&data)),
    ///         Event::Exit(exit) => println!("make {}", exit.outcome),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// The same as for [`exec`](Self::exec). A failure after the command has been sent comes through the [`Events`].
    pub async fn stream(&self, command: Command) -> Result<(Process, Events)> {
        let process = self
            .call("stream", async {
                self.open_process(command.into_request(self, ExecMode::Stream)?).await
            })
            .await?;
        let events = process.output();
        Ok((process, events))
    }

    /// Starts `command` in the background. It keeps running if the handle is dropped or this client disconnects.
    ///
    /// The exception is a client that disconnects while [`Command::stdin`] is still being sent: the command is killed
    /// rather than given half of its input.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// let server = sandbox.start(Command::shell("python3 -m http.server 8000")).await?;
    /// server.wait_ready(Ready::port(8000)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Processes`], and otherwise the same as for
    /// [`exec`](Self::exec).
    pub async fn start(&self, command: Command) -> Result<Process> {
        self.call("start", async {
            self.capabilities().require(Capability::Processes, "`start`")?;
            self.open_process(command.into_request(self, ExecMode::Start)?).await
        })
        .await
    }

    pub(crate) async fn open_process(&self, request: ExecRequest) -> Result<Process> {
        let execution = self.send_command(request).await?;
        Ok(Process::new(
            self.clone(),
            execution.id,
            execution.pid,
            Some(execution.events),
        ))
    }

    async fn send_command(&self, request: ExecRequest) -> Result<Execution> {
        let explainer = StartFailureExplainer::new(&request);
        let started = Instant::now();
        let program = explainer.program();
        tracing::debug!(sandbox = %self.id(), ?program, mode = ?request.mode, "starting a command");
        let mut execution = self.driver().exec(request).await?;
        execution.events = explainer.wrap(execution.events);
        if tracing::enabled!(tracing::Level::DEBUG) {
            execution.events = log_outcome(execution.events, self.id().clone(), execution.id.clone(), started);
        }
        Ok(execution)
    }

    /// Lists the running commands, and the last 64 commands from [`start`](Self::start) that have ended.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Attach`].
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        self.call("processes", async {
            self.capabilities().require(Capability::Attach, "`processes`")?;
            let listing = self.driver().processes(ProcessesRequest::new()).await?;
            collect_bounded(listing.items).await
        })
        .await
    }

    /// Returns a handle on a command that any client started. If there is no such command, the handle's calls fail as
    /// [`NotFound`](crate::ErrorKind::NotFound).
    pub fn process(&self, id: ProcessId) -> Process {
        Process::new(self.clone(), id, None, None)
    }

    /// Returns a handle for reading, writing and copying the sandbox's files.
    pub fn files(&self) -> Files {
        Files::new(self.clone())
    }

    /// Makes the sandbox last at least `remaining` from now, and returns when it will end.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Lifetime`], and
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) past the backend's longest lifetime.
    pub async fn extend_lifetime(&self, remaining: Duration) -> Result<SystemTime> {
        self.call("extend_lifetime", async {
            self.capabilities().require(Capability::Lifetime, "`extend_lifetime`")?;
            crate::spec::validate_lifetime(remaining)?;
            Ok(self.driver().extend(ExtendRequest::new(remaining)).await?.expires_at)
        })
        .await
    }

    /// Freezes the sandbox's processes. Calls on its commands and files then fail as [`Paused`](crate::ErrorKind::Paused), and
    /// calls in flight wait. Timeouts and the lifetime keep running.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::Pause`].
    pub async fn pause(&self) -> Result<()> {
        self.call("pause", async {
            self.capabilities().require(Capability::Pause, "`pause`")?;
            self.driver().pause(PauseRequest::new()).await.map(drop)
        })
        .await
    }

    /// Undoes [`pause`](Self::pause), whichever client paused the sandbox. Both calls are safe to repeat.
    pub async fn resume(&self) -> Result<()> {
        self.call("resume", async {
            self.capabilities().require(Capability::Pause, "`resume`")?;
            self.driver().resume(ResumeRequest::new()).await.map(drop)
        })
        .await
    }

    /// Ends every process, and removes everything that the sandbox had. A sandbox that has already ended is a success.
    ///
    /// # Errors
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if the runtime or the service does not answer. The call is safe to
    /// repeat.
    pub async fn teardown(&self) -> Result<()> {
        let started = Instant::now();
        self.call("teardown", self.driver().teardown(TeardownRequest::new()))
            .await?;
        tracing::debug!(sandbox = %self.id(), elapsed = ?started.elapsed(), "tore the sandbox down");
        Ok(())
    }

    pub(crate) fn driver(&self) -> &dyn SandboxDriver {
        &*self.0.driver
    }

    /// The backend that the sandbox came from, with its middleware, records and quotas. For `auto`, this is the backend
    /// that was picked.
    pub fn backend(&self) -> &Backend {
        &self.0.backend
    }

    /// A handle whose commands and file calls are marked as sandkit's own, so that middleware lets them pass.
    pub(crate) fn internal(&self) -> Self {
        let driver = Arc::new(InternalCalls(Arc::clone(&self.0.driver)));
        Self::new(Opened::new(driver, self.initial_info().clone()), self.backend().clone())
    }

    pub(crate) fn supplied_secrets(&self) -> MutexGuard<'_, Vec<Secret>> {
        lock(&self.0.supplied_secrets)
    }

    pub(crate) fn initial_info(&self) -> &SandboxInfo {
        &self.0.initial_info
    }

    /// Runs `work` in a tracing span, and adds the backend's and the operation's names to any error.
    pub(crate) async fn call<T>(&self, operation: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let span = tracing::debug_span!("sandbox", id = %self.id(), operation);
        work.instrument(span)
            .await
            .map_err(|error| error.during(self.id().backend(), operation))
    }

    /// Validates `path`, and makes it absolute.
    pub(crate) fn resolve(&self, path: GuestPath) -> Result<GuestPath> {
        path.validate()?;
        Ok(self.workdir().join(path))
    }

    /// The user that a single call must switch to, or `None` if `user` is the sandbox's own, which needs no capability.
    pub(crate) fn user_override(&self, user: Option<String>) -> Result<Option<String>> {
        let is_root = |user: &str| matches!(user, "root" | "0");
        let sandbox_user = &self.0.initial_info.user;
        let other = user.filter(|user| user != sandbox_user && !(is_root(user) && is_root(sandbox_user)));
        if other.is_some() {
            self.capabilities()
                .require(Capability::SeveralUsers, "`user` on a single call")?;
        }
        Ok(other)
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Sandbox").field(self.id()).finish()
    }
}
