//! Starts and lists this process's sandboxes, and keeps its snapshots.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use sandkit_core::driver::{
    BackendDriver, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest, ListRequest, Listing,
    Opened, Origin, SnapshotsRequest, SpawnRequest, async_trait,
};
use sandkit_core::{
    ByteSize, Capabilities, Capability, Error, ErrorKind, GcReport, Isolation, Result, SandboxId, SandboxInfo,
    SnapshotId, SnapshotInfo, SnapshotKind,
};

use crate::files::file_error;
use crate::limits::Shares;
use crate::machine::Machine;
use crate::sandbox::VirtualSandbox;
use crate::tree::Tree;
use crate::{NAME, NO_NATIVE_PROGRAMS, image, lock, shell};

/// Lets a spec undo the image that an archive names.
const NO_IMAGE: &str = "none";

static SNAPSHOTS: Mutex<BTreeMap<SnapshotId, (SnapshotInfo, Tree)>> = Mutex::new(BTreeMap::new());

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
        let spec = request.spec;
        if let Some(image) = spec.get_image().filter(|image| *image != NO_IMAGE) {
            let message = format!("`image` is {image:?}, and there are no images here: {NO_NATIVE_PROGRAMS}");
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix(format!(
                "leave `image` out, or set it to `{NO_IMAGE}` in place of an archive's"
            )));
        }
        shell::check(spec.get_shell())?;
        let mut info = SandboxInfo::new(SandboxId::random(NAME)?, &spec);
        info.image.clear();
        let shares = Shares::of(&info.limits);
        info.default_limits = shares.defaults(&info.limits);
        let tree = match spec.get_origin() {
            None => image::fresh().map_err(file_error)?,
            Some(Origin::Snapshot { id, .. }) => find(id)?.1,
            Some(_) => {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "this backend restores only its own snapshots",
                ));
            }
        };
        let mut tree = tree.with_limit(shares.files).map_err(file_error)?;
        for folder in [&info.workdir, &"/tmp".into(), &shell::HOME.into()] {
            tree.make_folders(folder.as_bytes())
                .map_err(|cause| file_error(cause).with_path(folder))?;
        }
        let machine = Machine::start(info.clone(), tree, spec.get_lifetime())?;
        Ok(Opened::new(Arc::new(VirtualSandbox(machine)), info))
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        Ok(Listing::of(Machine::all()))
    }

    /// An owner takes its sandboxes with it, so nothing is ever left.
    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        Ok(GcReport::default())
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        Ok(Listing::of(
            lock(&SNAPSHOTS).values().map(|(info, _)| info.clone()).collect(),
        ))
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        Ok(find(&request.id)?.0)
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        let removed = lock(&SNAPSHOTS).remove(&request.id);
        removed
            .map(|_| Done::new())
            .ok_or_else(|| no_such_snapshot(&request.id))
    }
}

pub(crate) fn keep_snapshot(source: SandboxInfo, tree: Tree) -> Result<SnapshotInfo> {
    let mut info = SnapshotInfo::new(SnapshotId::random(NAME)?, SnapshotKind::Files, source);
    info.size = ByteSize::bytes(tree.used());
    lock(&SNAPSHOTS).insert(info.id.clone(), (info.clone(), tree));
    Ok(info)
}

pub(crate) fn find(id: &SnapshotId) -> Result<(SnapshotInfo, Tree)> {
    lock(&SNAPSHOTS).get(id).cloned().ok_or_else(|| no_such_snapshot(id))
}

fn no_such_snapshot(id: &SnapshotId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("there is no virtual snapshot {id} in this process"),
    )
    .with_fix("a virtual snapshot ends with the process that took it; to keep files, export their folders")
}
