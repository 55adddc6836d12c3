//! Divides a sandbox's memory limit between its files and its commands.

use sandkit_core::{ByteSize, Limits};

const DEFAULT_MEMORY: ByteSize = ByteSize::gib(2);

/// The limits that follow from a sandbox's `memory` and `disk` settings.
#[derive(Debug, Clone, Copy)]
pub(crate) struct MemoryBudget {
    /// The sandbox's memory limit, in bytes.
    pub(crate) memory: u64,
    /// The bytes that all files together may take.
    pub(crate) files: u64,
    /// The bytes of data that one command may hold. The interpreter keeps several copies, as bytes and as text.
    pub(crate) data: u64,
    /// The bytes that one command's variables may take. Each expansion copies a variable.
    pub(crate) variables: u64,
    /// The maximum number of arguments, and also of variables. Each costs far more memory than its text.
    pub(crate) words: u64,
}

impl MemoryBudget {
    pub(crate) fn of(limits: &Limits) -> Self {
        let memory = limits.memory.unwrap_or(DEFAULT_MEMORY).as_u64();
        let files = limits.disk.map_or(u64::MAX, ByteSize::as_u64).min(memory / 2);
        Self {
            memory,
            files,
            data: memory / 8,
            variables: memory / 32,
            words: memory / 1024,
        }
    }

    /// The values in force for the limits that `requested` leaves unset.
    pub(crate) fn defaults(self, requested: &Limits) -> Limits {
        let mut defaults = Limits::default();
        if requested.memory.is_none() {
            defaults.memory = Some(ByteSize::bytes(self.memory));
        }
        if requested.disk.is_none() {
            defaults.disk = Some(ByteSize::bytes(self.files));
        }
        defaults
    }
}
