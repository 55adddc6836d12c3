//! Describes the machine that a benchmark runs on, and reads its memory use.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Machine {
    cpu: String,
    cores: usize,
    memory_bytes: Option<u64>,
    system: String,
    /// Whether QEMU emulates the CPU in software.
    pub(super) emulated: bool,
}

/// The value of the line `KEY: value` or `KEY="value"` in `file`.
fn read_field(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let (_, value) = text
        .lines()
        .filter_map(|line| line.split_once([':', '=']))
        .find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches('"').into())
}

fn meminfo_bytes(key: &str) -> Option<u64> {
    let kib: u64 = read_field("/proc/meminfo", key)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kib * 1024)
}

/// The bytes that processes and the kernel hold, without the page cache.
///
/// `MemAvailable` would not do, because it misses the free pages on the per-CPU lists.
pub(crate) fn used_memory() -> Option<u64> {
    ["AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu"]
        .into_iter()
        .map(meminfo_bytes)
        .sum()
}

fn is_emulated() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        // This CPUID leaf holds the hypervisor's signature, which is `TCGTCGTCGTCG` under QEMU's emulation.
        const HYPERVISOR_LEAF: u32 = 0x4000_0000;
        std::arch::x86_64::__cpuid(HYPERVISOR_LEAF).ebx.to_le_bytes() == *b"TCGT"
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Machine {
    pub(super) fn current() -> Self {
        let names = rustix::system::uname();
        let [kernel, release, architecture] =
            [names.sysname(), names.release(), names.machine()].map(|name| name.to_string_lossy());
        let distribution = read_field("/etc/os-release", "PRETTY_NAME")
            .map(|name| format!("{name}, "))
            .unwrap_or_default();
        Self {
            cpu: read_field("/proc/cpuinfo", "model name").unwrap_or_else(|| architecture.into()),
            cores: std::thread::available_parallelism().map_or(1, Into::into),
            memory_bytes: meminfo_bytes("MemTotal"),
            system: format!("{distribution}{kernel} {release}"),
            emulated: is_emulated(),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}, ", self.cores, self.cpu)?;
        if let Some(bytes) = self.memory_bytes {
            write!(f, "{:.0} GiB, ", bytes as f64 / f64::from(1 << 30))?;
        }
        f.write_str(&self.system)
    }
}
