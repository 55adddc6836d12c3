//! The role `layer`: reads a sandbox's files from outside it.

use std::io::{self, BufRead, Write};

use super::Packer;
use super::survey::survey;
use crate as os;
use sandkit_protocol::layer::{Candidate, Disk, Job, Report};
use sandkit_protocol::plan::to_line;

pub fn run() -> io::Result<()> {
    let mut line = Vec::new();
    io::stdin().lock().read_until(b'\n', &mut line)?;
    io::stderr().write_all(&to_line(&perform(serde_json::from_slice(&line)?))?)
}

fn perform(job: Job) -> Report {
    // A workload can shut even its own user out of a file.
    os::become_root()?;
    let (Job::Changes { disk, .. } | Job::Originals { disk, .. } | Job::Survey(disk)) = &job;
    make_skeleton(disk)?;
    let mut output = std::fs::File::from(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?);
    let (root, candidates, exact) = match &job {
        Job::Changes { exact, .. } => (&disk.written, survey(disk, true)?, *exact),
        Job::Originals { paths, .. } => (
            &disk.image,
            paths.iter().cloned().map(Candidate::Written).collect(),
            true,
        ),
        Job::Survey(_) => {
            return Ok(output
                .write_all(&to_line(&survey(disk, false)?)?)
                .map(|()| Vec::new())?);
        }
    };
    let mut packer = Packer::new(root.as_path(), candidates, &disk.mounted)?;
    (packer.sole_owner, packer.exact) = (disk.sole_owner, exact);
    while let Some(chunk) = packer.next_chunk()? {
        output.write_all(&chunk)?;
    }
    Ok(packer.left_out)
}

fn make_skeleton(disk: &Disk) -> io::Result<()> {
    let image = disk.image.as_path();
    let Some(skeleton) = disk.skeleton.as_ref().filter(|_| !image.exists()) else {
        return Ok(());
    };
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let scratch = image.with_extension(std::process::id().to_string());
    std::fs::create_dir(&scratch)?;
    skeleton
        .iter()
        .try_for_each(|content| crate::content::make_in(content, &scratch))?;
    // Another job may have been quicker.
    std::fs::rename(scratch, image).or_else(|cause| if image.exists() { Ok(()) } else { Err(cause) })
}
