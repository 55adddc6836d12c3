//! What a sandbox runs and uses.

use std::time::Duration;

use crate::driver::UsageRequest;
use crate::{ByteSize, Capability, Result, Sandbox};

/// A sandbox at one moment, as its guest reports it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Usage {
    /// The CPU time of all its processes so far, those that have ended included.
    pub cpu: Duration,
    /// The sum of its live processes' resident memory, in which a shared page counts for each.
    pub memory: ByteSize,
    /// Every live process of the workload, by pid.
    pub processes: Vec<ProcessUsage>,
}

impl Usage {
    /// Sums the memory of `processes`.
    pub fn new(cpu: Duration, processes: Vec<ProcessUsage>) -> Self {
        let memory = processes
            .iter()
            .map(|process| process.memory.as_u64())
            .fold(0, u64::saturating_add);
        Self {
            cpu,
            memory: ByteSize::bytes(memory),
            processes,
        }
    }
}

/// One live process.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ProcessUsage {
    /// Its pid inside the sandbox.
    pub pid: u32,
    /// Its arguments, joined by spaces and cut to 1 KiB. The workload chooses them, so escape them for display.
    pub command: String,
    /// Its own CPU time.
    pub cpu: Duration,
    /// Its resident memory.
    pub memory: ByteSize,
}

impl ProcessUsage {
    /// With these figures.
    pub fn new(pid: u32, command: String, cpu: Duration, memory: ByteSize) -> Self {
        Self {
            pid,
            command,
            cpu,
            memory,
        }
    }
}

impl Sandbox {
    /// Its live processes, whoever started them, and the CPU time and memory that it has used.
    pub async fn usage(&self) -> Result<Usage> {
        self.call("usage", async {
            self.capabilities().require(Capability::Usage, "`usage`")?;
            self.driver().usage(UsageRequest::new()).await
        })
        .await
    }
}
