//! The sandkit contract: the handles that a program calls, and the traits that a backend implements.
//!
//! Most programs depend on the `sandkit` crate, which re-exports this one and adds the built-in backends. The same
//! call gives the same result on every backend, or is refused as [`ErrorKind::Unsupported`] with the option's name.
//! Calls need a Tokio runtime with I/O and time enabled.
//!
//! # Running a command
//!
//! A [`Backend`] spawns a [`Sandbox`] from a [`Spec`], and the sandbox runs [`Command`]s.
//!
//! ```no_run
//! use sandkit_core::{Backend, ByteSize, Command, Result, Spec};
//!
//! async fn run_script(backend: &Backend) -> Result<()> {
//!     let sandbox = backend.spawn(Spec::image("python:3.12").memory(ByteSize::gib(1))).await?;
//!     sandbox.files().write("main.py", "print(6 * 7)").await?;
//!     let output = sandbox.exec(Command::new("python3").arg("main.py")).await?;
//!     println!("{}: {}", output.outcome, output.stdout_text());
//!     sandbox.teardown().await
//! }
//! ```
//!
//! # Which call to use
//!
//! | To | Use |
//! |---|---|
//! | Run a command and collect its output | [`Sandbox::exec`] |
//! | Turn a failed command into an error | [`Output::check`] |
//! | Read the output as it comes, or line by line | [`Sandbox::stream`], [`Events::lines`], [`Output::stdout_lines`] |
//! | Talk to a process through `AsyncRead` and `AsyncWrite` | [`Process::stdin`], [`Process::stdout`] |
//! | Run a server, and reach it | [`Sandbox::start`], [`Process::wait_ready`], [`Sandbox::expose`] |
//! | Run the image's own service | [`Spec::run_entrypoint`], [`Spec::wait_healthy`], [`Sandbox::entrypoint`] |
//! | Share files between sandboxes | [`Mount::volume`] |
//! | Keep a shell's folder and variables between commands | [`Sandbox::session`], [`Sandbox::named_session`] |
//! | Read, write and copy files | [`Sandbox::files`] |
//! | Upload a project without what git ignores | [`Files::upload_dir_with`] |
//! | Let the sandbox contact chosen hosts | [`Spec::allow`], [`Spec::secret`] |
//! | Save or clone a sandbox | [`Sandbox::snapshot`], [`Sandbox::fork`] |
//! | Move a sandbox to another backend | [`Sandbox::export`], [`Sandbox::migrate`] |
//! | Keep a sandbox after this process ends | [`Spec::detached`], [`Backend::connect`], [`Locator`] |
//! | Have sandboxes ready in advance | [`Backend::pool`] |
//! | Limit a tenant, or keep an audit log | [`Backend::with_quota`], [`Backend::with_records`] |
//! | Watch, change or deny commands and file calls | [`Backend::with_middleware`], [`middleware`] |
//! | Store a spec or a result | serde, on [`Spec`], [`Output`], [`SandboxInfo`] and the other values |
//! | Unit-test your code with no runtime | The module `fake` of the crate `sandkit` |
//!
//! # Failures
//!
//! A command that fails is not an error: its [`Outcome`] says how it ended, and [`Output::check`] makes an error of it.
//! Any other [`Error`] means that sandkit or the sandbox failed. Match on [`Error::kind`], ask [`Error::is_retry_safe`]
//! before repeating a call, and show people the error's `Display` form, which includes the fix. The wording of a
//! message may change in any release.
//!
//! Besides the kinds that its own documentation names, any call on a sandbox can fail as:
//!
//! - [`Gone`](ErrorKind::Gone), once the sandbox has ended;
//! - [`Paused`](ErrorKind::Paused), for a command or a file call while the sandbox is paused;
//! - [`Unreachable`](ErrorKind::Unreachable) or [`OutcomeUnknown`](ErrorKind::OutcomeUnknown), if the connection fails;
//! - [`Unsupported`](ErrorKind::Unsupported), when the backend lacks a [`Capability`] that the call needs.
//!
//! # Cancellation and clean-up
//!
//! Dropping a call's future cancels the call: a spawn leaves nothing behind, and `exec` kills the command's process
//! tree. The process that spawns a sandbox is its *owner*. Unless the sandbox is detached, it ends when the owner drops
//! its last handle or dies. [`Sandbox::teardown`] ends it at once, and reports any failure.
//!
//! # Logging
//!
//! sandkit logs through `tracing`: each spawn, command, snapshot and teardown at `debug`, and each failure that no
//! caller receives at `warn`. Logs hold no secrets, variables' values, input or commands' arguments.
//!
//! # Writing a backend
//!
//! Implement the traits in [`driver`], and add the backend to a [`Registry`].

