//! The record: an audit log of what happened in a sandbox, kept on the host as JSON Lines.
//!
//! [`Backend::with_records`](crate::Backend::with_records) turns recording on, and [`Records`] lists, reads,
//! renders and deletes the records.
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

// An entry's way to the disk: `backend` and `sandbox` wrap the drivers and make an `Activity` of each call. The
// sandbox's `writer` queues the activity for the process's one `writer_thread`, on which `file` appends it.
//
// The way back: `store` reads whole records, and `summary` reads their two `ends`. `search` lists the summaries, with
// `liveness` for the records that have no end. `page` renders one record as HTML.
mod alias;
mod backend;
mod changes;
pub(crate) mod connection_log;
mod delete;
mod display;
mod ends;
mod entry;
mod file;
mod file_call;
mod filter;
mod liveness;
mod outcome;
mod output;
mod owner;
mod page;
mod reports;
mod running;
mod sandbox;
mod search;
mod store;
mod summary;
mod truncate;
mod writer;
mod writer_thread;

pub use delete::Deleted;
pub use entry::{Activity, Entry, Witness};
pub use filter::RecordFilter;
pub use outcome::RecordOutcome;
pub use search::RecordList;
pub use store::Records;
pub use summary::RecordSummary;
