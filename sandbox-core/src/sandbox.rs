//! A handle on one sandbox.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use tracing::Instrument;

use crate::driver::{
    ExecMode, ExecRequest, Execution, ExtendRequest, InfoRequest, Opened, PauseRequest, ProcessesRequest,
    ResumeRequest, SandboxDriver, TeardownRequest,
};
use crate::events::StartExplainer;
use crate::{
    Backend, Capabilities, Capability, Command, Error, ErrorKind, Events, Files, GuestPath, Output, Process, ProcessId,
    ProcessInfo, Result, SandboxId, SandboxInfo, Secret, Session, Shell, capture,
};

/// How long past a command's timeout its sandbox may take to report it.
const TIMEOUT_GRACE: Duration = Duration::from_secs(30);

/// A running sandbox. Clones refer to the same one.
///
/// End it with [`teardown`](Self::teardown). Unless it is detached, it also ends, in the
/// background, when the last handle from `spawn` is dropped or that process dies.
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
pub struct Sandbox(Arc<Inner>);

struct Inner {
    driver: Arc<dyn SandboxDriver>,
    defaults: SandboxInfo,
    backend: Backend,
    /// Its secrets as this client was given them, for its copies.
    supplied: Mutex<Vec<Secret>>,
}

impl Sandbox {
    pub(crate) fn new(opened: Opened, backend: Backend) -> Self {
        Self(Arc::new(Inner {
            driver: opened.driver,
            defaults: opened.info,
            backend,
            supplied: Mutex::default(),
        }))
    }

    /// Its id, for [`Backend::connect`](crate::Backend::connect).
    pub fn id(&self) -> &SandboxId {
        &self.0.defaults.id
    }

    /// Where commands run and relative paths start.
    pub fn workdir(&self) -> &GuestPath {
        &self.0.defaults.workdir
    }

    /// What its backend can do.
    pub fn capabilities(&self) -> &Capabilities {
        self.0.backend.capabilities()
    }

    /// What is in force now. Fails as [`Gone`](ErrorKind::Gone) once the sandbox has ended.
    pub async fn info(&self) -> Result<SandboxInfo> {
        self.call("info", self.driver().info(InfoRequest::new())).await
    }

    /// Runs `command` until its main process ends, and collects its output.
    ///
    /// A command that fails is an `Ok`. Dropping the future kills the command's whole tree.
    pub async fn exec(&self, command: Command) -> Result<Output> {
        self.call("exec", async {
            let cap = command.cap();
            let request = command.into_request(self, ExecMode::Collect)?;
            let deadline = request
                .timeout
                .map_or(Duration::MAX, |limit| limit.saturating_add(TIMEOUT_GRACE));
            let collected = async { capture::collect(self.launch(request).await?.events, cap).await };
            tokio::time::timeout(deadline, collected).await.unwrap_or_else(|_| {
                Err(Error::new(
                    ErrorKind::OutcomeUnknown,
                    "the sandbox did not end the command at its timeout",
                )
                .with_fix("tear the sandbox down"))
            })
        })
        .await
    }

    /// Like [`exec`](Self::exec), but gives all the output as it comes, and a handle for input and
    /// signals. Dropping the [`Events`] before the exit kills the command's whole tree.
    pub async fn stream(&self, command: Command) -> Result<(Process, Events)> {
        let process = self
            .call("stream", self.open_process(command, ExecMode::Stream))
            .await?;
        let events = process.output();
        Ok((process, events))
    }

    /// Starts `command`, which then runs whatever becomes of the handle or of this client.
    /// The exception is a client that leaves while [`Command::stdin`] is still being sent: the
    /// command is killed rather than given half of its input.
    pub async fn start(&self, command: Command) -> Result<Process> {
        self.call("start", async {
            self.capabilities().require(Capability::Processes, "`start`")?;
            self.open_process(command, ExecMode::Start).await
        })
        .await
    }

    async fn open_process(&self, command: Command, mode: ExecMode) -> Result<Process> {
        let execution = self.launch(command.into_request(self, mode)?).await?;
        Ok(Process::new(
            self.clone(),
            execution.id,
            execution.pid,
            Some(execution.events),
        ))
    }

