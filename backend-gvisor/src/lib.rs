//! The gVisor backend: each sandbox has a kernel of its own, which `runsc` runs in user space.
//!
//! Most programs reach it as `sandkit::open("gvisor")`.
//!
//! Opening the backend finds `runsc` and learns what that build can do (module `runsc`). For each spawn,
//! `launch` plans the commands, `bundle` writes the OCI configuration, and sandkit-host has a keeper
//! process run them.

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod builder;
mod bundle;
mod caveats;
mod launch;
mod runsc;

use std::sync::Arc;

pub use builder::{GvisorBuilder, GvisorPlatform, GvisorTerminal};
use runsc::Runsc;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Capability, Error, Isolation, Result};
use sandkit_host::{
    Cgroups, ImageFormat, LAYER_STORE_CAPABILITIES, LocalBackend, LocalRuntime, RuntimePlan, SpawnContext,
    capabilities_with_agent,
};

/// Opens the backend named `gvisor`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `program` | The `runsc` to run | The one on `PATH` |
/// | `platform` | `systrap`, `ptrace` or `kvm` | `systrap` where `runsc` has it, or else `ptrace` |
/// | `terminal` | `basic` accepts the terminals of a `runsc` from before October 2024 | `whole` |
/// | `home` | The folder for state and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Gvisor;

impl Gvisor {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Gvisor {
    fn name(&self) -> &str {
        Runsc::NAME
    }

    fn settings(&self) -> &[&str] {
        &["program", "platform", "terminal", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    fn best_case(&self) -> Option<Description> {
        Some(best_case())
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        blocking(move || {
            let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
            let runsc = Runsc::find(&settings, &home)?;
            Ok(Arc::new(LocalBackend::new(runsc, home)?) as _)
        })
        .await
    }
}

/// What the backend can do on a host that lacks nothing.
fn best_case() -> Description {
    use Capability::{CpuLimit, MemoryLimit, MemorySnapshot, Mounts, PrivilegeEscalation, ProcessLimit, SeveralUsers};
    let backend_specific = [
        Mounts,
        SeveralUsers,
        PrivilegeEscalation,
        MemorySnapshot,
        MemoryLimit,
        CpuLimit,
        ProcessLimit,
        Capability::DetachedEgress,
        Capability::Persistence,
        Capability::Tmpfs,
    ];
    Description::new(
        Runsc::NAME,
        Isolation::UserSpaceKernel,
        capabilities_with_agent(backend_specific.into_iter().chain(LAYER_STORE_CAPABILITIES)),
    )
}

impl LocalRuntime for Runsc {
    const NAME: &'static str = "gvisor";

    fn describe(&self, cgroups: &Cgroups) -> Description {
        let mut description = best_case();
        // gVisor's own kernel limits processes, so that limit needs no cgroup on the host.
        let mut capabilities = cgroups
            .declare_limits(description.capabilities)
            .with(Capability::ProcessLimit);
        if !self.has_whole_terminals() && !self.accepts_basic_terminals {
            let fix = "this runsc's terminals lack /dev/tty, and in 2022 Ctrl-C and Ctrl-D too: upgrade to one \
                       from October 2024 or later, or accept that with gvisor?terminal=basic";
            capabilities = capabilities.without(Capability::Terminal, fix);
        }
        if !self.is_root {
            let single_user_fix = "without root, gVisor maps a single user: run sandkit as root";
            let memory_fix = "runsc restores memory only as root: run sandkit as root";
            capabilities = capabilities
                .without(Capability::User, single_user_fix)
                .without(Capability::SeveralUsers, single_user_fix)
                .without(Capability::MemorySnapshot, memory_fix);
            if self.honours_setuid() {
                capabilities = capabilities.without(Capability::PrivilegeEscalation, single_user_fix);
            }
        }
        if !self.honours_setuid() {
            let fix = "this runsc ignores setuid: upgrade to one with --allow-suid";
            capabilities = capabilities.without(Capability::PrivilegeEscalation, fix);
        }
        description.capabilities = capabilities;
        description.caveats = caveats::of(self);
        description.details.insert(
            "runtime".into(),
            format!("{} at {}", self.version(), self.path.display()),
        );
        description.details.insert("platform".into(), self.platform.clone());
        description
    }

    fn image_format(&self) -> ImageFormat {
        if self.is_root {
            ImageFormat::FolderWithOwners
        } else {
            ImageFormat::Folder
        }
    }

    fn single_user(&self, context: &SpawnContext) -> Result<Option<(u32, u32)>> {
        launch::single_user(self, context)
    }

    fn plan(&self, context: &SpawnContext) -> Result<RuntimePlan> {
        launch::plan(self, context)
    }

    fn diagnose(&self, error: Error) -> Error {
        runsc::diagnose(error)
    }
}
