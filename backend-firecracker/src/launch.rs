//! Plans a sandbox on Firecracker: the VM's size, its files, and the API calls that start it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result, Spec};
use sandkit_host::{
    CgroupPlan, CpuLimitOnRestore, GuestKernel, MemorySnapshotConfig, RuntimePlan, SavedMemory, SpawnContext,
};
use sandkit_protocol::plan::{PlannedEntry, Transport};
use sandkit_protocol::vm::{
    API_SOCKET, ApiCall, BootSnapshot, IMAGE_DISK, MEMORY_FILE, STATE_FILE, VmPlan, VmSetup, WRITABLE_DISK,
};
use sandkit_protocol::wire::ByteString;

use crate::api::{self, VmSize};
use crate::installation::Installation;
use crate::kernel::{Kernel, fingerprint};

/// The cache of boot snapshots: VMs that were saved right after booting, which later spawns load.
pub(crate) const BOOT_SNAPSHOT_CACHE: &str = "booted-v1";
/// The size of the writable disk, which is a sparse file.
pub(crate) const DEFAULT_DISK: ByteSize = ByteSize::gib(32);
/// The id that the jailer gets. Every VM can have the same id, since each has a chroot base of its own.
const JAIL_ID: &str = "vm";
/// Each jailed VMM runs as a random uid from here up, far from any real user's.
const FIRST_JAIL_UID: u32 = 0x6000_0000;
const JAIL_UID_COUNT: u32 = 1 << 28;
const MAX_CPUS: u8 = 32;
/// What the guest's kernel gets besides the memory limit.
const KERNEL_MEMORY_MIB: u64 = 96;
/// The guest's kernel also gets one part in this many of the limit, for its page tables.
const PAGE_TABLE_RATIO: u64 = 32;
/// How long the VMM and the guest may take to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
const CPU_PERIOD_MICROS: f64 = 100_000.0;

pub(crate) fn plan(installation: &Installation, context: &SpawnContext) -> Result<RuntimePlan> {
    let image = context.image().ok_or_else(no_image_error)?;
    let (jailer, kernel) = installation.jailer_and_kernel()?;
    let memory_config = MemorySnapshotConfig::new(installation.version.clone(), None, None);
    let saved_memory = context.saved_memory(&memory_config, CpuLimitOnRestore::Fixed)?;

    let limits = &context.info.limits;
    let default_limits = match saved_memory {
        // Saved processes stay in a VM of the size that they had.
        Some(saved) => saved.source.default_limits.clone(),
        None => default_limits(installation, limits),
    };
    let memory = limits
        .memory
        .or(default_limits.memory)
        .unwrap_or(installation.default_memory);
    let size = vm_size(limits, memory)?;
    let disk_size = limits.disk.unwrap_or(DEFAULT_DISK);

    let vmm_folder = vmm_folder(installation);
    let source = match saved_memory {
        Some(saved) => VmSource::clone_of(saved),
        None => VmSource::fresh(installation, kernel, image, size, disk_size)?,
    };
    let jail = jailer.map(Jail::with_random_uid).transpose()?;
    // A clone's writable disk is a copy of its source's, so the disk needs neither formatting nor a layer.
    let (format_disk, restore_options) = match saved_memory {
        Some(_) => (None, None),
        None => (
            Some(format_command(installation, &vmm_folder.join(WRITABLE_DISK), disk_size)),
            context.restore_options(),
        ),
    };
    let vm = VmPlan {
        folder: ByteString::from_os_str(&vmm_folder),
        jail_uid: jail.as_ref().map(|jail| jail.uid),
        format_command: format_disk,
        start: source.start_calls,
        save: api::save(),
        resume: api::resume(),
        boot_snapshot: source.boot_snapshot,
        timeout: ANSWER_TIMEOUT,
        setup: VmSetup {
            limits: guest_cgroup_settings(limits, memory),
            shared_memory: memory.as_u64() / 2,
            restore: restore_options,
        },
    };
    Ok(RuntimePlan {
        contents: contents(&vmm_folder, &source.files),
        // The guest's own kernel enforces the limits.
        cgroups: CgroupPlan::default(),
        argv: command_line(installation, &context.folder, jail),
        transport: Transport::Vsock,
        checkpoint_commands: None,
        vm: Some(vm),
        confinement: context.confinement(GuestKernel::Linux)?,
        layer_folders: None,
        memory_snapshots: Some(memory_config),
        default_limits,
        caveats: Vec::new(),
    })
}