    async fn launch(&self, request: ExecRequest) -> Result<Execution> {
        let explainer = StartExplainer::new(&request);
        let mut execution = self.driver().exec(request).await?;
        execution.events = explainer.wrap(execution.events);
        Ok(execution)
    }

    /// The commands that run now, and the last 64 started with [`start`](Self::start) that have ended.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>> {
        self.call("processes", async {
            self.capabilities().require(Capability::Attach, "`processes`")?;
            let listing = self.driver().processes(ProcessesRequest::new()).await?;
            crate::files::bounded(listing.items).try_collect().await
        })
        .await
    }

    /// A handle on a command that any client started. If there is none, its calls are
    /// [`NotFound`](ErrorKind::NotFound).
    pub fn process(&self, id: ProcessId) -> Process {
        Process::new(self.clone(), id, None, None)
    }

    /// Opens a session in the sandbox's shell.
    pub async fn session(&self) -> Result<Session> {
        self.session_with(self.0.defaults.shell.clone()).await
    }

    /// Opens a session in `shell`.
    pub async fn session_with(&self, shell: Shell) -> Result<Session> {
        self.call("session", Session::open(self.clone(), shell)).await
    }

    /// Its files.
    pub fn files(&self) -> Files {
        Files::new(self.clone())
    }

    /// Makes the sandbox last at least `remaining` from now, and returns when it will end.
    pub async fn extend_lifetime(&self, remaining: Duration) -> Result<SystemTime> {
        self.call("extend_lifetime", async {
            self.capabilities().require(Capability::Lifetime, "`extend_lifetime`")?;
            crate::spec::validate_lifetime(remaining)?;
            Ok(self.driver().extend(ExtendRequest::new(remaining)).await?.expires_at)
        })
        .await
    }

    /// Stops its processes where they are. Calls on its commands and files then fail as
    /// [`Paused`](ErrorKind::Paused), and those in flight wait. Timeouts and the lifetime keep running.
    pub async fn pause(&self) -> Result<()> {
        self.call("pause", async {
            self.capabilities().require(Capability::Pause, "`pause`")?;
            self.driver().pause(PauseRequest::new()).await.map(drop)
        })
        .await
    }

    /// Undoes [`pause`](Self::pause), whichever client asked for that. Both are safe to call again.
    pub async fn resume(&self) -> Result<()> {
        self.call("resume", async {
            self.capabilities().require(Capability::Pause, "`resume`")?;
            self.driver().resume(ResumeRequest::new()).await.map(drop)
        })
        .await
    }

    /// Ends every process and removes everything the sandbox had. Safe to call again.
    pub async fn teardown(&self) -> Result<()> {
        self.call("teardown", self.driver().teardown(TeardownRequest::new()))
            .await
            .map(drop)
    }

    pub(crate) fn driver(&self) -> &dyn SandboxDriver {
        &*self.0.driver
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.backend
    }

    pub(crate) fn supplied(&self) -> MutexGuard<'_, Vec<Secret>> {
        crate::lock(&self.0.supplied)
    }

    pub(crate) fn defaults(&self) -> &SandboxInfo {
        &self.0.defaults
    }

    /// Runs one operation in its span, and names it in any error.
    pub(crate) async fn call<T>(&self, operation: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let span = tracing::debug_span!("sandbox", id = %self.id(), operation);
        work.instrument(span)
            .await
            .map_err(|error| error.during(self.id().backend(), operation))
    }

    pub(crate) fn resolve(&self, path: GuestPath) -> Result<GuestPath> {
        path.validate()?;
        Ok(self.workdir().join(path))
    }

    /// `user`, unless it is the sandbox's own, which needs no capability.
    pub(crate) fn other_user(&self, user: Option<String>) -> Result<Option<String>> {
        let is_root = |user: &str| matches!(user, "root" | "0");
        let own = &self.0.defaults.user;
        let other = user.filter(|user| user != own && !(is_root(user) && is_root(own)));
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
