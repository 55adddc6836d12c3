//! Makes a bare kernel into a sandbox.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::symlink;
use std::sync::OnceLock;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Pid, Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_settime};

use sandkit_linux::context;
use sandkit_protocol::layer::{Disk, RUNTIME_FOLDERS};
use sandkit_protocol::machine::{Arrival, Furnishing, MODULES};
use sandkit_protocol::wire::Raw;

const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const MAX_OPEN_FILES: u64 = 1 << 20;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// The members of the cgroup with the CPU limit. The agent stays out: a host that stalls the machine
/// runs up a debt there, and the agent would be silent until that was paid.
static THROTTLED: OnceLock<File> = OnceLock::new();

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct Entropy {
    bits: i32,
    bytes: i32,
    seed: [u8; 32],
}

fn mount_new(source: &str, point: &str, kind: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(point)?;
    mount(source, point, kind, flags, options).map_err(context(format!("cannot mount {source} ({kind}) on {point}")))
}

pub(super) fn load_drivers() -> io::Result<()> {
    mount_new("none", "/dev", "devtmpfs", MountFlags::empty(), c"")?;
    let mut modules = fs::read_dir(MODULES)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .map_err(context(format!("cannot load {}", module.display())))?;
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Sets the clock, and makes the random generator this machine's own.
pub(super) fn catch_up(arrival: &Arrival) -> io::Result<()> {
    let now = arrival.now.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    clock_settime(ClockId::Realtime, now.try_into().map_err(io::Error::other)?)?;
    // Kept open, since the workload can replace the device.
    static RANDOM: OnceLock<File> = OnceLock::new();
    let random = match RANDOM.get() {
        Some(random) => random,
        None => File::options()
            .write(true)
            .open("/dev/urandom")
            .map(|random| RANDOM.get_or_init(|| random))?,
    };
    // Credited, so that the first request for random bytes does not stall.
    let entropy = Entropy {
        bits: 256,
        bytes: 32,
        seed: arrival.seed,
    };
    for request in [RNDADDENTROPY, RNDRESEEDCRNG] {
        // SAFETY: the first request reads an `Entropy`, which outlives it, and the second reads nothing.
        if unsafe { libc::ioctl(random.as_raw_fd(), request, &raw const entropy) } != 0 {
            return Err(context("cannot seed the random generator")(io::Error::last_os_error()));
        }
    }
    Ok(())
}

/// Moves this process into the sandbox's root and cgroup. Returns its disks, and what counts its out-of-memory kills.
pub(super) fn furnish(furnishing: &Furnishing) -> io::Result<(Disk, Option<File>)> {
    let plain = MountFlags::NODEV;
    mount_new("/dev/vda", "/image", "ext4", plain | MountFlags::RDONLY, c"")?;
    mount_new(
        "/dev/vdb",
        "/own",
        "ext4",
        plain | MountFlags::NOATIME,
        c"noinit_itable",
    )?;
    ["/own/changes", "/own/work"].into_iter().try_for_each(fs::create_dir)?;
    mount_new(
        "overlay",
        "/new",
        "overlay",
        plain,
        c"lowerdir=/image/files,upperdir=/own/changes,workdir=/own/work,userxattr",
    )?;
    // Open for good: nothing leads there from the sandbox's root.
    let held = |folder| File::open(folder).map(|folder| Raw::os(format!("/proc/self/fd/{}", folder.into_raw_fd())));
    let mounted = RUNTIME_FOLDERS.map(Raw::os).into();
    let disk = Disk {
        written: held("/own/changes")?,
        image: held("/image/files")?,
        skeleton: None,
        mounted,
        sole_owner: None,
    };
    let oom_counter = join_cgroup(&furnishing.limits).map_err(context("cannot set the limits"))?;

    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    mount_new("proc", "/proc", "proc", plain, c"")?;
    // Or a request for more than this small machine has would fail, where other backends kill at the limit.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    // Root could otherwise halt the machine, or have the kernel run a program outside the limits.
    for part in ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"] {
        if fs::exists(part)? {
            rustix::mount::mount_bind(part, part)?;
            rustix::mount::mount_remount(part, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
    }
    // A bare kernel allows only 4,096.
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(MAX_OPEN_FILES),
            maximum: Some(MAX_OPEN_FILES),
        },
    )?;
    mount_new("sysfs", "/sys", "sysfs", plain | MountFlags::RDONLY, c"")?;
    make_devices(furnishing.shared_memory)?;
    rustix::system::sethostname(b"sandbox")?;
    sandkit_linux::interfaces::raise_loopback()?;
    Ok((disk, oom_counter))
}

fn join_cgroup(limits: &[(String, String)]) -> io::Result<Option<File>> {
    if limits.is_empty() {
        return Ok(None);
    }
    mount_new("none", "/cgroup", "cgroup2", MountFlags::empty(), c"")?;
    fs::write("/cgroup/cgroup.subtree_control", "+cpu +memory +pids")?;
    ["/cgroup/sandbox", "/cgroup/sandbox/agent", "/cgroup/sandbox/commands"]
        .into_iter()
        .try_for_each(fs::create_dir)?;
    for (file, value) in limits {
        if file != "cpu.max" {
            fs::write(format!("/cgroup/sandbox/{file}"), value)?;
            continue;
        }
        fs::write("/cgroup/sandbox/cgroup.subtree_control", "+cpu")?;
        fs::write("/cgroup/sandbox/commands/cpu.max", value)?;
        THROTTLED
            .set(
                File::options()
                    .write(true)
                    .open("/cgroup/sandbox/commands/cgroup.procs")?,
            )
            .ok();
    }
    fs::write("/cgroup/sandbox/agent/cgroup.procs", "0")?;
    File::open("/cgroup/sandbox/memory.events").map(Some)
}

/// Puts a shepherd, and so its commands, under the machine's CPU limit, if this is a machine and has one.
pub(crate) fn throttle(shepherd: Pid) -> io::Result<()> {
    THROTTLED
        .get()
        .map_or(Ok(()), |mut group| group.write_all(shepherd.to_string().as_bytes()))
}

/// Only the harmless ones: no disk, and no console.
fn make_devices(shared_memory: u64) -> io::Result<()> {
    mount_new("none", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755,size=1m")?;
    rustix::process::umask(Mode::empty());
    for (name, major, minor) in DEVICES {
        mknodat(
            CWD,
            format!("/dev/{name}"),
            FileType::CharacterDevice,
            Mode::from_raw_mode(0o666),
            makedev(major, minor),
        )?;
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));
    LINKS
        .into_iter()
        .try_for_each(|(name, target)| symlink(target, format!("/dev/{name}")))?;
    mount_new(
        "devpts",
        "/dev/pts",
        "devpts",
        MountFlags::empty(),
        c"ptmxmode=666,mode=620",
    )?;
    mount_new(
        "none",
        "/dev/shm",
        "tmpfs",
        MountFlags::NODEV,
        &CString::new(format!("size={shared_memory}"))?,
    )
}
