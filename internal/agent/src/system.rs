//! Gives a sandbox what programs expect of a system under Docker: `/dev`, `/sys`, the cgroup files and sysctls.
//!
//! Everything here needs capabilities that the agent then drops.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind_recursive, mount_remount, unmount};
use sandkit_linux::context;
use sandkit_protocol::config::{CgroupContent, CgroupMount, HOST_SYSFS, SystemSetup};
use sandkit_protocol::id_map::IdRange;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The flags of `/sys` and of what is mounted in it.
const NO_SUID_DEV_EXEC: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);
const READ_ONLY: MountFlags = NO_SUID_DEV_EXEC.union(MountFlags::RDONLY);
/// The parts of `/sys` that hold the firmware's tables, the machine's serial numbers, and a side channel.
const HIDDEN_IN_SYSFS: [&str; 3] = [
    "/sys/firmware",
    "/sys/devices/virtual/dmi",
    "/sys/devices/virtual/powercap",
];
/// The highest gid that `ping_group_range` takes.
const MAX_PING_GROUP: u32 = i32::MAX.unsigned_abs();

pub(crate) fn set_up(setup: &SystemSetup) -> io::Result<()> {
    if setup.sets_up_dev_and_sys {
        set_up_dev().map_err(context("cannot set /dev up"))?;
        mount_sysfs().map_err(context("cannot mount /sys"))?;
        allow_ping_and_low_ports().map_err(context("cannot set the network's sysctls"))?;
    }
    mount_cgroups(&setup.cgroups).map_err(context("cannot mount the cgroups"))
}

/// bwrap's `/dev` can grow to half of the host's memory, and only root can write to its `/dev/shm`.
fn set_up_dev() -> io::Result<()> {
    mount_remount("/dev", MountFlags::NOSUID | MountFlags::NODEV, "size=64m")?;
    fs::set_permissions("/dev/shm", Permissions::from_mode(0o1777))
}

/// Mounts a `/sys` that shows the sandbox's own network. Linux allows that only while another sysfs is mounted with nothing
/// mounted over its files.
fn mount_sysfs() -> io::Result<()> {
    let host_sysfs = Path::new(HOST_SYSFS);
    if mount("sysfs", "/sys", "sysfs", READ_ONLY, None).is_ok() {
        for folder in HIDDEN_IN_SYSFS.map(Path::new) {
            if folder.exists() {
                hide(folder)?;
            }
        }
    } else {
        // The host's `/sys` has mounts over it, as in a container. Most tools read only its list of processors.
        mount("tmpfs", "/sys", "tmpfs", NO_SUID_DEV_EXEC, c"mode=755,size=64k")?;
        fs::create_dir_all(CGROUP_ROOT)?;
        fs::create_dir_all("/sys/devices/system")?;
        if host_sysfs.join("devices/system").exists() {
            mount_bind_recursive(host_sysfs.join("devices/system"), "/sys/devices/system")?;
        }
    }
    if host_sysfs.exists() {
        unmount(host_sysfs, UnmountFlags::DETACH)?;
        fs::remove_dir(host_sysfs)?;
    }
    Ok(())
}

fn hide(folder: &Path) -> io::Result<()> {
    Ok(mount("tmpfs", folder, "tmpfs", READ_ONLY, c"mode=555")?)
}

/// Lets every user ping, and listen on any port, in the sandbox's own network namespace.
pub(crate) fn allow_ping_and_low_ports() -> io::Result<()> {
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
    // `ping_group_range` is `FIRST LAST`. Linux needs FIRST <= LAST both as the sandbox's gids and as the host's. So the
    // span runs from the `gid_map` range with the lowest host gid to the range with the highest. If the highest is the
    // host user's own single gid, the span ends at the longest range instead.
    let ranges = IdRange::parse_all(&fs::read_to_string("/proc/self/gid_map")?);
    let lowest_on_host = ranges.iter().min_by_key(|range| range.outside);
    let highest_on_host = ranges
        .iter()
        .max_by_key(|range| range.outside)
        .filter(|range| range.count > 1);
    let longest = ranges.iter().max_by_key(|range| range.count);
    let (first_range, last_range) = lowest_on_host
        .zip(highest_on_host.or(longest))
        .ok_or(io::ErrorKind::InvalidData)?;
    let last_gid = (last_range.inside + (last_range.count - 1)).min(MAX_PING_GROUP);
    let first_gid = first_range.inside.min(last_range.inside);
    fs::write("/proc/sys/net/ipv4/ping_group_range", format!("{first_gid} {last_gid}"))
}

/// Mounts each hierarchy where Docker has it. The agent's cgroup namespace makes the sandbox's cgroup the root.
fn mount_cgroups(mounts: &[CgroupMount]) -> io::Result<()> {
    match mounts {
        [] => return Ok(()),
        [only] if only.controllers.is_empty() => return mount_cgroup_v2(),
        _ => mount("tmpfs", CGROUP_ROOT, "tmpfs", NO_SUID_DEV_EXEC, c"mode=755,size=64k")?,
    }
    for CgroupMount { controllers, content } in mounts {
        let folder = Path::new(CGROUP_ROOT).join(controllers);
        let flags = match content {
            CgroupContent::Values(_) => NO_SUID_DEV_EXEC,
            CgroupContent::SandboxCgroup | CgroupContent::Hidden => READ_ONLY,
        };
        fs::create_dir(&folder)?;
        mount(
            "cgroup",
            &folder,
            "cgroup",
            flags,
            &*CString::new(controllers.as_str())?,
        )?;
        if *content == CgroupContent::Hidden {
            hide(&folder)?;
        }
        for name in controllers.split(',').filter(|name| name != controllers) {
            symlink(controllers, Path::new(CGROUP_ROOT).join(name))?;
        }
    }
    write_cgroup_values(mounts)
}

pub(crate) fn mount_cgroup_v2() -> io::Result<()> {
    Ok(mount("cgroup", CGROUP_ROOT, "cgroup2", READ_ONLY, None)?)
}

/// Writes the limits into gVisor's hierarchies.
pub(crate) fn write_cgroup_values(mounts: &[CgroupMount]) -> io::Result<()> {
    for CgroupMount { controllers, content } in mounts {
        let CgroupContent::Values(values) = content else {
            continue;
        };
        for (file, value) in values {
            let path = Path::new(CGROUP_ROOT).join(controllers).join(file);
            io::Write::write_all(&mut fs::File::options().write(true).open(path)?, value.as_bytes())?;
        }
    }
    Ok(())
}
