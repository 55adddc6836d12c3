//! Runs an agent's commands in a sandbox, and changes the kind of sandbox with one string.
//!
//! The same call gives the same result on every backend, or is refused by name.
//!
//! ```
//! use sandkit::{Command, Spec};
//!
//! # #[tokio::main] async fn main() -> sandkit::Result<()> {
//! let backend = sandkit::open("bubblewrap").await?;
//! let sandbox = backend.spawn(Spec::image("host")).await?;
//! sandbox.files().write("hello.py", "print(6 * 7)").await?;
//! let output = sandbox.exec(Command::shell("python3 hello.py")).await?;
//! assert_eq!(output.stdout_text(), "42\n");
//! sandbox.teardown().await?;
//! # Ok(()) }
//! ```
//!
//! Calls need a Tokio runtime with I/O and time enabled. Each built-in backend is a cargo feature
//! of its name, and so is `tools`; [`register`] adds a backend of your own.

use std::sync::{LazyLock, PoisonError, RwLock};

pub use sandkit_core::*;
#[cfg(feature = "tools")]
pub use sandkit_tools as tools;

/// The built-in backends, for a [`Registry`] of your own.
pub mod backends {
    #[cfg(all(feature = "bubblewrap", target_os = "linux"))]
    pub use sandkit_bubblewrap::Bubblewrap;
    #[cfg(feature = "daytona")]
    pub use sandkit_daytona::Daytona;
    #[cfg(all(feature = "docker", unix))]
    pub use sandkit_docker::Docker;
    #[cfg(feature = "e2b")]
    pub use sandkit_e2b::E2b;
    #[cfg(all(feature = "firecracker", target_os = "linux"))]
    pub use sandkit_firecracker::Firecracker;
    #[cfg(all(feature = "gvisor", target_os = "linux"))]
    pub use sandkit_gvisor::Gvisor;
    #[cfg(all(feature = "kubernetes", unix))]
    pub use sandkit_kubernetes::Kubernetes;
    #[cfg(feature = "vercel")]
    pub use sandkit_vercel::Vercel;
    #[cfg(feature = "virtual")]
    pub use sandkit_virtual::Virtual;
}

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(|| RwLock::new(built_in()));

#[allow(unused_mut, reason = "every backend may be switched off")]
fn built_in() -> Registry {
    // Their names are valid and distinct, so none is refused.
    let mut registry = Registry::new();
    #[cfg(all(feature = "bubblewrap", target_os = "linux"))]
    registry.register(backends::Bubblewrap::new()).ok();
    #[cfg(all(feature = "docker", unix))]
    registry.register(backends::Docker::new()).ok();
    #[cfg(all(feature = "gvisor", target_os = "linux"))]
    registry.register(backends::Gvisor::new()).ok();
    #[cfg(all(feature = "firecracker", target_os = "linux"))]
    registry.register(backends::Firecracker::new()).ok();
    #[cfg(all(feature = "kubernetes", unix))]
    registry.register(backends::Kubernetes::new()).ok();
    #[cfg(feature = "e2b")]
    registry.register(backends::E2b::new()).ok();
    #[cfg(feature = "daytona")]
    registry.register(backends::Daytona::new()).ok();
    #[cfg(feature = "vercel")]
    registry.register(backends::Vercel::new()).ok();
    #[cfg(feature = "virtual")]
    registry.register(backends::Virtual::new()).ok();
    registry
}

/// Opens a backend: `NAME`, `NAME?KEY=VALUE&…`, or `auto` for the first local one that can honour
/// each spec. One whose runtime is missing is [`Unavailable`](ErrorKind::Unavailable), with the fix.
pub async fn open(backend: &str) -> Result<Backend> {
    registry().open(backend).await
}

/// Opens the running sandbox `id` on the backend that it names, with that backend's default settings.
pub async fn connect(id: &SandboxId) -> Result<Sandbox> {
    open(id.backend()).await?.connect(id).await
}

/// Makes your own backend available to [`open`] throughout this process. It replaces any of the same name, so
/// a backend that a later release builds in never displaces yours.
pub fn register(factory: impl driver::BackendFactory) -> Result<()> {
    REGISTRY
        .write()
        .unwrap_or_else(PoisonError::into_inner)
        .register(factory)
}

/// A copy of the registry that [`open`] uses.
pub fn registry() -> Registry {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone()
}
