//! [`Role::ReadLayer`](sandkit_protocol::Role::ReadLayer): reads a sandbox's files from outside the sandbox.

use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;

use sandkit_protocol::layer::{Candidate, LayerFolders, LayerJob, LayerReport};
use sandkit_protocol::plan::to_line;

use super::{OpaqueMarks, Packer, find_candidates};
use crate::{UserNamespace, become_namespace_root, planned_entry};

/// Reads a [`LayerJob`] from stdin, writes its output to stdout, and writes a [`LayerReport`] to stderr.
pub fn run() -> io::Result<()> {
    let mut line = Vec::new();
    io::stdin().lock().read_until(b'\n', &mut line)?;
    let report = perform(&serde_json::from_slice(&line)?);
    io::stderr().write_all(&to_line(&report)?)
}

fn perform(job: &LayerJob) -> LayerReport {
    let layer_folders = job.layer_folders();
    // A workload can set a mode that keeps even the file's owner out.
    match &layer_folders.id_map {
        Some(id_map) => UserNamespace::create(id_map)?.enter()?,
        None => become_namespace_root()?,
    }
    create_skeleton(layer_folders)?;
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let (root, candidates, keep_agent_files) = match job {
        LayerJob::Changes { keep_agent_files, .. } => {
            let candidates = find_candidates(layer_folders, OpaqueMarks::Reliable)?;
            (&layer_folders.written, candidates, *keep_agent_files)
        }
        LayerJob::Originals { paths, .. } => {
            let candidates = paths.iter().cloned().map(Candidate::Written).collect();
            (&layer_folders.image, candidates, true)
        }
        LayerJob::ListCandidates(_) => {
            let candidates = find_candidates(layer_folders, OpaqueMarks::Unknown)?;
            output.write_all(&to_line(&candidates)?)?;
            return Ok(Vec::new());
        }
    };
    let mut packer = Packer::new(root.as_path(), candidates, &layer_folders.mount_points)?;
    packer.single_user = layer_folders.single_user;
    packer.keep_agent_files = keep_agent_files;
    while let Some(chunk) = packer.next_chunk()? {
        output.write_all(&chunk)?;
    }
    Ok(packer.left_out)
}

/// For a root without an overlay, recreates its initial entries so that there is something to compare with.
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
