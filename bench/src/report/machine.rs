//! What a benchmark ran on.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Machine {
    cpu: String,
    cores: usize,
    memory_bytes: Option<u64>,
    system: String,
    /// Whether QEMU emulates it in software.
    pub(super) emulated: bool,
}

/// The value of a line such as `KEY: value`.
fn field(file: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text
        .lines()
        .filter_map(|line| line.split_once([':', '=']))
        .find(|(name, _)| name.trim() == key)?
        .1;
    Some(value.trim().trim_matches('"').into())
}

fn memory(key: &str) -> Option<u64> {
    Some(field("/proc/meminfo", key)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
}

/// What processes and the kernel hold, with no file's cache. `MemAvailable` misses the pages that each CPU keeps at hand.
pub(crate) fn used_memory() -> Option<u64> {
    ["AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu"]
        .into_iter()
        .map(memory)
        .sum()
}

fn is_emulated() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        const HYPERVISOR_NAME: u32 = 0x4000_0000;
        std::arch::x86_64::__cpuid(HYPERVISOR_NAME).ebx.to_le_bytes() == *b"TCGT"
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Machine {
    pub(super) fn this() -> Self {
        let names = rustix::system::uname();
        let [kernel, release, architecture] =
            [names.sysname(), names.release(), names.machine()].map(|name| name.to_string_lossy());
        let distribution = field("/etc/os-release", "PRETTY_NAME")
            .map(|name| format!("{name}, "))
            .unwrap_or_default();
        Self {
            cpu: field("/proc/cpuinfo", "model name").unwrap_or_else(|| architecture.into()),
            cores: std::thread::available_parallelism().map_or(1, Into::into),
            memory_bytes: memory("MemTotal"),
            system: format!("{distribution}{kernel} {release}"),
            emulated: is_emulated(),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}, ", self.cores, self.cpu)?;
        self.memory_bytes
            .iter()
            .try_for_each(|bytes| write!(f, "{:.0} GiB, ", *bytes as f64 / f64::from(1 << 30)))?;
        f.write_str(&self.system)
    }
}
