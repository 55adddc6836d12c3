//! What the backends for hosted services share: retries, paging, leases, and closing the gaps
//! between a service and the contract. Internal to sandkit.

mod catalog;
pub mod hosted;
pub mod http;
mod lease;
mod record;
pub mod settings;
mod supervised;

pub use catalog::{Catalog, Saved, Shelf};
pub use lease::{Lease, Leased, gone, seconds_until};
pub use record::Record;
use sandkit_core::Result;
pub use sandkit_core::internal::{Page, pages, to_the_end};
pub use sandkit_support::CleanupGuard;
pub use supervised::{Launch, Manner, Preparation, Printed, Service, Supervised};

/// 24 random characters of hex.
pub fn random_name() -> Result<String> {
    sandkit_core::internal::random::<12>().map(hex::encode)
}
