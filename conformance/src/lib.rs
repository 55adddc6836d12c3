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
//! The image needs `sh`, `bash`, coreutils, `grep`, `setsid` and `python3`. The checks' names, and
//! how many there are, may change in any release.

mod checks;
mod context;
mod fixture;
#[cfg(feature = "harness")]
mod harness;
mod owner;
mod report;
mod suite;

#[cfg(feature = "harness")]
pub use harness::run_as_tests;
pub use report::{CheckResult, Report, Verdict};
pub use suite::Suite;
