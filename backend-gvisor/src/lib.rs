//! The gVisor backend: each sandbox has a kernel of its own, which `runsc` runs in user space.
//!
//! Most programs reach it as `sandkit::open("gvisor")`.

#![cfg(target_os = "linux")]

mod bundle;
mod launch;
mod runsc;

use std::sync::Arc;

use runsc::Runsc;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Capability, Error, Isolation, Result};
use sandkit_host::{Cgroups, Form, Launch, LocalBackend, LocalRuntime, Start, agent_capabilities};

/// Opens the backend named `gvisor`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `program` | The `runsc` to run | The one on `PATH` |
/// | `platform` | `systrap`, `ptrace` or `kvm` | `systrap` where `runsc` has it, or else `ptrace` |
/// | `terminal` | `basic` accepts the terminals of a `runsc` from before October 2024 | `whole` |
/// | `home` | The folder for state and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Default)]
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

fn best_case() -> Description {
    use Capability::{CpuLimit, MemoryLimit, MemorySnapshot, Mounts, PrivilegeEscalation, ProcessLimit, SeveralUsers};
    let own = [
        Mounts,
        SeveralUsers,
        PrivilegeEscalation,
        MemorySnapshot,
        MemoryLimit,
        CpuLimit,
        ProcessLimit,
    ];
    Description::new(Runsc::NAME, Isolation::UserSpaceKernel, agent_capabilities(own))
}

impl LocalRuntime for Runsc {
    const NAME: &'static str = "gvisor";

    fn describe(&self, cgroups: &Cgroups) -> Description {
        let one_user = "without root, gVisor maps a single user: run sandkit as root";
        let old_terminals = "this runsc's terminals lack /dev/tty, and in 2022 Ctrl-C and Ctrl-D too: upgrade to one \
                             from October 2024 or later, or accept that with gvisor?terminal=basic";
        let conditional = [
            (
                Capability::Terminal,
                self.has_whole_terminals() || self.accepts_basic_terminals,
                old_terminals,
            ),
            (Capability::User, self.is_root, one_user),
            (Capability::SeveralUsers, self.is_root, one_user),
            (
                Capability::MemorySnapshot,
                self.is_root,
                "runsc restores memory only as root: run sandkit as root",
            ),
            match self.honours_setuid() {
                true => (Capability::PrivilegeEscalation, self.is_root, one_user),
                false => (
                    Capability::PrivilegeEscalation,
                    false,
                    "this runsc ignores setuid: upgrade to one with --allow-suid",
                ),
            },
        ];
        let mut description = best_case();
        // The sandbox's own kernel limits its processes.
        let limited = cgroups.declare(description.capabilities).with(Capability::ProcessLimit);
        let absent = conditional.into_iter().filter(|(_, present, _)| !present);
        description.capabilities = absent.fold(limited, |all, (capability, _, fix)| all.without(capability, fix));
        description.details.insert(
            "runtime".into(),
            format!("{} at {}", self.version(), self.path.display()),
        );
        description.details.insert("platform".into(), self.platform.clone());
        description
    }

    fn image_form(&self) -> Form {
        if self.is_root {
            Form::FolderWithOwners
        } else {
            Form::Folder
        }
    }

    fn plan(&self, start: Start) -> Result<Launch> {
        launch::plan(self, start)
    }

    fn diagnose(&self, error: Error) -> Error {
        runsc::diagnose(error)
    }
}
