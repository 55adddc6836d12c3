//! Turns a spec into a machine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result};
use sandkit_host::{Launch, MemoryTerms, Start};
use sandkit_protocol::machine::{API_SOCKET, Booted, Furnishing, IMAGE_DISK, MEMORY, Machine, OWN_DISK, STATE};
use sandkit_protocol::plan::{Content, Transport};
use sandkit_protocol::wire::Raw;

use crate::api::{self, Size};
use crate::installation::Installation;
use crate::kernel::{Kernel, fingerprint};

/// The cache of machines that have only booted.
pub(crate) const BOOTED: &str = "booted-v1";
/// The jailer's name for every machine, since each has a folder of its own.
const JAIL_ID: &str = "vm";
const MAX_CPUS: u8 = 32;
/// What the guest's kernel gets besides the limit, with a 32nd of that for its page tables.
const KERNEL_MEMORY_MIB: u64 = 96;
/// It is sparse.
pub(crate) const DEFAULT_DISK: ByteSize = ByteSize::gib(32);
const PATIENCE: Duration = Duration::from_secs(120);
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// Each jailed monitor becomes a random user from here up, far from any that exists.
const FIRST_JAIL_USER: u32 = 0x6000_0000;

pub(crate) fn plan(installed: &Installation, mut start: Start) -> Result<Launch> {
    let image = start.image().map(Path::to_owned).ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "Firecracker has no default image, and cannot run `host`",
        )
        .with_fix("name an image, such as python:3.12")
    })?;
    let (jailer, kernel) = installed.for_starting()?;
    let terms = MemoryTerms::new(installed.version.clone(), None, None);
    let (saved, limits) = (start.take_memory(&terms, true)?, start.info.limits.clone());
    // Saved processes stay in a machine of the size that they had.
    let defaults = saved.as_ref().map_or_else(
        || defaults(installed, &limits),
        |saved| saved.source.default_limits.clone(),
    );
    let memory = limits.memory.or(defaults.memory).unwrap_or(installed.default_memory);
    start.info.default_limits = defaults;
    let (size, disk) = (size(&limits, memory)?, limits.disk.unwrap_or(DEFAULT_DISK));

    // As the jailer lays it out.
    let folder = Path::new(installed.program.file_name().unwrap_or_default())
        .join(JAIL_ID)
        .join("root");
    let mut contents: Vec<_> = folder
        .ancestors()
        .take(3)
        .map(|folder| Content::Folder(Raw::os(folder)))
        .collect();
    contents.reverse();
    let place = |name: &str| Raw::os(folder.join(name));
    let mut link = |name: &str, source: &Path| {
        contents.push(if name == OWN_DISK {
            Content::Duplicate
        } else {
            Content::Copy
        }(place(name), Raw::os(source)));
    };
    let (mut calls, mut cached) = (api::load(), None);
    if let Some(saved) = &saved {
        saved.files.iter().for_each(|(name, source)| link(name, source));
    } else {
        let (initramfs, booted) = booted(installed, kernel, &image, size, disk)?;
        link(IMAGE_DISK, &image);
        if [STATE, MEMORY].iter().all(|name| booted.join(name).exists()) {
            [STATE, MEMORY]
                .into_iter()
                .for_each(|name| link(name, &booted.join(name)));
            cached = Some(Booted::Load(Raw::os(booted)));
        } else {
            // Its removal may have been cut short.
            std::fs::remove_dir_all(&booted).ok();
            link(api::KERNEL, &kernel.program());
            link(api::INITRAMFS, &initramfs);
            (calls, cached) = (api::boot(size), Some(Booted::KeepAs(Raw::os(booted))));
        }
    }
    let owner = jailer
        .map(|_| getrandom::u32().map(|random| FIRST_JAIL_USER + (random >> 4)))
        .transpose();
    let owner =
        owner.map_err(|cause| Error::new(ErrorKind::Other, format!("the system gave no random bytes: {cause}")))?;
    let restore = start.root().restore.filter(|_| saved.is_none());
    let machine = Machine {
        format: saved
            .is_none()
            .then(|| format_command(installed, place(OWN_DISK), disk)),
        folder: Raw::os(&folder),
        owner,
        start: calls,
        save: api::save(),
        resume: api::resume(),
        booted: cached,
        patience: PATIENCE,
        furnishing: Furnishing {
            limits: cgroup_settings(&limits, memory),
            shared_memory: memory.as_u64() / 2,
            restore,
        },
    };
    let (argv, confinement) = (
        command_line(installed, &start.folder, jailer.zip(owner)),
        start.confinement(false)?,
    );
    let mut launch = start.launch(argv, confinement)?;
    let plan = &mut launch.plan;
    (plan.contents, plan.transport, plan.machine) = (contents, Transport::Vsock, Some(machine));
    // The guest's own kernel enforces the limits.
    (plan.cgroups, plan.oom_counter) = (Vec::new(), None);
    (launch.record.disk, launch.record.memory) = (None, Some(terms));
    Ok(launch)
}

