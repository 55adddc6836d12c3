//! Turns a freshly booted VM into a sandbox: drivers, clock, mounts, cgroups and devices.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::symlink;
use std::sync::OnceLock;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::time::{ClockId, clock_settime};
use sandkit_linux::context;
use sandkit_protocol::layer::{LayerFolders, RUNTIME_FOLDERS};
use sandkit_protocol::vm::{MODULES_FOLDER, VmHello, VmSetup};
use sandkit_protocol::wire::ByteString;

use crate::process::vm_cpu_cgroup;
use crate::system;

/// The character devices to create, each with its major and minor number.
const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];
/// The symbolic links to create in `/dev`, each with its target.
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
/// The kernel's default hard limit is only 4,096 open files.
const MAX_OPEN_FILES: u64 = 1 << 20;
const CPU_LIMIT_FILE: &str = "cpu.max";
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// `/dev/urandom`, which stays open since the workload can replace the device node.
static RANDOM_DEVICE: OnceLock<File> = OnceLock::new();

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

/// Loads the kernel modules in the initramfs, and deletes each file to free its memory.
pub(super) fn load_drivers() -> io::Result<()> {
    mount_new("none", "/dev", "devtmpfs", MountFlags::empty(), c"")?;
    let mut modules = fs::read_dir(MODULES_FOLDER)?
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

/// Sets the clock, and reseeds the random generator so that this VM shares its state with no other clone.
pub(super) fn set_clock_and_seed(hello: &VmHello) -> io::Result<()> {
    let now = hello.now.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    clock_settime(ClockId::Realtime, now.try_into().map_err(io::Error::other)?)?;
    let random = match RANDOM_DEVICE.get() {
        Some(device) => device,
        None => {
            let device = File::options().write(true).open("/dev/urandom")?;
            RANDOM_DEVICE.get_or_init(|| device)
        }
    };
    // The seed is credited as entropy, so that the first request for random bytes does not block.
    let entropy = Entropy {
        bits: 256,
        bytes: 32,
        seed: hello.seed,
    };
    for request in [RNDADDENTROPY, RNDRESEEDCRNG] {
        // SAFETY: the first request reads an `Entropy`, which outlives it, and the second reads nothing.
        if unsafe { libc::ioctl(random.as_raw_fd(), request, &raw const entropy) } != 0 {
            return Err(context("cannot seed the random generator")(io::Error::last_os_error()));
        }
    }
    Ok(())
}

/// Moves this process into the sandbox's root and cgroup. Returns the overlay, and the file that counts OOM kills.
pub(super) fn enter_sandbox(setup: &VmSetup) -> io::Result<(LayerFolders, Option<File>)> {
    let layer_folders = mount_overlay()?;
    let oom_counter = join_cgroup(&setup.limits).map_err(context("cannot set the limits"))?;

    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    mount_proc()?;
    let open_files = Some(MAX_OPEN_FILES);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: open_files,
            maximum: open_files,
        },
    )?;
    mount_new("sysfs", "/sys", "sysfs", MountFlags::NODEV | MountFlags::RDONLY, c"")?;
    if oom_counter.is_some() {
        system::mount_cgroup_v2()?;
    }
    make_devices(setup.shared_memory)?;
    sandkit_linux::interfaces::enable_loopback()?;
    Ok((layer_folders, oom_counter))
}

/// Mounts the writable disk over the image's disk, at `/new`.
fn mount_overlay() -> io::Result<LayerFolders> {
    let no_devices = MountFlags::NODEV;
    mount_new("/dev/vda", "/image", "ext4", no_devices | MountFlags::RDONLY, c"")?;
    mount_new(
        "/dev/vdb",
        "/own",
        "ext4",
        no_devices | MountFlags::NOATIME,
        c"noinit_itable",
    )?;
    fs::create_dir("/own/changes")?;
    fs::create_dir("/own/work")?;
    let options = c"lowerdir=/image/files,upperdir=/own/changes,workdir=/own/work,userxattr";
    mount_new("overlay", "/new", "overlay", no_devices, options)?;
    Ok(LayerFolders {
        written: keep_open("/own/changes")?,
        image: keep_open("/image/files")?,
        mount_points: RUNTIME_FOLDERS.map(ByteString::from_os_str).into(),
        ..LayerFolders::default()
    })
}

