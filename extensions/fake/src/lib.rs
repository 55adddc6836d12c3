//! A scripted fake backend, for the unit tests of programs that use sandkit. The `sandkit` crate offers it as
//! `sandkit::fake`, under the feature `fake`.
//!
//! A [`Fake`] gives an ordinary [`Backend`](sandkit_core::Backend), so the code under test needs no change. It takes
//! any spec, keeps files in memory, answers commands by [`Pattern`] with a [`Reply`], and fails calls with a [`Fault`].
//! It starts no process, opens no connection, and works on any operating system.
//!
//! ```
//! use sandkit_core::{Command, Spec};
//! use sandkit_fake::{Fake, Reply};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> sandkit_core::Result<()> {
//! let fake = Fake::new();
//! fake.on("python3 *", Reply::success().stdout("42\n").write_file("result.txt", "done"));
//!
//! let sandbox = fake.backend().spawn(Spec::image("python:3.12").allow("pypi.org")).await?;
//! let output = sandbox.exec(Command::new("python3").arg("main.py")).await?;
//! assert_eq!(output.stdout_text(), "42\n");
//! assert_eq!(sandbox.files().read_text("result.txt").await?, "done");
//! sandbox.teardown().await?;
//!
//! assert_eq!(fake.lines(), ["python3 main.py"]);
//! assert_eq!(fake.specs()[0].get_image(), Some("python:3.12"));
//! assert!(fake.alive().is_empty());
//! # Ok(()) }
//! ```
//!
//! # What the fake does not do
//!
//! - It does not interpret a line. `a && b` is one command, and `cd` or `export` in a session changes nothing.
//! - It reports limits, users and the network policy, and does not enforce them. Every file belongs to root.
//! - A mount is a folder of the sandbox's own, with no content from the host or from other sandboxes. File calls
//!   cannot change a read-only one.
//! - It lacks the capabilities `watch`, `attributes`, `usage`, `layer_archives` and `commit`, and refuses to restart an
//!   entry point.

#![forbid(unsafe_code)]

mod backend;
mod commands;
mod fake;
mod fault;
mod file_change;
mod image;
mod pattern;
mod process;
mod process_table;
mod reply;
mod rules;
mod sandbox;
mod seen;
mod snapshots;
mod state;
mod world;

pub use fake::Fake;
pub use fault::{Fault, Operation};
pub use pattern::Pattern;
pub use reply::Reply;
pub use seen::{FileCall, SeenCommand, SeenSandbox};
