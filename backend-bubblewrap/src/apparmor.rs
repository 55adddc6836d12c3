//! The two ways in which AppArmor restricts bubblewrap, and their fixes.
//!
//! Ubuntu 24.04 forbids user namespaces to programs with no profile. From 25.04 on, the profile `bwrap-userns-restrict`
//! lets bwrap make them, and denies every capability to whatever bwrap starts. Such a bwrap is *confined*.

use std::path::Path;
use std::process::Command;

use sandkit_core::{Caveat, CaveatScope, Error, ErrorKind};
use sandkit_protocol::Role;

const SHIPPED_PROFILE: &str = "/etc/apparmor.d/bwrap-userns-restrict";
const OWN_PROFILE: &str = "/etc/apparmor.d/sandkit-bwrap";
/// What `Role::CheckCapabilities` prints when it is denied one.
const DENIED: &str = "use no capability";

/// Blocks.
pub(crate) fn is_enabled() -> bool {
    std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|value| value.starts_with(b"Y"))
}

/// Has a child of `bwrap`, the static `program`, try a capability. Only a trial shows this: the child does hold it. Blocks.
pub(crate) fn is_confined(bwrap: &Path, program: &Path) -> bool {
    let mut trial = Command::new(bwrap);
    // Root needs no namespace, and in one might not reach a `program` under another user's home.
    if !rustix::process::getuid().is_root() {
        trial.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
    }
    trial.args(["--cap-drop", "ALL", "--cap-add", "CAP_SYS_CHROOT", "--ro-bind"]);
    trial
        .arg(program)
        .args(["/program", "--", "/program", Role::CheckCapabilities.argument()]);
    trial
        .output()
        .is_ok_and(|output| String::from_utf8_lossy(&output.stderr).contains(DENIED))
}

/// How to let `bwrap` make user namespaces. The profile's name differs from the shipped one's, which would replace it.
pub(crate) fn allow_namespaces_fix(bwrap: &Path) -> String {
    format!(
        "write `abi <abi/4.0>, profile sandkit-bwrap {} flags=(unconfined) {{ userns, }}` to {OWN_PROFILE}, and run \
         `apparmor_parser -r {OWN_PROFILE}`",
        bwrap.display()
    )
}

/// How to free a confined `bwrap`. Two profiles cannot both attach to it, so the shipped one must go first.
pub(crate) fn allow_capabilities_fix(bwrap: &Path) -> String {
    format!(
        "use docker, or let every user's bubblewrap hand out capabilities in its namespaces: as root, run \
         `ln -s {SHIPPED_PROFILE} /etc/apparmor.d/disable/` and `apparmor_parser -R {SHIPPED_PROFILE}`, then {}",
        allow_namespaces_fix(bwrap)
    )
}

pub(crate) fn no_capabilities(bwrap: &Path) -> Caveat {
    let message = "AppArmor leaves root in the sandbox no capabilities, so root is bound by each file's mode, cannot \
                   listen below port 1024, and reaches the network only through the proxy variables";
    Caveat::new(
        "no_capabilities",
        CaveatScope::Images,
        message,
        allow_capabilities_fix(bwrap),
    )
}

/// The refusal of an `action` that a confined `bwrap` leaves no way to do.
pub(crate) fn refusal(bwrap: &Path, action: &str) -> Error {
    let message = format!("AppArmor denies bubblewrap's children the capabilities to {action}");
    Error::new(ErrorKind::Unsupported, message).with_fix(allow_capabilities_fix(bwrap))
}
