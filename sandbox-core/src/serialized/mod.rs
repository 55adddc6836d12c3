//! The serde forms of the values that have no natural one: durations, times, bytes and outcomes.
//!
//! Users store these forms, so a name never changes, and a new field needs a default.

mod command_results;
pub(crate) mod milliseconds;
mod text_or_table;
pub(crate) mod timestamp;

pub(crate) use text_or_table::text_or_table;