// How a call flows: a handle (`backend`, `sandbox`, `process`, `session`, `files`) validates the call, checks the
// capabilities and resolves the defaults. It then passes a request to a trait in `driver`. `middleware`, `quota` and
// `record` are drivers that wrap other drivers. `registry` opens a backend, and `candidates` holds the drivers that
// `auto` may pick.
//
// Saved states: `snapshot`, `fork`, `export` and `migrate` save one, `archive` is the file format, and `restore` starts
// a sandbox from one. The other modules hold the value types, and the methods of `Sandbox` that concern them.

#![deny(unsafe_code)]

mod archive;
mod backend;
mod candidates;
mod capability;
mod capture;
mod caveat;
mod command;
mod diff;
pub mod driver;
mod entrypoint;
mod error;
mod events;
mod export;
mod files;
mod fork;
mod group;
mod guards;
mod home;
mod id;
mod image_config;
mod images;
mod info;
#[doc(hidden)]
pub mod internal;
mod lines;
mod listing;
mod locator;
pub mod middleware;
mod migrate;
mod network;
mod outcome;
mod path;
mod persistence;
mod pool;
mod ports;
mod process;
mod process_io;
mod quota;
mod readiness;
pub mod record;
mod redact;
mod registry;
mod restore;
mod sandbox;
mod secret;
mod serialized;
mod session;
mod shell;
mod snapshot;
mod spec;
mod spec_report;
mod units;
mod usage;
mod volumes;

pub use archive::ArchiveInfo;
pub use backend::{Backend, Filter, GcReport};
pub use bytes::Bytes;
pub use capability::{Capabilities, Capability, Isolation};
pub use caveat::{Caveat, CaveatScope};
pub use command::{Command, TerminalSize};
pub use diff::{Difference, DifferenceKind};
pub use driver::TreeItem;
pub use entrypoint::Restart;
pub use error::{EndCause, Error, ErrorKind, Result};
pub use events::{Event, Events};
pub use export::Export;
pub use files::{Entry, FileKind, Files, Metadata, Transfer, Upload, WatchEvent, WatchKind};
pub use fork::{Fork, Forked};
pub use group::Group;
pub use id::{ProcessId, SandboxId};
pub use image_config::{HealthCheck, HealthTest, ImageConfig, ImageDetails};
pub use images::{ImageInfo, Progress, PruneReport};
pub use info::SandboxInfo;
pub use lines::{Line, LineEvent, Lines};
pub use locator::Locator;
pub use migrate::{Migrated, Migration};
pub use network::{Destination, Forward, Network};
pub use outcome::{Exit, NotStarted, Outcome, Output};
pub use path::GuestPath;
pub use persistence::{Start, Stop};
pub use pool::{Pool, PoolOptions};
pub use ports::{PortStream, Preview, PreviewState};
pub use process::{Process, ProcessInfo, Signal};
pub use process_io::{StdinWriter, StdoutReader};
pub use quota::Quota;
pub use readiness::Ready;
pub use record::Records;
pub use registry::Registry;
pub use sandbox::Sandbox;
pub use secret::Secret;
pub use session::Session;
pub use shell::Shell;
pub use snapshot::{Snapshot, SnapshotId, SnapshotInfo, SnapshotKind};
pub use spec::{Limits, Mount, Spec, Tmpfs};
pub use spec_report::SpecReport;
pub use units::{ByteSize, parse_duration};
pub use usage::{ProcessUsage, Usage};
pub use volumes::{Volume, VolumeInfo};

/// An owned stream of values that ends at its first error.
pub type Streamed<T> = std::pin::Pin<Box<dyn futures_util::Stream<Item = Result<T>> + Send>>;

#[cfg(test)]
mod tests {
    use super::*;

    /// Compiles only if callers can give the futures of these calls to `tokio::spawn`.
    #[allow(dead_code, reason = "compiling is the test")]
    fn futures_are_send(backend: Backend, sandbox: Sandbox, pool: Pool, records: Records) {
        tokio::spawn(async move {
            backend.connect(sandbox.id()).await?;
            backend.gc().await?;
            backend
                .spawn(Spec::new())
                .await?
                .wait_healthy(&ImageConfig::default())
                .await?;
            backend.remove_volume("name").await?;
            backend.save_image("name", "file").await?;
            sandbox.fork(1).await?;
            sandbox.export("archive").await?;
            sandbox.migrate(&backend).await?;
            sandbox.diff().await?;
            sandbox.expose(80).await?.state().await?;
            sandbox.session().await?.run("true").await?;
            let process = sandbox.start(Command::new("true")).await?;
            process.wait_ready(Ready::port(80)).await?;
            process.lines().next().await.transpose()?;
            sandbox.files().upload_dir_with("host", ".", Upload::new()).await?;
            sandbox.files().list(".").await?;
            sandbox.files().download_dir(".", "host").await?;
            records.read(sandbox.id()).await?;
            pool.take().await?;
            pool.fill().await?;
            pool.shutdown().await
        });
    }
}
