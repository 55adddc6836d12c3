//! Sandboxes' names. A name is kept in a label, and no two running or stopped sandboxes share one.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use sandkit::internal::{Home, blocking, lock_beside};
use sandkit::{Error, ErrorKind, Filter, Result, SandboxInfo, Spec};
use sandkit_support::LogFailure;

use crate::backends::{self, BackendChoice};
use crate::resolve;

/// The label that holds a sandbox's name. The library leaves it out of what a fork or a migration inherits.
pub(crate) const LABEL: &str = sandkit::internal::NAME_LABEL;
/// Has a lock file for each name whose sandbox is starting.
const LOCKS_FOLDER: &str = "names-v1";
/// The longest value of a label on Kubernetes.
const MAX_LENGTH: usize = 63;

pub(crate) fn of(info: &SandboxInfo) -> Option<&str> {
    info.labels.get(LABEL).map(String::as_str)
}

/// Parses the value of `--name`, by Docker's rule.
pub(crate) fn parse(name: &str) -> Result<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    let is_well_formed = name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(is_allowed);
    if !is_well_formed || name.len() > MAX_LENGTH {
        let rule = format!(
            "a name has 1 to {MAX_LENGTH} letters, digits, `_`, `.` and `-`, and starts with a letter or a digit"
        );
        return Err(Error::new(ErrorKind::InvalidInput, rule));
    }
    // Looking up a name such as `modal-test` would contact that service.
    if let Some(id) = resolve::as_id(name)
        && (resolve::is_whole(&id) || !backends::is_local(id.backend()))
    {
        let error = Error::new(ErrorKind::InvalidInput, "that name would be taken for a sandbox's id");
        return Err(error.with_fix(format!("choose one that does not start with `{}-`", id.backend())));
    }
    Ok(name.to_owned())
}

/// Keeps other processes from taking a name. Hold it until the new sandbox is listed, or has failed to start.
pub(crate) struct Reservation {
    path: PathBuf,
    _lock: File,
}

/// Reserves the name in `spec`, if it has one. Waits while another process starts a sandbox of that name.
pub(crate) async fn reserve(choice: &BackendChoice, spec: &Spec) -> Result<Option<Reservation>> {
    let Some(name) = spec.get_labels().get(LABEL) else {
        return Ok(None);
    };
    // The label may have come from `--label` or a spec file.
    let reservation = lock(&parse(name)?).await?;
    let holders = choice.list_in_reach(Filter::all().label(LABEL, name)).await?;
    if let Some(holder) = holders.first() {
        let message = format!("the name `{name}` is in use by {}", holder.id);
        let fix = format!("choose another name, or remove that sandbox with `sandkit rm {name}`");
        return Err(Error::new(ErrorKind::AlreadyExists, message).with_fix(fix));
    }
    Ok(Some(reservation))
}

async fn lock(name: &str) -> Result<Reservation> {
    let folder = blocking(|| Home::from_env()?.state_folder(LOCKS_FOLDER)).await?;
    let path = folder.join(format!("{name}.lock"));
    let cannot_lock = |cause| Error::io(format_args!("cannot reserve the name `{name}`"), cause);
    loop {
        let file = lock_beside(&path).await.map_err(cannot_lock)?;
        // The previous holder has deleted its file, and a lock on that file excludes nobody.
        if file.metadata().map_err(cannot_lock)?.nlink() > 0 {
            return Ok(Reservation { path, _lock: file });
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        std::fs::remove_file(&self.path).log_failure("delete a name's lock file");
    }
}
