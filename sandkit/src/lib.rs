//! Runs an AI agent's commands in a sandbox. One string chooses the kind of sandbox.
//!
//! The same call gives the same result on every backend, or is refused by name.
//!
//! # A first program
//!
//! Calls need a Tokio runtime with I/O and time enabled. This program also needs `bwrap` and Python on a Linux host.
//!
//! ```toml
//! [dependencies]
//! sandkit = { version = "0.1", default-features = false, features = ["bubblewrap"] }
//! tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
//! ```
//!
//! ```
//! use sandkit::{Command, Spec};
//!
//! #[tokio::main]
//! async fn main() -> sandkit::Result<()> {
//!     let backend = sandkit::open("bubblewrap").await?;
//!     // The image `host` shows the host's programs, read-only, so nothing is downloaded.
//!     let sandbox = backend.spawn(Spec::image("host")).await?;
//!
//!     sandbox.files().write("hello.py", "print(6 * 7)").await?;
//!     let output = sandbox.exec(Command::shell("python3 hello.py")).await?.check()?;
//!     assert_eq!(output.stdout_text(), "42\n");
//!
//!     sandbox.teardown().await
//! }
//! ```
//!
//! [`open`] gives a [`Backend`], which spawns a [`Sandbox`] from a [`Spec`]. A sandbox runs a [`Command`] and offers
//! its [`Files`]. Every failure is an [`Error`] with an [`ErrorKind`]. [`register`] adds a backend of your own.
//!
//! # Which call to use
//!
//! | To | Use |
//! |---|---|
//! | Open a backend | [`open`] with a string, or a builder in [`backends`] |
//! | Run a command, and fail if it fails | [`Sandbox::exec`], [`Output::check`] |
//! | Read the output as it comes | [`Sandbox::stream`], [`Events::lines`] |
//! | Keep a shell's folder and variables between commands | [`Sandbox::session`], [`Sandbox::named_session`] |
//! | Run a server, and reach it | [`Sandbox::start`], [`Process::wait_ready`], [`Sandbox::expose`] |
//! | Copy a project in, and results out | [`Files::upload_dir_with`], [`Files::download_dir`] |
//! | Let the sandbox contact chosen hosts | [`Spec::allow`], [`Spec::secret`] |
//! | Save or clone a sandbox | [`Sandbox::snapshot`], [`Sandbox::fork`] |
//! | Reach a sandbox from another process | [`Spec::detached`], [`connect`], [`connect_at`] |
//! | Watch, change or deny commands and file calls | [`Backend::with_middleware`], [`wrap_backends`] |
//! | Store a spec or a result | serde, on [`Spec`], [`Output`], [`SandboxInfo`] and the other values |
//! | Unit-test your code with no runtime | The module `fake`, under the feature `fake` |
//!
//! The page of [`sandkit_core`] has more calls, and the rules for failures, cancellation and clean-up.
//!
//! # Cargo features
//!
//! `tools` and every backend but `modal` are on by default. For a much shorter build, set `default-features = false`
//! and name the features that you use.
//!
//! | Feature | What it adds | Platforms |
//! |---|---|---|
//! | `bubblewrap` | Sandboxes in Linux namespaces | Linux |
//! | `docker` | Containers on a Docker engine | Unix |
//! | `gvisor` | Sandboxes on gVisor's user-space kernel | Linux |
//! | `firecracker` | Firecracker microVMs | Linux |
//! | `local` | The four backends above, which are those that `auto` chooses from | As above |
//! | `kubernetes` | Pods on a cluster. Turns on `k8s-openapi/latest` | Unix |
//! | `kubernetes-any-version` | The same backend, for a program that turns on another of `k8s-openapi`'s version features | Unix |
//! | `e2b`, `daytona`, `vercel` | Sandboxes on those hosted services | Any |
//! | `modal` | Sandboxes on Modal, through a gRPC API that Modal does not support for third parties. Off by default | Any |
//! | `virtual` | A shell and a file system inside this process, with no native programs | Any |
//! | `tools` | The module `tools`: tools for a model, and workspaces | Any |
//! | `fake` | The module `fake`: a scripted backend for your unit tests. Off by default | Any |
//! | `interpreter` | The module `interpreter`, which runs cells of code that keep their state. Off by default | Any |
//! | `build` | The module `build`, which builds Dockerfiles. Off by default | Unix |
//! | `compose` | The modules `build` and `compose`, which runs compose files. Off by default | Unix |
//!
//! # Logging
//!
//! sandkit emits [`tracing`](https://docs.rs/tracing) events, whose targets start with `sandkit`: `debug` for each
//! phase and retry, and `warn` for a failure that no caller receives. Install a subscriber to see them.

#![forbid(unsafe_code)]

use std::sync::{LazyLock, PoisonError, RwLock};

#[cfg(all(feature = "build", unix))]
pub use sandkit_build as build;
#[cfg(all(feature = "compose", unix))]
pub use sandkit_compose as compose;
pub use sandkit_core::*;
#[cfg(feature = "fake")]
pub use sandkit_fake as fake;
#[cfg(feature = "interpreter")]
pub use sandkit_interpreter as interpreter;
#[cfg(feature = "tools")]
pub use sandkit_tools as tools;

