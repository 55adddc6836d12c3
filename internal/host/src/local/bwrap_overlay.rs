//! Has bwrap mount the overlay that a job on a sandbox's files needs, where a host lets bwrap's children mount nothing.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sandkit_protocol::layer::{LayerFolders, LayerJob};
use sandkit_protocol::wire::ByteString;

use super::AGENT_PATH;

/// bwrap's arguments, which end with the static program, and the job as that program must then see it.
pub(super) struct MountedJob {
    pub(super) args: Vec<OsString>,
    pub(super) job: LayerJob,
}

impl MountedJob {
    /// `None` if `job` needs no overlay.
    pub(super) fn plan(program: &Path, job: &LayerJob) -> Option<Self> {
        let mut job = match job {
            LayerJob::Unpack(folders) => return Some(Self::unpacking(program, folders)),
            LayerJob::Changes { layer_folders, since } => LayerJob::Changes {
                layer_folders: layer_folders.clone(),
                since: since.clone(),
            },
            LayerJob::AgentFiles(layer_folders) => LayerJob::AgentFiles(layer_folders.clone()),
            LayerJob::Originals {
                layer_folders,
                candidates,
            } => LayerJob::Originals {
                layer_folders: LayerFolders {
                    // Only the image is read.
                    snapshot_layers: Vec::new(),
                    ..layer_folders.clone()
                },
                candidates: candidates.clone(),
            },
            LayerJob::ListCandidates(_) | LayerJob::PrintMounts(_) => return None,
        };
        let (LayerJob::Changes { layer_folders, .. }
        | LayerJob::AgentFiles(layer_folders)
        | LayerJob::Originals { layer_folders, .. }) = &mut job
        else {
            return None;
        };
        let lowers = layer_folders.lowers();
        let [topmost, _, ..] = &lowers[..] else { return None };
        // The merged view is mounted over the topmost folder, which then stands for each of the others.
        layer_folders.snapshot_layers.truncate(1);
        layer_folders.image = topmost.clone();
        layer_folders.lower_image_layers.clear();

        let mut args = overlay_sources(&["--dev-bind", "/", "/"], &lowers);
        args.extend([
            "--ro-overlay".into(),
            topmost.as_path().into(),
            "--".into(),
            program.into(),
        ]);
        Some(Self { args, job })
    }

    /// The overlay becomes the root, so that no symbolic link in a layer leads to the host's files.
    fn unpacking(program: &Path, folders: &LayerFolders) -> Self {
        let mut args = overlay_sources(&[], &folders.lowers());
        args.extend([
            "--overlay".into(),
            folders.written.as_path().into(),
            work_folder(folders).into(),
            "/".into(),
        ]);
        args.extend(["--tmpfs", "/dev", "--ro-bind"].map(OsString::from));
        args.push(program.into());
        args.extend([AGENT_PATH, "--chdir", "/", "--", AGENT_PATH].map(OsString::from));
        let job = LayerJob::Unpack(LayerFolders {
            written: ByteString::from_os_str("/"),
            skeleton: None,
            ..folders.clone()
        });
        Self { args, job }
    }
}

fn overlay_sources(first_mounts: &[&str], lowers: &[ByteString]) -> Vec<OsString> {
    let mut args = Vec::from(["--unshare-user", "--uid", "0", "--gid", "0"].map(OsString::from));
    args.extend(first_mounts.iter().map(OsString::from));
    for lower in lowers.iter().rev() {
        args.extend(["--overlay-src".into(), lower.as_path().into()]);
    }
    args
}

fn work_folder(folders: &LayerFolders) -> PathBuf {
    folders.written.as_path().with_file_name("work")
}

/// Creates the folders of the overlay through which a layer is unpacked. Blocks.
pub(super) fn create_folders(folders: &LayerFolders) -> io::Result<()> {
    fs::create_dir(folders.written.as_path())?;
    fs::create_dir(work_folder(folders))
}

/// Removes what that overlay leaves beside the unpacked files. Blocks.
pub(super) fn remove_work_folder(folders: &LayerFolders) -> io::Result<()> {
    let work = work_folder(folders);
    // Linux makes this folder with no permissions.
    fs::set_permissions(work.join("work"), Permissions::from_mode(0o700))?;
    fs::remove_dir_all(work)
}
