//! Helpers that sandkit's own crates share. They are no part of the API, and any release may change them.

mod errors;
mod escape;
mod host_files;
mod paging;
pub mod settings;
mod tasks;

pub use errors::{mixed_owners, none_if_not_found};
pub use escape::escaped;
pub use host_files::{host_path, read_capped, read_text};
pub use paging::{Page, pages};
pub use tasks::{blocking, run_to_completion};

pub use crate::driver::scan::{FileContent, FindRequest, ScanItem, ScanRequest, Thoroughness};
pub use crate::files::bookkeeping::{bookkeeping_files, find, scan};
pub use crate::files::via_exec::script_failure;
pub use crate::group::{hostname_taken, is_valid_hostname};
pub use crate::guards::{TeardownGuard, tear_down_by};
pub use crate::home::Home;
pub use crate::id::random;
pub use crate::record::connection_log::{ConnectionLog, RecordTarget};
