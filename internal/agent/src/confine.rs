//! What the agent gives up before it runs anything.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit, umask};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use sandkit_linux::context;
use sandkit_protocol::boot::Confinement;

/// The host's own nodes, which a runtime without privileges can only bind.
const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];

pub(super) fn apply(confinement: Option<&Confinement>, retained: CapabilitySet) -> io::Result<()> {
    thread::set_name(c"sandkit-agent")?;
    sandkit_linux::adopt_orphans()?;
    umask(Mode::from_raw_mode(0o022));
    std::env::set_current_dir("/")?;
    // Each running command costs the agent a few descriptors, and a login shell allows only 1024.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(most.unwrap_or(u64::MAX).min(65536)),
            maximum: most,
        },
    )?;
    if let Some(confinement) = confinement {
        let kept = CapabilitySet::from_bits_retain(confinement.capabilities);
        if confinement.shield_host_root {
            shield_host_root()?;
        }
        if !confinement.allow_escalation {
            thread::set_no_new_privs(true)?;
        }
        load_seccomp(&confinement.seccomp).map_err(context("seccomp"))?;
        let lent = thread::capabilities(None)?.permitted - kept;
        if lent.contains(CapabilitySet::SETPCAP) {
            lent.iter().try_for_each(thread::remove_capability_from_bounding_set)?;
        }
        thread::set_capabilities(
            None,
            CapabilitySets {
                effective: kept | retained,
                permitted: kept | retained,
                inheritable: CapabilitySet::empty(),
            },
        )?;
    }
    hide_from_workload()
}

/// Keeps commands from tracing the agent or opening its descriptors through `/proc`.
pub(super) fn hide_from_workload() -> io::Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Owning a file needs no capability, so the host's root could otherwise set the host's sysctls,
/// change the mode of its `/dev/null`, and read the kernel's private tables.
fn shield_host_root() -> io::Result<()> {
    // SAFETY: only `CLONE_FILES` can make this unsound.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    DEVICES.into_iter().try_for_each(make_read_only)?;
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if entry.file_type()?.is_file() && (entry.metadata()?.mode() & 0o004 == 0 || entry.file_name() == "keys") {
            mount_bind("/dev/null", entry.path()).map_err(context(entry.path().display()))?;
        }
    }
    make_read_only("/proc")
}

fn make_read_only(path: &str) -> io::Result<()> {
    // A remount must repeat the restrictions that the mount already has.
    let restrictions = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let kept = u32::try_from((statvfs(path)?.f_flag & restrictions).bits()).map_err(io::Error::other)?;
    mount_remount(
        path,
        MountFlags::from_bits_retain(kept) | MountFlags::BIND | MountFlags::RDONLY,
        "",
    )
    .map_err(context(path))
}

fn load_seccomp(program: &[(u16, u8, u8, u32)]) -> io::Result<()> {
    let mut instructions: Vec<_> = program
        .iter()
        .map(|&(code, jt, jf, k)| libc::sock_filter { code, jt, jf, k })
        .collect();
    let program = libc::sock_fprog {
        len: instructions.len().try_into().map_err(io::Error::other)?,
        filter: instructions.as_mut_ptr(),
    };
    // SAFETY: `program` describes `instructions`, which outlives the call. The kernel copies both.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
