//! The bubblewrap backend: Linux namespaces and a seccomp filter, with no daemon and no root.
//!
//! Most programs reach it as `sandkit::open("bubblewrap")`.
//!
//! Opening the backend finds `bwrap` (module `bwrap`). For each spawn, the module `launch` builds bwrap's
//! command line, and sandkit-host has a keeper process run that command.

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod bwrap;
mod launch;

use std::sync::Arc;

use bwrap::Bwrap;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Capability, Error, Isolation, Result};
use sandkit_host::{
    Cgroups, ImageFormat, LocalBackend, LocalRuntime, RuntimePlan, SpawnContext, capabilities_with_agent,
};
use sandkit_protocol::wire::ByteString;

/// Opens the backend named `bubblewrap`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `program` | The `bwrap` to run | The one on `PATH` |
/// | `home` | The folder for state and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Bubblewrap;

impl Bubblewrap {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Bubblewrap {
    fn name(&self) -> &str {
        Bwrap::NAME
    }

    fn settings(&self) -> &[&str] {
        &["program", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    fn best_case(&self) -> Option<Description> {
        Some(best_case())
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        blocking(move || {
            let bwrap = Bwrap::find(settings.get("program"))?;
            let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
            Ok(Arc::new(LocalBackend::new(bwrap, home)?) as _)
        })
        .await
    }
}

/// What the backend can do on a host that lacks nothing.
fn best_case() -> Description {
    use Capability::{CpuLimit, MemoryLimit, Mounts, PrivilegeEscalation, ProcessLimit, SeveralUsers};
    let single_user_fix = "bubblewrap maps a single user: set `user` for the whole sandbox, or use another backend";
    let capabilities = capabilities_with_agent([Mounts, MemoryLimit, CpuLimit, ProcessLimit]);
    let capabilities = capabilities
        .without(SeveralUsers, single_user_fix)
        .without(PrivilegeEscalation, single_user_fix);
    Description::new(Bwrap::NAME, Isolation::SharedKernel, capabilities)
}

impl LocalRuntime for Bwrap {
    const NAME: &'static str = "bubblewrap";

    fn describe(&self, cgroups: &Cgroups) -> Description {
        let mut description = best_case();
        description.capabilities = cgroups.declare_limits(description.capabilities);
        description.details.insert("runtime".into(), self.to_string());
        description
    }

    fn image_format(&self) -> ImageFormat {
        ImageFormat::Folder
    }

    fn user_namespace_prefix(&self) -> Vec<ByteString> {
        launch::user_namespace_prefix(self, &[])
    }

    fn plan(&self, context: &SpawnContext) -> Result<RuntimePlan> {
        launch::plan(self, context)
    }

    fn diagnose(&self, error: Error) -> Error {
        self.explain_failed_start(error)
    }
}
