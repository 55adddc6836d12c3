//! The caveats that depend on how the engine is set up.

use std::path::Path;

use bollard::models::SystemInfo;
use sandkit_core::{Caveat, CaveatScope};
use sandkit_host::HostMount;

use crate::storage::{CONTAINERD_OVERLAY_DRIVER, OVERLAY_DRIVERS};

/// The SELinux type of the files that containers may use.
const CONTAINER_FILE_TYPE: &str = "container_file_t";

/// With no upper folder to read, only the engine can list a container's changes.
pub(crate) fn for_storage(system: &SystemInfo, runtime: Option<&str>) -> Option<Caveat> {
    let driver = system.driver.as_deref()?;
    let runtime = runtime.or(system.default_runtime.as_deref()).unwrap_or_default();
    // The containerd store's upper folder shows only in the mounts of a container that runs on the engine's kernel.
    let has_own_kernel = ["runsc", "gvisor", "kata"].iter().any(|name| runtime.contains(name));
    if OVERLAY_DRIVERS.contains(&driver) && !(driver == CONTAINERD_OVERLAY_DRIVER && has_own_kernel) {
        return None;
    }
    let message = "the engine finds changed files by their size and time, so diffs and snapshots miss an image's file \
                   that was rewritten with both kept, or that changed only an extended attribute";
    let fix = "use the storage driver overlay2, or the containerd store with runc";
    Some(Caveat::new("changes_by_size_and_time", CaveatScope::Rare, message, fix))
}

/// sandkit neither relabels a user's files nor turns a container's label off, so the user must choose.
pub(crate) fn for_selinux(system: &SystemInfo) -> Option<Caveat> {
    let mut options = system.security_options.iter().flatten();
    if !options.any(|option| option.split(',').any(|field| field == "name=selinux")) {
        return None;
    }
    let message = "SELinux keeps a sandbox out of a mount whose files are not labelled for containers";
    let fix = format!("run `chcon -R -t {CONTAINER_FILE_TYPE} FOLDER`, or copy the files in instead");
    Some(Caveat::new("selinux_mounts", CaveatScope::Mounts, message, fix))
}

/// Whether the source of any of `mounts` lacks the label for containers. Blocks.
pub(crate) fn has_unlabelled_source(mounts: &[HostMount]) -> bool {
    mounts
        .iter()
        .any(|mount| mount.tmpfs.is_none() && !is_labelled_for_containers(&mount.host))
}

/// A label is `USER:ROLE:TYPE:LEVEL`.
fn is_labelled_for_containers(source: &Path) -> bool {
    let mut label = [0; 256];
    let length = rustix::fs::getxattr(source, "security.selinux", &mut label[..]).unwrap_or(0);
    String::from_utf8_lossy(&label[..length]).split(':').nth(2) == Some(CONTAINER_FILE_TYPE)
}
