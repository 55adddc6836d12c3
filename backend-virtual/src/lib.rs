//! The sandkit backend that needs nothing installed: a shell and a file system inside the calling
//! process. It runs no native programs, and its sandboxes and snapshots end with the process.
//!
//! The shell is the `bashkit` interpreter.
//!
//! ```no_run
//! use sandkit_core::{Command, Registry, Spec};
//!
//! # async fn example() -> sandkit_core::Result<()> {
//! let mut registry = Registry::new();
//! registry.register(sandkit_virtual::Virtual::new())?;
//! let sandbox = registry.open("virtual").await?.spawn(Spec::new()).await?;
//! let output = sandbox.exec(Command::shell("echo hello | tr a-z A-Z")).await?;
//! assert_eq!(output.stdout_text(), "HELLO\n");
//! # Ok(())
//! # }
//! ```
//!
//! # How the crate is organised
//!
//! - A spawn (`backend`) clones a `tree`, the in-memory file system, from the base `image` or from `snapshots`. It
//!   registers the sandbox's `state`, and returns the driver in `sandbox`.
//! - An exec starts an interpreter on a new thread (`shell`). The interpreter sends output and the outcome to the
//!   caller through the state in `command`.
//! - File calls (`files`) and `diff` work directly on the tree.
//! - `limits` divides the memory limit, and `timer` runs timeouts and lifetimes.

#![forbid(unsafe_code)]

mod backend;
mod command;
mod image;
mod limits;

mod sandbox;
mod shell;
mod snapshots;
mod state;
mod timer;

use std::sync::Arc;

use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::{Result, SpecReport};
use sandkit_memfs::{diff, files, tree};

const NAME: &str = "virtual";
const NO_NATIVE_PROGRAMS: &str = "the virtual backend runs no native programs, only its own commands and shell scripts";

/// The factory of the `virtual` backend, for a `Registry`. All the backends that it opens in one process share their
/// sandboxes and snapshots.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Virtual;

impl Virtual {
    /// Creates the factory. The backend has no settings.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Virtual {
    fn name(&self) -> &str {
        NAME
    }

    fn best_case(&self) -> Option<Description> {
        Some(backend::VirtualBackend.describe())
    }

    async fn check(&self, CheckRequest { spec, .. }: CheckRequest) -> Result<SpecReport> {
        let mut report = SpecReport::new();
        report.refusals.extend(backend::refuse_image(&spec).err());
        report.refusals.extend(shell::check_shell(spec.get_shell()).err());
        Ok(report)
    }

    async fn open(&self, _: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(backend::VirtualBackend))
    }
}