/// What [`plan`] would refuse in `spec`, on any host.
pub(crate) fn refusals(spec: &Spec) -> Vec<Error> {
    let mut refusals = Vec::new();
    // Saved files bring their own image's name.
    if spec.get_origin().is_none() && spec.get_image().is_none_or(|image| image == "host") {
        refusals.push(no_image_error());
    }
    let limits = spec.get_limits();
    refusals.extend(vm_size(&limits, limits.memory.unwrap_or(ByteSize::bytes(0))).err());
    refusals
}

fn no_image_error() -> Error {
    let message = "Firecracker has no default image, and cannot run `host`";
    Error::new(ErrorKind::Unsupported, message).with_fix("name an image, such as python:3.12")
}

/// What a VM starts from: saved memory, a boot snapshot, or a kernel.
struct VmSource {
    /// Each file's name in the VMM's folder, and its source.
    files: Vec<(String, PathBuf)>,
    start_calls: Vec<ApiCall>,
    boot_snapshot: Option<BootSnapshot>,
}

impl VmSource {
    fn clone_of(saved: &SavedMemory) -> Self {
        Self {
            files: saved.files.clone(),
            start_calls: api::load(),
            boot_snapshot: None,
        }
    }

    /// Loads the boot snapshot for these devices if there is one. Otherwise boots, and has the keeper save one.
    fn fresh(
        installation: &Installation,
        kernel: &Kernel,
        image: &Path,
        size: VmSize,
        disk_size: ByteSize,
    ) -> Result<Self> {
        let cache = installation.home.cache_folder(BOOT_SNAPSHOT_CACHE)?;
        let cannot_prepare = |cause| Error::io("cannot prepare the guest's kernel", cause);
        let initramfs = kernel.initramfs().map_err(cannot_prepare)?;
        let key = boot_snapshot_key(&[&installation.program, &initramfs, image], size, disk_size);
        let snapshot = cache.join(key.map_err(cannot_prepare)?);

        let mut files = vec![(IMAGE_DISK.to_owned(), image.to_owned())];
        let snapshot_files = [STATE_FILE, MEMORY_FILE].map(|name| (name.to_owned(), snapshot.join(name)));
        if snapshot_files.iter().all(|(_, path)| path.exists()) {
            tracing::debug!(?snapshot, "the VM will be loaded from a boot snapshot");
            files.extend(snapshot_files);
            return Ok(Self {
                files,
                start_calls: api::load(),
                boot_snapshot: Some(BootSnapshot::LoadFrom(ByteString::from_os_str(snapshot))),
            });
        }
        tracing::debug!(kernel = ?kernel.name, "the VM will boot, since there is no boot snapshot for it");
        // An interrupted removal may have left half a snapshot. Usually there is no such folder.
        std::fs::remove_dir_all(&snapshot).ok();
        files.push((api::KERNEL.to_owned(), kernel.vmlinux()));
        files.push((api::INITRAMFS.to_owned(), initramfs));
        Ok(Self {
            files,
            start_calls: api::boot(size),
            boot_snapshot: Some(BootSnapshot::SaveTo(ByteString::from_os_str(snapshot))),
        })
    }
}

/// A saved VM suits only the same `files` and devices, on the same CPU and host kernel.
fn boot_snapshot_key(files: &[&Path], size: VmSize, disk_size: ByteSize) -> std::io::Result<String> {
    let host_kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cpuinfo = std::fs::read_to_string("/proc/cpuinfo")?;
    let cpu_features = cpuinfo
        .lines()
        .find(|line| line.starts_with("flags") || line.starts_with("Features"));
    fingerprint(files, (api::boot(size), disk_size, host_kernel, cpu_features))
}

/// The jailer, and the uid and gid as which it runs the VMM.
struct Jail<'a> {
    jailer: &'a Path,
    uid: u32,
}

impl<'a> Jail<'a> {
    fn with_random_uid(jailer: &'a Path) -> Result<Self> {
        let random = getrandom::u32()
            .map_err(|cause| Error::new(ErrorKind::Other, format!("the system gave no random bytes: {cause}")))?;
        let uid = FIRST_JAIL_UID + random % JAIL_UID_COUNT;
        Ok(Self { jailer, uid })
    }
}

/// The VMM's folder in the sandbox's folder. It is where the jailer makes its chroot, with or without a jailer.
fn vmm_folder(installation: &Installation) -> PathBuf {
    let program_name = installation.program.file_name().unwrap_or_default();
    Path::new(program_name).join(JAIL_ID).join("root")
}

