//! Starts and finds the keepers that own a backend's sandboxes.

mod kept;
mod line;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use kept::{Kept, ask, unreachable};
use line::Line;
use sandkit_core::driver::{Home, Listing, Opened, blocking};
use sandkit_core::{Error, ErrorKind, GcReport, Result, SandboxId, SandboxInfo};
use sandkit_guest::plan::{Call, Plan};
use tokio::process::Command;

use crate::{AgentSandbox, GuestProgram, Launched, Record};

/// A sandbox about to be started.
#[derive(Debug)]
pub struct Launch {
    /// What its keeper will do.
    pub plan: Plan,
    /// What its clients will be told.
    pub record: Record,
}

/// The keepers of one backend's sandboxes, each with a folder named by its id.
#[derive(Debug, Clone)]
pub struct Keepers {
    program: Arc<Path>,
    folder: Arc<Path>,
}

impl Keepers {
    /// Prepares the state folder of `backend`, and the keeper's program. Blocks.
    pub fn new(home: &Home, backend: &str) -> Result<Self> {
        Ok(Self { program: GuestProgram::install(home)?.into(), folder: home.state_folder(backend)?.into() })
    }

    /// The static program, which is also the agent.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The folder that the keeper of `id` makes.
    pub fn folder_of(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(id.as_str())
    }

    /// Starts a sandbox. A runtime that fails is [`Gone`](ErrorKind::Gone), with what it said.
    pub async fn launch(&self, Launch { plan, record }: Launch) -> Result<Opened> {
        let (lifeline, theirs) = std::os::unix::net::UnixStream::pair().map_err(unreachable)?;
        let kept = Arc::new(Kept::new(self.clone(), record, Line::new(lifeline).map_err(unreachable)?));
        self.run(self.command("keeper").stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()))
            .await?;
        let started = start(&kept, &plan).await;
        if started.is_err() {
            kept.teardown().await.ok();
        }
        started
    }

    /// Opens a running sandbox.
    pub async fn connect(&self, id: &SandboxId) -> Result<Opened> {
        let found = ask(&self.folder_of(id), &Call::Watch).await?;
        let Some((line, Some(record), expires_at)) =
            found.map(|(line, status)| (line, status.record, status.expires_at))
        else {
            return Err(crate::no_such_sandbox(id));
        };
        let record = Record::decode(&record)?;
        let (info, key) = (record.info(expires_at), record.key());
        let sandbox = AgentSandbox::new(Arc::new(Kept::new(self.clone(), record, line)), key);
        Ok(Opened::new(Arc::new(sandbox), info))
    }

    /// The sandboxes that have finished starting and have not ended.
    pub async fn list(&self) -> Result<Listing<SandboxInfo>> {
        let statuses =
            stream::iter(self.folders().await?).map(|folder| async move { ask(&folder, &Call::Status).await });
        Ok(Listing::new(statuses.buffered(16).try_filter_map(|found| async move {
            let described = found.and_then(|(_, status)| Some((status.record?, status.expires_at)));
            described.map(|(record, expires_at)| Ok(Record::decode(&record)?.info(expires_at))).transpose()
        })))
    }

    /// Removes what dead keepers left.
    pub async fn gc(&self) -> Result<GcReport> {
        let mut removed = Vec::new();
        for folders in self.folders().await?.chunks(256) {
            removed.extend(self.sweep(folders.iter().map(PathBuf::as_path)).await?);
        }
        Ok(GcReport::new(removed))
    }

    /// Only folders named like ids, so that nothing else is ever swept.
    async fn folders(&self) -> Result<Vec<PathBuf>> {
        let folder = Arc::clone(&self.folder);
        blocking(move || {
            let is_ours = |entry: &std::fs::DirEntry| {
                let id = entry.file_name().to_str().and_then(|name| name.parse::<SandboxId>().ok());
                id.is_some_and(|id| folder.ends_with(id.backend()))
            };
            let entries = folder
                .read_dir()
                .map_err(|cause| Error::io(format_args!("cannot list {}", folder.display()), cause))?;
            Ok(entries.flatten().filter(is_ours).map(|entry| entry.path()).collect())
        })
        .await
    }

    async fn sweep<'a>(&self, args: impl IntoIterator<Item = &'a Path>) -> Result<Vec<SandboxId>> {
        let output = self
            .run(self.command("sweep").args(args).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))
            .await?;
        Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(|name| name.parse().ok()).collect())
    }

    fn command(&self, role: &str) -> Command {
        let mut command = Command::new(&*self.program);
        command.arg(role).env_clear();
        command
    }

    async fn run(&self, command: &mut Command) -> Result<Output> {
        let mut attempts = 0..100;
        let output = loop {
            match command.spawn() {
                // Another thread forked while the program was being installed, and has yet to exec.
                Err(cause) if cause.kind() == std::io::ErrorKind::ExecutableFileBusy && attempts.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                Err(cause) => break Err(cause),
                Ok(child) => break child.wait_with_output().await,
            }
        };
        let output = output.map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot run {}: {cause}", self.program.display()))
                .with_fix("set SANDKIT_HOME to a folder from which programs may run")
        })?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(output.stderr.trim_ascii());
            return Err(Error::new(ErrorKind::Other, format!("sandkit's helper failed ({}) {said}", output.status)));
        }
        Ok(output)
    }
}

async fn start(kept: &Arc<Kept>, plan: &Plan) -> Result<Opened> {
    // If a send fails the keeper has ended, and the answer says why.
    let mut watch = kept.watch.lock().await;
    watch.line.send(plan).await.ok();
    watch.status().await?;
    drop(watch);

    let sandbox = AgentSandbox::new(Arc::clone(kept) as _, kept.record.key());
    sandbox.check().await?;

    let mut watch = kept.watch.lock().await;
    watch.line.send(&Call::Publish(kept.record.encode()?)).await.ok();
    let info = kept.record.info(watch.status().await?.expires_at);
    // Nothing is awaited from here on, so a cancelled spawn never leaves a detached sandbox.
    if kept.record.is_detached() {
        watch.line.send_now(&Call::Detach).map_err(unreachable)?;
    }
    Ok(Opened::new(Arc::new(sandbox), info))
}
