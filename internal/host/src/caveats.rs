//! The caveats that more than one backend has.

use sandkit_core::{Capability, Caveat, CaveatScope};

pub(crate) const SINGLE_USER: &str = "single_user";
/// The sandbox has one user and one group.
pub fn single_user(scope: CaveatScope, fix: impl Into<String>) -> Caveat {
    let message = "the sandbox has one user, who owns every file, so `chown`, `su`, `tar` without --no-same-owner and \
                   packages that add a user do not work";
    Caveat::new(SINGLE_USER, scope, message, fix).withdrawing(Capability::SeveralUsers)
}

/// Root lacks `NET_RAW` on a network that the sandbox shares.
pub fn no_raw_sockets() -> Caveat {
    let message = "on a shared network root has no raw sockets, so tcpdump and a `ping` with file capabilities fail";
    Caveat::new(
        "no_raw_sockets",
        CaveatScope::DirectNetwork,
        message,
        "use an allow-list or the network `public`",
    )
}

/// The agent could not open its link, for this `reason`.
pub(crate) fn proxy_only(reason: &str) -> Caveat {
    let message = format!("names do not resolve, and only programs that obey the proxy variables connect: {reason}");
    let fix = "set the network at the spawn, and see `Where there is only the proxy` in docs/guide/network.md";
    Caveat::new("proxy_only", CaveatScope::Always, message, fix).withdrawing(Capability::TransparentEgress)
}

/// The seccomp filter refuses the call through which glibc's 32-bit programs make sockets.
pub fn sockets_in_32_bit_programs() -> Option<Caveat> {
    let message = "a 32-bit program that uses glibc cannot open a socket, since seccomp cannot check its `socketcall`";
    let caveat = Caveat::new(SOCKETS_IN_32_BIT_PROGRAMS, CaveatScope::Rare, message, "use docker");
    cfg!(target_arch = "x86_64").then_some(caveat)
}

pub(crate) const SOCKETS_IN_32_BIT_PROGRAMS: &str = "sockets_in_32_bit_programs";

/// The image has owners for which this user has no subordinate id.
pub(crate) fn unmapped_owners(highest_id: u32) -> Caveat {
    let message = format!("the image has owners up to the id {highest_id}, and files beyond your ids belong to nobody");
    let fix = "give this user more ids in /etc/subuid and /etc/subgid, or run sandkit as root";
    Caveat::new("unmapped_owners", CaveatScope::Always, message, fix)
}
