//! Restricts the agent before it runs anything. Every command inherits the restrictions.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit, umask};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use sandkit_linux::context;
use sandkit_protocol::config::Confinement;

/// Each running command costs the agent a few file descriptors, and a login shell allows only 1024.
const MAX_OPEN_FILES: u64 = 65536;
const WORLD_READABLE: u32 = 0o004;
/// The host's own device nodes, which a runtime without privileges can only bind-mount.
const DEVICES: [&str; 6] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
];

/// Sets this process up as the agent. `agent_capabilities` are kept by the agent, and given to no command.
pub(crate) fn apply(confinement: Option<&Confinement>, agent_capabilities: CapabilitySet) -> io::Result<()> {
    thread::set_name(c"sandkit-agent")?;
    sandkit_linux::become_subreaper()?;
    umask(Mode::from_raw_mode(0o022));
    std::env::set_current_dir("/")?;
    raise_open_file_limit()?;
    if let Some(confinement) = confinement {
        if confinement.protect_host_files {
            protect_host_files()?;
        }
        if !confinement.allow_escalation {
            thread::set_no_new_privs(true)?;
        }
        load_seccomp(&confinement.seccomp).map_err(context("seccomp"))?;
        drop_capabilities(
            CapabilitySet::from_bits_retain(confinement.capabilities),
            agent_capabilities,
        )?;
    }
    hide_from_workload()
}

fn raise_open_file_limit() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

fn drop_capabilities(workload_capabilities: CapabilitySet, agent_capabilities: CapabilitySet) -> io::Result<()> {
    // A command cannot regain at `execve` what is missing from the bounding set. Changing that set needs SETPCAP.
    let withheld = thread::capabilities(None)?.permitted - workload_capabilities;
    if withheld.contains(CapabilitySet::SETPCAP) {
        for capability in withheld {
            thread::remove_capability_from_bounding_set(capability)?;
        }
    }
    let kept = workload_capabilities | agent_capabilities;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(thread::set_capabilities(None, sets)?)
}

/// Makes this process non-dumpable, which keeps commands from tracing it or opening its file descriptors through
/// `/proc`.
pub(crate) fn hide_from_workload() -> io::Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Makes `/proc` and the device nodes read-only, and covers the files in `/proc` that only root may read.
///
/// Owning a file needs no capability, so the host's root could otherwise set the host's sysctls,
/// change the mode of its `/dev/null`, and read the kernel's private tables.
fn protect_host_files() -> io::Result<()> {
    // SAFETY: only `CLONE_FILES` can make `unshare` unsound.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    for device in DEVICES {
        make_read_only(device)?;
    }
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        if entry.file_type()?.is_file()
            && (entry.metadata()?.mode() & WORLD_READABLE == 0 || entry.file_name() == "keys")
        {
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
