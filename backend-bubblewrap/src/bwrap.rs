//! The installed `bwrap`: finding it, and explaining its failures.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandkit_core::{Error, ErrorKind, Result};

const INSTALL: &str =
    "install it (`apt install bubblewrap`, `dnf install bubblewrap`), or name it: bubblewrap?program=PATH";

pub(crate) struct Bwrap {
    pub(crate) path: PathBuf,
    version: (u32, u32),
}

impl Bwrap {
    pub(crate) fn find(chosen: Option<&str>) -> Result<Self> {
        let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message).with_fix(INSTALL);
        let path = sandkit_host::find_program(chosen, "bwrap");
        let path =
            path.ok_or_else(|| unavailable("bubblewrap is not installed: there is no `bwrap` on PATH".into()))?;
        let output = Command::new(&path).arg("--version").output();
        let output = output.map_err(|cause| unavailable(format!("cannot run {}: {cause}", path.display())))?;
        let version = parse_version(&String::from_utf8_lossy(&output.stdout))
            .ok_or_else(|| unavailable(format!("{} does not report a version of bubblewrap", path.display())))?;
        Ok(Self { path, version })
    }

    pub(crate) fn has_overlay_flags(&self) -> bool {
        self.version >= (0, 11)
    }

    pub(crate) fn can_size_tmpfs(&self) -> bool {
        self.version >= (0, 7)
    }

    /// Turns a sandbox that ended while starting into the cause and the narrowest fix.
    pub(crate) fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Gone || error.fix().is_some() {
            return error;
        }
        let apparmor = std::fs::read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
            .is_ok_and(|value| value.starts_with(b"1"));
        let message = format!("bubblewrap could not start the sandbox: {}", error.message());
        if sandkit_host::met_vanished_mount(&error) {
            return Error::new(ErrorKind::Unavailable, message).with_retry_safe(true);
        }
        match fix_for(error.message(), &self.path, apparmor) {
            Some(fix) => Error::new(ErrorKind::Unavailable, message).with_fix(fix),
            None => Error::new(ErrorKind::Other, message),
        }
    }
}

fn parse_version(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.strip_prefix("bubblewrap ")?.trim().split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn fix_for(report: &str, bwrap: &Path, apparmor_restricts: bool) -> Option<String> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| report.contains(phrase));
    let refused_namespace = says(&["new namespace", "user namespace"]);
    Some(
        if says(&["RTM_NEWADDR", "setting up uid map"]) || (refused_namespace && apparmor_restricts) {
            format!(
                "AppArmor restricts user namespaces here, as on Ubuntu 24.04. Allow them for bubblewrap alone: as root, write \
             `abi <abi/4.0>, profile bwrap {} flags=(unconfined) {{ userns, }}` to /etc/apparmor.d/bwrap, and run \
             `apparmor_parser -r /etc/apparmor.d/bwrap`",
                bwrap.display()
            )
        } else if says(&["ENOSPC"]) {
            "the host allows no more namespaces: raise the sysctl user.max_user_namespaces".into()
        } else if refused_namespace {
            "this process may not make user namespaces. In a container, start it with a seccomp profile that allows them \
         (`--security-opt seccomp=unconfined` does); on a host, set the sysctl kernel.unprivileged_userns_clone=1"
            .into()
        } else if says(&["mount proc", "make / slave"]) {
            "this container hides parts of /proc or forbids mounts: start it with `--security-opt systempaths=unconfined \
         --security-opt apparmor=unconfined`"
            .into()
        } else if says(&["overlay"]) {
            "an image needs Linux 5.11 or later, and SANDKIT_HOME on a local file system that is not itself an overlay"
                .into()
        } else if says(&["setuid"]) {
            "use a bubblewrap that is not installed setuid".into()
        } else {
            return None;
        },
    )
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
