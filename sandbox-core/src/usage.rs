//! A sandbox's live processes, and the CPU time and memory that they use.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::driver::UsageRequest;
use crate::redact::Redacted;
use crate::{ByteSize, Capability, Result, Sandbox};

/// A sandbox's resource usage at one moment, as the guest reports it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// The CPU time of all the sandbox's processes so far, including those that have ended.
    #[serde(rename = "cpu_ms", with = "crate::serialized::milliseconds")]
    pub cpu: Duration,
    /// The sum of the live processes' resident memory. A shared page counts once for each process.
    pub memory: ByteSize,
    /// Every live process of the workload, by pid.
    pub processes: Vec<ProcessUsage>,
}

impl Usage {
    /// A usage whose memory is the sum over `processes`.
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
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessUsage {
    /// The process's pid inside the sandbox.
    pub pid: u32,
    /// The process's arguments, joined by spaces and cut to 1 KiB. The workload chooses them, so escape them for
    /// display. `Debug` hides them.
    pub command: String,
    /// The process's own CPU time.
    #[serde(rename = "cpu_ms", with = "crate::serialized::milliseconds")]
    pub cpu: Duration,
    /// The process's resident memory.
    pub memory: ByteSize,
}

impl ProcessUsage {
    /// Describes the process `pid`.
    pub fn new(pid: u32, command: String, cpu: Duration, memory: ByteSize) -> Self {
        Self {
            pid,
            command,
            cpu,
            memory,
        }
    }
}

impl fmt::Debug for ProcessUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessUsage")
            .field("pid", &self.pid)
            .field("command", &Redacted::new(&self.command))
            .field("cpu", &self.cpu)
            .field("memory", &self.memory)
            .finish()
    }
}

impl Sandbox {
    /// Reports the sandbox's live processes, whoever started them, and the CPU time and memory that the sandbox has
    /// used.
    pub async fn usage(&self) -> Result<Usage> {
        self.call("usage", async {
            self.capabilities().require(Capability::Usage, "`usage`")?;
            self.driver().usage(UsageRequest::new()).await
        })
        .await
    }
}
