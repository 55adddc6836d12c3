//! Stops a persistent sandbox, and starts it again.

use crate::driver::{StartRequest, StopRequest};
use crate::{Backend, Capability, Error, Result, Sandbox, SandboxId};

/// Options for [`Sandbox::stop_with`].
#[derive(Debug, Clone, Default)]
pub struct Stop {
    keep_memory: bool,
}

impl Stop {
    /// The options that [`Sandbox::stop`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Saves the processes to disk, so that the next start continues them. Needs [`Capability::MemorySnapshot`].
    #[must_use]
    pub fn keep_memory(mut self) -> Self {
        self.keep_memory = true;
        self
    }
}

/// Options for [`Backend::start_with`].
#[derive(Debug, Clone, Default)]
pub struct Start {
    files_only: bool,
}

impl Start {
    /// The options that [`Backend::start`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Discards any memory that the stop kept, as is needed once the runtime has been upgraded.
    #[must_use]
    pub fn files_only(mut self) -> Self {
        self.files_only = true;
        self
    }
}

impl Sandbox {
    /// Kills a [persistent](crate::Spec::persistent) sandbox's processes and frees its memory. Its files stay. Safe to
    /// repeat.
    ///
    /// Until [`Backend::start`], every call but `info`, `extend_lifetime` and `teardown` fails as
    /// [`Stopped`](crate::ErrorKind::Stopped).
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(backend: Backend) -> Result<()> {
    /// let sandbox = backend.spawn(Spec::image("python:3.12").persistent()).await?;
    /// sandbox.files().write("notes", "kept").await?;
    /// sandbox.stop().await?;
    /// let again = backend.start(sandbox.id()).await?;
    /// assert_eq!(again.files().read_text("notes").await?, "kept");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a sandbox that is not persistent.
    pub async fn stop(&self) -> Result<()> {
        self.stop_with(Stop::new()).await
    }

    /// Like [`stop`](Self::stop), with options.
    pub async fn stop_with(&self, options: Stop) -> Result<()> {
        self.call("stop", async {
            self.capabilities().require(Capability::Persistence, "`stop`")?;
            if options.keep_memory {
                self.capabilities()
                    .require(Capability::MemorySnapshot, "`keep_memory`")?;
            }
            if !self.initial_info().persistent {
                return Err(
                    Error::invalid("the sandbox is not persistent, so a stop would lose its files")
                        .with_fix("spawn or fork it with `persistent` set, as `sandkit create --persistent` does"),
                );
            }
            let mut request = StopRequest::new();
            request.keep_memory = options.keep_memory;
            self.driver().stop(request).await.map(drop)
        })
        .await
    }
}

impl Backend {
    /// Starts a stopped sandbox again, under the same id and with its files and settings. For a sandbox that runs, this
    /// is [`connect`](Self::connect).
    ///
    /// No secret's value is stored, so [supply](Sandbox::supply_secret) each again.
    ///
    /// # Errors
    ///
    /// Those of `connect` and of [`spawn`](Self::spawn). A sandbox that fails to start stays stopped.
    pub async fn start(&self, id: &SandboxId) -> Result<Sandbox> {
        self.start_with(id, Start::new()).await
    }

    /// Like [`start`](Self::start), with options.
    pub async fn start_with(&self, id: &SandboxId, options: Start) -> Result<Sandbox> {
        let started = async {
            let driver = self.driver_for_sandbox(id).await?;
            driver
                .describe()
                .capabilities
                .require(Capability::Persistence, "`start`")?;
            let mut request = StartRequest::new(id.clone());
            request.files_only = options.files_only;
            request.progress = self.progress();
            let sandbox = Sandbox::new(driver.start(request).await?, self.with_driver(driver));
            if sandbox.initial_info().runs_entrypoint && !sandbox.initial_info().paused {
                sandbox.start_image_entrypoint_once().await?;
            }
            Ok(sandbox)
        };
        started
            .await
            .map_err(|error: Error| error.during(id.backend(), "start"))
    }
}
