//! Restricts the agent before it runs anything. Every command inherits the restrictions.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::fs::{Mode, StatVfsMountFlags, statvfs};
use rustix::mount::{MountFlags, mount_bind, mount_bind_recursive, mount_remount};
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit, umask};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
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
    if confinement.is_some_and(|confinement| !confinement.allow_escalation) {
        thread::set_no_new_privs(true)?;
    }
    let link_capability = reserve_net_admin()?;
    if let Some(confinement) = confinement {
        load_seccomp(&confinement.seccomp).map_err(context("seccomp"))?;
        drop_capabilities(
            CapabilitySet::from_bits_retain(confinement.capabilities),
            agent_capabilities | link_capability,
        )?;
    }
    hide_from_workload()
}

fn raise_open_file_limit() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = Some(maximum.unwrap_or(u64::MAX).min(MAX_OPEN_FILES));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}

/// Keeps `NET_ADMIN` from commands, if the runtime has given it to the agent for the link. Returns what the agent keeps.
fn reserve_net_admin() -> io::Result<CapabilitySet> {
    let mut sets = thread::capabilities(None)?;
    if !sets.permitted.contains(CapabilitySet::NET_ADMIN) {
        return Ok(CapabilitySet::empty());
    }
    sets.inheritable -= CapabilitySet::NET_ADMIN;
    match thread::remove_capability_from_bounding_set(CapabilitySet::NET_ADMIN) {
        Ok(()) => {}
        // Some AppArmor profiles forbid that change. With no new privileges, a command cannot gain what the agent lacks.
        Err(_) if thread::no_new_privs()? => {
            sets.permitted -= CapabilitySet::NET_ADMIN;
            sets.effective -= CapabilitySet::NET_ADMIN;
        }
        Err(cause) => return Err(cause.into()),
    }
    thread::set_capabilities(None, sets)?;
    Ok(sets.permitted & CapabilitySet::NET_ADMIN)
}

fn drop_capabilities(workload_capabilities: CapabilitySet, agent_capabilities: CapabilitySet) -> io::Result<()> {
    // A command cannot regain at `execve` what is missing from the bounding set. Changing that set needs SETPCAP.
    // For a single user, bwrap has reduced the set already, and the agent may lack SETPCAP.
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match thread::capability_is_in_bounding_set(capability) {
            // `reserve_net_admin` has dealt with this one.
            Ok(true) if capability == CapabilitySet::NET_ADMIN && thread::no_new_privs()? => {}
            Ok(true) if !workload_capabilities.contains(capability) => {
                thread::remove_capability_from_bounding_set(capability)?;
            }
            Ok(_) => {}
            // The kernel knows no further capability.
            Err(_) => break,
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

/// Takes `capability` out of effect, except within [`with_capability`].
pub(crate) fn suspend_capability(capability: CapabilitySet) -> io::Result<()> {
    let mut sets = thread::capabilities(None)?;
    sets.effective -= capability;
    Ok(thread::set_capabilities(None, sets)?)
}

/// Runs `work` with `capability` in effect, if the agent has that capability.
pub(crate) fn with_capability(capability: CapabilitySet, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let sets = thread::capabilities(None)?;
    let effective = sets.effective | (capability & sets.permitted);
    thread::set_capabilities(None, CapabilitySets { effective, ..sets })?;
    let outcome = work();
    thread::set_capabilities(None, sets)?;
    outcome
}

/// Makes this process non-dumpable, which keeps commands from tracing it or opening its file descriptors through
/// `/proc`.
pub(crate) fn hide_from_workload() -> io::Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Makes the device nodes and the kernel's part of `/proc` read-only, and covers the files there that only root may
/// read. The folders of processes stay writable.
///
/// Owning a file needs no capability, so the host's root could otherwise set the host's sysctls,
/// change the mode of its `/dev/null` or `/proc/meminfo`, and read the kernel's private tables.
pub(crate) fn protect_proc_and_devices(has_single_user: bool) -> io::Result<()> {
    if has_single_user {
        // If the sandbox's user is not uid 0, bwrap nests a second user namespace, which cannot change bwrap's mounts.
        // A new mount namespace has mounts that the agent can change.
        // SAFETY: only `CLONE_FILES` can make `unshare` unsound.
        unsafe { thread::unshare_unsafe(thread::UnshareFlags::NEWNS) }?;
    }
    for device in DEVICES {
        remount(device, MountFlags::RDONLY)?;
    }
    // A bind mount inherits this flag, which saves a remount of each.
    remount("/proc", MountFlags::RDONLY)?;
    // Relative names make the hundred lookups below cheaper.
    std::env::set_current_dir("/proc")?;
    for entry in fs::read_dir(".")? {
        let entry = entry?;
        let name = entry.file_name();
        let kind = entry.file_type()?;
        if kind.is_symlink() || name.as_encoded_bytes().iter().all(u8::is_ascii_digit) {
            continue;
        }
        let bound = if kind.is_dir() {
            mount_bind_recursive(&name, &name)
        } else if entry.metadata()?.mode() & WORLD_READABLE == 0 || name == "keys" {
            mount_bind("/dev/null", &name)
        } else {
            mount_bind(&name, &name)
        };
        bound.map_err(context(format_args!("/proc/{}", name.display())))?;
    }
    std::env::set_current_dir("/")?;
    remount("/proc", MountFlags::empty())
}

/// Gives a mount `flags`, in addition to the restrictions that it has on programs and devices.
fn remount(path: &str, flags: MountFlags) -> io::Result<()> {
    let restrictions = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    let kept = u32::try_from((statvfs(path)?.f_flag & restrictions).bits()).map_err(io::Error::other)?;
    mount_remount(path, MountFlags::from_bits_retain(kept) | MountFlags::BIND | flags, "").map_err(context(path))
}

/// Makes the kernel seem to have no audit log, unless the sandbox allows privilege escalation.
///
/// `AUDIT_WRITE` would let a workload write to the host's log. Without that capability, sshd refuses root a terminal
/// unless there is no log at all.
pub(crate) fn hide_audit_log() -> io::Result<()> {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    // Offsets in `seccomp_data`.
    const CALL_NUMBER: u32 = 0;
    const FIRST_ARGUMENT: u32 = 16;
    const THIRD_ARGUMENT: u32 = 32;

    if !thread::no_new_privs()? {
        return Ok(());
    }
    let socket_call = u32::try_from(libc::SYS_socket).map_err(io::Error::other)?;
    let program = [
        (LOAD_WORD, 0, 0, CALL_NUMBER),
        (JUMP_IF_EQUAL, 0, 5, socket_call),
        (LOAD_WORD, 0, 0, FIRST_ARGUMENT),
        (JUMP_IF_EQUAL, 0, 3, libc::AF_NETLINK.unsigned_abs()),
        (LOAD_WORD, 0, 0, THIRD_ARGUMENT),
        (JUMP_IF_EQUAL, 0, 1, libc::NETLINK_AUDIT.unsigned_abs()),
        (
            RETURN,
            0,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPROTONOSUPPORT.unsigned_abs(),
        ),
        (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // An emulator of another architecture loads no filter. Nothing but that terminal depends on this one.
    load_seccomp(&program).ok();
    Ok(())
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
