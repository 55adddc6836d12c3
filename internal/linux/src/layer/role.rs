//! [`Role::ReadLayer`](sandkit_protocol::Role::ReadLayer): reads a sandbox's files from outside the sandbox, or unpacks
//! a layer for sandboxes to mount.

use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::CapabilitySet;
use sandkit_protocol::config::is_staged_name;
use sandkit_protocol::layer::{
    Candidate, Cursor, LayerFolders, LayerJob, LayerReport, Ownership, REDIRECT_DIR_PARAMETER, RUNTIME_FOLDERS,
};
use sandkit_protocol::plan::{Overlay, to_line};
use sandkit_protocol::wire::{ByteString, Failure};

use super::pack::may_be_agents;
use super::{Format, OpaqueMarks, Packer, Walk, apply, find_candidates, walk_subtrees};
use crate::removal::Removal;
use crate::{UserNamespace, become_namespace_root, overlay, planned_entry, rootfs};

/// Reads a [`LayerJob`] from stdin, writes its output to stdout, and writes a [`LayerReport`] to stderr.
pub fn run() -> io::Result<()> {
    let mut line = Vec::new();
    io::stdin().lock().read_until(b'\n', &mut line)?;
    let report = perform(serde_json::from_slice(&line)?);
    io::stderr().write_all(&to_line(&report)?)
}

fn perform(job: LayerJob) -> LayerReport {
    enter_namespace(job.layer_folders())?;
    create_skeleton(job.layer_folders())?;
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut packer = match job {
        LayerJob::Changes { layer_folders, since } => {
            let candidates = find_changes(&layer_folders)?;
            packer(&layer_folders, layer_folders.written.as_path(), candidates, since)?
        }
        LayerJob::AgentFiles(layer_folders) => {
            let mut candidates = find_changes(&layer_folders)?;
            candidates.retain(|candidate| matches!(candidate, Candidate::Written(path) if is_agents(path.as_path())));
            let mut packer = packer(&layer_folders, layer_folders.written.as_path(), candidates, None)?;
            packer.keep_agent_files = true;
            packer
        }
        LayerJob::Originals {
            layer_folders,
            candidates,
        } => {
            let layers = layer_folders.image_layers();
            let image = overlay::merged_view(&layers)?;
            let candidates = walk_subtrees(image, candidates, &layer_folders.mount_points)?.finish()?;
            let mut packer = packer(&layer_folders, image, candidates, None)?;
            packer.keep_agent_files = true;
            packer
        }
        LayerJob::ListCandidates(layer_folders) => {
            let layers = layer_folders.image_layers();
            let layers: Vec<_> = layers.iter().map(ByteString::as_path).collect();
            output.write_all(&to_line(&find_candidates(
                &layer_folders,
                &layers,
                OpaqueMarks::Unknown,
            )?)?)?;
            return Ok(Vec::new());
        }
        LayerJob::PrintMounts(layer_folders) => {
            output.write_all(&fs::read(layer_folders.written.as_path())?)?;
            output.write_all(&fs::read(REDIRECT_DIR_PARAMETER).unwrap_or_default())?;
            return Ok(Vec::new());
        }
        LayerJob::Unpack(layer_folders) => return unpack(&layer_folders).map(|()| Vec::new()),
    };
    while let Some(chunk) = packer.next_chunk()? {
        output.write_all(&chunk)?;
    }
    Ok(packer.left_out)
}

/// Becomes a root that can mount, and read a file whose mode keeps even its owner out.
fn enter_namespace(layer_folders: &LayerFolders) -> io::Result<()> {
    let can_mount = rustix::thread::capabilities(None)?
        .effective
        .contains(CapabilitySet::SYS_ADMIN);
    match &layer_folders.id_map {
        Some(id_map) if id_map.has_subordinate_ids() || !can_mount => UserNamespace::create(id_map)?.enter(),
        _ => become_namespace_root(),
    }
}

fn find_changes(layer_folders: &LayerFolders) -> Result<Vec<Candidate>, Failure> {
    let lowers = layer_folders.lowers();
    find_candidates(layer_folders, &[overlay::merged_view(&lowers)?], OpaqueMarks::Reliable)
}

fn packer(
    layer_folders: &LayerFolders,
    root: &Path,
    candidates: Vec<Candidate>,
    since: Option<Cursor>,
) -> Result<Packer, Failure> {
    let mut packer = Packer::new(root, candidates, &layer_folders.mount_points, Format::Capture(since))?;
    packer.single_user = layer_folders.single_user;
    Ok(packer)
}

/// Whether a capture leaves out some or all of what is at `path`.
fn is_agents(path: &Path) -> bool {
    may_be_agents(path) || path.iter().any(|name| is_staged_name(name.as_encoded_bytes()))
}

/// The layer is applied through an overlay, so that the kernel writes the whiteouts and copies the parent folders.
///
/// If `written` is `/`, the caller has made such an overlay this process's root already.
fn unpack(layer_folders: &LayerFolders) -> Result<(), Failure> {
    let upper = layer_folders.written.as_path();
    if upper == Path::new("/") {
        return apply_stdin_to_root(layer_folders);
    }
    let [work, root] = ["work", "root"].map(|name| upper.with_file_name(name));
    for folder in [upper, &work, &root] {
        fs::create_dir(folder)?;
    }
    let overlay = Overlay {
        lowers: layer_folders.lowers(),
        upper: layer_folders.written.clone(),
        work: ByteString::from_os_str(&work),
        is_durable: false,
    };
    overlay::unshare_mounts()?;
    overlay::mount_writable(&overlay, &root)?;
    // The working directory may be one that this namespace's root cannot open.
    std::env::set_current_dir("/")?;
    rootfs::with_chroot(&root, || apply_stdin_to_root(layer_folders))??;
    unmount(&root, UnmountFlags::DETACH).map_err(io::Error::from)?;
    for folder in [work, root] {
        Removal::new(&folder)?.force()?;
    }
    Ok(())
}

fn apply_stdin_to_root(layer_folders: &LayerFolders) -> Result<(), Failure> {
    let ownership = match layer_folders.single_user {
        Some((uid, gid)) => Ownership::RequireSingle(uid, gid),
        None => Ownership::Preserve,
    };
    rootfs::require_writable_root()?;
    apply(
        io::stdin().lock(),
        &ownership,
        &RUNTIME_FOLDERS.map(ByteString::from_os_str),
    )
}

/// For the image `host`, recreates its initial entries so that there is something to compare with.
fn create_skeleton(layer_folders: &LayerFolders) -> io::Result<()> {
    let image = layer_folders.image.as_path();
    let Some(skeleton) = &layer_folders.skeleton else {
        return Ok(());
    };
    if image.exists() {
        return Ok(());
    }
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let staged = image.with_extension(std::process::id().to_string());
    fs::create_dir(&staged)?;
    for entry in skeleton {
        planned_entry::create_in(entry, &staged)?;
    }
    match fs::rename(staged, image) {
        // Another job was quicker.
        Err(_) if image.exists() => Ok(()),
        renamed => renamed,
    }
}
