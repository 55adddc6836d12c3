//! The Firecracker backend: a virtual machine for each sandbox, whose init process forks the agent.
//!
//! Most programs reach it as `sandkit::open("firecracker")`.
//!
//! Opening the backend checks the host (module `installation`) and finds the guest's `kernel`. For each
//! spawn, `launch` plans the VM's files and the `api` calls that boot or load it, and sandkit-host has a
//! keeper process run the VMM and make those calls.

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod api;
mod builder;
mod failed_start;
mod installation;
mod kernel;
mod launch;

use std::path::PathBuf;
use std::sync::Arc;

pub use builder::FirecrackerBuilder;
use installation::Installation;
use sandkit_core::driver::{BackendDriver, BackendFactory, CheckRequest, Description, Settings, async_trait};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Capability, Error, Isolation, Result, SpecReport};
use sandkit_host::{
    Cgroups, ImageFormat, LAYER_STORE_CAPABILITIES, LocalBackend, LocalRuntime, RuntimePlan, SpawnContext,
    capabilities_with_agent,
};

/// Opens the backend named `firecracker`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `program` | The `firecracker` to run | `SANDKIT_FIRECRACKER`, or the one on `PATH` |
/// | `jailer` | The `jailer` to run it under, or `none` | As root, the one beside it |
/// | `kernel` | An ELF kernel with its drivers built in, or a Debian package of one | The one last prepared |
/// | `memory` | For a sandbox whose spec sets none | 1GiB |
/// | `cpu_check` | `off` tries KVM on a CPU that reports no virtualisation | `on` |
/// | `home` | The folder for state and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Firecracker;

impl Firecracker {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }

    /// Makes the kernel in a Debian package, or an ELF kernel, the default in `home`. Returns the kernel's version.
    #[doc(hidden)]
    pub async fn prepare_kernel(package: impl Into<PathBuf>, home: Home) -> Result<String> {
        let package = package.into();
        blocking(move || kernel::make_default(&package, &home)).await
    }
}

#[async_trait]
impl BackendFactory for Firecracker {
    fn name(&self) -> &str {
        Installation::NAME
    }

    fn settings(&self) -> &[&str] {
        &["program", "jailer", "kernel", "memory", "cpu_check", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    fn best_case(&self) -> Option<Description> {
        Some(best_case())
    }

    async fn check(&self, request: CheckRequest) -> Result<SpecReport> {
        let mut report = SpecReport::new();
        report.refusals = launch::refusals(&request.spec);
        Ok(report)
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        blocking(move || {
            let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
            Ok(Arc::new(LocalBackend::new(Installation::find(&settings, &home)?, home)?) as _)
        })
        .await
    }
}

/// What the backend can do on a host that lacks nothing.
fn best_case() -> Description {
    use Capability::{
        CpuLimit, DiskLimit, MemoryLimit, MemorySnapshot, Mounts, PrivilegeEscalation, ProcessLimit, SeveralUsers,
    };
    let backend_specific = [
        SeveralUsers,
        PrivilegeEscalation,
        MemorySnapshot,
        MemoryLimit,
        CpuLimit,
        ProcessLimit,
        DiskLimit,
        Capability::DetachedEgress,
    ];
    let capabilities = capabilities_with_agent(backend_specific.into_iter().chain(LAYER_STORE_CAPABILITIES))
        .without(Capability::Tmpfs, "use /dev/shm, which is a tmpfs, or another backend")
        .without(Mounts, "Firecracker shares no folder with its guest: upload the files")
        .without(
            Capability::Persistence,
            "a VM's disk does not survive a crash: take snapshots, or use another backend",
        );
    Description::new(Installation::NAME, Isolation::VirtualMachine, capabilities)
}

impl LocalRuntime for Installation {
    const NAME: &'static str = "firecracker";

    fn describe(&self, _: &Cgroups) -> Description {
        let mut description = best_case();
        let mut detail = |key: &str, value| description.details.insert(key.into(), value);
        detail("runtime", format!("{} at {}", self.version, self.program.display()));
        detail(
            "default size",
            format!(
                "1 vCPU, {} of memory and {} of disk",
                self.default_memory,
                launch::DEFAULT_DISK
            ),
        );
        if let Ok((jailer, kernel)) = self.jailer_and_kernel() {
            detail(
                "jailer",
                jailer.map_or("not in use".into(), |jailer| jailer.display().to_string()),
            );
            detail("kernel", kernel.name.clone());
        }
        description
            .caveats
            .extend(sandkit_host::caveats::sockets_in_32_bit_programs());
        description
    }

    fn image_format(&self) -> ImageFormat {
        ImageFormat::Disk(self.tools.clone())
    }

    fn check_can_spawn(&self) -> Result<()> {
        self.require_ready()
    }

    fn plan(&self, context: &SpawnContext) -> Result<RuntimePlan> {
        launch::plan(self, context)
    }

    fn prune(&self) -> Result<()> {
        let folder = self.home.cache_folder(launch::BOOT_SNAPSHOT_CACHE)?;
        std::fs::remove_dir_all(&folder)
            .map_err(|cause| Error::io(format_args!("cannot remove {}", folder.display()), cause))
    }

    fn diagnose(&self, error: Error) -> Error {
        let kernel = self.kernel.as_ref().ok().map(|kernel| kernel.name.as_str());
        failed_start::explain(error, kernel)
    }
}
