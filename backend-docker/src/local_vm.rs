//! Engines that run in a virtual machine on this computer, and see only the folders that it shares with them.
//!
//! Such an engine resolves a mount's source in the virtual machine. If that path is not shared and happens to exist
//! there, the engine mounts the wrong folder without a word, and the user's writes never reach this computer.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use bollard::query_parameters::ContainerArchiveInfoOptions;
use chrono::{DateTime, Utc};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::HostMount;

use crate::engine::{Engine, LOOKUP_TIMEOUT};
use crate::engine_facts::EngineFacts;
use crate::phrases;

/// How long a virtual machine may show a file's old metadata. sshfs, the slowest way to share, keeps it for 20 s.
const MAX_CACHE_AGE: Duration = Duration::from_secs(25);
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, Clone, Copy)]
pub(crate) struct LocalVm {
    product: &'static str,
}

impl LocalVm {
    /// Goes by the host name that each product gives its virtual machine.
    pub(crate) fn recognise(engine: &Engine, facts: &EngineFacts) -> Option<Self> {
        if !engine.uses_unix_socket() {
            return None;
        }
        let product = match facts.system.name.as_deref()? {
            "orbstack" => "OrbStack",
            "lima-rancher-desktop" => "Rancher Desktop",
            name if name == "colima" || name.starts_with("colima-") => "Colima",
            name if name.starts_with("lima-") => "Lima",
            name if facts.is_podman() && (name == "localhost.localdomain" || name.starts_with("podman-machine")) => {
                "Podman machine"
            }
            _ => return None,
        };
        Some(Self { product })
    }

    /// Replaces the engine's error for a source that exists here and not in the virtual machine.
    pub(crate) fn explain_failed_start(self, error: Error, mounts: &[HostMount]) -> Error {
        let is_missing = |mount: &&HostMount| phrases::reports_missing_source(error.message(), &mount.host);
        // One source's path may be the start of another's.
        let missing = of_host_paths(mounts)
            .filter(is_missing)
            .max_by_key(|mount| mount.host.as_os_str().len());
        missing.map(|mount| self.not_shared(&mount.host)).unwrap_or(error)
    }

    /// Fails unless each of the container's `mounts` is the file or folder that this computer has at its source.
    pub(crate) async fn require_shared(self, engine: &Engine, container_id: &str, mounts: &[HostMount]) -> Result<()> {
        for mount in of_host_paths(mounts) {
            if !is_shared(engine, container_id, mount).await? {
                return Err(self.not_shared(&mount.host));
            }
        }
        Ok(())
    }

    fn not_shared(self, source: &Path) -> Error {
        let product = self.product;
        let message = format!(
            "cannot mount {}: the engine's virtual machine does not share it",
            source.display()
        );
        let fix = format!("add it to the folders that {product} shares, or copy the files in instead");
        Error::new(ErrorKind::Unsupported, message).with_fix(fix)
    }
}

fn of_host_paths(mounts: &[HostMount]) -> impl Iterator<Item = &HostMount> {
    mounts.iter().filter(|mount| mount.tmpfs.is_none())
}

/// Compares modification times, which needs no write to the user's folder. The source may change meanwhile.
async fn is_shared(engine: &Engine, container_id: &str, mount: &HostMount) -> Result<bool> {
    let started = Instant::now();
    let at_start = modified_here(&mount.host).await?;
    loop {
        let in_container = modified_in_container(engine, container_id, mount).await?;
        let latest = modified_here(&mount.host).await?;
        // Some ways to share keep only whole seconds.
        if (at_start.timestamp()..=latest.timestamp()).contains(&in_container.timestamp()) {
            return Ok(true);
        }
        let has_settled = SystemTime::from(latest).elapsed().is_ok_and(|age| age > MAX_CACHE_AGE);
        if has_settled || started.elapsed() > MAX_CACHE_AGE {
            return Ok(false);
        }
        tokio::time::sleep(RECHECK_INTERVAL).await;
    }
}

async fn modified_here(source: &Path) -> Result<DateTime<Utc>> {
    let modified = tokio::fs::metadata(source)
        .await
        .and_then(|metadata| metadata.modified());
    modified
        .map(DateTime::from)
        .map_err(|cause| Error::io(format_args!("cannot mount {}", source.display()), cause))
}

async fn modified_in_container(engine: &Engine, container_id: &str, mount: &HostMount) -> Result<DateTime<Utc>> {
    let stat = |path: String| {
        let options = ContainerArchiveInfoOptions { path };
        engine.call(
            LOOKUP_TIMEOUT,
            engine.api.get_container_archive_info(container_id, Some(options)),
        )
    };
    let mut found = stat(mount.guest.to_str().unwrap_or_default().to_owned()).await?;
    // If the image has a symbolic link at the target, the mount is where that link leads.
    if !found.link_target.is_empty() {
        found = stat(found.link_target).await?;
    }
    let time = found.modification_time.and_then(|text| text.parse().ok());
    time.ok_or_else(|| {
        Error::new(
            ErrorKind::Protocol,
            "the engine did not tell a mount's modification time",
        )
    })
}
