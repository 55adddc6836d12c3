//! Starts and finds the keepers that own a backend's sandboxes.

mod kept;
mod line;
mod saver;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use kept::{Kept, ask, info_of, unreachable};
use line::Line;
use sandkit_core::driver::{Listing, Opened, Section};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, GcReport, Result, SandboxId, SandboxInfo, Secret};
use sandkit_protocol::parcel::send as send_parcel;
use sandkit_protocol::plan::{Call, Content, Plan, Status};
use sandkit_protocol::wire::Raw;
use tokio::process::Command;

use crate::{AgentSandbox, GuestProgram, Record, Snapshots};

/// A sandbox about to be started.
#[derive(Debug)]
pub struct Launch {
    /// What its keeper will do.
    pub plan: Plan,
    /// What its clients will be told.
    pub record: Record,
    /// The layer that the plan applies.
    pub layer: Option<Section>,
}

/// The keepers of one backend's sandboxes, each with a folder named by its id.
#[derive(Debug, Clone)]
pub(crate) struct Keepers {
    pub(crate) snapshots: Snapshots,
    /// Runs the rest of a command line as root of a user namespace.
    lender: Arc<[Raw]>,
    program: Arc<Path>,
    folder: Arc<Path>,
}

impl Keepers {
    /// Prepares the state folder of `backend`, and the keeper's program. Blocks.
    pub(crate) fn new(home: &Home, backend: &str, lender: Vec<Raw>) -> Result<Self> {
        let (program, folder) = (GuestProgram::install(home)?.into(), home.state_folder(backend)?.into());
        Ok(Self {
            snapshots: Snapshots::new(home.clone()),
            lender: lender.into(),
            program,
            folder,
        })
    }

    /// The static program, which is also the agent.
    pub(crate) fn program(&self) -> &Path {
        &self.program
    }

    /// The folder that the keeper of `id` makes.
    pub(crate) fn folder_of(&self, id: &SandboxId) -> PathBuf {
        self.folder.join(id.as_str())
    }

    /// Starts a sandbox. A runtime that fails is [`Gone`](ErrorKind::Gone), with what it said.
    pub(crate) async fn launch(&self, Launch { plan, record, layer }: Launch, secrets: &[Secret]) -> Result<Opened> {
        let (lifeline, theirs) = std::os::unix::net::UnixStream::pair().map_err(unreachable)?;
        let kept = Arc::new(Kept::new(
            self.clone(),
            record,
            Line::new(lifeline).map_err(unreachable)?,
        ));
        self.run(
            self.command("keeper")
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        )
        .await?;
        let started = start(&kept, &plan, layer, secrets).await;
        if started.is_err() {
            kept.remove().await.ok();
        }
        started
    }

    /// Opens a running sandbox.
    pub(crate) async fn connect(&self, id: &SandboxId) -> Result<Opened> {
        let found = ask(&self.folder_of(id), &Call::Watch).await?;
        let (line, status) = found.ok_or_else(|| crate::no_such_sandbox(id))?;
        let record = Record::decode(status.record.as_ref().ok_or_else(|| crate::no_such_sandbox(id))?)?;
        let info = info_of(&record, &status);
        AgentSandbox::found(Arc::new(Kept::new(self.clone(), record.clone(), line)), &record, info)
    }

    /// The sandboxes that have finished starting and have not ended.
    pub(crate) async fn list(&self) -> Result<Listing<SandboxInfo>> {
        let statuses =
            stream::iter(self.folders().await?).map(|folder| async move { ask(&folder, &Call::Status).await });
        Ok(Listing::new(statuses.buffered(16).try_filter_map(|found| async move {
            let Some((
                _,
                status @ Status {
                    record: Some(record), ..
                },
            )) = &found
            else {
                return Ok(None);
            };
            Ok(Some(info_of(&Record::decode(record)?, status)))
        })))
    }

    /// Removes what dead keepers left.
    pub(crate) async fn gc(&self) -> Result<GcReport> {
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
                let id = entry
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse::<SandboxId>().ok());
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
            .run(
                self.command("sweep")
                    .args(args)
                    .stdin(Stdio::null())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped()),
            )
            .await?;
        Ok(String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(|name| name.parse().ok())
            .collect())
    }

    fn command(&self, role: &str) -> Command {
        let mut command = Command::new(&*self.program);
        command.arg(role).env_clear();
        command
    }

    /// For a role that must read every file of this user's, whatever its mode.
    fn command_as_root(&self, role: &str) -> Command {
        let Some((lender, args)) = self
            .lender
            .split_first()
            .filter(|_| !rustix::process::geteuid().is_root())
        else {
            return self.command(role);
        };
        let mut command = Command::new(lender.as_path());
        command
            .args(args.iter().map(Raw::as_path))
            .arg(&*self.program)
            .arg(role)
            .env_clear();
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
            Error::new(
                ErrorKind::Unavailable,
                format!("cannot run {}: {cause}", self.program.display()),
            )
            .with_fix("set SANDKIT_HOME to a folder from which programs may run")
        })?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(output.stderr.trim_ascii());
            return Err(Error::new(
                ErrorKind::Other,
                format!("sandkit's helper failed ({}) {said}", output.status),
            ));
        }
        Ok(output)
    }
}

async fn start(kept: &Arc<Kept>, plan: &Plan, layer: Option<Section>, secrets: &[Secret]) -> Result<Opened> {
    // If a send fails the keeper has ended, and the answer says why.
    let mut watch = kept.watch.lock().await;
    let json = serde_json::to_vec(plan).map_err(|cause| Error::io("cannot encode the sandbox's plan", cause.into()))?;
    let file = layer.as_ref().map(|layer| layer.file.as_fd());
    send_parcel(&mut watch.line.stream().map_err(unreachable)?, &json, file.as_slice())
        .await
        .ok();
    watch.status().await?;
    drop(watch);

    let sandbox = AgentSandbox::launched(Arc::clone(kept) as _, &kept.record, secrets)?;
    let copied = plan.contents.iter().filter_map(|content| match content {
        Content::Copy(_, source) => source.as_path().metadata().ok().map(|found| found.len()),
        _ => None,
    });
    sandbox
        .check(copied.chain(layer.map(|layer| layer.length)).sum())
        .await?;

    let mut watch = kept.watch.lock().await;
    watch.line.send(&Call::Publish(kept.record.encode()?)).await.ok();
    let info = info_of(&kept.record, &watch.status().await?);
    // Nothing is awaited from here on, so a cancelled spawn never leaves a detached sandbox.
    if kept.record.is_detached() {
        watch.line.send_now(&Call::Detach).map_err(unreachable)?;
    }
    Ok(Opened::new(Arc::new(sandbox), info))
}