/// Opens `folder` for good, and returns a path that still leads to it after the `chroot`.
fn keep_open(folder: &str) -> io::Result<ByteString> {
    let fd = File::open(folder)?.into_raw_fd();
    Ok(ByteString::from_os_str(format!("/proc/self/fd/{fd}")))
}

fn mount_proc() -> io::Result<()> {
    mount_new("proc", "/proc", "proc", MountFlags::NODEV, c"")?;
    // Otherwise an allocation larger than this small VM would fail, whereas other backends kill at the limit.
    fs::write("/proc/sys/vm/overcommit_memory", "1")?;
    system::allow_ping_and_low_ports()?;
    // Root could otherwise halt the VM, or have the kernel run a program outside the limits.
    for path in ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus"] {
        if fs::exists(path)? {
            rustix::mount::mount_bind(path, path)?;
            rustix::mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
    }
    Ok(())
}

/// Creates and joins the sandbox's cgroup, if there are any limits. Returns the file that counts OOM kills.
///
/// The CPU limit covers only the commands: see [`vm_cpu_cgroup`].
fn join_cgroup(limits: &[(String, String)]) -> io::Result<Option<File>> {
    if limits.is_empty() {
        return Ok(None);
    }
    mount_new("none", "/cgroup", "cgroup2", MountFlags::empty(), c"")?;
    fs::write("/cgroup/cgroup.subtree_control", "+cpu +memory +pids")?;
    for cgroup in ["/cgroup/sandbox", "/cgroup/sandbox/agent", "/cgroup/sandbox/commands"] {
        fs::create_dir(cgroup)?;
    }
    fs::write("/cgroup/sandbox/cgroup.subtree_control", "+cpu +memory +pids")?;
    let mut cgroup_of_commands = "/cgroup/sandbox/agent";
    if limits.iter().any(|(file, _)| file == CPU_LIMIT_FILE) {
        cgroup_of_commands = "/cgroup/sandbox/commands";
        vm_cpu_cgroup::use_cgroup("/cgroup/sandbox/commands/cgroup.procs")?;
    }
    for (file, value) in limits {
        // Programs read the limits from their own cgroup, which therefore repeats its parent's.
        fs::write(format!("{cgroup_of_commands}/{file}"), value)?;
        if file != CPU_LIMIT_FILE {
            fs::write(format!("/cgroup/sandbox/{file}"), value)?;
        }
    }
    // The cgroup that a process is in when it makes a cgroup namespace is that namespace's root.
    fs::write(format!("{cgroup_of_commands}/cgroup.procs"), "0")?;
    // SAFETY: only `CLONE_FILES` can make `unshare` unsound.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWCGROUP) }?;
    fs::write("/cgroup/sandbox/agent/cgroup.procs", "0")?;
    File::open("/cgroup/sandbox/memory.events").map(Some)
}

/// Creates a `/dev` with only the harmless devices: no disk, and no console.
fn make_devices(shared_memory: u64) -> io::Result<()> {
    mount_new("none", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755,size=64m")?;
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
    for (name, target) in LINKS {
        symlink(target, format!("/dev/{name}"))?;
    }
    mount_new(
        "devpts",
        "/dev/pts",
        "devpts",
        MountFlags::empty(),
        c"ptmxmode=666,mode=620,gid=5",
    )?;
    mount_new(
        "none",
        "/dev/shm",
        "tmpfs",
        MountFlags::NODEV,
        &CString::new(format!("size={shared_memory}"))?,
    )
}