/// A machine always has a size, whatever the spec sets.
fn defaults(installed: &Installation, set: &Limits) -> Limits {
    let mut defaults = Limits::default();
    defaults.memory = set.memory.is_none().then_some(installed.default_memory);
    defaults.cpus = set.cpus.is_none().then_some(1.0);
    defaults.disk = set.disk.is_none().then_some(DEFAULT_DISK);
    defaults
}

fn size(limits: &Limits, memory: ByteSize) -> Result<Size> {
    let wanted = limits.cpus.unwrap_or(1.0);
    let cpus = (1..=MAX_CPUS).find(|cpus| f64::from(*cpus) >= wanted).ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            format!("`cpus` is {wanted}, and Firecracker has at most {MAX_CPUS}"),
        )
        .with_fix("lower it")
    })?;
    let mib = memory.as_u64().div_ceil(1 << 20);
    Ok(Size {
        cpus,
        memory_mib: (mib + mib / 32 + KERNEL_MEMORY_MIB)
            .next_multiple_of(2)
            .try_into()
            .unwrap_or(isize::MAX),
    })
}

/// The initramfs, and where a machine that has booted from it with these devices is kept.
fn booted(
    installed: &Installation,
    kernel: &Kernel,
    image: &Path,
    size: Size,
    disk: ByteSize,
) -> Result<(PathBuf, PathBuf)> {
    let cache = installed.home.cache_folder(BOOTED)?;
    let find = || {
        let initramfs = kernel.initramfs()?;
        // A saved machine suits only the CPU and the host kernel that it ran on.
        let host = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
        let cpu = std::fs::read_to_string("/proc/cpuinfo")?
            .lines()
            .find(|line| line.starts_with("flags") || line.starts_with("Features"))
            .map(str::to_owned);
        let key = fingerprint(
            &[&installed.program, &initramfs, image],
            (api::boot(size), disk, host, cpu),
        )?;
        Ok((initramfs, cache.join(key)))
    };
    find().map_err(|cause| Error::io("cannot prepare the guest's kernel", cause))
}

fn format_command(installed: &Installation, disk: Raw, size: ByteSize) -> Vec<Raw> {
    // Nothing has to survive a crash of the guest.
    let options = "-q -t ext4 -b 4096 -m 0 -i 16384 -O ^has_journal,^resize_inode,sparse_super2 \
                   -E lazy_itable_init=1,nodiscard,num_backup_sb=0";
    [Raw::os(&installed.tools.mke2fs)]
        .into_iter()
        .chain(options.split(' ').map(Raw::os))
        .chain([disk, Raw::os(format!("{}k", size.as_u64() >> 10))])
        .collect()
}

fn cgroup_settings(limits: &Limits, memory: ByteSize) -> Vec<(String, String)> {
    let settings = [
        ("memory.max", Some(memory.as_u64().to_string())),
        (
            "cpu.max",
            limits
                .cpus
                .map(|cores| format!("{:.0} {CPU_PERIOD_MICROS}", cores * CPU_PERIOD_MICROS)),
        ),
        ("pids.max", limits.pids.map(|limit| limit.to_string())),
    ];
    settings
        .into_iter()
        .filter_map(|(file, value)| Some((file.to_owned(), value?)))
        .collect()
}

fn command_line(installed: &Installation, folder: &Path, jail: Option<(&Path, u32)>) -> Vec<Raw> {
    let mut argv = Vec::new();
    match jail.map(|(jailer, id)| (jailer, id.to_string())) {
        Some((jailer, id)) => {
            argv.extend(
                [
                    jailer,
                    "--exec-file".as_ref(),
                    &installed.program,
                    "--chroot-base-dir".as_ref(),
                    folder,
                ]
                .map(Raw::os),
            );
            argv.extend(["--id", JAIL_ID, "--uid", &id, "--gid", &id, "--"].map(Raw::os));
        }
        None => argv.push(Raw::os(&installed.program)),
    }
    argv.extend(["--api-sock", API_SOCKET, "--level", "Error"].map(Raw::os));
    argv
}
