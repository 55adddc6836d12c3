//! What each job prints under plain `docker run`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use sandkit_core::internal::{blocking, read_capped};
use sandkit_core::{Backend, ByteSize, Error, ErrorKind, Result, Spec};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::jobs::{CPU_LIMIT, Job, MEMORY_LIMIT, USER, WORKDIR};
use super::last_lines;

const VERSION: u32 = 1;
const MAX_FILE_SIZE: ByteSize = ByteSize::mib(4);
const RECORD_AGAIN_FIX: &str = "record the reference again, with this release and this image";

/// What the jobs of [`Programs`](super::Programs) printed under plain `docker run`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reference {
    version: u32,
    /// The [`image_id`](sandkit_core::SandboxInfo::image_id) of the image in which the jobs ran.
    pub(super) image_id: String,
    jobs: BTreeMap<String, RecordedJob>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct RecordedJob {
    script: String,
    stdout: String,
}

impl Reference {
    pub(super) fn new(image_id: String, jobs: BTreeMap<String, RecordedJob>) -> Self {
        Self {
            version: VERSION,
            image_id,
            jobs,
        }
    }

    /// Reads a file that [`save`](Self::save) wrote.
    ///
    /// # Errors
    ///
    /// [`InvalidData`](ErrorKind::InvalidData) for any other file.
    pub async fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            let bytes = read_capped(&path, MAX_FILE_SIZE)?;
            let (json, ..) = encoding_rs::UTF_8.decode(&bytes);
            let reason = match serde_json::from_str::<Self>(&json) {
                Ok(reference) if reference.version <= VERSION => return Ok(reference),
                Ok(_) => "a newer sandkit wrote it".to_owned(),
                Err(cause) => cause.to_string(),
            };
            let message = format!("cannot use {} as a reference: {reason}", path.display());
            Err(Error::new(ErrorKind::InvalidData, message).with_fix(RECORD_AGAIN_FIX))
        })
        .await
    }

    /// Writes the reference as JSON, for a machine that has no Docker engine.
    pub async fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref().to_owned();
        let json = serde_json::to_vec_pretty(self);
        blocking(move || {
            let written = json.map_err(Into::into).and_then(|json| std::fs::write(&path, json));
            written.map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
        })
        .await
    }

    pub(super) fn stdout_of(&self, job: &Job) -> Result<&str> {
        match self.jobs.get(job.name) {
            Some(recorded) if recorded.script == job.script() => Ok(&recorded.stdout),
            _ => {
                let message = format!("the reference lacks this release's job {}", job.name);
                Err(Error::new(ErrorKind::InvalidInput, message).with_fix(RECORD_AGAIN_FIX))
            }
        }
    }
}

/// An image in the Docker engine.
pub(super) struct EngineImage {
    /// The name under which `docker run` finds the image.
    name: String,
    pub(super) identity: String,
}

impl EngineImage {
    /// Has the backend `docker` bring `image` into the engine, whatever form it has, and asks the engine for its name.
    pub(super) async fn load(docker: &Backend, image: &str) -> Result<Self> {
        let sandbox = docker.spawn(Spec::image(image)).await?;
        let identity = sandbox.info().await?.image_id;
        let filter = format!("label=sandkit.id={}", sandbox.id());
        let name = run_docker(&["ps", "--no-trunc", "--filter", &filter, "--format", "{{.Image}}"]).await?;
        sandbox.teardown().await?;
        if name.trim().is_empty() {
            let message = "the `docker` program and sandkit use different engines";
            return Err(Error::new(ErrorKind::Unavailable, message).with_fix("set DOCKER_HOST"));
        }
        let name = name.trim().to_owned();
        Ok(Self { name, identity })
    }

    /// Runs `job` with Docker's defaults. Only the network differs, which is off as it is in a sandbox.
    pub(super) async fn record(&self, job: &Job, timeout: Duration) -> Result<RecordedJob> {
        let memory = format!("--memory={}", MEMORY_LIMIT.as_u64());
        let cpus = format!("--cpus={CPU_LIMIT}");
        let seconds = timeout.as_secs().to_string();
        let script = job.script();

        let mut args = vec!["run", "--rm", "--pull=never", "--workdir", WORKDIR];
        // Without a network, the engine would leave the container's own name out of `/etc/hosts`.
        args.extend(["--network=none", "--hostname=sandbox", "--add-host=sandbox:127.0.0.1"]);
        if job.is_unprivileged {
            args.extend(["--user", USER]);
        }
        if job.has_limits {
            args.extend([memory.as_str(), cpus.as_str()]);
        }
        args.extend([&self.name, "timeout", "--signal=KILL", &seconds, "bash", "-c", &script]);
        let stdout = run_docker(&args).await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => error,
            _ => Error::new(ErrorKind::InvalidImage, format!("{}: {}", job.name, error.message()))
                .with_fix("use the image that scripts/programs-image builds"),
        })?;
        Ok(RecordedJob { script, stdout })
    }
}

/// Runs the `docker` program, which must succeed, and returns its stdout.
async fn run_docker(args: &[&str]) -> Result<String> {
    let output = Command::new("docker").args(args).stdin(Stdio::null()).output().await;
    let output = output.map_err(|cause| {
        Error::new(ErrorKind::Unavailable, format!("cannot run `docker`: {cause}"))
            .with_fix("install Docker, or use a reference that was saved on another machine")
    })?;
    if !output.status.success() {
        let stderr = last_lines(&String::from_utf8_lossy(&output.stderr));
        let message = format!("plain `docker {}` failed ({}): {stderr}", args[0], output.status);
        return Err(Error::new(ErrorKind::Other, message));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
