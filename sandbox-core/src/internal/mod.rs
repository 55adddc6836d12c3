//! Helpers that sandkit's own crates share. They are no part of the API, and any release may change them.

mod errors;
mod escape;
mod file_lock;
mod global_wrappers;
mod host_files;
mod output_tail;
mod paging;
mod platform;
mod printable_lines;
pub mod settings;
mod tasks;
pub mod typed_settings;

pub use errors::{mixed_owners, none_if_not_found};
pub use escape::escaped;
pub use file_lock::lock_beside;
pub use global_wrappers::{add_global_wrapper, apply_global_wrappers};
pub use host_files::{find_in_any_case, host_path, read_capped, read_lines, read_text};
pub use output_tail::{append_to_tail, as_predicate, quote_output};
pub use paging::{Page, pages};
pub use platform::{own_architecture, require_own_platform};
pub use printable_lines::PrintableLines;
pub use tasks::{blocking, run_to_completion};

pub use crate::backend::home_of;
pub use crate::command::validate_env;
pub use crate::driver::scan::{FileContent, FindRequest, ScanItem, ScanRequest, Thoroughness};
pub use crate::entrypoint::not_ready_with_log;
pub use crate::files::bookkeeping::{bookkeeping_files, find, own_files, scan};
pub use crate::files::transfer::write_tree_keeping_owners_if_able;
pub use crate::files::via_exec::script_failure;
pub use crate::group::{
    HOST_ALIAS, RESERVED_HOSTNAMES, hostname_taken, is_valid_hostname, validate_hostname, validate_peer_name,
};
pub use crate::guards::{TeardownGuard, tear_down_by};
pub use crate::home::Home;
pub use crate::id::random;
pub use crate::images::{checked_image_reference, is_image_reference, with_default_tag};
pub use crate::path::without_parents;
pub use crate::record::connection_log::{ConnectionLog, RecordTarget};
pub use crate::spec::NAME_LABEL;
pub use crate::volumes::HELPER_MOUNT_POINT;
