//! Runs an image's entry point in the background, and waits for its health check.

use std::time::{Duration, Instant};

use sandkit_support::Backoff;

use crate::driver::{EntrypointOptions, ExecMode, ImageConfigRequest};
use crate::guards::TeardownGuard;
use crate::internal::{as_predicate, quote_output};
use crate::{
    ByteSize, Capability, Command, Error, ErrorKind, Event, HealthCheck, ImageConfig, NotStarted, Outcome, Process,
    ProcessId, Result, Sandbox, Spec,
};

/// Docker's defaults for a health check.
const DEFAULT_INTERVAL: Duration = Duration::from_secs(30);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_RETRIES: u32 = 3;
/// Docker waits a whole interval before the first test. Testing sooner only finds the same result earlier.
const TEST_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
/// A running process's log has no end, so it counts as read after this long with no more output.
const LOG_SILENCE: Duration = Duration::from_millis(300);
const MAX_LOG_READING_TIME: Duration = Duration::from_secs(2);
const MAX_TEST_OUTPUT: ByteSize = ByteSize::kib(2);

/// When an entry point that has exited starts again. Its log goes on, and only its last exit is reported.
///
/// It is not restarted once a client has signalled or killed it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Restart {
    /// The first exit is the last.
    #[default]
    Never,
    /// After any exit but one with code 0, at most this many times if a number is given.
    OnFailure(Option<u32>),
    /// After every exit.
    Always,
}

impl Sandbox {
    /// Reads the configuration of the sandbox's image. On Kubernetes, this process asks the image's registry.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Capability::Entrypoint`].
    pub async fn image_config(&self) -> Result<ImageConfig> {
        self.call("image_config", async {
            self.capabilities().require(Capability::Entrypoint, "`image_config`")?;
            self.driver().image_config(ImageConfigRequest::new()).await
        })
        .await
    }

    /// Starts `command` as the sandbox's [`entrypoint`](Self::entrypoint). To start the image's own, set
    /// [`Spec::run_entrypoint`].
    ///
    /// # Errors
    ///
    /// [`AlreadyExists`](ErrorKind::AlreadyExists) while an earlier entry point runs, and
    /// [`NotReady`](ErrorKind::NotReady) if the command cannot start.
    pub async fn start_entrypoint(&self, command: Command, restart: Restart) -> Result<Process> {
        self.call("start_entrypoint", async {
            self.capabilities()
                .require(Capability::Entrypoint, "`start_entrypoint`")?;
            let mut request = command.into_request(self, ExecMode::Start)?;
            request.entrypoint = Some(EntrypointOptions::new(restart));
            let process = self.open_process(request).await?;
            if process.pid().is_some() {
                process.release_output();
                return Ok(process);
            }
            let output = process.output().into_output(MAX_TEST_OUTPUT).await?;
            let reason = output.stderr_text();
            let message = format!(
                "the entry point did not start: {}",
                reason.trim().trim_start_matches("sandkit: ")
            );
            let error = Error::new(ErrorKind::NotReady, message);
            Err(match output.outcome {
                Outcome::NotStarted(NotStarted::NoSuchProgram) => error
                    .with_fix("if it is a script that exists, its `#!` line ends in CRLF or names a missing program"),
                _ => error,
            })
        })
        .await
    }

