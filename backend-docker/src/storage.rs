//! Finds the folders in which the engine keeps a container's files.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::internal::blocking;
use sandkit_host::gone_error;
use sandkit_protocol::layer::{LayerJob, REDIRECT_DIR_PARAMETER};

use crate::helper;
use crate::state::BackendState;

pub(crate) const CONTAINERD_OVERLAY_DRIVER: &str = "overlayfs";
/// The storage drivers whose roots are overlays.
pub(crate) const OVERLAY_DRIVERS: [&str; 4] = ["overlay2", "overlay", CONTAINERD_OVERLAY_DRIVER, "fuse-overlayfs"];

pub(crate) struct Storage {
    /// The engine's id for the container's image, which has any snapshot's layers.
    pub(crate) image_id: String,
    /// `None` if the container's root is no overlay.
    pub(crate) overlay: Option<OverlayFolders>,
}

/// An overlay's folders on the engine's machine.
#[derive(Debug, PartialEq)]
pub(crate) struct OverlayFolders {
    pub(crate) upper: String,
    /// Topmost first.
    pub(crate) lowers: Vec<String>,
    /// False if the overlay can rename a lower folder, whose content the upper folder then lacks.
    pub(crate) lists_every_change: bool,
    /// Whether this client can read the folders itself, as root on the engine's machine can.
    pub(crate) is_readable: bool,
}

impl Storage {
    pub(crate) async fn find(backend: &Arc<BackendState>, container_id: &str) -> Result<Self> {
        let container = backend
            .engine
            .inspect_container(container_id)
            .await?
            .ok_or_else(|| gone_error(None))?;
        let image_id = container.image.unwrap_or_default();
        let mut reported = container.graph_driver.map(|driver| driver.data).unwrap_or_default();
        let is_overlay = OVERLAY_DRIVERS.contains(&backend.facts.system.driver.as_deref().unwrap_or_default());
        let mut overlay = match (reported.remove("UpperDir"), container.state.and_then(|state| state.pid)) {
            (Some(upper), _) => Some(OverlayFolders {
                upper,
                lowers: split_lowers(&reported.remove("LowerDir").unwrap_or_default()),
                lists_every_change: backend.has_plain_overlay,
                is_readable: false,
            }),
            // The containerd store names no folders, but the kernel does.
            (None, Some(pid @ 1..)) if is_overlay => {
                parse_mounts(&read_mounts(backend, container_id, &image_id, pid).await?)
            }
            _ => None,
        };
        if backend.is_on_this_machine && cfg!(target_os = "linux") {
            overlay = blocking(move || Ok(overlay.map(OverlayFolders::with_readability))).await?;
        }
        Ok(Self { image_id, overlay })
    }
}

impl OverlayFolders {
    /// Blocks.
    fn with_readability(mut self) -> Self {
        let can_read = |folder: &String| Path::new(folder).is_absolute() && fs::read_dir(folder).is_ok();
        // Another user may get in, and still be shut out of what the workload made.
        self.is_readable = rustix::process::geteuid().is_root()
            && !self.lowers.is_empty()
            && self.lowers.iter().chain([&self.upper]).all(can_read);
        self
    }
}

/// The container's table of mounts, and on the last line the kernel's default for `redirect_dir`.
async fn read_mounts(backend: &Arc<BackendState>, container_id: &str, image_id: &str, pid: i64) -> Result<String> {
    let table = format!("/proc/{pid}/mountinfo");
    let read = tokio::fs::read_to_string;
    // In another pid namespace, the number would be another process's.
    if backend.is_on_this_machine
        && read(format!("/proc/{pid}/cgroup"))
            .await
            .is_ok_and(|cgroups| cgroups.contains(container_id))
        && let Ok(mounts) = read(table.clone()).await
    {
        return Ok(mounts + &read(REDIRECT_DIR_PARAMETER.to_owned()).await.unwrap_or_default());
    }
    let output = helper::run(
        backend,
        image_id,
        Some(&table),
        LayerJob::PrintMounts(helper::layer_folders()),
    )
    .await?;
    Ok(String::from_utf8_lossy(&helper::collect_output(output).await?).into_owned())
}

fn parse_mounts(mounts: &str) -> Option<OverlayFolders> {
    const MOUNT_POINT_FIELD: usize = 4;

    let root = mounts
        .lines()
        .rfind(|line| line.split(' ').nth(MOUNT_POINT_FIELD) == Some("/"))?;
    let options = root.split_once(" - overlay ")?.1.rsplit(' ').next()?;
    let option = |name: &str| {
        options
            .split(',')
            .find_map(|option| option.strip_prefix(name)?.strip_prefix('='))
    };
    // The kernel shows the option only where it differs from the default.
    let redirects = option("redirect_dir").map_or(mounts.lines().last() != Some("N"), |value| value == "on");
    Some(OverlayFolders {
        upper: option("upperdir")?.replace("\\040", " "),
        lowers: split_lowers(&option("lowerdir").unwrap_or_default().replace("\\040", " ")),
        lists_every_change: !redirects,
        is_readable: false,
    })
}

fn split_lowers(list: &str) -> Vec<String> {
    list.split(':')
        .filter(|folder| !folder.is_empty())
        .map(String::from)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_upper_folder_lists_every_change_only_without_redirects() {
        let parse = |option: &str, default: &str| {
            let root = format!("1 0 0:5 / / rw - overlay overlay rw,lowerdir=/b:/a,upperdir=/my\\040disk/fs{option}");
            parse_mounts(&format!("{root}\n2 1 0:6 / /proc rw - proc proc rw\n{default}")).unwrap()
        };
        let plain = parse("", "N\n");
        assert_eq!(
            (&*plain.upper, &plain.lowers[..]),
            ("/my disk/fs", &["/b", "/a"].map(String::from)[..])
        );
        assert!(plain.lists_every_change && parse(",redirect_dir=nofollow", "Y\n").lists_every_change);
        for (option, default) in [("", "Y\n"), ("", ""), (",redirect_dir=on", "N\n")] {
            assert!(!parse(option, default).lists_every_change);
        }
        assert_eq!(parse_mounts("1 0 0:5 /sub / rw - btrfs /dev/sda rw"), None);
    }
}
