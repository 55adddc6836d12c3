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
mod network;
mod outcome;
mod path;
mod ports;
mod process;
mod registry;
mod restore;
mod sandbox;
mod session;
mod shell;
mod snapshot;
mod spec;
mod units;

pub use archive::ArchiveInfo;
pub use backend::{Backend, Filter, GcReport};
pub use bytes::Bytes;
pub use capability::{Capabilities, Capability, Isolation};
pub use command::{Command, TerminalSize};
pub use copies::{Export, Fork, Forked, Migrated, Migration};
pub use error::{Error, ErrorKind, Result};
pub use events::{Event, Events};
pub use files::{Change, ChangeKind, Entry, FileKind, Files, Metadata, Transfer};
pub use id::{ProcessId, SandboxId};
pub use images::{ImageInfo, Progress, PruneReport};
pub use info::SandboxInfo;
pub use network::{Destination, Network};
pub use outcome::{Exit, NotStarted, Outcome, Output};
pub use path::GuestPath;
pub use ports::{PortStream, Preview};
pub use process::{Process, ProcessInfo, Signal};
pub use registry::Registry;
pub use sandbox::Sandbox;
pub use session::Session;
pub use shell::Shell;
pub use snapshot::{Difference, DifferenceKind, SnapshotId, SnapshotInfo, SnapshotKind};
pub use spec::{Limits, Mount, Spec};
pub use units::{ByteSize, parse_duration};

/// An owned stream of values that ends at its first error.
pub type Streamed<T> = std::pin::Pin<Box<dyn futures_util::Stream<Item = Result<T>> + Send>>;
