//! Tells whose orphan a process is, in a kernel where only the first process can adopt one.
//!
//! Debian 12 ships such a gVisor. There each shepherd has a cgroup of its own, its *pen*.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::mount::{MountFlags, mount};
use rustix::process::{Pid, set_child_subreaper};

use sandkit_linux::{context, descendants::parse_pid};

const POINT: &str = "/dev/.cgroup";

pub(crate) struct Pens(File);

impl Pens {
    /// `None` where shepherds can adopt. Must run before the agent is confined.
    pub(crate) fn if_needed() -> io::Result<Option<Self>> {
        if set_child_subreaper(None).is_ok() {
            return Ok(None);
        }
        let mount_hidden = || {
            std::fs::create_dir(POINT)?;
            mount("none", POINT, "cgroup", MountFlags::empty(), c"job")?;
            let top = File::open(POINT)?;
            // Covered, since unmounting the hierarchy would destroy it.
            mount("none", POINT, "tmpfs", MountFlags::RDONLY, c"mode=0")?;
            Ok::<_, io::Error>(Some(Self(top)))
        };
        mount_hidden().map_err(context("this kernel has no subreapers, and no cgroups in their place"))
    }

    fn members(&self, shepherd: Pid, access: OFlags) -> io::Result<File> {
        Ok(openat(
            &self.0,
            format!("{shepherd}/cgroup.procs"),
            access | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    pub(super) fn add(&self, shepherd: Pid) -> io::Result<()> {
        // One may be left from an earlier process of this number.
        mkdirat(&self.0, shepherd.to_string(), Mode::RWXU).ok();
        self.members(shepherd, OFlags::WRONLY)?
            .write_all(shepherd.to_string().as_bytes())
    }

    /// Whether it holds more than the shepherd. Every command ends with this, so it reads only once.
    pub(super) fn is_occupied(&self, shepherd: Pid) -> bool {
        let mut listed = [0; 64];
        let length = self
            .members(shepherd, OFlags::RDONLY)
            .and_then(|mut members| members.read(&mut listed));
        String::from_utf8_lossy(&listed[..length.unwrap_or(0)])
            .lines()
            .any(|member| parse_pid(member) != Some(shepherd))
    }

    /// The shepherd's whole tree, wherever its parts hang now.
    pub(super) fn tree_of(&self, shepherd: Pid) -> Vec<Pid> {
        let listed = self
            .members(shepherd, OFlags::RDONLY)
            .and_then(io::read_to_string)
            .unwrap_or_default();
        listed
            .lines()
            .filter_map(parse_pid)
            .filter(|member| *member != shepherd)
            .collect()
    }

    pub(super) fn remove(&self, shepherd: Pid) {
        unlinkat(&self.0, shepherd.to_string(), AtFlags::REMOVEDIR).ok();
    }
}
