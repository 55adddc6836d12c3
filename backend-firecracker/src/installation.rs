//! Finds and checks what Firecracker needs of this host. Nothing here opens `/dev/kvm`.

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use sandkit_core::driver::Settings;
use sandkit_core::internal::Home;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use sandkit_host::{DiskTools, LocalRuntime, find_program};

use crate::kernel::Kernel;

const INSTALL_FIX: &str = "put the release's `firecracker` and `jailer` on PATH, or name one: firecracker?program=PATH";

#[derive(Debug)]
pub(crate) struct Installation {
    pub(crate) program: PathBuf,
    pub(crate) version: String,
    /// The jailer and the kernel may be missing, since a client of a running sandbox needs neither.
    pub(crate) jailer: Result<Option<PathBuf>>,
    pub(crate) kernel: Result<Kernel>,
    pub(crate) tools: DiskTools,
    pub(crate) default_memory: ByteSize,
    pub(crate) home: Home,
}

fn unavailable(message: impl Into<String>, fix: &str) -> Error {
    Error::new(ErrorKind::Unavailable, message).with_fix(fix)
}

impl Installation {
    /// Checks the host. The error lists everything that is missing, and not only the first thing.
    pub(crate) fn find(settings: &Settings, home: &Home) -> Result<Self> {
        let default_memory = settings.get("memory").map_or(Ok(ByteSize::gib(1)), str::parse)?;
        let checks_cpu = match settings.get("cpu_check") {
            None | Some("on") => true,
            Some("off") => false,
            Some(other) => {
                return Err(
                    Error::new(ErrorKind::InvalidInput, format!("`cpu_check` cannot be `{other}`"))
                        .with_fix("use on or off"),
                );
            }
        };
        let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let virtualisation = if checks_cpu && cfg!(target_arch = "x86_64") {
            require_virtualisation(&cpu)
        } else {
            Ok(())
        };
        let kvm = virtualisation.and_then(|()| require_kvm());
        let chosen = settings
            .get("program")
            .map(str::to_owned)
            .or(std::env::var("SANDKIT_FIRECRACKER").ok());
        let program = find_firecracker(chosen.as_deref());
        let jailer = program
            .as_ref()
            .map_or(Ok(None), |(path, _)| find_jailer(settings.get("jailer"), path));
        let kernel = Kernel::find(settings.get("kernel"), home);
        match (kvm, program, find_disk_tools()) {
            (Ok(()), Ok((program, version)), Ok(tools)) => Ok(Self {
                program,
                version,
                jailer,
                kernel,
                tools,
                default_memory,
                home: home.clone(),
            }),
            (kvm, program, tools) => Err(combine_errors(
                [kvm.err(), program.err(), jailer.err(), kernel.err(), tools.err()]
                    .iter()
                    .flatten(),
            )),
        }
    }

    /// Fails unless a new sandbox has all that it needs, and the state folder's file system suits a VM.
    pub(crate) fn require_ready(&self) -> Result<()> {
        let (jailer, kernel) = self.jailer_and_kernel()?;
        let state = self.home.state_folder(Self::NAME)?;
        let link = tempfile::Builder::new().make_in(&state, |link| std::fs::hard_link(kernel.vmlinux(), link));
        if link.is_err_and(|cause| cause.kind() == std::io::ErrorKind::CrossesDevices) {
            let message = "the state and cache folders are on two file systems, so each start would copy the image";
            return Err(unavailable(message, "set SANDKIT_HOME"));
        }
        if jailer.is_some()
            && statvfs(&state).is_ok_and(|file_system| file_system.f_flag.contains(StatVfsMountFlags::NODEV))
        {
            let message = format!(
                "the jailer makes devices in {}, which is mounted `nodev`",
                state.display()
            );
            return Err(unavailable(
                message,
                "set SANDKIT_HOME to another folder, or do without: firecracker?jailer=none",
            ));
        }
        Ok(())
    }

    /// The jailer and the kernel, for a new sandbox.
    pub(crate) fn jailer_and_kernel(&self) -> Result<(Option<&Path>, &Kernel)> {
        match (&self.jailer, &self.kernel) {
            (Ok(jailer), Ok(kernel)) => Ok((jailer.as_deref(), kernel)),
            (jailer, kernel) => Err(combine_errors(
                [jailer.as_ref().err(), kernel.as_ref().err()].into_iter().flatten(),
            )),
        }
    }
}

