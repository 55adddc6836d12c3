//! The backend's driver, which spawns and lists this process's sandboxes.

use std::sync::Arc;
use std::time::Instant;

use sandkit_core::driver::{
    BackendDriver, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest, ListRequest, Listing,
    Opened, Origin, SnapshotsRequest, SpawnRequest, async_trait,
};
use sandkit_core::{
    Capabilities, Capability, Error, ErrorKind, GcReport, Isolation, Result, SandboxId, SandboxInfo, SnapshotInfo, Spec,
};

use crate::files::file_error;
use crate::limits::MemoryBudget;
use crate::sandbox::VirtualSandbox;
use crate::state::SandboxState;
use crate::tree::Tree;
use crate::{NAME, NO_NATIVE_PROGRAMS, image, shell, snapshots};

/// The one image name that this backend accepts. A spec sets it to override the image that an archive names.
const NO_IMAGE: &str = "none";

pub(crate) struct VirtualBackend;

#[async_trait]
impl BackendDriver for VirtualBackend {
    fn describe(&self) -> Description {
        use Capability::*;
        let capabilities =
            Capabilities::from_iter([Stdin, Labels, Lifetime, FilesSnapshot, Diff, MemoryLimit, DiskLimit])
                .without(NativePrograms, "pick another backend that `sandkit doctor` lists")
                .without(
                    Detach,
                    "a virtual sandbox lives inside one process: keep its handle, or pick another backend",
                );
        let mut description = Description::new(NAME, Isolation::InProcess, capabilities);
        description.details.insert(
            "runs".into(),
            "shell scripts and built-in commands, no native programs".into(),
        );
        description
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let started = Instant::now();
        let spec = request.spec;
        refuse_image(&spec)?;
        shell::check_shell(spec.get_shell())?;
        let mut info = SandboxInfo::new(SandboxId::random(NAME)?, &spec);
        info.image.clear();
        let budget = MemoryBudget::of(&info.limits);
        info.default_limits = budget.defaults(&info.limits);
        let tree = initial_tree(&spec, &info, budget)?;
        let state = SandboxState::start(info.clone(), tree, spec.get_lifetime())?;
        tracing::debug!(
            sandbox = %info.id,
            is_restored = spec.get_origin().is_some(),
            memory_limit = budget.memory,
            disk_limit = budget.files,
            elapsed = ?started.elapsed(),
            "spawned a virtual sandbox"
        );
        Ok(Opened::new(Arc::new(VirtualSandbox { state }), info))
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        Ok(Listing::of(SandboxState::list()))
    }

    /// Removes nothing: virtual sandboxes live in their owner's process, so a dead owner leaves none behind.
    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        Ok(GcReport::default())
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        Ok(Listing::of(snapshots::list()))
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        Ok(snapshots::find(&request.id)?.info)
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        snapshots::delete(&request.id)?;
        Ok(Done::new())
    }
}

pub(crate) fn refuse_image(spec: &Spec) -> Result<()> {
    let Some(image) = spec.get_image().filter(|image| *image != NO_IMAGE) else {
        return Ok(());
    };
    let message = format!("`image` is {image:?}, and there are no images here: {NO_NATIVE_PROGRAMS}");
    let fix = format!("leave `image` out, or set it to `{NO_IMAGE}` in place of an archive's");
    Err(Error::new(ErrorKind::Unsupported, message).with_fix(fix))
}

/// The files that a sandbox starts with: the base image or a snapshot, plus the folders that every sandbox needs.
fn initial_tree(spec: &Spec, info: &SandboxInfo, budget: MemoryBudget) -> Result<Tree> {
    let tree = match spec.get_origin() {
        None => image::base_tree().map_err(file_error)?,
        Some(Origin::Snapshot { id, .. }) => snapshots::find(id)?.tree,
        Some(_) => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "this backend restores only its own snapshots",
            ));
        }
    };
    let mut tree = tree.with_limit(budget.files).map_err(file_error)?;
    for folder in [&info.workdir, &"/tmp".into(), &shell::HOME.into()] {
        tree.make_folders(folder.as_bytes())
            .map_err(|cause| file_error(cause).with_path(folder))?;
    }
    Ok(tree)
}