/// The VMM's folder with its parents, and the `files` in it.
fn contents(vmm_folder: &Path, files: &[(String, PathBuf)]) -> Vec<PlannedEntry> {
    let mut contents = Vec::new();
    let mut folder = PathBuf::new();
    for component in vmm_folder.components() {
        folder.push(component);
        contents.push(PlannedEntry::Folder(ByteString::from_os_str(&folder)));
    }
    for (name, source) in files {
        let target = ByteString::from_os_str(vmm_folder.join(name));
        // The VM writes to its own disk, so that one file cannot be a hard link.
        contents.push(if name == WRITABLE_DISK {
            PlannedEntry::SparseCopy(target, ByteString::from_os_str(source))
        } else {
            PlannedEntry::LinkOrCopy(target, ByteString::from_os_str(source))
        });
    }
    contents
}

/// A VM always has a size, so it has a default for each of these limits that `requested` leaves out.
fn default_limits(installation: &Installation, requested: &Limits) -> Limits {
    let mut defaults = Limits::default();
    defaults.memory = requested.memory.is_none().then_some(installation.default_memory);
    defaults.cpus = requested.cpus.is_none().then_some(1.0);
    defaults.disk = requested.disk.is_none().then_some(DEFAULT_DISK);
    defaults
}

fn vm_size(limits: &Limits, memory: ByteSize) -> Result<VmSize> {
    let requested = limits.cpus.unwrap_or(1.0);
    let Some(cpus) = (1..=MAX_CPUS).find(|cpus| f64::from(*cpus) >= requested) else {
        let message = format!("`cpus` is {requested}, and Firecracker has at most {MAX_CPUS}");
        return Err(Error::new(ErrorKind::Unsupported, message).with_fix("lower it"));
    };
    let workload_mib = memory.as_u64().div_ceil(1 << 20);
    let total_mib = (workload_mib + workload_mib / PAGE_TABLE_RATIO + KERNEL_MEMORY_MIB).next_multiple_of(2);
    Ok(VmSize {
        cpus,
        memory_mib: total_mib.try_into().unwrap_or(isize::MAX),
    })
}

fn format_command(installation: &Installation, disk: &Path, size: ByteSize) -> Vec<ByteString> {
    // The file system has no journal and no backup superblocks, since nothing has to survive a crash of the guest.
    let options = "-q -t ext4 -b 4096 -m 0 -i 16384 -O ^has_journal,^resize_inode,sparse_super2 \
                   -E lazy_itable_init=1,nodiscard,num_backup_sb=0";
    let mut argv = vec![ByteString::from_os_str(&installation.tools.mke2fs)];
    argv.extend(options.split(' ').map(ByteString::from_os_str));
    argv.push(ByteString::from_os_str(disk));
    argv.push(ByteString::from_os_str(format!("{}k", size.as_u64() / 1024)));
    argv
}

/// The files and values of the workload's cgroup, in the guest's own kernel.
fn guest_cgroup_settings(limits: &Limits, memory: ByteSize) -> Vec<(String, String)> {
    let mut settings = vec![("memory.max".to_owned(), memory.as_u64().to_string())];
    if let Some(cores) = limits.cpus {
        let quota = format!("{:.0} {CPU_PERIOD_MICROS}", cores * CPU_PERIOD_MICROS);
        settings.push(("cpu.max".to_owned(), quota));
    }
    if let Some(pids) = limits.pids {
        settings.push(("pids.max".to_owned(), pids.to_string()));
    }
    settings
}

fn command_line(installation: &Installation, sandbox_folder: &Path, jail: Option<Jail>) -> Vec<ByteString> {
    let mut argv = Vec::new();
    match jail {
        Some(Jail { jailer, uid }) => {
            let uid = uid.to_string();
            argv.push(ByteString::from_os_str(jailer));
            argv.extend([
                ByteString::from_os_str("--exec-file"),
                ByteString::from_os_str(&installation.program),
            ]);
            argv.extend([
                ByteString::from_os_str("--chroot-base-dir"),
                ByteString::from_os_str(sandbox_folder),
            ]);
            argv.extend(["--id", JAIL_ID, "--uid", &uid, "--gid", &uid, "--"].map(ByteString::from_os_str));
        }
        None => argv.push(ByteString::from_os_str(&installation.program)),
    }
    argv.extend(["--api-sock", API_SOCKET, "--level", "Error"].map(ByteString::from_os_str));
    argv
}