fn combine_errors<'a>(errors: impl Iterator<Item = &'a Error>) -> Error {
    let (causes, fixes): (Vec<_>, Vec<_>) = errors
        .map(|error| (error.message(), error.fix().unwrap_or_default()))
        .unzip();
    unavailable(causes.join("; "), &fixes.join("; "))
}

/// Some hosts have `/dev/kvm` though the CPU lacks virtualisation, and using the device may crash them.
fn require_virtualisation(cpuinfo: &str) -> Result<()> {
    let mut flags = cpuinfo
        .lines()
        .filter(|line| line.starts_with("flags"))
        .flat_map(str::split_whitespace);
    if flags.any(|flag| flag == "vmx" || flag == "svm") {
        return Ok(());
    }
    Err(unavailable(
        "the CPU reports neither vmx nor svm",
        "turn virtualisation on, in the firmware or for this virtual machine",
    ))
}

fn require_kvm() -> Result<()> {
    access("/dev/kvm", Access::READ_OK | Access::WRITE_OK).map_err(|cause| match cause {
        rustix::io::Errno::NOENT => unavailable("there is no /dev/kvm", "load the module kvm_intel or kvm_amd"),
        _ => unavailable("this user may not use /dev/kvm", "join the group `kvm`"),
    })
}

/// The real path of `firecracker`, and its version.
fn find_firecracker(chosen: Option<&str>) -> Result<(PathBuf, String)> {
    let program = find_program(chosen, "firecracker")
        .ok_or_else(|| unavailable("there is no `firecracker` on PATH", INSTALL_FIX))?;
    let cannot_run = |cause| unavailable(format!("cannot run {}: {cause}", program.display()), INSTALL_FIX);
    // The jailer names its folder after the real file.
    let real = program.canonicalize().map_err(cannot_run)?;
    let stdout = Command::new(&real)
        .arg("--version")
        .output()
        .map_err(cannot_run)?
        .stdout;
    let version = String::from_utf8_lossy(&stdout)
        .lines()
        .next()
        .filter(|line| line.starts_with("Firecracker v"))
        .map(str::to_owned);
    let version = version.ok_or_else(|| {
        unavailable(
            format!("{} does not report a version of Firecracker", program.display()),
            INSTALL_FIX,
        )
    })?;
    Ok((real, version))
}

/// The jailer to use. Root must use one unless `chosen` is `none`, and no other user can.
fn find_jailer(chosen: Option<&str>, firecracker: &Path) -> Result<Option<PathBuf>> {
    match (chosen, rustix::process::geteuid().is_root()) {
        (Some("none"), _) | (None, false) => return Ok(None),
        (Some(_), false) => {
            return Err(unavailable(
                "the jailer needs root",
                "run as root, or leave `jailer` out",
            ));
        }
        (_, true) => {}
    }
    // A release names the programs `firecracker-VERSION-ARCH` and `jailer-VERSION-ARCH`.
    let name = firecracker
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .replacen("firecracker", "jailer", 1);
    let sibling = firecracker.with_file_name(name);
    let found = if chosen.is_none() && sibling != firecracker && sibling.is_file() {
        Some(sibling)
    } else {
        find_program(chosen, "jailer")
    };
    let fix = "put it beside `firecracker`, or do without: firecracker?jailer=none";
    found
        .filter(|jailer| jailer.is_file())
        .map(Some)
        .ok_or_else(|| unavailable("there is no `jailer`, which root must use", fix))
}

fn find_disk_tools() -> Result<DiskTools> {
    // An ordinary user's PATH lacks these folders.
    let find = |name| {
        let in_sbin = ["/usr/sbin", "/sbin"]
            .into_iter()
            .map(|folder| Path::new(folder).join(name))
            .find(|path| path.is_file());
        find_program(None, name)
            .or(in_sbin)
            .ok_or_else(|| unavailable(format!("there is no `{name}`"), "install e2fsprogs"))
    };
    Ok(DiskTools {
        mke2fs: find("mke2fs")?,
        debugfs: find("debugfs")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cpus_own_flags_count() {
        let cases = [
            "flags\t: fpu svm sse",
            "flags\t: vmx",
            "flags\t: fpu svm_lock hypervisor",
            "model name\t: vmx",
            "",
        ];
        assert_eq!(
            cases.map(|cpu| require_virtualisation(cpu).is_ok()),
            [true, true, false, false, false]
        );
    }
}
