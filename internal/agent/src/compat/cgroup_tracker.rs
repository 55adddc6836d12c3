//! Tells which command an orphan belongs to, in a kernel without subreapers, where pid 1 adopts every orphan.
//!
//! Each reaper is put in a cgroup of its own inside gVisor's kernel, and its descendants inherit that cgroup.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, set_child_subreaper};
use sandkit_linux::{context, descendants::parse_pid};

const MOUNT_POINT: &str = "/dev/.cgroup";

/// Holds a cgroup for each reaper, named by the reaper's pid.
pub(crate) struct CgroupTracker {
    /// The root of the cgroup hierarchy, to which no path leads.
    root: File,
}

impl CgroupTracker {
    /// Returns `None` if the kernel has subreapers. Must run before the agent is confined.
    pub(crate) fn if_needed() -> io::Result<Option<Self>> {
        if set_child_subreaper(None).is_ok() {
            return Ok(None);
        }
        let mount_hidden = || {
            std::fs::create_dir(MOUNT_POINT)?;
            mount("none", MOUNT_POINT, "cgroup", MountFlags::empty(), c"job")?;
            let root = File::open(MOUNT_POINT)?;
            // An empty tmpfs hides the hierarchy from the workload. Unmounting the hierarchy would destroy it.
            mount("none", MOUNT_POINT, "tmpfs", MountFlags::RDONLY, c"mode=0")?;
            Ok::<_, io::Error>(Some(Self { root }))
        };
        mount_hidden().map_err(context("this kernel has no subreapers, and no cgroups in their place"))
    }

    fn open_procs_file(&self, reaper: Pid, access: OFlags) -> io::Result<File> {
        let path = format!("{reaper}/cgroup.procs");
        Ok(openat(&self.root, path, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub(crate) fn add(&self, reaper: Pid) -> io::Result<()> {
        // The cgroup may be left from an earlier reaper with this pid.
        mkdirat(&self.root, reaper.to_string(), Mode::RWXU).ok();
        self.open_procs_file(reaper, OFlags::WRONLY)?
            .write_all(reaper.to_string().as_bytes())
    }

    /// Whether the reaper's cgroup holds any other process. Every command ends with this check, so it is one read.
    pub(crate) fn has_descendants(&self, reaper: Pid) -> bool {
        let mut listed = [0; 64];
        let length = self
            .open_procs_file(reaper, OFlags::RDONLY)
            .and_then(|mut members| members.read(&mut listed));
        String::from_utf8_lossy(&listed[..length.unwrap_or(0)])
            .lines()
            .any(|member| parse_pid(member) != Some(reaper))
    }

    /// All processes that descend from the reaper, including the orphans that the agent has adopted.
    pub(crate) fn descendants(&self, reaper: Pid) -> Vec<Pid> {
        let listed = self
            .open_procs_file(reaper, OFlags::RDONLY)
            .and_then(io::read_to_string)
            .unwrap_or_default();
        listed
            .lines()
            .filter_map(parse_pid)
            .filter(|member| *member != reaper)
            .collect()
    }

    pub(crate) fn remove(&self, reaper: Pid) {
        unlinkat(&self.root, reaper.to_string(), AtFlags::REMOVEDIR).ok();
    }
}
