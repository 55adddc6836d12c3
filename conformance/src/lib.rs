//! The sandkit contract as named checks, for any backend.
//!
//! A declared capability must work, and an undeclared one must be refused. A check that needs an
//! undeclared capability is listed as skipped, with that reason.
//!
//! In a test target with `harness = false`:
//!
//! ```no_run
//! # async fn open_my_backend() -> sandkit_core::Result<sandkit_core::Backend> { unreachable!() }
//! sandkit_conformance::suite!(open_my_backend().await.map(sandkit_conformance::Suite::new));
//! ```
//!
//! The image needs `sh`, `bash`, coreutils, `grep`, `setsid` and `python3` with its whole standard library. The
//! checks' names, and how many there are, may change in any release.
//!
//! [`Programs`] is a second suite, which compares real programs with plain `docker run`. [`Live`] is a short run on
//! one sandbox, for a service whose plan does not allow the whole suite.
//!
//! # How the crate is organised
//!
//! [`Suite`] chooses checks and runs each with a fresh `Context`, which spawns the check's sandboxes and removes
//! them afterwards. The results make up a [`Report`].
//!
//! - `checks`: the checks, one file for each group.
//! - `assertions`, `workload`, `probes` and `test_server`: the helpers that checks are written with.
//! - `owner`: a second process, for the checks on what an owner's exit does.
//! - `harness`: runs each check as a test of `cargo test`.

#![forbid(unsafe_code)]

mod assertions;
mod checks;
mod context;

#[cfg(feature = "harness")]
mod harness;
mod live;
mod owner;
mod probes;
mod programs;
mod report;
mod suite;
mod test_server;
mod workload;

#[cfg(feature = "harness")]
pub use harness::run_as_tests;
pub use live::Live;
pub use programs::{Programs, Reference};
pub use report::{CheckResult, Report, Verdict};
pub use suite::Suite;
