//! The installed `bwrap`: finding it, and explaining its failures.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandkit_core::{Error, ErrorKind, Result};

use crate::apparmor;

const INSTALL_FIX: &str =
    "install it (`apt install bubblewrap`, `dnf install bubblewrap`), or name it: bubblewrap?program=PATH";

pub(crate) struct Bwrap {
    pub(crate) path: PathBuf,
    /// The major and minor numbers.
    version: (u32, u32),
    /// Whether its children are known to get no capabilities. See [`apparmor`].
    pub(crate) is_confined: bool,
}

impl Bwrap {
    pub(crate) fn find(chosen: Option<&str>) -> Result<Self> {
        let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message).with_fix(INSTALL_FIX);
        let path = sandkit_host::find_program(chosen, "bwrap");
        let path =
            path.ok_or_else(|| unavailable("bubblewrap is not installed: there is no `bwrap` on PATH".into()))?;
        let output = Command::new(&path).arg("--version").output();
        let output = output.map_err(|cause| unavailable(format!("cannot run {}: {cause}", path.display())))?;
        let version = parse_version(&String::from_utf8_lossy(&output.stdout))
            .ok_or_else(|| unavailable(format!("{} does not report a version of bubblewrap", path.display())))?;
        tracing::debug!(?path, ?version, "found bwrap");
        Ok(Self {
            path,
            version,
            is_confined: false,
        })
    }

    pub(crate) fn has_overlay_flags(&self) -> bool {
        self.version >= (0, 11)
    }

    pub(crate) fn can_size_tmpfs(&self) -> bool {
        self.version >= (0, 7)
    }

    /// Turns the error of a sandbox that ended while starting into its cause and the narrowest fix. Blocks.
    pub(crate) fn explain_failed_start(&self, error: Error, static_program: &Path) -> Error {
        if error.kind() != ErrorKind::Gone || error.fix().is_some() {
            return error;
        }
        let apparmor_restricts = std::fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
            .is_ok_and(|value| value.starts_with(b"1"));
        let message = format!("bubblewrap could not start the sandbox: {}", error.message());
        if sandkit_host::is_vanished_mount(&error) {
            return Error::new(ErrorKind::Unavailable, message).with_retry_safe(true);
        }
        let report = sandkit_host::without_keeper_log(&error);
        // Root is not asked beforehand, since root's sandboxes cannot start without capabilities.
        if !self.is_confined && is_denial(report) && apparmor::is_confined(&self.path, static_program) {
            let fix = apparmor::allow_capabilities_fix(&self.path);
            return Error::new(ErrorKind::Unavailable, message).with_fix(format!("run as an ordinary user, {fix}"));
        }
        match fix_for(report, &self.path, apparmor_restricts) {
            Some(fix) => Error::new(ErrorKind::Unavailable, message).with_fix(fix),
            None => Error::new(ErrorKind::Other, message),
        }
    }
}

fn is_denial(report: &str) -> bool {
    report.contains("Operation not permitted") || report.contains("Permission denied")
}

fn parse_version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.strip_prefix("bubblewrap ")?.trim().split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// The fix for the failure that bwrap's stderr, in `report`, describes. Every phrase of bwrap's that has a fix is here.
fn fix_for(report: &str, bwrap: &Path, apparmor_restricts: bool) -> Option<String> {
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| report.contains(phrase));
    let refused_namespace = mentions(&["new namespace", "user namespace"]);
    let fix = if mentions(&["RTM_NEWADDR", "setting up uid map"]) || (refused_namespace && apparmor_restricts) {
        return Some(format!(
            "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Allow them for bubblewrap alone: as root, \
             {}",
            apparmor::allow_namespaces_fix(bwrap)
        ));
    } else if mentions(&["ENOSPC", "user namespace: No space left"]) {
        "the host allows no more namespaces: raise the sysctl user.max_user_namespaces"
    } else if refused_namespace {
        "this process may not make user namespaces. In a container, start it with a seccomp profile that allows them \
         (`--security-opt seccomp=unconfined` does); on a host, set the sysctl kernel.unprivileged_userns_clone=1"
    } else if mentions(&["mount proc", "make / slave"]) {
        "this container hides parts of /proc or forbids mounts: start it with `--security-opt systempaths=unconfined \
         --security-opt apparmor=unconfined`"
    } else if mentions(&["overlay"]) {
        "an image needs Linux 5.11 or later, and SANDKIT_HOME on a local file system that is not itself an overlay"
    } else if mentions(&["setuid"]) {
        "use a bubblewrap that is not installed setuid"
    } else {
        return None;
    };
    Some(fix.to_owned())
}

impl fmt::Display for Bwrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "bubblewrap {}.{} at {}",
            self.version.0,
            self.version.1,
            self.path.display()
        )
    }
}
