//! Commands, files and ports that keep the contract, on a service that can only start a program.
//!
//! Each command runs under a supervisor in Perl, which every Debian and Ubuntu image has. It comes
//! with the request, so nothing is installed. It adopts and can kill the whole tree, reports the
//! main process's end with its signal, and keeps a log from which a cut stream goes on.

mod driver;
mod files;
mod follow;
mod frames;
mod mirror;
mod parcel;
mod ports;
mod scripts;
mod staging;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use frames::Frames;
use parcel::Job;
use sandkit_core::driver::async_trait;
use sandkit_core::{Result, SandboxInfo, Streamed};
use scripts::Script;

/// What a service must offer for one sandbox. All of it acts as root.
#[async_trait]
pub trait Service: Send + Sync + 'static {
    /// Starts a program, which outlives the stream. If it may or may not have started, that is
    /// [`OutcomeUnknown`](sandkit_core::ErrorKind::OutcomeUnknown).
    async fn launch(&self, launch: Launch) -> Result<Streamed<Printed>>;

    /// Writes to a program's input, or with nothing to write, closes it.
    async fn feed(&self, tag: &str, data: Bytes) -> Result<()>;

    /// Kills a program, if it still runs.
    async fn stop(&self, tag: &str) -> Result<()>;

    /// What it can carry.
    fn manner(&self) -> Manner;

    /// Writes a file.
    async fn put(&self, path: &str, content: Streamed<Bytes>) -> Result<()> {
        staging::put(self, path, content).await
    }

    /// Removes a file, if it is there.
    async fn delete(&self, path: &str) -> Result<()> {
        staging::delete(self, path).await
    }

    /// What is in force now.
    async fn info(&self) -> Result<SandboxInfo>;

    /// Ends the sandbox.
    async fn teardown(&self) -> Result<()>;
}

/// What a service can carry.
#[derive(Debug, Clone, Copy)]
pub struct Manner {
    /// How much of a job and its input may go in the request that starts it, where it takes twice that.
    pub inline: usize,
    /// How much input one request carries.
    pub input_step: usize,
    /// If it takes a program's output whether or not anyone reads, how much to ask for at a time. Otherwise 0.
    pub window: u64,
    /// Whether output that is not UTF-8 would be mangled.
    pub is_text_only: bool,
}

fn new_tag() -> Result<String> {
    Ok(format!("sandkit-{}", crate::random_name()?))
}

/// A program to start. Starting it twice does no harm.
#[non_exhaustive]
pub struct Launch {
    /// Found in the sandbox's `PATH`.
    pub program: &'static str,
    /// Its arguments.
    pub args: Vec<String>,
    /// Its variables, over the sandbox's.
    pub env: BTreeMap<String, String>,
    /// Names it in later calls.
    pub tag: String,
    /// Whether its input is a pipe, or else empty.
    pub has_stdin: bool,
}

/// Shows only the tag: the rest holds variables and file content.
impl std::fmt::Debug for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Launch").field("tag", &self.tag).finish_non_exhaustive()
    }
}

/// What a service tells of a program.
#[derive(Debug)]
pub enum Printed {
    /// Its standard output.
    Stdout(Bytes),
    /// Its standard error.
    Stderr(Bytes),
    /// Its exit code, or `None` after a signal.
    End(Option<i32>),
}

/// What a new sandbox needs besides its [`SandboxInfo`].
#[derive(Debug, Default)]
pub struct Preparation {
    /// Kept in the sandbox, and so in its snapshots: see [`Supervised::note`].
    pub note: Vec<u8>,
    /// Whether it has the running processes of another.
    pub has_processes: bool,
    /// Whether what it has restored goes to its user.
    pub flatten_owners: bool,
}

/// A sandbox's driver, but for what only its service can do.
#[derive(Clone)]
pub struct Supervised {
    service: Arc<dyn Service>,
    defaults: Arc<SandboxInfo>,
}

impl Supervised {
    /// Commands get the user, variables and privileges of `defaults`.
    pub fn new(service: Arc<dyn Service>, defaults: SandboxInfo) -> Self {
        Self {
            service,
            defaults: Arc::new(defaults),
        }
    }

    /// Checks the user, and makes the work folder and the home.
    pub async fn prepare(&self, preparation: Preparation) -> Result<()> {
        let job = Job::new()
            .with("user", &self.defaults.user)
            .with("workdir", &self.defaults.workdir);
        let job = job
            .with("note", preparation.note)
            .flag("has_processes", preparation.has_processes);
        self.ask(Script::Prepare, job.flag("flatten", preparation.flatten_owners))
            .await?
            .reply()
            .await
            .map(drop)
    }

    /// The note that was last left in it. Its workload may have changed that.
    pub async fn note(&self) -> Result<Bytes> {
        self.ask(Script::Prepare, Job::new()).await?.reply().await
    }

    /// Runs a script that takes no input, and that is stopped if nobody reads it to the end.
    async fn ask(&self, script: Script, job: Job) -> Result<Frames> {
        let (service, tag) = (Arc::clone(&self.service), new_tag()?);
        let parcel = job.pack(&service, None).await?;
        let printed = parcel.launch(&*service, script, &tag, false).await?;
        Ok(Frames::printed(printed).or_else(crate::CleanupGuard::new(
            "clean up",
            async move { service.stop(&tag).await },
        )))
    }
}

impl std::fmt::Debug for Supervised {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Supervised").field(&self.defaults.id).finish()
    }
}
