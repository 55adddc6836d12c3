//! What the backends for hosted services share: retries, paging, leases, and closing the gaps
//! between a service and the contract. Internal to sandkit.

pub mod http;
mod lease;
mod paging;
pub mod settings;
mod supervised;
mod undo;

pub use lease::{Lease, Leased};
pub use paging::{Page, pages};
use sandkit_core::{Error, ErrorKind, Result};
pub use supervised::{Launch, Preparation, Printed, Service, Supervised};
pub use undo::{Undo, to_the_end};

/// 24 random characters of hex.
pub fn random_name() -> Result<String> {
    let mut bytes = [0; 12];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Other, format!("the system gave no random bytes: {cause}")))?;
    Ok(hex::encode(bytes))
}
