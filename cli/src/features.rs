//! Refuses the commands and backends that this build's Cargo features leave out.
//!
//! If `SANDKIT_FALLBACK_PROGRAM` names a program, as it does under `scripts/run`, nothing is refused. This process
//! is instead replaced by that program, with the same arguments and with `SANDKIT_MISSING_FEATURE` set. The command
//! then starts again, so every check here must come before the command changes anything, prints a result or reads stdin.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::Arc;

use sandkit::driver::{BackendDriver, BackendFactory, Settings, async_trait};
use sandkit::internal::Home;
use sandkit::{Error, ErrorKind, Result};
use sandkit_support::{LogFailure, invocation};

const FALLBACK_PROGRAM_VARIABLE: &str = "SANDKIT_FALLBACK_PROGRAM";
const MISSING_FEATURE_VARIABLE: &str = "SANDKIT_MISSING_FEATURE";
/// Where `Workspaces::from_env` keeps its store, in the home's state folder.
pub(crate) const WORKSPACES_FOLDER: &str = "workspaces";

/// The backends whose Cargo feature is off although this platform supports them, in the library's order of preference.
/// Each feature has its backend's name.
const MISSING_BACKENDS: &[&str] = &[
    #[cfg(all(not(feature = "bubblewrap"), target_os = "linux"))]
    "bubblewrap",
    #[cfg(not(feature = "docker"))]
    "docker",
    #[cfg(all(not(feature = "gvisor"), target_os = "linux"))]
    "gvisor",
    #[cfg(all(not(feature = "firecracker"), target_os = "linux"))]
    "firecracker",
    #[cfg(not(feature = "kubernetes"))]
    "kubernetes",
    #[cfg(not(feature = "e2b"))]
    "e2b",
    #[cfg(not(feature = "daytona"))]
    "daytona",
    #[cfg(not(feature = "vercel"))]
    "vercel",
    #[cfg(not(feature = "modal"))]
    "modal",
    #[cfg(not(feature = "virtual"))]
    "virtual",
];

/// The backends that `auto` may pick.
pub(crate) const LOCAL_BACKENDS: [&str; 4] = ["bubblewrap", "docker", "gvisor", "firecracker"];

/// Replaces this process by the fallback program. If there is none, returns the error that refuses `subject`.
pub(crate) fn fall_back_or_refuse(subject: &str, feature: &str) -> Error {
    if let Err(error) = fall_back_if_possible(feature) {
        return error;
    }
    Error::new(
        ErrorKind::Unavailable,
        format!("this build of sandkit leaves out {subject}"),
    )
    .with_fix(format!("build sandkit-cli with the Cargo feature `{feature}`"))
}

/// Replaces this process by the fallback program. Returns `Ok` only if there is no such program.
pub(crate) fn fall_back_if_possible(missing_feature: &str) -> Result<()> {
    let program = std::env::var_os(FALLBACK_PROGRAM_VARIABLE).unwrap_or_default();
    if program.is_empty() {
        return Ok(());
    }
    tracing::debug!(missing_feature, ?program, "running the fallback program");
    let cause = std::process::Command::new(&program)
        .args(invocation::arguments())
        .env_remove(FALLBACK_PROGRAM_VARIABLE)
        .env(MISSING_FEATURE_VARIABLE, missing_feature)
        .exec();
    Err(Error::io(format_args!("cannot run {}", program.display()), cause))
}

/// Falls back now if `path` is a pipe or a device. A later fallback would find that input already consumed.
pub(crate) fn fall_back_before_reading(path: &Path) -> Result<()> {
    let Some(missing_backend) = MISSING_BACKENDS.first() else {
        return Ok(());
    };
    match path.metadata() {
        Ok(metadata) if !metadata.is_file() && !metadata.is_dir() => fall_back_if_possible(missing_backend),
        _ => Ok(()),
    }
}

/// Falls back now if any of these backends is missing, for a command that would open that backend only part-way.
pub(crate) fn fall_back_unless_built<'a>(backend_names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    match backend_names.into_iter().find(|name| MISSING_BACKENDS.contains(name)) {
        Some(missing_backend) => fall_back_if_possible(missing_backend),
        None => Ok(()),
    }
}

/// Falls back or fails if this build cannot save workspaces and the home has any.
///
/// A detached sandbox may hold one of them, and a command on that sandbox would then lose the unsaved changes.
pub(crate) fn require_workspaces_if_any_exist() -> Result<()> {
    if cfg!(feature = "workspaces") {
        return Ok(());
    }
    let Ok(home) = Home::from_env() else {
        return Ok(());
    };
    let entries = home.state_path(WORKSPACES_FOLDER).read_dir();
    if entries.is_ok_and(|mut entries| entries.next().is_some()) {
        let subject = "workspaces, and this command may have to save one of yours";
        return Err(fall_back_or_refuse(subject, "workspaces"));
    }
    Ok(())
}

/// Falls back or fails if this build leaves out the backend `name`.
pub(crate) fn require_backend(name: &str) -> Result<()> {
    if MISSING_BACKENDS.contains(&name) {
        return Err(refuse_backend(name));
    }
    Ok(())
}

fn refuse_backend(name: &str) -> Error {
    fall_back_or_refuse(&format!("the backend `{name}`"), name)
}

/// Registers a placeholder for each missing backend, after the backends that are built in.
///
/// `auto` opens a backend only when those before it have refused, or when a command such as `ls` spans them all. So a
/// build with bubblewrap alone falls back exactly when the full build would open a second backend.
pub(crate) fn register_placeholder_backends() {
    for name in MISSING_BACKENDS {
        sandkit::register(PlaceholderBackend { name }).log_failure("register a placeholder backend");
    }
}

struct PlaceholderBackend {
    name: &'static str,
}

#[async_trait]
impl BackendFactory for PlaceholderBackend {
    fn name(&self) -> &str {
        self.name
    }

    fn joins_auto(&self) -> bool {
        LOCAL_BACKENDS.contains(&self.name)
    }

    async fn open(&self, _: Settings) -> Result<Arc<dyn BackendDriver>> {
        Err(refuse_backend(self.name))
    }
}
