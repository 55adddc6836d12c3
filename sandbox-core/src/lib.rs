//! The sandkit contract: what a sandbox is asked to do, and what comes back.
//!
//! Programs use the handles ([`Backend`], [`Sandbox`], [`Files`], [`Process`], [`Session`]),
//! usually through the `sandkit` crate. Backends implement the traits in [`driver`].

mod archive;
mod backend;
mod capability;
mod capture;
mod choice;
mod command;
mod copies;
pub mod driver;
mod error;
mod events;
mod files;
mod home;
mod id;
mod images;
mod info;
#[doc(hidden)]
pub mod internal;
mod network;
mod outcome;
mod path;
mod pool;
mod ports;
mod process;
mod quota;
mod readiness;
pub mod record;
mod registry;
mod restore;
mod sandbox;
mod secret;
mod session;
mod shell;
mod snapshot;
mod spec;
mod units;
mod usage;

pub use archive::ArchiveInfo;
pub use backend::{Backend, Filter, GcReport};
pub use bytes::Bytes;
pub use capability::{Capabilities, Capability, Isolation};
pub use command::{Command, TerminalSize};
pub use copies::{Export, Fork, Forked, Migrated, Migration};
pub use driver::TreeItem;
pub use error::{EndCause, Error, ErrorKind, Result};
pub use events::{Event, Events};
pub use files::{Entry, FileKind, Files, Metadata, Transfer, WatchEvent, WatchKind};
pub use id::{ProcessId, SandboxId};
pub use images::{ImageInfo, Progress, PruneReport};
pub use info::SandboxInfo;
pub use network::{Destination, Forward, Network};
pub use outcome::{Exit, NotStarted, Outcome, Output};
pub use path::GuestPath;
pub use pool::{Pool, PoolOptions};
pub use ports::{PortStream, Preview, PreviewState};
pub use process::{Process, ProcessInfo, Signal};
pub use quota::Quota;
pub use readiness::Ready;
pub use record::Records;
pub use registry::Registry;
pub use sandbox::Sandbox;
pub use secret::Secret;
pub use session::Session;
pub use shell::Shell;
pub use snapshot::{Difference, DifferenceKind, SnapshotId, SnapshotInfo, SnapshotKind};
pub use spec::{Limits, Mount, Spec};
pub use units::{ByteSize, parse_duration};
pub use usage::{ProcessUsage, Usage};

/// An owned stream of values that ends at its first error.
pub type Streamed<T> = std::pin::Pin<Box<dyn futures_util::Stream<Item = Result<T>> + Send>>;

use sandkit_support::lock;