/// The built-in backends. Each is a factory for a [`Registry`], and has a `builder()` for its settings, if it has any.
///
/// ```no_run
/// # #[cfg(all(feature = "docker", unix))]
/// # async fn example() -> sandkit::Result<()> {
/// let docker = sandkit::backends::Docker::builder().host("unix:///run/docker.sock").open().await?;
/// # Ok(()) }
/// ```
pub mod backends {
    #[cfg(all(feature = "bubblewrap", target_os = "linux"))]
    pub use sandkit_bubblewrap::{Bubblewrap, BubblewrapBuilder, BubblewrapUsers};
    #[cfg(feature = "daytona")]
    pub use sandkit_daytona::{Daytona, DaytonaBuilder};
    #[cfg(all(feature = "docker", unix))]
    pub use sandkit_docker::{Docker, DockerBuilder, DockerChannel};
    #[cfg(feature = "e2b")]
    pub use sandkit_e2b::{E2b, E2bBuilder, E2bPorts};
    #[cfg(all(feature = "firecracker", target_os = "linux"))]
    pub use sandkit_firecracker::{Firecracker, FirecrackerBuilder};
    #[cfg(all(feature = "gvisor", target_os = "linux"))]
    pub use sandkit_gvisor::{Gvisor, GvisorBuilder, GvisorPlatform, GvisorTerminal};
    #[cfg(all(feature = "kubernetes-any-version", unix))]
    pub use sandkit_kubernetes::{Kubernetes, KubernetesBuilder, KubernetesNetwork};
    #[cfg(feature = "modal")]
    pub use sandkit_modal::{Modal, ModalBuilder};
    #[cfg(feature = "vercel")]
    pub use sandkit_vercel::{Vercel, VercelBuilder};
    #[cfg(feature = "virtual")]
    pub use sandkit_virtual::Virtual;
}

static REGISTRY: LazyLock<RwLock<Registry>> = LazyLock::new(|| RwLock::new(built_in_registry()));

#[allow(unused_mut, reason = "every backend may be switched off")]
fn built_in_registry() -> Registry {
    // `auto` prefers backends in this order. The built-in names are valid, so no registration fails.
    let mut registry = Registry::new();
    registry.wrap_backends(internal::apply_global_wrappers);
    #[cfg(all(feature = "bubblewrap", target_os = "linux"))]
    registry.register(backends::Bubblewrap::new()).ok();
    #[cfg(all(feature = "docker", unix))]
    registry.register(backends::Docker::new()).ok();
    #[cfg(all(feature = "gvisor", target_os = "linux"))]
    registry.register(backends::Gvisor::new()).ok();
    #[cfg(all(feature = "firecracker", target_os = "linux"))]
    registry.register(backends::Firecracker::new()).ok();
    #[cfg(all(feature = "kubernetes-any-version", unix))]
    registry.register(backends::Kubernetes::new()).ok();
    #[cfg(feature = "e2b")]
    registry.register(backends::E2b::new()).ok();
    #[cfg(feature = "daytona")]
    registry.register(backends::Daytona::new()).ok();
    #[cfg(feature = "vercel")]
    registry.register(backends::Vercel::new()).ok();
    #[cfg(feature = "modal")]
    registry.register(backends::Modal::new()).ok();
    #[cfg(feature = "virtual")]
    registry.register(backends::Virtual::new()).ok();
    registry
}

/// Opens a backend: `NAME`, `NAME?KEY=VALUE&…`, or `auto` for the first local backend that can honour each spec.
///
/// ```no_run
/// # async fn example() -> sandkit::Result<()> {
/// let local = sandkit::open("auto").await?;
/// let docker = sandkit::open("docker?host=unix:///run/docker.sock").await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// - [`InvalidInput`](ErrorKind::InvalidInput) if no backend has that name, or a setting is wrong.
/// - [`Unavailable`](ErrorKind::Unavailable), with the fix, if the backend's runtime is missing.
pub async fn open(backend: &str) -> Result<Backend> {
    registry().open(backend).await
}

/// Opens the running sandbox `id` on the backend that the id names, with that backend's default settings.
///
/// The backend is opened anew, so the handle has only the middleware and records of [`wrap_backends`]. To keep those of
/// a backend that you hold, call [`Backend::connect`].
///
/// # Errors
///
/// [`Gone`](ErrorKind::Gone) if the sandbox has ended, or any error of [`open`].
pub async fn connect(id: &SandboxId) -> Result<Sandbox> {
    registry().connect(id).await
}

/// Like [`connect`], with the backend's settings that `locator` holds.
///
/// ```no_run
/// # async fn example() -> sandkit::Result<()> {
/// let sandbox = sandkit::connect_at(&"docker-0123456789abcdef?context=builder".parse()?).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Those of [`connect`].
pub async fn connect_at(locator: &Locator) -> Result<Sandbox> {
    registry().connect_at(locator).await
}

/// Makes your own backend available to [`open`] throughout this process.
///
/// Your backend replaces any of the same name, so a backend that a later release builds in never displaces yours.
///
/// # Errors
///
/// [`InvalidInput`](ErrorKind::InvalidInput) if the name is malformed, or [`AlreadyExists`](ErrorKind::AlreadyExists)
/// if the name is `auto`.
pub fn register(factory: impl driver::BackendFactory) -> Result<()> {
    REGISTRY
        .write()
        .unwrap_or_else(PoisonError::into_inner)
        .register(factory)
}

/// Passes every backend that this process opens from now on through `wrapper`, so that middleware, records or a quota
/// hold everywhere. This covers [`open`], [`connect`], [`connect_at`] and the builders in [`backends`], but not a
/// [`Registry`] of your own. A later wrapper goes around the earlier ones.
///
/// ```no_run
/// # fn example(records: sandkit::Records) {
/// sandkit::wrap_backends(move |backend| backend.with_records(&records));
/// # }
/// ```
pub fn wrap_backends(wrapper: impl Fn(Backend) -> Backend + Send + Sync + 'static) {
    internal::add_global_wrapper(wrapper);
}

/// A copy of the registry that [`open`] uses.
pub fn registry() -> Registry {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).clone()
}
