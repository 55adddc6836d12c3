//! What is known of a sandbox that has no keeper: it is persistent and stopped, or it has ended.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, Result, SandboxId, SandboxInfo, Spec};
use sandkit_image::BaseImage;
use sandkit_protocol::persistent::{KEPT_MEMORY_FOLDER, STAGED_MEMORY_FOLDER, read_status, write_status};
use sandkit_protocol::plan::{EndReason, Status};
use sandkit_protocol::tombstone::Tombstone;
use walkdir::WalkDir;

use super::instance::info_from_status;
use crate::snapshots::{MemoryFiles, MemoryManifest};
use crate::{RestoreSource, SandboxDescriptor, SavedMemory, Stack, ended_or_unknown};

/// Describes the memory that a stop kept. The name carries the format's version.
const MEMORY_MANIFEST: &str = "memory.v1.json";

/// A persistent sandbox, as its last keeper left it.
pub(super) struct StoppedSandbox {
    pub(super) folder: PathBuf,
    pub(super) descriptor: SandboxDescriptor,
    status: Status,
}

impl StoppedSandbox {
    /// Reads the sandbox in `folder`. Fails with `Gone`, and the cause, unless that sandbox can be started.
    pub(super) async fn read(id: &SandboxId, folder: PathBuf) -> Result<Self> {
        let id = id.clone();
        blocking(move || {
            let status = read_status(&folder).map_err(|cause| {
                let message = format!("the status of the stopped sandbox is damaged: {cause}");
                Error::new(ErrorKind::InvalidData, message).with_fix(format!(
                    "its files are in {}: save them, and delete that folder",
                    folder.display()
                ))
            })?;
            let reason = match status {
                Some(status) if status.expires_at > SystemTime::now() => {
                    let descriptor = SandboxDescriptor::decode(status.descriptor.as_deref().unwrap_or_default())?;
                    return Ok(Self {
                        folder,
                        descriptor,
                        status,
                    });
                }
                Some(_) => Some(EndReason::Expired),
                None => Tombstone::of(&folder)
                    .read()
                    .or_else(|| folder.exists().then(EndReason::keeper_killed)),
            };
            Err(ended_or_unknown(&id, reason.as_ref()))
        })
        .await
    }

    pub(super) fn info(&self) -> SandboxInfo {
        let mut info = info_from_status(&self.descriptor, &self.status);
        info.paused = false;
        info.stopped = true;
        info
    }

    /// Makes at least `remaining` of the lifetime remain. The caller must keep the sandbox from starting meanwhile.
    pub(super) async fn extend(mut self, remaining: Duration) -> Result<SystemTime> {
        self.status.expires_at = self.status.expires_at.max(SystemTime::now() + remaining);
        blocking(move || {
            write_status(&self.folder, &self.status)
                .map_err(|cause| Error::io("cannot store the sandbox's status", cause))?;
            Ok(self.status.expires_at)
        })
        .await
    }

    /// The spec that gives a new runtime the sandbox's present settings.
    pub(super) fn spec(&self) -> Spec {
        let info = self.info();
        let remaining = info.expires_at.duration_since(SystemTime::now()).unwrap_or_default();
        let mut spec = Spec::image(info.image).persistent().lifetime(remaining);
        spec = spec.user(info.user).workdir(info.workdir).network(info.network);
        spec = info
            .env
            .into_iter()
            .fold(spec, |spec, (name, value)| spec.env(name, value));
        spec = info.mounts.into_iter().fold(spec, Spec::mount);
        spec = info.secrets.into_iter().fold(spec, Spec::secret);
        spec = info.limits.memory.into_iter().fold(spec, Spec::memory);
        spec = info.limits.cpus.into_iter().fold(spec, Spec::cpus);
        spec = info.limits.pids.into_iter().fold(spec, Spec::pids);
        spec = info.limits.shared_memory.into_iter().fold(spec, Spec::shared_memory);
        spec = info.group.into_iter().fold(spec, Spec::group);
        if info.privilege_escalation {
            spec.allow_privilege_escalation()
        } else {
            spec
        }
    }

    /// What the sandbox starts from, besides its own files. Blocks.
    pub(super) fn restore_source(&self, is_files_only: bool) -> Result<RestoreSource> {
        let memory = if is_files_only { None } else { self.kept_memory()? };
        let stack = Stack::new(self.folder.clone(), self.descriptor.layers.clone());
        Ok(RestoreSource::new(BaseImage::of(&self.info()), stack, memory))
    }

    pub(super) async fn has_kept_memory(&self) -> bool {
        let manifest = self.folder.join(KEPT_MEMORY_FOLDER).join(MEMORY_MANIFEST);
        tokio::fs::try_exists(manifest).await.unwrap_or(false)
    }

    fn kept_memory(&self) -> Result<Option<SavedMemory>> {
        let folder = self.folder.join(KEPT_MEMORY_FOLDER);
        let Ok(json) = fs::read(folder.join(MEMORY_MANIFEST)) else {
            return Ok(None);
        };
        let manifest = serde_json::from_slice::<MemoryManifest>(&json).map_err(|cause| cause.to_string());
        manifest
            .and_then(|manifest| manifest.open(&folder, self.info()))
            .map(Some)
            .map_err(|reason| {
                Error::new(
                    ErrorKind::InvalidData,
                    format!("the memory that the stop kept is damaged: {reason}"),
                )
                .with_fix("set `files_only`")
            })
    }
}

/// Puts `memory` where the keeper of `sandbox_folder` keeps it at a stop, safe from a power failure. Blocks.
pub(super) fn stage_memory(memory: MemoryFiles, sandbox_folder: &Path) -> io::Result<()> {
    let folder = sandbox_folder.join(STAGED_MEMORY_FOLDER);
    // A client that died may have left an earlier one.
    fs::remove_dir_all(&folder).ok();
    let manifest = memory.store(&folder)?;
    fs::write(folder.join(MEMORY_MANIFEST), serde_json::to_vec(&manifest)?)?;
    folder
        .read_dir()?
        .try_for_each(|entry| File::open(entry?.path())?.sync_all())
}

/// Whether a keeper holds `folder`, and has not said that its sandbox has ended. Such a keeper is starting or stopping.
pub(super) fn is_in_transition(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| folder.try_lock_shared().is_err()) && Tombstone::of(folder).read().is_none()
}

/// The identities of the images of every backend's persistent sandboxes. Blocks.
pub(super) fn images_of_persistent(home: &Home) -> Vec<String> {
    let [state, _] = home.folders();
    let folders = WalkDir::new(state).min_depth(2).max_depth(2).into_iter().flatten();
    let descriptor_in =
        |folder: walkdir::DirEntry| SandboxDescriptor::decode(&read_status(folder.path()).ok()??.descriptor?).ok();
    folders
        .filter_map(descriptor_in)
        .map(|descriptor| descriptor.image_id().to_owned())
        .collect()
}
