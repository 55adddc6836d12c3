//! The sandkit backend that needs nothing installed: a shell and a file system inside the calling
//! process. It runs no native programs, and its sandboxes and snapshots end with the process.

mod backend;
mod clock;
mod diff;
mod files;
mod image;
mod limits;
mod machine;
mod run;
mod sandbox;
mod shell;
mod tree;

use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};

const NAME: &str = "virtual";
const NO_NATIVE_PROGRAMS: &str = "the virtual backend runs no native programs, only its own commands and shell scripts";

/// Opens `virtual`. Every backend that it opens sees the same sandboxes and snapshots.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Virtual;

impl Virtual {
    /// It takes no settings.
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

    async fn open(&self, _: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(backend::VirtualBackend))
    }
}

use sandkit_support::lock;
