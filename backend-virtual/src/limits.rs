//! How a sandbox's memory is shared out.

use sandkit_core::{ByteSize, Limits};

const DEFAULT_MEMORY: ByteSize = ByteSize::gib(2);

/// The limits in force, in bytes unless they say otherwise.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shares {
    pub(crate) memory: u64,
    /// For all files together.
    pub(crate) files: u64,
    /// For the data that one command handles. The interpreter holds several copies, as bytes and as text.
    pub(crate) data: u64,
    /// For one command's variables, which each expansion copies.
    pub(crate) variables: u64,
    /// How many arguments, and how many variables. Each costs far more than its text.
    pub(crate) words: u64,
}

impl Shares {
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

    /// Those that `chosen` leaves to the backend.
    pub(crate) fn defaults(self, chosen: &Limits) -> Limits {
        let mut defaults = Limits::default();
        defaults.memory = chosen.memory.is_none().then_some(ByteSize::bytes(self.memory));
        defaults.disk = chosen.disk.is_none().then_some(ByteSize::bytes(self.files));
        defaults
    }
}
