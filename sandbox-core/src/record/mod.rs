//! The record of what happened in a sandbox, kept on the host as JSON Lines.
//!
//! ```no_run
//! # async fn example(backend: sandkit_core::Backend) -> sandkit_core::Result<()> {
//! # use sandkit_core::{Command, Records, Spec};
//! let records = Records::from_env()?;
//! let sandbox = backend.with_records(&records).spawn(Spec::new()).await?;
//! sandbox.exec(Command::shell("make test")).await?;
//! sandbox.teardown().await?;
//! for entry in records.read(sandbox.id()).await? {
//!     println!("{entry}");
//! }
//! # Ok(())
//! # }
//! ```

mod backend;
pub(crate) mod display;
mod entry;
mod exits;
mod sandbox;
mod store;
mod writer;

pub use entry::{Activity, Entry, Witness};
pub use store::Records;