    /// A handle on the entry point, for its log and its exit, from any client. If no entry point was started, the
    /// handle's calls fail as [`NotFound`](ErrorKind::NotFound).
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(backend: Backend) -> Result<()> {
    /// let sandbox = backend.spawn(Spec::image("job:1").run_entrypoint()).await?;
    /// let output = sandbox.entrypoint().output().into_output(ByteSize::mib(1)).await?;
    /// println!("{}: {}", output.outcome, output.stdout_text());
    /// # Ok(()) }
    /// ```
    pub fn entrypoint(&self) -> Process {
        self.process(ProcessId::entrypoint())
    }

    /// Repeats the health check of `config` until it succeeds.
    ///
    /// # Errors
    ///
    /// [`NotReady`](ErrorKind::NotReady), with the end of the entry point's log, as soon as the entry point ends, or
    /// once Docker would call the service unhealthy. [`InvalidInput`](ErrorKind::InvalidInput) if `config` has no
    /// health check.
    pub async fn wait_healthy(&self, config: &ImageConfig) -> Result<()> {
        self.call("wait_healthy", async {
            let Some((test, check)) = config.health_command().zip(config.health_check.as_ref()) else {
                return Err(Error::invalid("the image has no HEALTHCHECK to wait for"));
            };
            let reason = tokio::select! {
                failure = self.test_until_healthy(test, check) => match failure? {
                    Some(reason) => reason,
                    None => return Ok(()),
                },
                outcome = self.entrypoint_outcome() => format!("the entry point {} before it was healthy", as_predicate(outcome?)),
            };
            Err(not_ready_with_log(self, reason).await)
        })
        .await
    }

    /// Never returns in a sandbox that has no entry point.
    async fn entrypoint_outcome(&self) -> Result<Outcome> {
        match self.entrypoint().wait().await {
            Err(error) if error.kind() == ErrorKind::NotFound => std::future::pending().await,
            exit => Ok(exit?.outcome),
        }
    }

    /// Returns the reason if the service is unhealthy.
    async fn test_until_healthy(&self, test: Command, check: &HealthCheck) -> Result<Option<String>> {
        let interval = check.interval.unwrap_or(DEFAULT_INTERVAL);
        let test = test
            .timeout(check.timeout.unwrap_or(DEFAULT_TIMEOUT))
            .output_cap(MAX_TEST_OUTPUT);
        let started = Instant::now();
        let mut backoff = TEST_BACKOFF;
        // A failure counts only when Docker would have made a test too.
        let mut next_counted_at = check.start_period.unwrap_or_default().saturating_add(interval);
        let mut failures = 0;
        loop {
            let is_counted = started.elapsed() >= next_counted_at;
            let output = self.exec(test.clone()).await?;
            if output.success() {
                return Ok(None);
            }
            if is_counted {
                failures += 1;
                next_counted_at = started.elapsed().saturating_add(interval);
            }
            if failures >= check.retries.unwrap_or(DEFAULT_RETRIES).max(1) {
                let printed = quote_output(&[output.stdout, output.stderr].concat());
                return Ok(Some(format!(
                    "it is unhealthy: its health check {}{printed}",
                    as_predicate(output.outcome)
                )));
            }
            tokio::time::sleep(backoff.next_delay().min(interval)).await;
        }
    }

    /// The last step of a spawn: starts the entry point and waits for its health, as `spec` asks.
    pub(crate) async fn with_entrypoint_of(self, spec: &Spec) -> Result<Self> {
        if !spec.runs_entrypoint() {
            return Ok(self);
        }
        let guard = TeardownGuard::new(self.clone());
        let steps = async {
            // Saved memory brings its entry point along.
            self.start_image_entrypoint_once().await?;
            if spec.waits_healthy() {
                self.wait_healthy(&self.image_config().await?).await?;
            }
            Ok(())
        };
        guard.keep_after(steps).await
    }

    /// Does nothing if the sandbox has had an entry point since its processes started.
    pub(crate) async fn start_image_entrypoint_once(&self) -> Result<()> {
        let processes = self.processes().await?;
        if processes.iter().any(|process| process.id == ProcessId::entrypoint()) {
            return Ok(());
        }
        self.start_image_entrypoint().await
    }

    pub(crate) async fn start_image_entrypoint(&self) -> Result<()> {
        let command = self.image_config().await?.start_command().ok_or_else(|| {
            Error::invalid("the image has no ENTRYPOINT and no CMD to run").with_fix("start the program as a command")
        })?;
        self.start_entrypoint(command, Restart::Never).await.map(drop)
    }
}

/// A `NotReady` error that gives `reason`, and then the end of the entry point's log.
pub async fn not_ready_with_log(sandbox: &Sandbox, reason: String) -> Error {
    let mut events = sandbox.entrypoint().output();
    let mut log = Vec::new();
    let started = Instant::now();
    while started.elapsed() < MAX_LOG_READING_TIME
        && let Ok(Some(Ok(event))) = tokio::time::timeout(LOG_SILENCE, events.next()).await
    {
        if let Event::Stdout(data) | Event::Stderr(data) = event {
            crate::internal::append_to_tail(&mut log, &data);
        }
    }
    let heading = if log.is_empty() { "" } else { "\n  its log:" };
    Error::new(ErrorKind::NotReady, format!("{reason}{heading}{}", quote_output(&log)))
}
